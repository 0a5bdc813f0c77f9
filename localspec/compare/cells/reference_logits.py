"""Caches the reference's logits for a group of chunks, while each quant is scored.

Logits take 50 to 260 MB per chunk, and the final hidden states 1 to 8 MB. So the hidden states are
stored, and the output layer reconstructs the logits. If the reconstruction is inaccurate, the
logits are stored in a scratch file.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from localspec.compare.divergence import CHUNK_SIZE, FIRST_SCORED_INDEX, ChunkScores, score_chunk
from localspec.decoding.sampling import Logits
from localspec.engine.model_runner import ModelRunner
from localspec.errors import LocalspecError
from localspec.runtime.output_layer import OutputLayer
from localspec.system.hardware import format_gib
from localspec.system.paths import get_home_directory

MAX_RECONSTRUCTION_KLD = 2e-5
"""The maximum mean KLD of reconstructed logits from computed ones: 1% of Q8_0's KLD."""

MAX_IN_MEMORY_BYTES = 2**28
"""Scratch data up to this size stays in memory."""

SCORED_POSITION_COUNT = CHUNK_SIZE - 1 - FIRST_SCORED_INDEX

SLICE_SIZE = 64
"""Logits are reconstructed for this many positions at a time."""

Chunk = tuple[int, ...]


class ReferenceLogits:
    def __init__(
        self,
        reference: ModelRunner,
        chunks: Sequence[Chunk],
        cleanup: ExitStack,
        on_chunk: Callable[[int], None],
    ) -> None:
        self._output_layer = OutputLayer.from_metadata(
            reference.model.metadata, reference.model.max_threads
        )
        # The file is unlinked, so it is freed even if the process is killed.
        scratch = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES, dir=str(get_home_directory()))  # noqa: SIM115
        self._scratch = cleanup.enter_context(scratch)
        self.scores: list[ChunkScores] = []
        """The scores of the reference against itself."""
        logits = np.empty((SCORED_POSITION_COUNT, reference.model.vocabulary.size), np.float32)
        for index, chunk in enumerate(chunks):
            states = _compute_hidden_states(reference, chunk, logits)
            if index == 0:
                self._output_layer = (
                    self._output_layer if self._can_reconstruct(logits, states, chunk) else None
                )
                self._chunk_bytes = (states if self._output_layer else logits).nbytes
                _require_space(len(chunks) * self._chunk_bytes)
            self._scratch.write((states if self._output_layer else logits).data)
            self.scores.append(score_chunk([logits], [logits], chunk))
            on_chunk(index + 1)

    def load_logits(self, index: int) -> Iterator[Logits]:
        """The logits of the chunk at `index`, in slices of SLICE_SIZE positions."""
        self._scratch.seek(index * self._chunk_bytes)
        for start in range(0, SCORED_POSITION_COUNT, SLICE_SIZE):
            count = min(SLICE_SIZE, SCORED_POSITION_COUNT - start)
            data = self._scratch.read(count * self._chunk_bytes // SCORED_POSITION_COUNT)
            rows = np.frombuffer(data, np.float32).reshape(count, -1)
            yield self._output_layer(rows) if self._output_layer else rows

    def _can_reconstruct(self, logits: Logits, states: Logits, chunk: Chunk) -> bool:
        if (
            not self._output_layer
            or self._output_layer.count_outputs(states.shape[1]) != logits.shape[1]
        ):
            return False
        reconstructed = map(
            self._output_layer,
            np.split(states, range(SLICE_SIZE, SCORED_POSITION_COUNT, SLICE_SIZE)),
        )
        return bool(
            np.mean(score_chunk(reconstructed, [logits], chunk).kld) < MAX_RECONSTRUCTION_KLD
        )


def _compute_hidden_states(reference: ModelRunner, chunk: Chunk, logits: Logits) -> Logits:
    """Write the logits of `chunk` into `logits`, and return the final hidden states."""
    states: list[Logits] = []
    for batch, inputs in reference.compute_logits_and_states(chunk[:-1], FIRST_SCORED_INDEX):
        logits[sum(map(len, states)) :][: len(batch)] = batch
        states.append(inputs.copy())
    return np.concatenate(states)


def _require_space(size: int) -> None:
    if size > max(free := shutil.disk_usage(get_home_directory()).free, MAX_IN_MEMORY_BYTES):
        raise LocalspecError(
            f"the reference's logits need {format_gib(size)} of scratch space "
            f"in {get_home_directory()}, but {format_gib(free)} is free"
        )
