"""Loads the files of a model set on this host, for generation or for scoring."""

import platform
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.config.setup import Setup
from localspec.engine.engine import Engine
from localspec.engine.loading import LoadedModels
from localspec.engine.model_runner import ModelRunner
from localspec.errors import ModelError
from localspec.evaluation.fingerprint import compute_model_digest
from localspec.evaluation.model_set import ModelFile
from localspec.runtime.library import list_devices
from localspec.store.fetch import fetch_model
from localspec.store.reference import parse_reference
from localspec.system.hardware import count_usable_cores
from localspec.system.progress import ignore_progress


@dataclass(frozen=True)
class HostInfo:
    name: str
    devices: str
    threads: int


def describe_local_host(threads: int | None) -> HostInfo:
    devices = ", ".join(device.description for device in list_devices())
    return HostInfo(platform.node(), devices, threads or count_usable_cores())


class Evaluator:
    def __init__(self, setup: Setup) -> None:
        # An evaluation loads many models once each, so caching packed weights only fills the disk.
        self._setup = replace(setup, keep_weights=False)
        self.host = describe_local_host(setup.threads)

    def load_engine(self, model: ModelFile, draft: ModelFile | None) -> Engine:
        draft_path = self._locate_file(draft) if draft else "none"
        return Engine(replace(self._setup, model=self._locate_file(model), draft=draft_path))

    @contextmanager
    def load_runner(self, model: ModelFile, capacity: int) -> Iterator[ModelRunner]:
        """Load `model` with no draft model, to score sequences of up to `capacity` tokens."""
        setup = replace(self._setup, model=self._locate_file(model), draft="none", context=capacity)
        with closing(LoadedModels(setup, ignore_progress, scoring=True)) as models:
            yield models.target

    def _locate_file(self, model: ModelFile) -> Path:
        """A Ray worker that lacks the driver's path fetches its own copy."""
        path = model.metadata.path
        if not path.exists():
            path = fetch_model(parse_reference(model.name))
        if compute_model_digest(path, ignore_progress) != model.sha256:
            raise ModelError(f"{path} on {self.host.name} does not have the SHA-256 {model.sha256}")
        return path
