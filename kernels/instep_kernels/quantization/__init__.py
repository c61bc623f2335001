"""Quantised weights: the formats that back ends take, and how to read them."""
