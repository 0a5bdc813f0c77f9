"""One step of speculative decoding (Leviathan et al., arXiv 2211.17192), over a draft tree.

Prefill and plain decoding are the same step, with a tree that is only a root.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from localspec.decoding.logprobs import TokenLogprobs
from localspec.decoding.protocols import Fork, PaddableScorer, Path
from localspec.decoding.sampling import Logits
from localspec.decoding.state import DecodeState
from localspec.decoding.tokens import Token


@dataclass(frozen=True)
class Draft:
    tree: Mapping[Path, Fork]
    """The nodes that the target verifies. A parent precedes its children."""
    padded_size: int
    """The batch size to pad the forward pass to, or 0."""


@dataclass(frozen=True)
class StepOutput:
    tokens: list[Token]
    draft_token_count: int
    draft_depth: int
    draft_seconds: float


class Planner[DraftType: Draft](Protocol):
    def prefill_drafters(self, state: DecodeState) -> None: ...

    def propose_draft(self, state: DecodeState) -> DraftType: ...

    def record_outcome(
        self, state: DecodeState, draft: DraftType, logits: Logits, accepted: Path, seconds: float
    ) -> None: ...


def run_prefill_step[DraftType: Draft](
    target: PaddableScorer, planner: Planner[DraftType], state: DecodeState
) -> StepOutput:
    """Run the prompt through the draft models and the target, and sample the first token."""
    planner.prefill_drafters(state)
    logits = target.score(state.tokens, [()])
    return StepOutput(accept_tokens(state, {(): Fork()}, logits), 0, 0, 0.0)


def run_speculative_step[DraftType: Draft](
    target: PaddableScorer, planner: Planner[DraftType], state: DecodeState
) -> StepOutput:
    """Extend `state` by the accepted draft tokens and one more, in one forward pass."""
    draft_start = perf_counter()
    draft = planner.propose_draft(state)
    forward_start = perf_counter()
    logits = target.score(state.tokens, list(draft.tree), draft.padded_size)
    forward_seconds = perf_counter() - forward_start
    tokens = accept_tokens(state, draft.tree, logits)

    accepted = tuple(token.id for token in tokens)
    planner.record_outcome(state, draft, logits, accepted, forward_seconds)
    draft_depth = max(map(len, draft.tree))
    return StepOutput(tokens, len(draft.tree) - 1, draft_depth, forward_start - draft_start)


def accept_tokens(state: DecodeState, tree: Mapping[Path, Fork], logits: Logits) -> list[Token]:
    """Append tokens to `state` from the root of `tree` down, until one is not a draft token.

    `logits` has the target's row for each node of `tree`.
    """
    logits_by_path = dict(zip(tree, logits, strict=True))
    is_lossy = state.rule.keeps == "neither"
    path: Path = ()
    tokens: list[Token] = []
    while path in tree and not state.is_finished:
        fork, row = tree[path], state.sampler.create_row(logits_by_path[path], state.tokens)
        # A lossy rule must not overrule a stop token, or the answer would run past its end.
        must_stop = is_lossy and row.pick in state.stop_tokens
        token = row.pick if must_stop else state.rule.decide(row, fork)
        sampled_token = row.pick if is_lossy else token

        drafters = frozenset(tree[*path, guess.token].drafter for guess in fork.guesses)
        logprobs = None
        if state.top_logprob_count is not None:
            logprobs = TokenLogprobs.from_row(row, token, sampled_token, state.top_logprob_count)
        path += (token,)
        drafter = tree[path].drafter if path in tree else None
        tokens.append(Token(token, drafter, token != sampled_token, drafters, logprobs))
        state.tokens.append(token)
    return tokens
