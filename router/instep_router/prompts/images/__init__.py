"""Turns the images in a chat into the pixels and placeholder tokens that a worker takes."""
