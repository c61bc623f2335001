"""Each kind of file comes out as a viewer shows it."""

import base64
import struct
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms
from transformers.image_utils import load_image

from instep_router.prompts.images import avif
from instep_router.prompts.images.decoding import FORMATS, decode
from instep_router.prompts.images.errors import ImageError
from tests.support.pictures import noise, saved

WHITE, RED = [255, 255, 255], [255, 0, 0]


def shown(image, format="PNG", **options):
    result = decode(saved(image, format, **options))
    assert result.mode == "RGB"
    return np.asarray(result).tolist()


def row(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    for x, pixel in enumerate(pixels):
        image.putpixel((x, 0), pixel)
    return image


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP"])
def test_lossless_formats_keep_every_pixel(format):
    assert shown(noise(), format, lossless=True) == np.asarray(noise()).tolist()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "turn"),
    [
        (1, lambda a: a),
        (2, np.fliplr),
        (3, lambda a: np.rot90(a, 2)),
        (4, np.flipud),
        (5, lambda a: a.swapaxes(0, 1)),
        (6, lambda a: np.rot90(a, -1)),
        (7, lambda a: np.rot90(a, 2).swapaxes(0, 1)),
        (8, np.rot90),
        (9, lambda a: a),
    ],
)
def test_exif_orientation_is_applied_once(format, orientation, turn):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = np.array(shown(noise(), format))
    assert shown(noise(), format, exif=exif) == turn(stored).tolist()


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


_XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
_TWO = {"save_all": True, "append_images": [noise(seed=1)]}
PUBLISHED = {
    **{format: lambda format=format: saved(noise(), format) for format in FORMATS},
    "progressive JPEG": lambda: saved(noise(), "JPEG", progressive=True),
    "CMYK JPEG": lambda: saved(noise().convert("CMYK"), "JPEG"),
    "JPEG turned by XMP": lambda: saved(noise(), "JPEG", xmp=_XMP),
    "multi-picture JPEG": lambda: saved(noise(), "MPO", exif=turned(6), **_TWO),
    "motion photo": lambda: saved(noise(), "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(99),
    "turned AVIF": lambda: saved(noise(), "AVIF", exif=turned(6)),
    "mirrored AVIF": lambda: saved(noise(), "AVIF", exif=turned(5)),
    "animated AVIF": lambda: saved(noise(), "AVIF", **_TWO),
    "grey AVIF": lambda: saved(noise().convert("L"), "AVIF"),
    "bitmap icon": lambda: saved(noise(), "ICO", bitmap_format="bmp"),
}


@pytest.mark.parametrize("kind", PUBLISHED)
def test_opaque_images_equal_transformers(kind):
    file = PUBLISHED[kind]()
    ours, theirs = decode(file), load_image(base64.b64encode(file).decode())
    assert (ours.size, ours.tobytes()) == (theirs.size, theirs.tobytes())
    assert (ours.width < ours.height) == kind.startswith(("JPEG t", "multi", "turned", "mirrored"))


@pytest.mark.parametrize("format", ["AVIF", "ICO", "WEBP", "TIFF"])
def test_a_clear_image_is_white(format):
    assert shown(Image.new("RGBA", (16, 16)), format) == [[WHITE] * 16] * 16


def test_broken_metadata_does_not_spoil_an_image():
    broken = {"exif": b"Exif\0\0nonsense", "icc_profile": b"nonsense"}
    assert shown(noise(), "JPEG", **broken) == shown(noise(), "JPEG")


def test_transparency_lies_on_white():
    colours = row("RGBA", (0, 0, 0, 0), (255, 0, 0, 255), (0, 0, 0, 128))
    assert shown(colours) == [[WHITE, RED, [127] * 3]]
    assert shown(row("LA", (0, 0), (9, 255))) == [[WHITE, [9] * 3]]
    assert shown(row("L", 0, 9), transparency=0) == [[WHITE, [9] * 3]]
    assert shown(row("RGB", (1, 2, 3), (255, 0, 0)), transparency=(1, 2, 3)) == [[WHITE, RED]]
    assert shown(row("I;16", 0, 257), transparency=0) == [[WHITE, [1] * 3]]


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_is_looked_up(format):
    image = row("P", 0, 1)
    image.putpalette([0, 0, 9, *RED])
    assert shown(image, format) == [[[0, 0, 9], RED]]
    assert shown(image, format, transparency=0) == [[WHITE, RED]]


@pytest.mark.parametrize(
    ("mode", "format", "values"),
    [
        ("L", "PNG", (0, 64, 255)),
        ("I;16", "PNG", (0, 64 * 257, 65535)),
        ("I;16B", "TIFF", (0, 64 * 257, 65535)),
        ("F", "TIFF", (0, 0.25, 1)),
    ],
)
def test_greys_are_scaled_rather_than_clipped(mode, format, values):
    assert shown(row(mode, *values), format) == [[[0] * 3, [64] * 3, WHITE]]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_inks_become_colours(format):
    assert shown(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), format) == [[RED]]


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))

    assert shown(noise(), icc_profile=srgb) == shown(noise())
    image = row("RGBA", (0, 0, 255, 255), (0, 0, 0, 0))
    assert shown(image, icc_profile=swapped) == [[RED, WHITE]]
    assert shown(image.convert("RGB"), icc_profile=swapped)[0][0] == RED


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_only_the_first_frame_counts(format):
    first, second = (Image.new("RGB", (1, 1), colour) for colour in ("red", "blue"))
    assert shown(first, format, save_all=True, append_images=[second], lossless=True) == [[RED]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8001, 8000), (32769, 1), (10**4, 10**4), (10**5, 10**5)])
