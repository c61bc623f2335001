"""Starts this machine's Ray node, or joins one."""
