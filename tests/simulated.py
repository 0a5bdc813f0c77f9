"""Models with known distributions and latencies, to test decoding without llama.cpp."""

import numpy as np

from localspec import Sampling
from localspec.decoding.planner.adaptive import AdaptivePlanner
from localspec.decoding.planner.planner import DeterministicPlanner
from localspec.decoding.protocols import BatchShape, Fork
from localspec.decoding.sampling import Sampler
from localspec.decoding.state import DecodeState
from localspec.decoding.step import Draft, run_prefill_step, run_speculative_step
from localspec.plugin import DraftModel, find_drafters, find_rule

UNTRUNCATED = {"temp": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class MarkovModel:
    """A Scorer whose logits are a table indexed by the last few tokens."""

    capacity = 10**6

    def __init__(self, logits, clock=None, get_latency=None):
        self.logits = np.asarray(logits, np.float32)
        self.clock = clock
        self.get_latency = get_latency
        self.shape = BatchShape(0, 0, 0)
        self.batch_sizes = []
        self.tree_sizes = []

    def unread(self, tokens):
        return 1

    def score(self, tokens, paths, padded_size=0):
        previous_shape = self.shape
        leaf_count = len(set(paths) - {path[:-1] for path in paths if path})
        self.shape = BatchShape(len(paths), len(paths), leaf_count)
        if padded_size > len(paths):
            self.shape = BatchShape(padded_size, padded_size, padded_size + 1)
        self.batch_sizes.append(self.shape.row_count)
        self.tree_sizes.append(len(paths))
        if self.clock:
            self.clock.now += self.get_latency(self.shape.row_count, self.shape != previous_shape)
        order = self.logits.ndim - 1
        return np.stack([self.logits[(*tokens[-order:], *path)[-order:]] for path in paths])


class ChainPlanner:
    """Always drafts a chain of `length` tokens, as in Leviathan et al."""

    def __init__(self, draft_model, length):
        self.draft_model = draft_model
        self.length = length

    def prefill_drafters(self, state):
        pass

    def propose_draft(self, state):
        tree, path = {}, ()
        for _ in range(min(state.remaining_count - 1, self.length)):
            (logits,) = self.draft_model.score(state.tokens, [path])
            draft_token = state.propose_tokens(logits, [*state.tokens, *path])[0]
            tree[path] = Fork("model" if path else None, [draft_token])
            path += (draft_token.token,)
        return Draft(tree | {path: Fork("model" if path else None)}, 0)

    def record_outcome(self, state, draft, logits, accepted, seconds):
        pass


def create_deterministic_planner(target, draft):
    return DeterministicPlanner(target, find_drafters(draft and DraftModel(draft, 0.05)))


def create_adaptive_planner(target, draft, *, cost=0.08, tuned=False):
    return AdaptivePlanner(target, find_drafters(DraftModel(draft, cost)), tuned=tuned)


def run_steps(
    target,
    planner,
    max_tokens,
    accept="exact",
    prompt=(0, 0, 0),
    stop_tokens=(),
    max_draft=31,
    **sampling,
):
    sampler = Sampler(Sampling(**UNTRUNCATED | sampling))
    state = DecodeState(
        list(prompt), max_tokens, sampler, find_rule(accept), stop_tokens, max_draft
    )
    steps = []
    while not state.is_finished:
        run_step = run_prefill_step if state.needs_prefill else run_speculative_step
        steps.append(run_step(target, planner, state))
    return steps


def get_token_ids(steps):
    return [token.id for step in steps for token in step.tokens]
