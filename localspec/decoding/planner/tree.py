"""The draft tree that grows during one step, merged from all drafters."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from heapq import heappop, heappush

from localspec.decoding.protocols import Fork, Guess, Path


class Node:
    def __init__(self, path: Path = ()) -> None:
        self.path = path
        self.children: dict[int, Node] = {}
        self.proposals: dict[str, Sequence[Guess]] = {}
        """The draft tokens for the next position, from each drafter that was called here."""
        self.acceptance_probability = 1.0
        """The probability that this node is accepted, given that its parent is."""
        self.path_probability = 1.0
        """The probability that the whole path is accepted, as of the last traversal."""
        self.child_probability = 0.0
        """The probability that one of the children is accepted, given that this node is."""
        self.is_forced = False
        """Whether the grammar allows only one next token."""
        self.is_pinned = False
        """Whether it must be in the batch. If the inclusion of a node depended on a draft token
        sampled there, rejection sampling would be biased."""

    def set_children(self, probabilities: Mapping[int, float], excluded: Container[int]) -> None:
        """Give each token that is not `excluded` a child with its acceptance probability."""
        for token, probability in probabilities.items():
            if token in excluded:
                continue
            if token not in self.children:
                self.children[token] = Node((*self.path, token))
            self.children[token].acceptance_probability = probability
        self.child_probability = sum(probabilities.values())

    def traverse_best_first(self, *, allow_branches: bool) -> Iterator[Node]:
        """Pinned nodes first, then by path probability. A node may be expanded when yielded."""
        heap = [(False, -1.0, self.path, self)]
        while heap:
            yield (node := heappop(heap)[-1])
            if not allow_branches:
                heap.clear()
            for child in node.children.values():
                child.path_probability = node.path_probability * child.acceptance_probability
                heappush(heap, (not child.is_pinned, -child.path_probability, child.path, child))

    def follow_path(self, path: Path) -> Iterator[Node]:
        """This node and its descendants along `path`, as far as they exist."""
        yield self
        if path and path[0] in self.children:
            yield from self.children[path[0]].follow_path(path[1:])

    def export_forks(
        self, selected: Collection[Node], drafter: str | None = None
    ) -> dict[Path, Fork]:
        """The `selected` nodes, depth first. The most probable chain leads, as it stays cached."""
        children = [child for child in self.children.values() if child in selected]
        children.sort(key=lambda child: -child.acceptance_probability)
        ranks = {child.path[-1]: rank for rank, child in enumerate(children)}
        proposed = [(guess, name) for name, guesses in self.proposals.items() for guess in guesses]
        verified = [guess for guess, _ in proposed if guess.token in ranks]
        verified.sort(key=lambda guess: ranks[guess.token])
        dropped = [guess for guess, _ in proposed if guess.token not in ranks]
        # A token that several drafters propose is attributed to the most confident.
        proposed.sort(key=lambda pair: pair[0].confidence)
        drafter_names = {guess.token: name for guess, name in proposed}
        forks = {self.path: Fork(drafter, verified, dropped)}
        for child in children:
            forks |= child.export_forks(selected, drafter_names[child.path[-1]])
        return forks
