"""Architectures, written in kernel ops alone."""
