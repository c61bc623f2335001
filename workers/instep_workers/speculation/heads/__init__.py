"""Drafters that read the target's hidden states, and keep their cache in its pages."""
