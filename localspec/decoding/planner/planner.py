"""The draft planner: it prices rows and drafters, and runs each step's tree search.

Time is priced at the current throughput. A step that maximizes its expected tokens minus that
price also maximizes the throughput.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from localspec.decoding.planner.calibration import AcceptanceEstimator
from localspec.decoding.planner.latency import BatchLatencyModel, LatencyTable
from localspec.decoding.planner.padding import NoPaddingPolicy
from localspec.decoding.planner.search import DrafterStats, StepCosts, TreeSearch
from localspec.decoding.planner.tree import Node
from localspec.decoding.protocols import MAX_ROWS, Drafter, Learner, PaddableScorer, Path
from localspec.decoding.sampling import Logits
from localspec.decoding.state import DecodeState
from localspec.decoding.step import Draft

MIN_PATH_PROBABILITY = 0.02
"""The search ends at nodes less probable than this, or than half the price of a row."""

INITIAL_THROUGHPUT = 1.5
"""The initial estimate, in tokens per plain pass."""

MAX_FIXED_COST = 0.1
"""The highest cost that the deterministic planner assumes for a drafter, in plain passes."""


@dataclass(frozen=True)
class PlannedDraft(Draft):
    search: TreeSearch
    uncached_count: int
    """The tokens that precede the draft tokens in the batch, the root included."""


class DraftPlanner(ABC):
    """Holds the estimates for one target and its drafters, and no request's state."""

    pins_nodes: bool

    def __init__(
        self,
        target: PaddableScorer,
        drafters: Sequence[Drafter],
        padding: NoPaddingPolicy,
        max_chain_length: int | None,
    ) -> None:
        """With `max_chain_length`, drafts have no branches and at most that many tokens."""
        self.padding = padding
        self.throughput = INITIAL_THROUGHPUT
        self._target = target
        self._max_chain_length = max_chain_length
        self._model_free_drafters = [drafter for drafter in drafters if not drafter.cost]
        self._model_drafters = [DrafterStats(d, d.cost) for d in drafters if d.cost]
        self._learners = [drafter for drafter in drafters if isinstance(drafter, Learner)]
        self.estimator = AcceptanceEstimator(
            [drafter.name for drafter in self._model_free_drafters],
            [stats.drafter.name for stats in self._model_drafters],
        )

    def prefill_drafters(self, state: DecodeState) -> None:
        for stats in self._model_drafters:
            search = self._start_search(state, state.remaining_count - 2, MAX_ROWS, 1)
            self._prefill_drafter(state, stats, search)

    @abstractmethod
    def propose_draft(self, state: DecodeState) -> PlannedDraft: ...

    def record_outcome(
        self,
        state: DecodeState,
        draft: PlannedDraft,
        logits: Logits,
        accepted: Path,
        seconds: float,
    ) -> None:
        """Update the estimates from a step whose forward pass took `seconds`."""
        search = draft.search
        # Draft tokens that were left out of the batch are evaluated too, at no cost.
        for node, token in zip(search.root.follow_path(accepted), accepted, strict=False):
            if not node.is_forced:
                self.estimator.record_outcome(node.proposals, token)
        # Scanning the logits doesn't repay its time when a draft model supplies the tokens.
        if state.max_draft and not search.calls:
            for learner in self._learners:
                learner.learn_from(search.tokens, list(draft.tree), logits)

    @abstractmethod
    def _prefill_drafter(self, state: DecodeState, stats: DrafterStats, search: TreeSearch) -> None:
        """Run the prompt through a model drafter, if that is worthwhile."""

    @abstractmethod
    def _should_explore(self, state: DecodeState, stats: DrafterStats, search: TreeSearch) -> bool:
        """Whether to call a model drafter that has not run yet or has no expected gain."""

    def _run_search(self, state: DecodeState, max_rows: int, uncached_count: int) -> TreeSearch:
        search = self._start_search(state, state.remaining_count - 1, max_rows, uncached_count)
        while self._expand_once(state, search):
            pass
        return search

    def _expand_once(self, state: DecodeState, search: TreeSearch) -> bool:
        """Call the first model drafter that has nodes to expand. False if none has."""
        for stats in self._model_drafters:
            if nodes := self._select_nodes(state, stats, search):
                search.expand_nodes(stats, nodes)
                return True
        return False

    def _select_nodes(
        self, state: DecodeState, stats: DrafterStats, search: TreeSearch
    ) -> list[Node]:
        nodes, gain = search.estimate_expansion_gain(stats)
        if stats.drafter.name in state.drafter_positions and gain > 0:
            return nodes
        can_expand_root = search.can_expand(stats, search.root) and search.count_free_nodes(stats)
        if can_expand_root and self._should_explore(state, stats, search):
            stats.exploration_budget = 0.0
            return [search.root]
        return []

    def _start_search(
        self, state: DecodeState, max_depth: int, max_rows: int, uncached_count: int
    ) -> TreeSearch:
        max_size = min(max_rows, MAX_ROWS) - 1
        max_size = min(max_size, state.max_draft, self._target.capacity - len(state.tokens))
        if self._max_chain_length is not None:
            max_size = min(max_size, self._max_chain_length)
        # Plain decoding is always possible, so the price of time is at least its throughput.
        throughput = max(self.throughput, 1)
        latency = self.padding.latency
        price = throughput / latency.plain_seconds
        prices = _slice_table(self.padding.estimate_seconds() * price, uncached_count, max_size + 1)
        steady_prices = _slice_table(latency.steady_seconds * price, uncached_count, max_size + 1)
        thresholds = (
            max((higher - lower) / 2, MIN_PATH_PROBABILITY)
            for lower, higher in pairwise(steady_prices[1:])
        )
        costs = StepCosts(
            max_depth=min(max_depth, max_size),
            throughput=throughput,
            batch_prices=prices,
            # The best draft token is ranked however improbable, because a probe needs one.
            min_probabilities=[0, *thresholds][:max_size],
            pins_nodes=self.pins_nodes,
            allows_branches=self._max_chain_length is None,
        )
        return TreeSearch(state, costs, self._model_free_drafters, self.estimator)


