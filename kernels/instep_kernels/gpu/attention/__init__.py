"""Attention by other packages, and the choice between them and our own kernel."""