def test_the_size_is_refused_from_the_header_alone(size):
    file = saved(noise())
    header = b"IHDR" + struct.pack(">II", *size) + file[24:29]
    with pytest.raises(ImageError, match="the limit is 64000000 pixels, and 32768 on a side"):
        decode(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:])


def test_an_icon_is_measured_by_the_picture_inside():
    icon = saved(noise(16, 16), "ICO")
    directory = icon[: icon.index(b"\x89PNG")]
    with pytest.raises(ImageError, match="has 32769x1 pixels"):
        decode(directory + saved(Image.new("1", (32769, 1))))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
def test_an_avif_cannot_hide_a_large_frame_behind_a_small_header(monkeypatch):
    monkeypatch.setattr(avif, "BASE_BYTES", 24 * 2**20)

    def claiming_8_by_8(side):
        file = saved(Image.new("RGB", (side, side)), "AVIF", speed=10, subsampling="4:4:4")
        at = file.index(b"ispe") + 8
        return file[:at] + struct.pack(">II", 8, 8) + file[at + 8 :]

    assert decode(claiming_8_by_8(64)).size == (8, 8)
    with pytest.raises(ImageError, match="damaged"):
        decode(claiming_8_by_8(3000))


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"),
        ("HEIC", b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic"),
        ("JPEG XL", b"\0\0\0\x0cJXL \r\n\x87\n"),
        ("SVG", b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg width="1"/>'),
        ("PDF", b"%PDF-1.7"),
    ],
)
def test_common_formats_that_pillow_lacks_are_named(name, start):
    with pytest.raises(ImageError, match=f"format {name}, .* Convert it"):
        decode(start + bytes(64))


@pytest.mark.parametrize("format", ["PPM", "EPS", "JPEG2000"])
def test_other_formats_are_refused(format):
    with pytest.raises(ImageError, match="expected one of JPEG, PNG"):
        decode(saved(noise(), format))


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_off_file_is_refused(format):
    file = saved(noise(), format)
    with pytest.raises(ImageError, match="damaged"):
        decode(file[: len(file) * 3 // 4])


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(FORMATS), st.integers(0, 200), st.integers(0, 255))
def test_a_changed_byte_gives_an_image_or_a_refusal(format, place, value):
    file = bytearray(saved(noise(), format))
    file[place] = value
    try:
        image = decode(bytes(file))
    except ImageError:
        return
    assert image.mode == "RGB"
