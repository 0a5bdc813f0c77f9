"""Translates a Form to llguidance's dialect of Lark."""

import json

from llguidance import regex_to_lark

from localspec.plugin import Either, Form, Gbnf, Json, Permutation, Regex, Repeated, Series, Through
from localspec_grammar import gbnf
from localspec_grammar.json_rules import PADDING, translate_schema
from localspec_grammar.limits import require_length_limit
from localspec_grammar.permutation import build_permutation_rules

_OPTIONS = '%llguidance {"ignore_once": true}'
"""The setting that `%json` uses. Lexemes with different settings can't be alternatives."""


def translate_to_lark(form: Form) -> str:
    rules: list[str] = []
    rule_names: dict[tuple[int, bool, bool], str] = {}

    def define_rule(form: Form, is_first: bool = False, is_last: bool = False) -> str:
        """Return the rule name for `form`, which is translated once. `is_first` and `is_last` are
        whether it starts and ends the output."""
        if (key := (id(form), is_first, is_last)) not in rule_names:
            name = rule_names[key] = f"r{len(rule_names)}"
            body = build_rule_body(form, name, is_first, is_last)
            attributes = "[lazy]" if isinstance(form, Through) else ""
            rules.append(f"{name}{attributes}: {body}")
        return rule_names[key]

    def build_rule_body(form: Form, name: str, is_first: bool, is_last: bool) -> str:
        match form:
            case str():
                return json.dumps(form, ensure_ascii=False)
            case Json(schema, strict):
                root, schema_rules = translate_schema(schema, strict)
                rules.extend(schema_rules)
                # Elsewhere, the greedy lexer would take whitespace from the adjacent form.
                return f"{PADDING if is_first else ''} {root} {PADDING if is_last else ''}"
            case Regex(pattern):
                return _translate_regex(require_length_limit(pattern), ascii_classes="dw")
            case Gbnf(source):
                root, gbnf_rules = gbnf.translate_gbnf(source, name)
                rules.extend(gbnf_rules)
                return root
            case Through(marker, skipped):
                return f"{_translate_regex(skipped)} {json.dumps(marker, ensure_ascii=False)}"
            case Series(parts):
                parts = [part for part in parts if part != ""]
                names = (
                    define_rule(part, is_first and index == 0, is_last and index == len(parts) - 1)
                    for index, part in enumerate(parts)
                )
                return " ".join(names) or '""'
            case Either(choices):
                return " | ".join(define_rule(choice, is_first, is_last) for choice in choices)
            case Repeated(part):
                return f"{define_rule(part)}*"
            case Permutation(required, optional, separator):
                members = [*map(define_rule, required)], [*map(define_rule, optional)]
                rules.extend(
                    build_permutation_rules(f"{name}_set", *members, define_rule(separator))
                )
                return f"{name}_set"

    start = define_rule(form, is_first=True, is_last=True)
    return "\n".join([_OPTIONS, f"start: {start}", *dict.fromkeys(rules)])


def _translate_regex(pattern: str, ascii_classes: str = "") -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ValueError("it ends in a lone backslash")
    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'
