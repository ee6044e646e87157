"""Allocators keep what each thread has freed, which over a few batches adds up to hundreds of megabytes."""

import ctypes

import pyarrow as pa


def release_free_memory() -> None:
    """Return free memory to the system. Taking it back costs time, so this is for the end of a large step."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
