"""Grows one step's draft tree, given the costs of rows and of drafters.

Time is priced in tokens, and the search maximizes the expected tokens minus that price. A node
gains its path probability and costs a row. A model drafter expands the best nodes, all in one
batch, for as long as its expected gain exceeds the price of the call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter

from localspec.decoding.planner.calibration import AcceptanceEstimator
from localspec.decoding.planner.tree import Node
from localspec.decoding.protocols import MAX_ROWS, Drafter, Fork, Guess, Path
from localspec.decoding.state import DecodeState

DRAFT_ROW_COST = 0.05
"""The fraction that each further row adds to a draft model's forward pass."""

FOLLOW_ON_GAIN = 0.7
"""A draft token can be expanded further, which adds this times the hit rate, minus the cost."""

GRAMMAR_DRAFTER = "grammar"


@dataclass(eq=False)
class DrafterStats:
    """The estimates for one model drafter. Times are in plain passes of the target."""

    drafter: Drafter
    cost: float
    exploration_budget: float = 0.0
    """Time accumulated for calling it although its expected gain is negative."""

    def estimate_time(self, row_count: int) -> float:
        return self.cost * (1 + DRAFT_ROW_COST * (row_count - 1))


@dataclass(frozen=True)
class DrafterCall:
    """One forward pass of a model drafter."""

    stats: DrafterStats
    node_count: int
    prefill_count: int
    """The tokens that its KV cache lacked."""
    seconds: float


@dataclass(frozen=True)
class StepCosts:
    """The limits and prices of one step's draft."""

    max_depth: int
    throughput: float
    """The price of a plain pass's time, in tokens."""
    batch_prices: Sequence[float]
    """The price of the target's pass, indexed by the number of draft tokens."""
    min_probabilities: Sequence[float]
    """The path probability below which the search ends, by the node's rank."""
    pins_nodes: bool
    """Whether a node that a model drafter has expanded must be in the batch."""
    allows_branches: bool


