"""Python code for the package `instep.v1`, written by proto/generate.py."""
