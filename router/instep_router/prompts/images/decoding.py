"""Reads an image file into the 8-bit sRGB pixels that a viewer would show."""

import contextlib
import io
import re

import numpy as np
from PIL import ExifTags, IcoImagePlugin, Image, ImageCms, UnidentifiedImageError

from instep_router.config import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from instep_router.prompts.images import avif
from instep_router.prompts.images.errors import ImageError

# Pillow knows many more, some of which it hands to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "ICO")
# Browsers and phones save these too, and Pillow does not read them.
_UNREADABLE = {
    "HEIC": re.compile(rb".{4}ftyp(.{4}){0,8}?he[iv][cxms]", re.DOTALL),
    "JPEG XL": re.compile(rb"\xff\x0a|\0\0\0\x0cJXL "),
    "SVG": re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<![^>]*>\s*)*<svg"),
    "PDF": re.compile(rb"%PDF-"),
}
_ICON = b"\0\0\1\0"

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIMITS = f"{MAX_IMAGE_PIXELS} pixels, and {MAX_IMAGE_SIDE} on a side. Scale it down."


def decode(data: bytes) -> Image.Image:
    """Only the first frame counts. The size is checked before any pixel is read."""
    try:
        with _open(data) as opened:
            image = avif.read_pixels(opened, data) if opened.format == "AVIF" else opened
            image.load()
            turn = _turn_upright(image)
            shown = _on_white(_eight_bits(image), image.info.get("icc_profile"))
    except (ImageError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"has too many pixels; the limit is {_LIMITS}") from None
    except UnidentifiedImageError:
        for name, start in _UNREADABLE.items():
            if start.match(data[:1024]):
                raise ImageError(
                    f"is in the format {name}, which is not supported. Convert it to JPEG or PNG."
                ) from None
        raise ImageError(
            f"has {len(data)} bytes that begin with {data[:12]!r}, and is damaged or of an "
            f"unknown format; expected one of {', '.join(FORMATS)}."
        ) from None
    except Exception as error:  # Each of Pillow's readers has its own ways to fail.
        raise ImageError(f"is damaged or cut off ({error}). Send the whole file.") from None
    return shown if turn is None else shown.transpose(turn)


def _open(data: bytes) -> Image.Image:
    if not data.startswith(_ICON):
        return _within_limits(Image.open(io.BytesIO(data), formats=FORMATS))
    # Pillow decodes an icon as it opens it, and the picture inside may be of any size.
    icon = IcoImagePlugin.IcoFile(io.BytesIO(data))
    largest = io.BytesIO(data[icon.entry[0].offset :])
    _within_limits(Image.open(largest, formats=("PNG", "DIB")))
    return icon.frame(0)


def _within_limits(image: Image.Image) -> Image.Image:
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise ImageError(f"has {width}x{height} pixels; the limit is {_LIMITS}")
    return image


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show an image whose metadata is broken.
        return None


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys instead of scaling them, which leaves them nearly all white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), copy=False)
    levels *= 255 if image.mode == "F" else 1 / 257
    grey = levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image, profile: bytes | None) -> Image.Image:
    if not image.has_transparency_data:
        return _srgb(image, profile)
    shown = Image.new("RGB", image.size, "white")
    grey = image.mode in ("L", "LA")
    image = image.convert("LA" if grey else "RGBA")
    shown.paste(_srgb(image, profile), mask=image.getchannel("A"))
    return shown


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        # Viewers ignore a profile that is broken, or is for other channels than the image has.
        with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            # The many sRGB profiles differ only by rounding, which is not worth a changed pixel.
            if not ImageCms.getProfileDescription(source).startswith("sRGB"):
                channels = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
                target = ImageCms.createProfile("sRGB")
                converted = ImageCms.profileToProfile(
                    image.convert(channels), source, target, outputMode="RGB"
                )
                assert converted is not None
                return converted
    return image.convert("RGB")
