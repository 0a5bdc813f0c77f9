"""The state of a request's grammar at any node of a draft tree."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from localspec.config.sampling import MAX_DRAFT
from localspec.decoding.prefix import shared_prefix

type Mask = NDArray[np.bool_]

MASK_CACHE_SIZE = 64
"""A draft model and the target both need the mask of a node, in the same step."""


class Matcher(Protocol):
    """A grammar's parser, at some position in the output. It never receives a stop token."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def rewind(self, count: int) -> None: ...

    def allowed(self) -> Mask:
        """The token mask. It includes the stop tokens once the output matches the grammar."""

    def permits(self, token: int) -> bool:
        """Whether `advance` would take `token`. It is cheaper than `allowed`."""

    def forced(self) -> int | None:
        """The next token if only one is allowed, or a stop token if only those are."""


@runtime_checkable
class MaskRefiner(Protocol):
    """An optional method of a matcher, called if the mask excludes the most probable token."""

    def refine_mask(self, mask: Mask, preferred_token: int, recent_tokens: Sequence[int]) -> Mask:
        """The part of `mask` that comes closest to `preferred_token`, after `recent_tokens`."""


class GrammarState:
    """Moves one matcher between the nodes of one request's draft trees.

    Each `tokens` argument is the prompt, the output so far and a path. So successive ones differ
    only in their last MAX_DRAFT tokens.
    """

    def __init__(self, matcher: Matcher, prompt_length: int) -> None:
        self._matcher = matcher
        self._refiner = matcher if isinstance(matcher, MaskRefiner) else None
        self._prompt_length = prompt_length
        self._matched_tokens: list[int] = []
        self._masks: dict[tuple[int, ...], Mask] = {}

    def seek_matcher(self, tokens: Sequence[int]) -> Matcher:
        """The matcher, positioned at the end of `tokens`."""
        output_length = len(tokens) - self._prompt_length
        stable_length = max(min(len(self._matched_tokens), output_length) - MAX_DRAFT, 0)
        old_suffix = self._matched_tokens[stable_length:]
        new_suffix = tokens[self._prompt_length + stable_length :]
        shared_length = shared_prefix(old_suffix, new_suffix)
        self._matcher.rewind(len(old_suffix) - shared_length)
        self._matcher.advance(new_suffix[shared_length:])
        self._matched_tokens[stable_length:] = new_suffix
        return self._matcher

    def get_mask(self, tokens: Sequence[int]) -> Mask | None:
        """The tokens that the grammar allows after `tokens`, or None inside the prompt."""
        if len(tokens) < self._prompt_length:
            return None
        if (key := (len(tokens), *tokens[-MAX_DRAFT:])) not in self._masks:
            if len(self._masks) == MASK_CACHE_SIZE:
                del self._masks[next(iter(self._masks))]
            self._masks[key] = self.seek_matcher(tokens).allowed()
        return self._masks[key]

    def compute_mask(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> Mask | None:
        """The tokens that a model with these `logits` may sample after `tokens`."""
        mask = self.get_mask(tokens)
        if mask is None or not self._refiner or mask[top_token := int(logits.argmax())]:
            return mask
        recent_tokens = tokens[max(len(tokens) - MAX_DRAFT, self._prompt_length) :]
        return self._refiner.refine_mask(mask, top_token, recent_tokens)
