"""Scores a quant against the reference on a group of text chunks."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import override

from localspec.compare.cells.executor import PREFILL_COST_RATIO, Cell, CellExecutor
from localspec.compare.cells.reference_logits import Chunk, ReferenceLogits
from localspec.compare.divergence import CHUNK_SIZE, FIRST_SCORED_INDEX, ChunkScores, score_chunk
from localspec.evaluation.model_set import ModelFile


@dataclass(frozen=True)
class TextScores:
    kernels: str
    chunks: list[ChunkScores]


@dataclass(frozen=True, eq=False)
class TextCell(Cell[TextScores]):
    model: ModelFile
    reference: ModelFile
    chunks: tuple[Chunk, ...]
    start: int = field(repr=False)
    """The index of `chunks[0]` in the text."""
    outcome_type = TextScores

    @property
    @override
    def title(self) -> str:
        return f"{self.model.label} reads the text"

    @property
    @override
    def estimated_work(self) -> float:
        return PREFILL_COST_RATIO * CHUNK_SIZE * len(self.chunks) * self.model.metadata.size

    @override
    def run_measurement(self, executor: CellExecutor) -> TextScores:
        def compute_reference_logits(cleanup: ExitStack) -> tuple[str, ReferenceLogits]:
            with executor.load_runner(self.reference, CHUNK_SIZE) as reference:
                reference_logits = ReferenceLogits(reference, self.chunks, cleanup, report_chunks)
                return reference.kernels, reference_logits

        def report_chunks(chunk_count: int) -> None:
            executor.report_progress(chunk_count / len(self.chunks))

        kernels, reference_logits = executor.get_shared_resource(
            (self.reference.sha256, self.chunks), compute_reference_logits
        )
        if self.model.sha256 == self.reference.sha256:
            return TextScores(kernels, reference_logits.scores)
        scores = []
        with executor.load_runner(self.model, CHUNK_SIZE) as model:
            for index, chunk in enumerate(self.chunks):
                scores.append(
                    score_chunk(
                        model.compute_logits(chunk[:-1], FIRST_SCORED_INDEX),
                        reference_logits.load_logits(index),
                        chunk,
                    )
                )
                report_chunks(len(scores))
            return TextScores(model.kernels, scores)
