"""Drafters propose tokens and the target checks them, so only speed can change."""
