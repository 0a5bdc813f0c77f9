"""localspec's directories on disk, and cache keys for files."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_data_path


def get_home_directory() -> Path:
    """The directory of the model store and of the user's catalog."""
    configured_path = os.environ.get("LOCALSPEC_HOME")
    return (
        Path(configured_path).expanduser().absolute()
        if configured_path
        else user_data_path("localspec")
    )


def get_cache_directory() -> Path:
    """The directory of regenerable files. It may hold gigabytes, so it is inside the store."""
    return get_home_directory() / "kernel-cache"


def compute_file_stamp(files: Iterable[Path]) -> str:
    """A cache key from the path, size and timestamps of each of `files`."""
    file_stats = [(file.resolve(), file.stat()) for file in files]
    states = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in file_stats]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:16]
