"""Translates llama.cpp's GBNF to Lark rules for exactly the same language.

llguidance's own converter makes a lexeme of each rule that it can, and its lexer is greedy: after
`ws ::= [ \\n]*`, a "\\n" could never be matched. Here a grammar with no recursion, or only right
recursion, is one lexeme, and any other has a lexeme for each character.
"""

import json
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate

from llguidance import gbnf_to_lark as syntax

from localspec_grammar.limits import require_count_limit, require_depth_limit, require_length_limit
from localspec_grammar.recursion import eliminate_right_recursion

_ESCAPE = re.compile(r"\\(?:[xuU]((?<=x)\w{2}|(?<=u)\w{4}|(?<=U)\w{8})|(.))")
_PARENTHESIS = re.compile(r""""(?:\\.|[^"])*+"?|\[(?:\\.|[^\]])*+\]?|#[^\r\n]*|([()])""")
"""Captures parentheses outside literals, character classes and comments."""
_GROUP_NODES = syntax.AlternativeNode, syntax.RepetitionNode
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def translate_gbnf(source: str, prefix: str) -> tuple[str, list[str]]:
    """Return the name of the root rule, and the Lark rules, whose names start with `prefix`."""
    bodies = eliminate_right_recursion(_parse_rules(source))
    try:
        TopologicalSorter({name: _find_references(body) for name, body in bodies.items()}).prepare()
        is_regular = True
        prefix = prefix.upper()  # in Lark, an upper-case name is a terminal
    except CycleError:
        is_regular = False
    names = {name: f"{prefix}_{index}" for index, name in enumerate(bodies)}
    group_names: dict[str, str] = {}

    def translate_node(node: syntax.ASTNode) -> str:
        match node:
            case syntax.LiteralNode(value):
                text = _ESCAPE.sub(_decode_escape, value)
                parts = [text] if is_regular or not text else text
                return " ".join(json.dumps(part, ensure_ascii=False) for part in parts)
            case syntax.RegexNode("."):
                return "/(?s:.)/"
            case syntax.RegexNode(members):
                return (
                    "/"
                    + re.sub("[&~\n\r]", lambda match: _format_hex_escape(match[0]), members)
                    + "/"
                )
            case syntax.RuleRefNode(name):
                return names[name]
            case syntax.RepetitionNode(inner, min_count, max_count):
                upper_bound = "" if max_count is None else max_count
                return f"({translate_node(inner)}){{{min_count},{upper_bound}}}"
            case syntax.AlternativeNode(choices):
                # Lark allows only 30 levels of parentheses, so each group is a rule.
                body = " | ".join(map(translate_node, choices))
                return group_names.setdefault(body, f"{prefix}_0_{len(group_names)}")
        return " ".join(map(translate_node, node.children())) or '""'

    rules = [
        f"{names[name]}: {' | '.join(map(translate_node, body.children()))}"
        for name, body in bodies.items()
    ]
    return names["root"], rules + [f"{name}: {body}" for body, name in group_names.items()]


def _parse_rules(source: str) -> dict[str, syntax.ASTNode]:
    """The alternatives of each rule, by its name."""
    parentheses = _PARENTHESIS.findall(require_length_limit(source))
    require_depth_limit(max(accumulate((p == "(") - (p == ")") for p in parentheses), default=0))
    try:
        parsed = syntax.GrammarParser().parse(_ESCAPE.sub(_normalize_escape, source))
    except (syntax.GbnfToLarkError, IndexError) as error:
        raise ValueError(str(error)) from error
    bodies = {name: rule.alternatives for name, rule in parsed.items()}
    group_count = sum(
        isinstance(node, _GROUP_NODES) for body in bodies.values() for node in _walk_nodes(body)
    )
    require_count_limit(group_count, "rules, groups and repeats")
    if missing := sorted({"root"}.union(*map(_find_references, bodies.values())) - bodies.keys()):
        raise ValueError(f"it has no rule named {missing[0]}")
    return bodies


def _find_references(body: syntax.ASTNode) -> set[str]:
    return {node.name for node in _walk_nodes(body) if isinstance(node, syntax.RuleRefNode)}


def _walk_nodes(node: syntax.ASTNode) -> Iterator[syntax.ASTNode]:
    yield node
    for child in node.children():
        yield from _walk_nodes(child)


def _normalize_escape(escape: re.Match[str]) -> str:
    """Replace the escapes that llguidance's parser mishandles: \\u, \\U and \\-."""
    if escape[0] != "\\-" and not re.fullmatch("[0-9a-fA-F]+", escape[1] or ""):
        return escape[0]
    character = _decode_escape(escape)
    return _format_hex_escape(character) if character.isascii() else character


def _decode_escape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _CONTROL_ESCAPES.get(escape[2], escape[2])


def _format_hex_escape(character: str) -> str:
    return f"\\x{ord(character):02x}"
