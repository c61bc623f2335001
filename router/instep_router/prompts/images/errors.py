"""What is wrong with an image, before it is known where in the request that image stands."""


class ImageError(Exception):
    """The message completes a sentence that begins with the image's name."""
