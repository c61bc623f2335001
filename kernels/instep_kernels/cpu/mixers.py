"""Records recurrent layers and experts."""

from instep_kernels.cache_layers import CacheMemory
from instep_kernels.cpu import _native
from instep_kernels.mixer_ops import MixerOps


class MixerRecorder(MixerOps):
    _program: _native.Program
    _cache: CacheMemory | None
