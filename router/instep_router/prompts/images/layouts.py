"""How each family resizes an image, and which tokens stand for it.

The sizes must come out as they did in training, so the order of each rounding matters.
"""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.errors import ConfigError
from instep_core.messages import ImageSpan
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.config import MAX_IMAGE_PIXELS
from instep_router.prompts.images.errors import ImageError
from instep_router.prompts.images.margins import Margins

ImageSize = tuple[int, int]

_LONGEST_IDEFICS3_SIDE = 4096
_NARROWEST_QWEN_IMAGE = 200


@dataclass(frozen=True, slots=True)
class PreparedImage:
    """What takes the place of the one token that a chat template writes for an image."""

    tokens: tuple[int, ...]
    spans: tuple[ImageSpan, ...]
    """Their starts count from the first of `tokens`."""

    @property
    def size(self) -> int:
        return sum(len(span.pixels) for span in self.spans)


class Gemma4Layout:
    """One span: as many whole squares of patches as the budget allows, in the image's shape."""

    def __init__(
        self, config: Mapping[str, Any], settings: Mapping[str, Any], _: Tokenizer
    ) -> None:
        self.image_token: int = config["image_token_id"]
        self._open, self._close = config["boi_token_id"], config["eoi_token_id"]
        self._square: int = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
        self._budget: int = settings.get("max_soft_tokens", 280)
        self._filter = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))

    def prepare(self, image: Image.Image) -> PreparedImage:
        width, height = image.size
        scale = math.sqrt(self._budget * self._square**2 / (width * height))
        across, down = (math.floor(scale * side / self._square) for side in image.size)
        if down == 0:
            across, down = min(width // height, self._budget), 1
        elif across == 0:
            across, down = 1, min(height // width, self._budget)
        resized = image.resize((across * self._square, down * self._square), self._filter)
        count = across * down
        tokens = (self._open, *[self.image_token] * count, self._close)
        return PreparedImage(tokens, (_span(resized, 1, count),))


class Gemma3Layout:
    """One span of a fixed size, whatever the image's shape, with a blank line on either side."""

    def __init__(
        self, config: Mapping[str, Any], settings: Mapping[str, Any], tokenizer: Tokenizer
    ) -> None:
        # The template writes the opening token, not the placeholder.
        self.image_token: int = config.get("boi_token_index", 255_999)
        count: int = config.get("mm_tokens_per_image", 256)
        placeholders = [config.get("image_token_index", 262_144)] * count
        self._tokens = (self.image_token, *placeholders, config.get("eoi_token_index", 256_000))
        size = settings.get("size", {"height": 224, "width": 224})
        self._size: ImageSize = size["width"], size["height"]
        self._filter = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
        self.margins = Margins(tokenizer, self.image_token)

    def prepare(self, image: Image.Image) -> PreparedImage:
        resized = image.resize(self._size, self._filter)
        return PreparedImage(self._tokens, (_span(resized, 1, len(self._tokens) - 2),))


class Idefics3Layout:
    """A span for each square tile, row by row, and then one for the whole image."""

    def __init__(
        self, config: Mapping[str, Any], settings: Mapping[str, Any], tokenizer: Tokenizer
    ) -> None:
        self.image_token: int = config["image_token_id"]
        self._tokenizer = tokenizer
        self._tile: int = settings.get("max_image_size", {}).get("longest_edge", 364)
        self._longest: int = settings.get("size", {"longest_edge": 4 * 364})["longest_edge"]
        self._resizes = settings.get("do_resize", True)
        self._splits = settings.get("do_image_splitting", True)
        self._filter = Image.Resampling(settings.get("resample", Image.Resampling.LANCZOS))
        patches = self._tile // config["vision_config"].get("patch_size", 32)
        self._tile_tokens: int = (patches // config.get("scale_factor", 2)) ** 2

    def prepare(self, image: Image.Image) -> PreparedImage:
        tile = self._tile
        if self._resizes:
            size = _with_longest(image.size, self._longest, lambda short: short + short % 2)
            if max(size) > _LONGEST_IDEFICS3_SIDE:
                size = _with_longest(size, _LONGEST_IDEFICS3_SIDE, int)
            image = image.resize(size, self._filter)
        if self._splits:
            size = _with_longest(image.size, self._whole_tiles(max(image.size)), self._whole_tiles)
            image = image.resize(size, self._filter)

        tokens: list[int] = []
        spans = []

        def add(text: str, pixels: Image.Image | None) -> None:
            tokens.extend(self._tokenizer.encode(text, add_special_tokens=False))
            if pixels is not None:
                spans.append(_span(pixels, len(tokens), self._tile_tokens))
                tokens.extend([self.image_token] * self._tile_tokens)

        edge, gap = "<fake_token_around_image>", ""
        if self._splits and max(image.size) > tile:
            for row in range(image.height // tile):
                for column in range(image.width // tile):
                    box = (column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)
                    add(f"{gap}{edge}<row_{row + 1}_col_{column + 1}>", image.crop(box))
                    gap = ""
                gap = "\n"
            gap = "\n\n"
        add(f"{gap}{edge}<global-img>", image.resize((tile, tile), self._filter))
        add(edge, None)
        return PreparedImage(tuple(tokens), tuple(spans))

    def _whole_tiles(self, side: int) -> int:
        return max(math.ceil(side / self._tile), 1) * self._tile


class QwenLayout:
    """One span: the image at about its own size, in whole tokens and within bounds on its area."""

    def __init__(
        self, config: Mapping[str, Any], settings: Mapping[str, Any], _: Tokenizer
    ) -> None:
        self.image_token: int = config["image_token_id"]
        self.frame: tuple[int, int] = config["vision_start_token_id"], config["vision_end_token_id"]
        """The tokens that a chat template writes before and after `image_token`."""
        self._square: int = settings.get("patch_size", 14) * settings.get("merge_size", 2)
        size = settings.get("size", {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280})
        # Despite their names, the edges are numbers of pixels.
        self._least: int = settings.get("min_pixels") or size["shortest_edge"]
        self._most: int = settings.get("max_pixels") or size["longest_edge"]
        if not (0 < self._least <= self._most <= MAX_IMAGE_PIXELS and self._square > 0):
            raise ValueError(f"{self._least} to {self._most} pixels, in squares of {self._square}")
        self._resizes = settings.get("do_resize", True)
        self._filter = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))

    def prepare(self, image: Image.Image) -> PreparedImage:
        (width, height), square = image.size, self._square
        if self._resizes:
            across, down = self._grid(width, height)
            image = image.resize((across * square, down * square), self._filter)
        elif width % square or height % square:
            raise ImageError(
                f"has {width}x{height} pixels. The model's do_resize is false, so it takes only "
                f"multiples of {square}."
            )
        count = image.width * image.height // square**2
        return PreparedImage((self.image_token,) * count, (_span(image, 0, count),))

    def _grid(self, width: int, height: int) -> ImageSize:
        sides, square = (width, height), self._square
        if max(sides) / min(sides) > _NARROWEST_QWEN_IMAGE:
            raise ImageError(
                f"has {width}x{height} pixels; this model takes images at most "
                f"{_NARROWEST_QWEN_IMAGE} times as long as they are wide. Crop or pad it."
            )
        across, down = (round(side / square) for side in sides)
        if across * down * square**2 > self._most:
            shrink = math.sqrt(width * height / self._most)
            across, down = (max(math.floor(side / shrink / square), 1) for side in sides)
        elif across * down * square**2 < self._least:
            growth = math.sqrt(self._least / (width * height))
            across, down = (math.ceil(side * growth / square) for side in sides)
        return across, down


ImageLayout = Gemma3Layout | Gemma4Layout | Idefics3Layout | QwenLayout
_LAYOUTS: dict[str, type[ImageLayout]] = {
    "gemma3": Gemma3Layout,
    "gemma4": Gemma4Layout,
    "idefics3": Idefics3Layout,
    "smolvlm": Idefics3Layout,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenLayout),
}


def layout_of(files: ModelFiles, tokenizer: Tokenizer) -> ImageLayout | None:
    """None for a model that is served without an image encoder."""
    kind = _LAYOUTS.get(files.config.get("model_type", ""))
    if kind is None or not files.config.get("vision_config"):
        return None
    settings = {key: value for key, value in files.preprocessor_config.items() if value is not None}
    try:
        return kind(files.config, settings, tokenizer)
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ConfigError(
            f"The image settings of {files.name!r} are incomplete or wrong ({error!r}). "
            "Fetch its config.json and preprocessor_config.json again."
        ) from None


def _with_longest(size: ImageSize, longest: int, adjust_shorter: Callable[[int], int]) -> ImageSize:
    width, height = size
    ratio = width / height
    if width >= height:
        return longest, max(adjust_shorter(int(longest / ratio)), 1)
    return max(adjust_shorter(int(longest * ratio)), 1), longest


def _span(image: Image.Image, start: int, length: int) -> ImageSpan:
    pixels = image.tobytes()
    digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
    digest.update(pixels)
    return ImageSpan(
        start=start,
        length=length,
        width=image.width,
        height=image.height,
        pixels=pixels,
        digest=digest.digest(),
    )
