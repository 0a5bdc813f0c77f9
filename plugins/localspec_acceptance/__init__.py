"""The built-in acceptance rules, and the parsing of their arguments in `--accept`.

lossless   `exact` and `rejection`, which preserve the target's text or its distribution
lossy      `top-k`, `threshold` and `typical`, which accept more draft tokens at a cost in quality
"""

from collections.abc import Mapping, Sequence

from localspec.plugin import Rule, RuleFactory, hookimpl
from localspec_acceptance.lossless import ExactRule, RejectionRule
from localspec_acceptance.lossy import ThresholdRule, TopKRule, TypicalRule


@hookimpl
def localspec_rules() -> Mapping[str, RuleFactory]:
    return {
        "exact": _build_constant_factory(ExactRule()),
        "rejection": _build_constant_factory(RejectionRule()),
        "top-k": _parse_top_k,
        "threshold": _parse_threshold,
        "typical": _build_constant_factory(TypicalRule()),
    }


def _build_constant_factory(rule: Rule) -> RuleFactory:
    def get_rule(arguments: Sequence[str]) -> Rule:
        if arguments:
            raise ValueError("it takes no arguments")
        return rule

    return get_rule


def _parse_top_k(arguments: Sequence[str]) -> Rule:
    match arguments:
        case [k, *min_ratio] if k.isdecimal() and int(k) > 0 and len(min_ratio) < 2:
            return TopKRule(int(k), *map(_parse_fraction, min_ratio))
    raise ValueError("expected top-k:K or top-k:K:F, where K is a positive integer")


def _parse_threshold(arguments: Sequence[str]) -> Rule:
    if len(arguments) != 1:
        raise ValueError("expected threshold:P, where P is between 0 and 1")
    return ThresholdRule(_parse_fraction(arguments[0]))


def _parse_fraction(text: str) -> float:
    if not 0 <= (fraction := float(text)) <= 1:
        raise ValueError(f"{text} is not between 0 and 1")
    return fraction
