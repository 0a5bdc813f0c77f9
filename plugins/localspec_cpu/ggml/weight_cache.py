"""Memory for packed weights, and a disk cache of them for machines with slow page faults.

Packing runs at several GB/s on most machines. In a virtual machine that returns idle memory to its
host it is ten times slower, and memory-mapping a cached copy is much faster.
"""

import ctypes
import hashlib
import mmap
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.plugin import open_atomic

type ByteArray = NDArray[np.uint8]

MIN_PACKING_SECONDS = 0.7
"""Weights are cached only if packing them took longer than this."""

MAX_CACHE_BYTES = 8 << 30
"""The limit on the total size of the cache, which evicts the least recently used files."""

_HUGE_PAGE_BYTES = 2 << 20
_CHECKSUM_CHUNK_BYTES = 32 << 20


def allocate_aligned(size: int) -> ByteArray:
    """Allocate `size` bytes at a huge page boundary. On Linux, NumPy sets MADV_HUGEPAGE."""
    memory = np.empty(size + _HUGE_PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:size]


def release_pages(address: int, size: int) -> None:
    """Drop a mapped file's pages from the resident set. A later read faults them back in."""
    start = address + -address % mmap.PAGESIZE
    length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        arguments = ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        ctypes.CDLL(None).madvise(*arguments)


def load_weights(path: Path, size: int, thread_count: int) -> ByteArray | None:
    """Map `size` bytes of `path`, or return None if it is missing or its checksum mismatches."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(OSError):
            path.touch()
            if sys.platform == "linux":
                mapping.madvise(mmap.MADV_HUGEPAGE)
        packed = np.frombuffer(mapping, np.uint8, size)
        if mapping[size:] == compute_checksum(packed, thread_count):
            return packed
    return None


def compute_checksum(packed: ByteArray, thread_count: int) -> bytes:
    """A hash of the 64-bit sum of each 4 KiB. Unlike hashing, summing is memory-bound."""

    def sum_blocks(start: int) -> bytes:
        words = packed[start : start + _CHECKSUM_CHUNK_BYTES].view(np.uint64)
        return np.add.reduceat(words, np.arange(0, len(words), 512)).tobytes()

    with ThreadPoolExecutor(thread_count) as pool:
        sums = pool.map(sum_blocks, range(0, len(packed), _CHECKSUM_CHUNK_BYTES))
        return hashlib.sha256(b"".join(sums)).digest()


def save_weights(path: Path, packed: ByteArray, thread_count: int) -> None:
    """Write `packed` and its checksum. Low disk space or an OSError skips the write."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if len(packed) > min(MAX_CACHE_BYTES, shutil.disk_usage(path.parent).free // 4):
            return
        total_size = len(packed)
        for file in sorted(path.parent.iterdir(), key=lambda file: -file.stat().st_mtime):
            total_size += file.stat().st_size
            if total_size > MAX_CACHE_BYTES or file.suffix:  # only temporary files have a suffix
                file.unlink()
        with open_atomic(path) as stream:
            stream.write(packed.data)
            stream.write(compute_checksum(packed, thread_count))
