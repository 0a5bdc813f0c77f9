"""Which models to load, and on what hardware."""

import os
from dataclasses import dataclass
from typing import Literal

from localspec.errors import UsageError

DEFAULT_MODEL = "smollm2-1.7b:Q8_0"
MAX_CONTEXT = 2**24


@dataclass(frozen=True)
class Setup:
    """The engine's configuration. `model` is the target."""

    model: str | os.PathLike[str] = DEFAULT_MODEL
    draft: str | os.PathLike[str] | None = None
    """The draft model. None selects the catalog's draft for `model`, and "none" loads none."""
    context: int | None = None
    """The context length in tokens: llama.cpp's `n_ctx`."""
    threads: int | None = None
    gpu_layers: int | None = None
    """llama.cpp's `n_gpu_layers`. None or -1 offloads every layer, if the build has a GPU."""
    draft_gpu_layers: int | None = None
    kernels: Literal["auto", "ggml"] = "auto"
    keep_weights: bool = True
    """Whether kernels may cache their packed weights on disk, which speeds up the next load."""

    def __post_init__(self) -> None:
        if self.context is not None and not 2 <= self.context <= MAX_CONTEXT:
            raise UsageError(f"-c must be between 2 and {MAX_CONTEXT:,}, not {self.context}")
        if self.threads is not None and not 1 <= self.threads <= 512:
            raise UsageError(f"-t must be between 1 and 512, not {self.threads}")
        if self.kernels not in ("auto", "ggml"):
            raise UsageError(f"--kernels must be auto or ggml, not {self.kernels!r}")

    @property
    def gpu_layer_counts(self) -> tuple[int, int]:
        """The target's and the draft model's layers on the GPU, where -1 is all."""
        target_count = -1 if self.gpu_layers is None else self.gpu_layers
        if self.draft_gpu_layers is not None:
            return target_count, self.draft_gpu_layers
        return target_count, -1 if target_count else 0
