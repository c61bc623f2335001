"""Code infill, and the routes that llama.cpp's editor plugins call."""
