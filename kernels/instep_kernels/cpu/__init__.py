"""The C++ back end: it records a model once and replays it natively."""
