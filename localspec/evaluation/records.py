"""Reads the records of an input file: JSON Lines, a JSON array, CSV, or lines of text."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from localspec.errors import LocalspecError
from localspec.system.files import MAX_INPUT_CHARACTERS, read_text

MAX_RECORDS = 10_000
MAX_LINES = 500_000
MAX_JSON_DEPTH = 100

_ITEM_START = re.compile(r"[^\s,]")
_DECODER = json.JSONDecoder()
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}

type Record = Mapping[str, Any]
type Records = Iterator[tuple[int, Record]]
"""Each record, with the number of the line that it starts on."""


class LineError(Exception):
    """Its arguments are a line number and the cause."""


@contextmanager
def locate_errors(path: Path) -> Iterator[None]:
    """Converts a LineError to the error that the user sees."""
    try:
        yield
    except LineError as error:
        raise LocalspecError("{}, line {}: {}".format(path, *error.args)) from error


def read_records[Item](path: Path, convert: Callable[[int, Record], Item]) -> list[Item]:
    """From JSON Lines. `convert` gets each record's number, and may raise a ValueError."""
    records = parse_objects(read_input(path))
    with locate_errors(path):
        return convert_records(path, records, lambda number, record, _: convert(number, record))


def read_input(path: Path) -> str:
    if (text := read_text(path, str(path))).count("\n") > MAX_LINES:
        raise LocalspecError(f"{path} is longer than the limit of {MAX_LINES:,} lines")
    # Text that was pasted from a chat may have a Markdown code fence.
    first, _, rest = text.strip().partition("\n")
    fenced = re.fullmatch(r"```\w*", first) and rest.endswith("\n```")
    return text.replace(first, "", 1).rstrip().removesuffix("```") if fenced else text


def convert_records[Item](
    path: Path, records: Records, convert: Callable[[int, Record, int], Item]
) -> list[Item]:
    """`convert` gets each record's number, the record and its line, and may raise a ValueError."""
    items: list[Item] = []
    for line, record in records:
        if len(items) == MAX_RECORDS:
            raise LineError(line, f"it exceeds the limit of {MAX_RECORDS:,} prompts")
        try:
            items.append(convert(len(items) + 1, record, line))
        except ValueError as error:
            raise LineError(line, error) from error
    if not items:
        raise LocalspecError(f"{path} contains no prompts")
    return items


def enumerate_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def parse_json(text: str) -> Any:
    """`json.loads` with a nesting limit that does not depend on the interpreter's stack."""
    changes = (_DEPTH_CHANGES.get(token[0], 0) for token in _STRING_OR_BRACKET.finditer(text))
    if any(depth > MAX_JSON_DEPTH for depth in accumulate(changes)):
        raise ValueError(f"its nesting depth is too large; the limit is {MAX_JSON_DEPTH}")
    return json.loads(text)


def parse_objects(text: str) -> Records:
    for number, line in _split_array(text) or enumerate_lines(text):
        try:
            record = parse_json(line)
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise LineError(number, f"each line must be one JSON object ({cause})") from error
        if not isinstance(record, dict):
            raise LineError(number, "each line must be one JSON object")
        yield number, lower_keys(record)


def lower_keys(record: Record) -> Record:
    return {key.strip().lower(): value for key, value in record.items()}


class CSVReader:
    """CSV whose header is the first line that names one of `required_columns`."""

    def __init__(self, text: str, required_columns: Collection[str]) -> None:
        csv.field_size_limit(MAX_INPUT_CHARACTERS)
        self._text = text
        self._header_line, self.delimiter, self._names = _find_header(text, required_columns)

    def require_unique(self, columns: Iterable[str]) -> None:
        if duplicates := [name for name in columns if self._names.count(name) > 1]:
            raise LineError(self._header_line, f"two columns are named {duplicates[0]}")

    def __iter__(self) -> Records:
        start = self._header_line
        delimiter = self.delimiter
        names = self._names
        body = io.StringIO("\n".join(self._text.split("\n")[start:]))
        line = start + 1
        # A single column is not split, because its delimiter is unknown.
        reader = csv.reader(
            body, delimiter=delimiter if names[1:] else "\x1f", skipinitialspace=True, strict=True
        )
        try:
            for row in reader:
                if any(cell.strip() for cell in row[len(names) :]):
                    raise LineError(
                        line, f"it has more fields than the header; quote text with {delimiter!r}"
                    )
                if any(cell.strip() for cell in row):
                    yield line, dict(zip(names, row, strict=False))
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise LineError(line, f"its quotes are unbalanced ({error})") from error


def _find_header(text: str, required_columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and column names."""
    for number, line in list(enumerate_lines(text))[:10]:
        for delimiter in ",;\t|":
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [name.strip().lower() for name in row]
            if any(name in required_columns for name in names):
                return number, delimiter, names
    raise LineError(1, f"the header needs a column named {next(iter(required_columns))}")


def _split_array(text: str) -> list[tuple[int, str]]:
    """If the text is one JSON array: each item, with the line that it starts on."""
    try:
        count = len(parse_json(text)) if text.lstrip().startswith("[") else 0
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise LineError(getattr(error, "lineno", 1), f"it is not JSON ({cause})") from error
    items = []
    line = 1
    start = 0
    end = text.find("[") + 1
    for _ in range(min(count, MAX_RECORDS + 1)):
        previous_start = start
        start = next(_ITEM_START.finditer(text, end)).start()
        line = line + text.count("\n", previous_start, start)
        end = _DECODER.raw_decode(text, start)[1]
        items.append((line, text[start:end]))
    return items
