"""The directory that a comparison or a verification is saved in.

results.json, samples.jsonl     the input of `localspec report`
cells/<key>.json                each finished cell or endpoint reply, keyed by its inputs' digest
earlier/<id>/                   archived results of runs with other inputs
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from localspec.errors import LocalspecError
from localspec.evaluation.serialization import parse_results
from localspec.system.files import write_text

RESULTS_FILE = "results.json"
SAMPLES_FILE = "samples.jsonl"
EXPORT_FORMATS = {
    "results.csv": "csv",
    "samples.csv": "samples",
    "report.md": "markdown",
    "report.html": "html",
}
"""The files that are rendered from the results and samples, each with its format."""

_get_adapter = cache(TypeAdapter)


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def lock_for_run(self, run_id: str) -> Iterator[None]:
        """Lock the directory for `run_id`, and archive the results of any other run."""
        names = [
            name
            for name in (SAMPLES_FILE, *EXPORT_FORMATS, RESULTS_FILE)
            if (self.path / name).exists()
        ]
        if names and not (self.path / "cells").is_dir():
            raise LocalspecError(f"{self.path} has a {names[-1]} already; choose another --out")
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.path / "cells").mkdir(exist_ok=True)
            lock = FileLock(self.path / "cells" / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise LocalspecError(
                f"another comparison or verification is running in {self.path}"
            ) from error
        except OSError as error:
            raise LocalspecError(f"can't write to {self.path}: {error.strerror}") from error
        with lock:
            if RESULTS_FILE in names and (previous_id := self._read_run_id()) != run_id:
                archive_directory = self.path / "earlier" / previous_id
                archive_directory.mkdir(parents=True, exist_ok=True)
                for name in names:  # results.json is last, so a killed move is retried
                    (self.path / name).replace(archive_directory / name)
            yield

    def load_cell(self, key: str, outcome_type: Any) -> Any | None:
        """The cached outcome, or None if it is missing or unreadable."""
        with suppress(OSError, ValueError):
            return _get_adapter(outcome_type).validate_json(self._get_cell_path(key).read_bytes())
        return None

    def save_cell(self, key: str, outcome_type: Any, outcome: Any) -> None:
        write_text(self._get_cell_path(key), _get_adapter(outcome_type).dump_json(outcome).decode())

    def load_results[Results](self, results_type: type[Results], format: int) -> Results:
        with self.read_file(RESULTS_FILE) as text:
            return parse_results(text, results_type, format)

    def read_field(self, name: str) -> str | None:
        """The top-level string `name` of results.json, or None if it is missing or unreadable."""
        with suppress(LocalspecError), self.read_file(RESULTS_FILE) as text:
            document = json.loads(text)
            if isinstance(document, dict) and isinstance(document.get(name), str):
                return str(document[name])
        return None

    def _read_run_id(self) -> str:
        """The saved run's ID, or a digest of results.json if this release cannot parse it."""
        if (run_id := self.read_field("id")) and run_id.isalnum():
            return run_id
        return hashlib.sha256((self.path / RESULTS_FILE).read_bytes()).hexdigest()[:12]

    def _get_cell_path(self, key: str) -> Path:
        return self.path / "cells" / f"{key}.json"

    @contextmanager
    def read_file(self, name: str) -> Iterator[str]:
        """Yield the file's text. Read errors and the block's parse errors name the file."""
        path = self.path / name
        try:
            yield path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise LocalspecError(f"can't read {path}: {error.strerror}") from error
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"]))
            raise LocalspecError(f"{path} is damaged: {location}: {first_error['msg']}") from error
        except (ValueError, RecursionError) as error:
            raise LocalspecError(f"can't read {path}: {error}") from error
