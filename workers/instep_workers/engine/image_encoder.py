"""The encoder cache: images as input embeddings."""

from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from instep_core.errors import InvalidRequestError
from instep_core.messages import ImageSpan
from instep_workers.layers.decoder import Vision


class ImageEncoder:
    """A vision encoder behind an LRU cache that is keyed by each image's digest."""

    def __init__(self, vision: Vision, max_bytes: int) -> None:
        self.vision = vision
        self.cached_bytes = 0
        self.images_encoded = 0
        self._max_bytes = max_bytes
        self._recent: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()
        self._unfinished: dict[bytes, NDArray[np.float32]] = {}
        """The latest image that a step ended inside. It stays even if the cache has no room, or
        each of its chunks would encode it again."""

    def embeddings(self, image: ImageSpan, start: int, end: int) -> NDArray[np.float32]:
        """Of the image's tokens from `start` to `end`."""
        rows = self._unfinished.pop(image.digest, None)
        if rows is None:
            rows = self._all_rows(image)
        if len(rows) != image.length:
            raise InvalidRequestError(
                f"The image at position {image.start} has {image.length} placeholder tokens, but "
                f"its {image.width} by {image.height} pixels make {len(rows)}."
            )
        if end < image.length:
            self._unfinished = {image.digest: rows}
        return rows[start:end]

    def _all_rows(self, image: ImageSpan) -> NDArray[np.float32]:
        if (rows := self._recent.get(image.digest)) is not None:
            self._recent.move_to_end(image.digest)
            return rows
        # A copy, since the encoder reuses its memory.
        rows = np.array(self.vision.encode(image))
        self.images_encoded += 1
        if rows.nbytes <= self._max_bytes:
            self._recent[image.digest] = rows
            self.cached_bytes += rows.nbytes
        while self.cached_bytes > self._max_bytes:
            self.cached_bytes -= self._recent.popitem(last=False)[1].nbytes
        return rows
