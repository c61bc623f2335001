"""Looks at Python's live objects, for tests that look for a leak."""

import gc
import sys

# Python 3.13 renamed it.
_clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def are_freed(objects):
    """`objects` is a `WeakSet`."""
    gc.collect()
    return not objects


def live_blocks():
    """Empties the attribute cache first, which keeps up to 4,096 names made at run time."""
    _clear_caches()
    gc.collect()
    return sys.getallocatedblocks()
