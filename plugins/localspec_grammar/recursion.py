"""Rewrites right recursion in GBNF as repetition.

An Earley parser takes quadratic time on right recursion. Rules that end in calls to each other are
equations, such as X = a X | b Y | c. Gaussian elimination solves them, with Arden's rule for a call
to the rule itself: X = a* (b Y | c).
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance.gbnf_to_lark import (
    AlternativeNode,
    ASTNode,
    RepetitionNode,
    RuleRefNode,
    SequenceNode,
)

from localspec_grammar.limits import MAX_RULES

type Equation = dict[str | None, list[ASTNode]]
"""The alternatives of a rule, without their final call, by the rule that they call, if any."""


def eliminate_right_recursion(rules: Mapping[str, ASTNode]) -> dict[str, ASTNode]:
    """Return rules for the same language, or `rules` unchanged if one of them never terminates or
    the result would exceed MAX_RULES."""
    tail_calls = {name: set(_find_tail_calls(body)) for name, body in rules.items()}
    recursive = _find_cyclic_nodes(tail_calls)
    result = dict(rules)

    def define_rule(choices: list[ASTNode]) -> ASTNode:
        """A named expression can be substituted many times without growing."""
        name = f"#{len(result)}"
        result[name] = AlternativeNode(choices)
        return RuleRefNode(name)

    def split_body(node: ASTNode, unknowns: Container[str]) -> Equation:
        equation: Equation = defaultdict(list)
        match node:
            case RuleRefNode(name) if name in unknowns:
                equation[name].append(SequenceNode([]))
            case AlternativeNode(choices):
                for choice in choices:
                    for callee, prefixes in split_body(choice, unknowns).items():
                        equation[callee] += prefixes
            case RepetitionNode(inner, min_times, 1):
                equation = split_body(inner, unknowns)
                if not min_times:
                    equation[None].append(SequenceNode([]))
            case SequenceNode([*head, last]) if any(
                callee in unknowns for callee in _find_tail_calls(last)
            ):
                for callee, prefixes in split_body(last, unknowns).items():
                    equation[callee].append(SequenceNode([*head, define_rule(prefixes)]))
            case _:
                equation[None].append(node)
        return equation

    equations = {name: split_body(rules[name], recursive) for name in rules if name in recursive}
    while equations:
        name, equation = equations.popitem()
        loops = equation.pop(name, [])
        if not equation or len(result) > MAX_RULES:
            return dict(rules)
        repeat = [RepetitionNode(define_rule(loops), 0, None)] if loops else []
        solution = {
            callee: [*repeat, define_rule(prefixes)] for callee, prefixes in equation.items()
        }
        result[name] = AlternativeNode(
            [
                SequenceNode([*prefix, RuleRefNode(callee)] if callee else prefix)
                for callee, prefix in solution.items()
            ]
        )
        for caller in equations.values():
            if name in caller:
                head = define_rule(caller.pop(name))
                for callee, prefix in solution.items():
                    caller[callee].append(SequenceNode([head, *prefix]))
    return result


def _find_tail_calls(node: ASTNode) -> Iterator[str]:
    match node:
        case RuleRefNode(name):
            yield name
        case AlternativeNode(choices):
            for choice in choices:
                yield from _find_tail_calls(choice)
        case RepetitionNode(last, _, 1) | SequenceNode([*_, last]):
            yield from _find_tail_calls(last)


def _find_cyclic_nodes(graph: Mapping[str, set[str]]) -> set[str]:
    """The nodes on or between cycles: those that a topological sort reaches from neither end."""
    reversed_graph = defaultdict(set)
    for node, successors in graph.items():
        for successor in successors:
            reversed_graph[successor].add(node)
    remaining = set(graph)
    for sorter in map(TopologicalSorter[str], (graph, reversed_graph)):
        with suppress(CycleError):
            sorter.prepare()
        while ready := sorter.get_ready():
            remaining -= set(ready)
            sorter.done(*ready)
    return remaining
