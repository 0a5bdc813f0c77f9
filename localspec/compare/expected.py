"""Resolves the expected answers of a prompt file.

One value can be ambiguous: 1.234 depends on the decimal mark, and the answer 2 to a multiple-choice
question on whether indexes start at 0. The file's other rows decide, or else it is an error.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from localspec.compare.choices import MultipleChoice
from localspec.compare.numerals import convert_decimal_comma, detect_decimal_mark, is_ambiguous
from localspec.evaluation.records import LineError

MAX_QUOTED_CHARACTERS = 60
"""Characters of a value that an error message shows."""

_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_PARENTHESIZED = re.compile(r"\([$€£¥]?(\d+(?:,\d{3})*(?:\.\d+)?)\)")
"""An accounting format's negative number. A coordinate pair such as (3,4) does not match."""


@dataclass(frozen=True)
class AnswerKey:
    """The answers of one row, as the file writes them."""

    line: int
    answers: tuple[str, ...]
    choices: MultipleChoice | None


def resolve_expected(
    keys: Sequence[AnswerKey], *, assume_decimal_point: bool
) -> Iterator[tuple[str, ...]]:
    """The expected answers of each row. An option becomes its letter and its text."""
    free_answers = [answer for key in keys if not key.choices for answer in key.answers]
    marks: set[str] = {mark for answer in free_answers if (mark := detect_decimal_mark(answer))}
    if assume_decimal_point:
        marks.add(".")
    convention_sets = {
        frozenset(key.choices.interpret_answer(answer))
        for key in keys
        if key.choices
        for answer in key.answers
    }
    for key in keys:
        expected: list[str] = []
        for answer in key.answers:
            try:
                if key.choices:
                    index = _resolve_choice(answer, key.choices, convention_sets)
                    expected += ascii_uppercase[index], key.choices.texts[index]
                else:
                    expected.append(_resolve_number(answer, marks))
            except ValueError as error:
                raise LineError(
                    key.line, f"the answer {answer[:MAX_QUOTED_CHARACTERS]!r} {error}"
                ) from error
        yield tuple(expected)


def _resolve_number(answer: str, decimal_marks: set[str]) -> str:
    if _SPREADSHEET_ERROR.fullmatch(answer):
        raise ValueError("is a spreadsheet error; correct the cell's formula")
    if match := _PARENTHESIZED.fullmatch(answer):
        raise ValueError(
            f"is ambiguous, because parentheses can mean a minus; write -{match[1]} or {match[1]}"
        )
    if not is_ambiguous(answer) or decimal_marks == {"."}:
        return answer
    if decimal_marks == {","}:
        return convert_decimal_comma(answer)
    fraction = convert_decimal_comma(answer.replace(".", ","))
    cause = "uses both decimal marks" if decimal_marks else "does not show its decimal mark"
    raise ValueError(
        f"is ambiguous, because the file {cause}; write {fraction.replace('.', '')} or {fraction}0"
    )


def _resolve_choice(
    answer: str, choices: MultipleChoice, convention_sets: set[frozenset[str]]
) -> int:
    """`convention_sets` has the conventions that fit each multiple-choice answer of the file."""
    if not (indexes := choices.interpret_answer(answer)):
        raise ValueError(f"is not the letter, index or text of one of {len(choices.texts)} choices")
    related = (other for other in convention_sets if other & indexes.keys())
    consistent = set(indexes).intersection(*related) or set(indexes)
    if len(candidates := {indexes[name] for name in consistent}) == 1:
        return candidates.pop()
    interpretations = (f"{ascii_uppercase[indexes[name]]} as {name}" for name in sorted(consistent))
    raise ValueError(
        f"is ambiguous: it means {', or '.join(interpretations)}; write the choice's letter "
        f"and text, such as 'A. {choices.texts[0][:MAX_QUOTED_CHARACTERS]}'"
    )
