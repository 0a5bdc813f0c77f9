"""Lists and downloads the files of a repository on the Hugging Face hub."""

import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

from tqdm import tqdm

from localspec.errors import ModelError
from localspec.store.tags import list_models
from localspec.system.progress import Progress

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the client reads this at import time

import huggingface_hub
from huggingface_hub import constants, errors

LISTING_TIMEOUT = 30
MAX_TIMEOUT = 86_400
"""Seconds. Guides to hub proxies set HF_HUB_ETAG_TIMEOUT=1500000000, but the client fails on any
timeout whose milliseconds overflow a C int."""

constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT)

_CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config)\.json"
    r"|chat_template\.jinja|model(-\d+-of-\d+)?\.safetensors"
)


class Repository:
    """A repository, pinned to one commit so that its files are consistent."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._translate_errors():
            info = huggingface_hub.model_info(name, timeout=LISTING_TIMEOUT)
        self._commit = info.sha
        self._files = sorted(file.rfilename for file in info.siblings or ())
        self.models = list_models(self._files)

    def has_split_file(self, quant: str) -> bool:
        """Whether `quant` is a file that was split into raw parts, which are not GGUF shards."""
        part_pattern = re.compile(rf"{re.escape(quant)}\.gguf[.-](part|split)", re.IGNORECASE)
        return any(map(part_pattern.search, self._files))

    def list_checkpoint_files(self) -> list[str]:
        """The files of a safetensors checkpoint, weights last. Empty if it has no weights."""
        files = [file for file in self._files if _CHECKPOINT_FILE.fullmatch(file)]
        files.sort(key=lambda file: file.endswith(".safetensors"))
        return files if files and files[-1].endswith(".safetensors") else []

    def download_files(
        self, files: Sequence[str], output_directory: Path, progress: Progress
    ) -> list[Path]:
        """Return the local paths of `files`. Those that an earlier call completed are reused."""
        for partial_file in output_directory.rglob("*.incomplete"):
            partial_file.unlink()
        for file in files:
            with self._translate_errors(), warnings.catch_warnings():
                # By default the client only warns, and then fills the disk.
                warnings.filterwarnings("error", "Not enough free disk space")
                huggingface_hub.hf_hub_download(
                    self.name,
                    file,
                    revision=self._commit,
                    local_dir=output_directory,
                    tqdm_class=_build_tqdm_class(f"Downloading {self.name}/{file}", progress),
                )
        return [output_directory / file for file in files]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        url = f"https://huggingface.co/{self.name}"
        try:
            yield
        except errors.GatedRepoError as error:
            message = f"{self.name} is gated: request access at {url}, then set HF_TOKEN"
            raise ModelError(message) from error
        except errors.RepositoryNotFoundError as error:
            message = f"the hub has no repository {self.name}; if it is private, set HF_TOKEN"
            raise ModelError(message) from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            hint = f"; check your access at {url} and HF_TOKEN" if status in (401, 403) else ""
            raise ModelError(f"the hub returned HTTP {status} for {self.name}{hint}") from error
        except Exception as error:  # the client does not wrap its transports' errors
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ModelError(f"can't download {self.name}: {cause}") from error


def _build_tqdm_class(task: str, progress: Progress) -> Any:
    """A tqdm subclass that calls `progress`, because the hub client reports only through tqdm."""

    class ProgressAdapter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*arguments, **options)

        @override
        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress(task, self.n / self.total if self.total else 0.0)

    return ProgressAdapter
