"""Multiple-choice rows of a prompt file: their options, and the option that `answer` refers to."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase

from localspec.compare.numerals import parse_number
from localspec.evaluation.records import Record, parse_json

CHOICE_KEYS = ("choices", "options")

_STRING_LITERAL = r"""'(?:[^'\\\n]|\\[\\'"nt])*'|"(?:[^"\\\n]|\\[\\'"nt])*\""""


@dataclass(frozen=True)
class MultipleChoice:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The file's own labels, if it has any. The prompt always uses A, B, C and so on."""

    def append_to(self, prompt: str) -> str:
        """`prompt` and a line for each option, unless it already lists them by letter."""
        options = list(zip(ascii_uppercase, self.texts, strict=False))
        patterns = (rf"\b{letter}\W+{re.escape(text)}" for letter, text in options)
        if all(re.search(pattern, prompt, re.IGNORECASE) for pattern in patterns):
            return prompt
        return "\n".join([prompt, *(f"{letter}. {text}" for letter, text in options)])

    def interpret_answer(self, answer: str) -> dict[str, int]:
        """The index of the option that `answer` refers to, under each convention that fits it."""
        folded = answer.casefold()
        number = parse_number(answer)
        indexes: dict[str, int] = {}
        for index, text in enumerate(self.texts):
            label = (self.labels or ascii_lowercase)[index].casefold()
            labelled = rf"\(?{re.escape(label)}[.):]*(?:\s+{re.escape(text.casefold())})?"
            same_number = number is not None and number == parse_number(text)
            conventions = {
                "a label": re.fullmatch(labelled, folded),
                "an option's text": folded == text.casefold() or same_number,
                "an index from 0": not self.labels and number == index,
                "an index from 1": not self.labels and number == index + 1,
            }
            indexes = {name: index for name, fits in conventions.items() if fits} | indexes
        return indexes


def read_choices(record: Record, answers: Sequence[str]) -> MultipleChoice | None:
    """From `choices` or `options`, or else from columns A, B and so on if a letter is expected."""
    value = next((record[key] for key in CHOICE_KEYS if record.get(key)), None)
    if value is None:
        columns = list(takewhile(lambda key: record.get(key) not in (None, ""), ascii_lowercase))
        if len(columns) < 2 or not any(answer.lower() in columns for answer in answers):
            return None
        value = {column: record[column] for column in columns}
    labels: Sequence[object] = ()
    match _parse_cell(value) if isinstance(value, str) else value:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):  # ARC
            pass
        case Mapping() as by_label:
            labels = list(by_label)
            texts = list(by_label.values())
        case other:
            texts = other if isinstance(other, list) else []
    are_scalars = all(isinstance(text, str | int | float) for text in texts)
    if not (are_scalars and 2 <= len(texts) <= len(ascii_uppercase)):
        raise ValueError(
            f"choices must be a list of 2 to {len(ascii_uppercase)} texts; in a CSV cell, write a "
            "JSON array or separate them with |"
        )
    stripped = (str(text).strip().encode(errors="replace").decode() for text in texts)
    return MultipleChoice(tuple(stripped), tuple(map(str, labels)))


def _parse_cell(cell: str) -> object:
    """A list in one CSV cell: JSON, the repr of a Python list or NumPy array, or separated text."""
    cell = cell.strip()
    if re.fullmatch(rf"\[(?:(?:{_STRING_LITERAL})[\s,]*)+\]", cell):
        return list(map(ast.literal_eval, re.findall(_STRING_LITERAL, cell)))
    return parse_json(cell) if cell.startswith(("[", "{")) else re.split(r"[|\n]", cell)
