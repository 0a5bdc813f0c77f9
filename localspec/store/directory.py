"""The store on disk: a directory for each source, with a subdirectory for each quantization.

    models/v1/<owner>/<repository>/<QUANT>/<name>.gguf

A quantization is built in `.work` under a lock, and then renamed atomically. So a subdirectory with
a quantization's name is always complete, and reading it needs no lock and no network.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from localspec.errors import ModelError
from localspec.system.files import acquire_file_lock
from localspec.system.paths import compute_file_stamp, get_home_directory
from localspec.system.progress import Progress

LOCAL_OWNER = "local~"
"""The owner for models that are built from local files. It is not a valid owner on the hub."""

_WEIGHT_SUFFIXES = (".gguf", ".safetensors")
"""A failed attempt's work directory is kept only if it has a finished file of these types."""


@dataclass(frozen=True)
class ModelDirectory:
    name: str
    """`owner/repository`, in lower case, because the hub is case-insensitive."""

    @classmethod
    def for_source(cls, source: str | Path) -> ModelDirectory:
        if isinstance(source, str):
            return cls(source.lower())
        # The stamp changes with the source files, which invalidates earlier quantizations.
        files = sorted(source.glob("*.*")) if source.is_dir() else [source]
        return cls(f"{LOCAL_OWNER}/{source.name.lower()}-{compute_file_stamp(files)}")

    @classmethod
    def list_all(cls) -> list[ModelDirectory]:
        paths = sorted(path for path in _get_store_root().glob("*/*") if path.is_dir())
        return [cls(path.relative_to(_get_store_root()).as_posix()) for path in paths]

    @property
    def path(self) -> Path:
        return _get_store_root() / self.name

    @property
    def work_directory(self) -> Path:
        return self.path / ".work"

    def list_quants(self) -> list[str]:
        return sorted({file.parent.name for file in self.path.glob("[!.]*/*")})

    def find_quant_file(self, quant: str) -> Path | None:
        """The path of `quant`'s GGUF file or first shard, or None if it is not stored."""
        return min((self.path / quant).glob("*.[gG][gG][uU][fF]"), default=None)

    def find_files(self, name: str) -> list[Path]:
        """The stored files called `name`, of any quantization."""
        return [file for file in self.path.glob("[!.]*/*") if file.name == name]

    def find_marked_quant(self, marker: str) -> str | None:
        """The quantization whose subdirectory contains the file `marker`."""
        return next((file.parent.name for file in self.path.glob(f"[!.]*/{marker}")), None)

    def count_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())

    @contextmanager
    def acquire_lock(self, progress: Progress) -> Iterator[Path]:
        """Lock out other processes, and yield the work directory, which persists on a crash."""
        work_directory = self.work_directory
        lock_path = self.path.with_name(self.path.name + ".lock")
        report_waiting = partial(
            progress, f"Waiting for another process to finish {self.name}", 0.0
        )
        try:
            with acquire_file_lock(lock_path, report_waiting):
                try:
                    work_directory.mkdir(parents=True, exist_ok=True)
                    yield work_directory
                finally:
                    files = work_directory.rglob("*")
                    if not any(file.suffix.lower() in _WEIGHT_SUFFIXES for file in files):
                        shutil.rmtree(work_directory, ignore_errors=True)
                    with suppress(OSError):  # `rmdir` fails unless the directory is empty
                        self.path.rmdir()
                        lock_path.unlink()
                        lock_path.parent.rmdir()
        except OSError as error:
            raise ModelError(f"can't write to the store: {error}") from error

    def add_quant(self, quant: str, files: Sequence[Path]) -> Path:
        """Atomically store `files` from the work directory as `quant`. Return the first's path."""
        staging_directory = self.work_directory / "staged"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        for file in files:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
            file.rename(staging_directory / file.name)
        shutil.rmtree(self.path / quant, ignore_errors=True)  # a user may have emptied it
        return staging_directory.rename(self.path / quant) / files[0].name

    def remove_quant(self, quant: str) -> None:
        """Atomically delete the subdirectory of `quant`."""
        renamed_directory = self.work_directory / "doomed"
        shutil.rmtree(renamed_directory, ignore_errors=True)
        shutil.rmtree((self.path / quant).rename(renamed_directory))


def _get_store_root() -> Path:
    return get_home_directory() / "models" / "v1"