class DeterministicPlanner(DraftPlanner):
    """Has fixed costs and measures nothing, so a new instance always proposes the same drafts.

    Every acceptance rule whose output depends on the draft needs that for a seed to repeat.
    """

    pins_nodes = True

    def __init__(
        self,
        target: PaddableScorer,
        drafters: Sequence[Drafter],
        max_chain_length: int | None = None,
    ) -> None:
        padding = NoPaddingPolicy(BatchLatencyModel(tuned=True), target.shape)
        super().__init__(target, drafters, padding, max_chain_length)
        for stats in self._model_drafters:
            stats.cost = min(stats.cost, MAX_FIXED_COST)

    def propose_draft(self, state: DecodeState) -> PlannedDraft:
        uncached_count = self._target.unread(state.tokens)
        search = self._run_search(state, MAX_ROWS, uncached_count)
        return PlannedDraft(search.select_draft_tree(), 0, search, uncached_count)

    def _prefill_drafter(self, state: DecodeState, stats: DrafterStats, search: TreeSearch) -> None:
        if nodes := search.estimate_expansion_gain(stats)[0]:
            search.expand_nodes(stats, nodes)

    def _should_explore(self, state: DecodeState, stats: DrafterStats, search: TreeSearch) -> bool:
        return search.root.child_probability < 0.5


def _slice_table(table: LatencyTable, first_size: int, count: int) -> list[float]:
    """The entries for `count` batch sizes from `first_size`, extrapolated in proportion."""
    entries: list[float] = table[first_size - 1 : first_size - 1 + count].tolist()
    larger_sizes = range(first_size + len(entries), first_size + count)
    return entries + [table[-1] * size / MAX_ROWS for size in larger_sizes]
