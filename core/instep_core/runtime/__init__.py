"""Logging, timers and threads that every process uses."""