class TreeSearch:
    def __init__(
        self,
        state: DecodeState,
        costs: StepCosts,
        model_free_drafters: Sequence[Drafter],
        estimator: AcceptanceEstimator,
    ) -> None:
        self.tokens = list(state.tokens)
        self.costs = costs
        self.root = Node()
        self.calls: list[DrafterCall] = []
        self._state = state
        self._grammar = state.sampler.grammar
        self._model_free_drafters = model_free_drafters
        self._estimator = estimator
        self.ranked_nodes = self._rank_nodes()
        """The best nodes below the root. A parent precedes its children."""

    def expand_nodes(self, stats: DrafterStats, nodes: Sequence[Node]) -> None:
        """Call a model drafter on `nodes`, in one batch."""
        start, drafter, positions = perf_counter(), stats.drafter, self._state.drafter_positions
        paths = [node.path for node in nodes]
        proposals = drafter.guess(self.tokens, paths, self._state.propose_tokens)
        for node, guesses in zip(nodes, proposals, strict=True):
            node.proposals[drafter.name] = () if node.is_forced else guesses
            self._update_children(node)
            node.is_pinned = self.costs.pins_nodes
        self.ranked_nodes = self._rank_nodes()
        prefill_count = max(len(self.tokens) - positions.get(drafter.name, 0) - 1, 0)
        self.calls.append(DrafterCall(stats, len(nodes), prefill_count, perf_counter() - start))
        positions[drafter.name] = len(self.tokens)

    def can_expand(self, stats: DrafterStats, node: Node) -> bool:
        return stats.drafter.name not in node.proposals and len(node.path) < self.costs.max_depth

    def count_free_nodes(self, stats: DrafterStats) -> int:
        """How many more nodes fit in the drafter's KV cache in this step."""
        used_count = sum(call.node_count for call in self.calls if call.stats is stats)
        return max(min(MAX_ROWS, stats.drafter.capacity - len(self.tokens)) - used_count, 0)

    def estimate_expansion_gain(self, stats: DrafterStats) -> tuple[list[Node], float]:
        """The nodes that a model drafter should expand, and the net gain of that in tokens."""
        nodes = [node for node in (self.root, *self.ranked_nodes) if self.can_expand(stats, node)]
        nodes = nodes[: self.count_free_nodes(stats)]
        current = {node.path: node.path_probability for node in self.ranked_nodes}
        predicted = dict(current)
        hit_rates = self._estimator.estimate_hit_rates(stats.drafter.name)
        for node in nodes:
            # The drafter's tokens would replace the present children, and be accepted more often.
            children = sorted(node.children.values(), key=lambda c: -c.acceptance_probability)
            miss_probability = node.path_probability * (1 - node.child_probability)
            for rank, hit_rate in enumerate(hit_rates):
                path = children[rank].path if rank < len(children) else (*node.path, ~rank)
                predicted[path] = predicted.get(path, 0) + miss_probability * hit_rate
        probabilities = sorted(predicted.values(), reverse=True)
        size, net_gain = self._choose_tree_size(probabilities)
        nodes = [n for n in nodes if size and n.path_probability >= probabilities[size - 1]]
        gain = net_gain - self._choose_tree_size(list(current.values()))[1]
        gain *= 1 + max(FOLLOW_ON_GAIN * sum(hit_rates) - stats.cost, 0)
        return nodes, gain - self.costs.throughput * stats.estimate_time(len(nodes))

    def select_draft_tree(self, min_size: int = 0) -> dict[Path, Fork]:
        """The tree for the target to verify, with `min_size` draft tokens if there are so many."""
        size, _ = self._choose_tree_size([node.path_probability for node in self.ranked_nodes])
        pinned_count = sum(node.is_pinned for node in self.ranked_nodes)
        return self.root.export_forks(set(self.ranked_nodes[: max(size, pinned_count, min_size)]))

    def _rank_nodes(self) -> list[Node]:
        """Traverse the nodes that could be in the batch, and call the model-free drafters there."""
        nodes: list[Node] = []
        traversal = self.root.traverse_best_first(allow_branches=self.costs.allows_branches)
        for node, minimum in zip(traversal, (0.0, *self.costs.min_probabilities), strict=False):
            if node.path_probability < minimum and not node.is_pinned:
                break
            nodes.append(node)
            if not node.proposals and len(node.path) < self.costs.max_depth:
                self._expand_without_model(node)
        return nodes[1:]

    def _expand_without_model(self, node: Node) -> None:
        """Add the token that the grammar forces, or the model-free draft tokens that it allows."""
        matcher = self._grammar and self._grammar.seek_matcher([*self.tokens, *node.path])
        if matcher and (token := matcher.forced()) is not None:
            node.is_forced = True
            node.proposals[GRAMMAR_DRAFTER] = [Guess(token, 1.0)]
        for drafter in self._model_free_drafters:  # at a forced node too, to keep their indexes
            (guesses,) = drafter.guess(self.tokens, [node.path], self._state.propose_tokens)
            if matcher:
                guesses = [g for g in guesses if not node.is_forced and matcher.permits(g.token)]
            node.proposals[drafter.name] = guesses
        self._update_children(node)

    def _update_children(self, node: Node) -> None:
        if node.is_forced:
            probabilities = {node.proposals[GRAMMAR_DRAFTER][0].token: 1.0}
        else:
            probabilities = self._estimator.estimate_probabilities(node.proposals)
        # A matcher can't advance past a stop token, so under a grammar those get no node.
        node.set_children(probabilities, self._state.stop_tokens if self._grammar else ())

    def _choose_tree_size(self, probabilities: Sequence[float]) -> tuple[int, float]:
        """The best number of nodes, for path `probabilities` in rank order, and its net gain."""
        expected_tokens = accumulate(probabilities, initial=0.0)
        prices = zip(expected_tokens, self.costs.batch_prices, strict=False)
        net_gains = [tokens - price for tokens, price in prices]
        return net_gains.index(best_gain := max(net_gains)), best_gain
