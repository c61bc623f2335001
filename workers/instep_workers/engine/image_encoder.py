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

    def embeddings(self, image: ImageSpan) -> NDArray[np.float32]:
        if (rows := self._recent.get(image.digest)) is None:
            # A copy, since the encoder reuses its memory.
            rows = self._recent[image.digest] = np.array(self.vision.encode(image))
            self.images_encoded += 1
            self.cached_bytes += rows.nbytes
        self._recent.move_to_end(image.digest)
        while self.cached_bytes > self._max_bytes:
            self.cached_bytes -= self._recent.popitem(last=False)[1].nbytes
        if len(rows) != image.length:
            raise InvalidRequestError(
                f"The image at position {image.start} has {image.length} placeholder tokens, but "
                f"its {image.width} by {image.height} pixels make {len(rows)}."
            )
        return rows
