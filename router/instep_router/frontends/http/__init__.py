"""The HTTP frontend, with a package for each API."""
