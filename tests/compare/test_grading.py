import pytest

from localspec.compare.grading import count_repeated_ngrams, find_first_divergence, is_correct


@pytest.mark.parametrize(
    ("text", "expected", "correct"),
    [
        ("42 - 15 = 27 buns.", "27", True),
        ("27, or rather 28", "27", False),
        ("It costs $1,200.00.", "1200", True),
        ("It is 1200", "$1,200", True),
        ("127", "27", False),
        ("It fell to -5.", "5", False),
        ("It fell to \N{MINUS SIGN}5.", "-5", True),
        ("Pages 3-5", "5", True),
        ("No idea.", "5", False),
        ("It is CANBERRA!", "Canberra", True),
        ("Lying under  the\ntable.", "under the table", True),
        ("It is unfrozen.", "frozen", False),
        ("首都是北京。", "北京", True),
        ("Use != here", "!=", True),
        ("", "!=", False),
        ("It is 0.5.", ".5", True),
        ("It is 5.", ".5", False),
        ("It is -1/2.", "1/2", False),
        ("It is 1/2.", "1/2", True),
        ("The answer is C, a mammal.", "A", False),
        ("A whale is a mammal, so (C).", "c", True),
        ("A is right.", "A", True),
    ],
)
def test_answers_are_graded_against_the_expected_value(text, expected, correct):
    assert is_correct(text, ["something else", expected]) is correct


def test_repeated_ngrams_are_counted():
    assert count_repeated_ngrams([1, 2, 3, 4, 1, 2, 3, 4, 1]) == (2, 6)
    assert count_repeated_ngrams([1, 2, 3]) == (0, 0)


def test_first_divergence_is_the_shared_prefix_length():
    assert find_first_divergence([1, 2, 3], [1, 2, 3]) is None
    assert find_first_divergence([1, 2, 3], [1, 5, 3]) == 1
    assert find_first_divergence([1, 2], [1, 2, 3]) == 2
