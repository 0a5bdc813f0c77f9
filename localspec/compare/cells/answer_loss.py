"""Scores each token of the generated answers under the reference model."""

from dataclasses import dataclass
from typing import override

from localspec.compare.cells.executor import PREFILL_COST_RATIO, Cell, CellExecutor
from localspec.compare.divergence import log_softmax
from localspec.compare.grading import find_first_divergence
from localspec.evaluation.model_set import ModelFile

Tokens = tuple[int, ...]
Losses = list[list[float]]


@dataclass(frozen=True, eq=False)
class AnswerLossCell(Cell[Losses]):
    """Its outcome is each answer's negative logprobs, at temperature 1."""

    reference: ModelFile
    answers: tuple[tuple[Tokens, Tokens], ...]
    """(prompt, answer) pairs. They are sorted, so that consecutive ones share a prefix."""
    outcome_type = Losses

    @property
    @override
    def title(self) -> str:
        return f"{self.reference.label} judges the answers"

    @property
    @override
    def estimated_work(self) -> float:
        tokens = sum(len(answer) for _, answer in self.answers)
        return PREFILL_COST_RATIO * tokens * self.reference.metadata.size

    @override
    def run_measurement(self, executor: CellExecutor) -> Losses:
        losses: Losses = []
        previous: tuple[Tokens, Tokens] = (), ()
        max_length = max(len(prompt + answer) for prompt, answer in self.answers)
        with executor.load_runner(self.reference, max_length) as reference:
            for prompt, answer in self.answers:
                shared_length = (
                    find_first_divergence(answer, previous[1]) or 0 if prompt == previous[0] else 0
                )
                batches = reference.compute_logits(
                    (prompt + answer)[:-1], len(prompt) + shared_length - 1
                )
                rows = (log_softmax(row) for batch in batches for row in batch)
                # A token outside the reference's vocabulary gets the lowest logprob.
                new_logprobs = (
                    row[token] if token < len(row) else row.min()
                    for row, token in zip(rows, answer[shared_length:], strict=True)
                )
                shared_losses = losses[-1][:shared_length] if shared_length else []
                losses.append(shared_losses + [round(-float(value), 5) for value in new_logprobs])
                previous = prompt, answer
                executor.report_progress(len(losses) / len(self.answers))
        return losses
