"""`Permutation`, within and past the 64 bits of a rule's parameter."""

import random
from itertools import product

import pytest

from grammars import compile_acceptor
from localspec.plugin import Permutation


@pytest.mark.parametrize("separator", ["", ", "])
@pytest.mark.parametrize("required_count", range(4))
@pytest.mark.parametrize("member_count", [0, 1, 3])
def test_members_are_accepted_once_each_in_any_order(member_count, required_count, separator):
    members = list("abc"[:member_count])
    required, optional = members[:required_count], members[required_count:]
    accepts_text = compile_acceptor(Permutation(required, optional, separator))
    for sequence in (items for length in range(5) for items in product("abc", repeat=length)):
        is_unique = len(set(sequence)) == len(sequence)
        expected = is_unique and set(required) <= set(sequence) <= set(members)
        assert accepts_text(separator.join(sequence)) == expected, sequence


@pytest.mark.parametrize(("required_count", "optional_count"), [(64, 0), (30, 34), (40, 160)])
def test_up_to_200_members_are_accepted_in_any_order(required_count, optional_count):
    members = [f"<{index}>" for index in range(required_count + optional_count)]
    form = Permutation(members[:required_count], members[required_count:], ",")
    accepts_text = compile_acceptor(form)
    random.Random(0).shuffle(members)
    assert accepts_text(",".join(members))
    assert not accepts_text(",".join([*members, "<0>"]))
    assert not accepts_text(",".join(member for member in members if member != "<7>"))


def test_required_members_beyond_the_parameter_bits_keep_their_order():
    members = [f"<{index}>" for index in range(100)]
    accepts_text = compile_acceptor(Permutation(members, ["x"], ","))
    assert accepts_text(",".join([*members[40:70], "x", *members[39::-1], *members[70:]]))
    for index in (0, 60, 99):
        assert not accepts_text(",".join(members[:index] + members[index + 1 :]))
        assert not accepts_text(",".join([*members, members[index]]))
