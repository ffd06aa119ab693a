"""Keeps one large model in memory at a time."""

import ctypes
import gc
import sys


def give_back() -> None:
    """Frees graphs that nothing refers to, which are cycles, and returns their pages, which glibc would keep."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
