"""Bounded reads, atomic writes and lock files."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from localspec.errors import LocalspecError

MAX_INPUT_CHARACTERS = 2**24
"""The default limit on the characters read from a file or from stdin."""


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, raises LocalspecError if `stat` fails otherwise, as with EACCES."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise _build_read_error(str(path), error) from error
    return True


def read_text(source: Path | int, name: str, limit: int = MAX_INPUT_CHARACTERS) -> str:
    """Read at most `limit` characters from a path or a file descriptor. Errors call it `name`."""
    try:
        with open(source, encoding="utf-8-sig", closefd=isinstance(source, Path)) as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise _build_read_error(name, error) from error
    except UnicodeDecodeError as error:
        raise LocalspecError(f"{name} is not UTF-8 text; save it as UTF-8") from error
    if len(content) > limit:
        raise LocalspecError(f"{name} is longer than the limit of {limit:,} characters")
    return content


def _build_read_error(name: str, error: OSError) -> LocalspecError:
    """An overlong `name` is truncated, so that the message ends with a visible cause."""
    display_name = f"{name[:20]}…" if error.errno == errno.ENAMETOOLONG else name
    return LocalspecError(f"can't read {display_name}: {error.strerror}")


@contextmanager
def acquire_file_lock(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the lock file `path`. `on_wait` is called every 0.25 s while another process has it."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    while not lock.is_locked:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0.25)
        except Timeout:
            on_wait()
        except FileNotFoundError:
            if path.parent.exists():  # otherwise the previous holder removed the directory
                raise
    try:
        yield
    finally:
        lock.release()


def open_private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


@contextmanager
def open_atomic(
    path: Path, *, secret: bool = False, sync: bool = True, single_writer: bool = False
) -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed to `path` if the block succeeds, and deleted if not.

    `secret` makes it readable only by its owner, and `sync` calls fsync before the rename.
    `single_writer` omits the process ID from the temporary name, so that the next write reuses a
    file left by a killed process.
    """
    suffix = "partial" if single_writer else f"{os.getpid()}.partial"
    temporary_path = path.with_name(f".{path.name}.{suffix}")
    try:
        with open(temporary_path, "wb", opener=open_private if secret else None) as stream:
            yield stream
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def write_text(path: Path, text: str, *, secret: bool = False) -> None:
    """Atomically replace `path` with `text` in UTF-8."""
    try:
        with open_atomic(path, secret=secret, single_writer=True) as stream:
            stream.write(text.encode(errors="replace"))
    except OSError as error:
        raise LocalspecError(f"can't write {path}: {error.strerror}") from error
