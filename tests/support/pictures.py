"""Small images, and the ways that clients send them."""

import base64
import io

import numpy as np
from PIL import Image


def noise(width=40, height=30, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def image_part(source):
    """`source` is a URL, a file's bytes, or an image."""
    if isinstance(source, Image.Image):
        source = saved(source)
    if isinstance(source, bytes):
        source = "data:image/png;base64," + base64.b64encode(source).decode()
    return {"type": "image_url", "image_url": {"url": source}}


def asking(*sources, text="What is this?"):
    """The user's message."""
    return {"role": "user", "content": [*map(image_part, sources), {"type": "text", "text": text}]}
