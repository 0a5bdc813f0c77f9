"""Eliminating right recursion preserves a GBNF's language, and removes the limit on length."""

import random
from itertools import product

import pytest

from grammars import STOP_TOKEN, compile_acceptor, get_byte_compiler
from localspec import UsageError
from localspec.plugin import Gbnf, find_grammars

MAX_LENGTH = 5


@pytest.mark.parametrize(
    ("source", "unit"),
    [
        ("root ::= [a-z ] root | [a-z]", "a b"),
        ('root ::= [a-z] ("," root)?', "a,a,"),
        ('root ::= "a" odd | "a"\nodd ::= "b" root | "c" odd', "acb"),
        ('root ::= item root | "a"\nitem ::= "(" root ")"', "(a)"),
    ],
)
def test_right_recursion_does_not_grow_the_parsers_state(source, unit):
    """Unless it is rewritten, each call adds Earley items, up to llguidance's limit."""
    matcher = get_byte_compiler()(Gbnf(source))
    matcher.advance(list((unit * 25_000 + "a").encode()))
    assert matcher.allowed()[STOP_TOKEN]


def enumerate_language(rules):
    """The texts of up to MAX_LENGTH characters that `root` derives, as a fixed point."""
    languages = {"a": {"a"}, "b": {"b"}} | {name: set() for name in rules}
    previous = None
    while previous != languages:
        previous = dict(languages)
        for name, choices in rules.items():
            for symbols in choices:
                texts = {""}
                for symbol in symbols:
                    pairs = product(texts, languages[symbol])
                    texts = {
                        left + right for left, right in pairs if len(left + right) <= MAX_LENGTH
                    }
                languages[name] = languages[name] | texts
    return languages["root"]


def test_translation_preserves_the_language_of_random_grammars():
    rng = random.Random(0)
    names = ["root", "x", "y", "z"]
    texts = [
        "".join(letters) for size in range(MAX_LENGTH + 1) for letters in product("ab", repeat=size)
    ]

    def generate_choices():
        prefixes = [rng.choices([*"ababab", "z"], k=rng.randrange(3)) for _ in range(2)]
        base_case = rng.choices("ab", k=rng.randrange(3))
        return [base_case, *([*prefix, rng.choice(names)] for prefix in prefixes)]

    def format_choice(symbols):
        return " ".join(symbol if symbol in names else f'"{symbol}"' for symbol in symbols) or '""'

    for _ in range(40):
        rules = {name: generate_choices() for name in names}
        source = "\n".join(f"{n} ::= {' | '.join(map(format_choice, rules[n]))}" for n in names)
        accepted = set(filter(compile_acceptor(Gbnf(source)), texts))
        assert accepted == enumerate_language(rules), source


def test_groups_are_limited_to_128_levels():
    def build_grammar(depth):
        return Gbnf("root ::= " + '("(" ' * depth + "root" + ")?" * depth)

    assert compile_acceptor(build_grammar(128))("(" * 200)
    with pytest.raises(UsageError, match="128 levels"):
        find_grammars().check(build_grammar(129))
