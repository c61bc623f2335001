"""Recurrent layers and experts."""

from typing import Protocol


class MixerOps(Protocol):
    pass
