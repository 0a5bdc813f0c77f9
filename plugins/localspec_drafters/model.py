"""Drafts with a small model that shares the target's vocabulary."""

from collections.abc import Sequence

from localspec.plugin import DraftModel, Guess, Path, Propose


class ModelDrafter:
    """The draft model's KV cache persists between calls; one batch prefills the new tokens."""

    name = "model"

    def __init__(self, draft: DraftModel) -> None:
        self.cost = draft.cost
        self.capacity = draft.scorer.capacity
        self._scorer = draft.scorer

    def guess(
        self, tokens: Sequence[int], paths: Sequence[Path], propose: Propose
    ) -> Sequence[Sequence[Guess]]:
        # The draft tokens refer to these logits, and the next pass overwrites the scorer's buffer.
        logits = self._scorer.score(tokens, paths).copy()
        return [propose(row, [*tokens, *path]) for row, path in zip(logits, paths, strict=True)]
