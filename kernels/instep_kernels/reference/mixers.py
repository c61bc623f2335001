"""Recurrent layers and experts."""

from instep_kernels.batch import Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.mixer_ops import MixerOps


class ReferenceMixers(MixerOps):
    _batch: Batch
    _cache: CacheMemory | None
