"""The draft planner that measures the cost of rows and drafters from the passes that it runs."""

from collections.abc import Sequence

from localspec.decoding.planner.latency import BatchLatencyModel
from localspec.decoding.planner.padding import AdaptivePaddingPolicy, NoPaddingPolicy
from localspec.decoding.planner.planner import DraftPlanner, PlannedDraft
from localspec.decoding.planner.search import DrafterStats, TreeSearch
from localspec.decoding.protocols import DEFAULT_KNEE, Drafter, PaddableScorer, Path
from localspec.decoding.sampling import Logits
from localspec.decoding.state import DecodeState

WARM_UP_LENGTH = 16
"""How many of the first prompt's last tokens a model drafter is evaluated on."""

EXPLORATION_SHARE = 0.007
"""The fraction of time that may go to calling a drafter whose expected gain is negative."""

PROBE_INTERVAL = 64
"""After this many consecutive passes with, or without, draft tokens, the other kind runs once."""

THROUGHPUT_WINDOW = 30
"""The throughput is a moving average over about this many plain passes."""


class AdaptivePlanner(DraftPlanner):
    """Its drafts depend on timings and on earlier requests, so it suits only `exact` rules."""

    pins_nodes = False

    def __init__(
        self,
        target: PaddableScorer,
        drafters: Sequence[Drafter],
        max_chain_length: int | None = None,
        *,
        tuned: bool,
        knee: float = DEFAULT_KNEE,
    ) -> None:
        """`tuned` kernels are memory-bound up to about `knee` rows, and need no padding."""
        pads = not tuned and max_chain_length is None
        policy = AdaptivePaddingPolicy if pads else NoPaddingPolicy
        padding = policy(BatchLatencyModel(tuned=tuned, knee=knee), target.shape)
        super().__init__(target, drafters, padding, max_chain_length)
        self._streak = 0
        """Consecutive passes with draft tokens or, if negative, without."""

    def propose_draft(self, state: DecodeState) -> PlannedDraft:
        latency, uncached_count = self.padding.latency, self._target.unread(state.tokens)
        max_rows = 1 if self._streak >= PROBE_INTERVAL else latency.max_safe_rows
        search = self._run_search(state, max_rows, uncached_count)
        tree = search.select_draft_tree(min_size=1 if self._streak <= -PROBE_INTERVAL else 0)
        if max_rows == 1 or not state.max_draft:
            self.padding.record_plain_pass()
            return PlannedDraft(tree, 0, search, uncached_count)
        savings = (
            node.path_probability * latency.plain_seconds / search.costs.throughput
            for node in search.ranked_nodes
        )
        row_count = uncached_count + len(tree) - 1
        padded_size = self.padding.choose_padded_size(row_count, uncached_count, savings)
        return PlannedDraft(tree, padded_size, search, uncached_count)

    def record_outcome(
        self,
        state: DecodeState,
        draft: PlannedDraft,
        logits: Logits,
        accepted: Path,
        seconds: float,
    ) -> None:
        super().record_outcome(state, draft, logits, accepted, seconds)
        draft_token_count = len(draft.tree) - 1
        self._streak = max(self._streak, 0) + 1 if draft_token_count else min(self._streak, 0) - 1

        row_count = draft.uncached_count + draft_token_count
        smoothed_seconds = self.padding.record_pass(row_count, self._target.shape, seconds)
        plain_seconds = self.padding.latency.plain_seconds
        step_time = smoothed_seconds / plain_seconds  # in plain passes
        for call in draft.search.calls:
            step_time += (call_time := call.seconds / plain_seconds)
            ratio = call_time / call.stats.estimate_time(call.node_count + call.prefill_count)
            call.stats.cost *= min(max(ratio, 1 / 3), 3) ** 0.15
        weight = min(step_time / THROUGHPUT_WINDOW, 0.5)
        self.throughput += (len(accepted) / step_time - self.throughput) * weight
        for stats in self._model_drafters:
            stats.exploration_budget += EXPLORATION_SHARE * step_time

    def _prefill_drafter(self, state: DecodeState, stats: DrafterStats, search: TreeSearch) -> None:
        nodes, gain = search.estimate_expansion_gain(stats)
        total_gain = gain * state.remaining_count / self.throughput
        if nodes and total_gain > stats.estimate_time(state.prompt_length):
            if self._streak:
                search.expand_nodes(stats, nodes)
            else:
                self._warm_up_drafter(state, stats.drafter)

    def _warm_up_drafter(self, state: DecodeState, drafter: Drafter) -> None:
        """Prefill a new drafter, and measure its hit rate on the prompt's last tokens."""
        prompt = state.tokens
        start = max(len(prompt) - WARM_UP_LENGTH, (len(prompt) + 1) // 2)
        suffix = tuple(prompt[start:])
        paths = [suffix[:length] for length in range(len(suffix) + 1)]
        proposals = drafter.guess(prompt[:start], paths, state.propose_tokens)
        self.estimator.record_warm_up(drafter.name, proposals, suffix)
        state.drafter_positions[drafter.name] = len(prompt)

    def _should_explore(self, state: DecodeState, stats: DrafterStats, search: TreeSearch) -> bool:
        prefill_count = len(state.tokens) - state.drafter_positions.get(stats.drafter.name, 0)
        return stats.exploration_budget > stats.estimate_time(prefill_count)
