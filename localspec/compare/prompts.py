"""Reads prompt files: one prompt per line, JSON Lines, a JSON array, or CSV."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from localspec.compare.choices import CHOICE_KEYS, read_choices
from localspec.compare.expected import AnswerKey, resolve_expected
from localspec.config.messages import Message
from localspec.evaluation.records import (
    CSVReader,
    Record,
    Records,
    convert_records,
    enumerate_lines,
    locate_errors,
    lower_keys,
    parse_objects,
    read_input,
)

PROMPT_KEYS = ("prompt", "question", "instruction", "input", "text")
ANSWER_KEYS = ("answer", "answers", "expected", "answerkey")
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
MAX_ANSWERS = 1000
MAX_ANSWER_WORDS = 2
"""A reference answer of more words than this can be paraphrased, so it is not graded."""


@dataclass(frozen=True)
class EvaluationPrompt:
    number: int
    """Its 1-based index among the file's prompts."""
    messages: tuple[Message, ...]
    expected: tuple[str, ...] = field(default=(), repr=False)
    """An answer is correct if it matches any of these."""
    line: int = field(default=0, repr=False, compare=False)
    choices: tuple[str, ...] = field(default=(), repr=False)
    """The options of a multiple-choice question, which the last message lists as A, B and so on."""


def read_prompts(path: Path) -> list[EvaluationPrompt]:
    with locate_errors(path):
        records, assume_decimal_point = _parse_records(read_input(path), path.suffix.lower())
        prompts, keys = zip(*convert_records(path, records, _build_prompt), strict=True)
        resolved = resolve_expected(keys, assume_decimal_point=assume_decimal_point)
        return [
            replace(p, expected=expected) for p, expected in zip(prompts, resolved, strict=True)
        ]


def _parse_records(text: str, suffix: str) -> tuple[Records, bool]:
    """The records, and whether their format implies a decimal point. Spreadsheets separate fields
    with commas only in locales that have one."""
    if suffix in (".csv", ".tsv"):
        table = CSVReader(text, PROMPT_KEYS)
        table.require_unique((*PROMPT_KEYS, *ANSWER_KEYS, *CHOICE_KEYS))
        return iter(table), table.delimiter == ","
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and text.lstrip()[:1] == "{"):
        return parse_objects(text), True
    return ((number, {"prompt": line}) for number, line in enumerate_lines(text)), True


def _build_prompt(number: int, record: Record, line: int) -> tuple[EvaluationPrompt, AnswerKey]:
    messages, answers = _parse_record(record)
    if choices := read_choices(record, answers):
        messages = (*messages[:-1], Message("user", choices.append_to(messages[-1].content)))
    prompt = EvaluationPrompt(number, messages, line=line, choices=choices.texts if choices else ())
    return prompt, AnswerKey(line, answers, choices)


def _parse_record(record: Record) -> tuple[tuple[Message, ...], tuple[str, ...]]:
    reference_answer = None
    if "messages" in record:
        messages = [_parse_message(message) for message in _require_list(record, "messages")]
        if messages[-1].role == "assistant":
            reference_answer = messages.pop().content
    elif "turns" in record:  # later turns depend on the answer, so only the first is used
        messages = [Message("user", _require_text(_require_list(record, "turns")[0]))]
        reference_answer = (
            _require_list(record, "reference")[0] if record.get("reference") else None
        )
    elif key := next((key for key in PROMPT_KEYS if key in record), None):
        parts = [key, "input"] if key != "input" and record.get("input") else [key]
        messages = [Message("user", "\n\n".join(_require_text(record[part]) for part in parts))]
    else:
        raise ValueError("it has no prompt, turns or messages")
    if not messages or messages[-1].role != "user" or not messages[-1].content:
        raise ValueError("its prompt is empty, or doesn't end with a message from the user")
    if system := _require_text(record.get("system") or ""):
        messages.insert(0, Message("system", system))
    explicit_answer = next((record[key] for key in ANSWER_KEYS if key in record), None)
    return tuple(messages), _parse_answers(explicit_answer) or _extract_gradable_answers(
        reference_answer
    )


def _extract_gradable_answers(reference_answer: object) -> tuple[str, ...]:
    """A list holds explicit alternatives. Of "38 people", only the number is expected."""
    texts = _parse_answers(reference_answer)
    if isinstance(reference_answer, list):
        return texts
    short = (text for text in texts if len(text.split()) <= MAX_ANSWER_WORDS)
    return tuple(re.sub(r"^([-$\d.,]+) \w+\.?$", r"\1", text) for text in short)


def _require_list(record: Record, key: str) -> list[Any]:
    if not isinstance(value := record[key], list) or not value:
        raise ValueError(f"{key} must be a non-empty list")
    return value


def _parse_message(message: object) -> Message:
    match lower_keys(message) if isinstance(message, dict) else message:
        case {"role": str(role), "content": content} if role.lower() in ROLES:
            parts = content if isinstance(content, list) else [{"text": content}]
            texts = (
                _require_text(part.get("text") if isinstance(part, dict) else part)
                for part in parts
            )
            return Message(ROLES[role.lower()], "\n".join(texts))
    raise ValueError("a message needs content, and a role of system, user or assistant")


def _require_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a prompt must be text")
    return value.strip().encode(errors="replace").decode()  # JSON allows lone surrogates


def _parse_answers(value: object) -> tuple[str, ...]:
    """A GSM8K-style solution has its result after ####."""
    values = value if isinstance(value, list) else [value]
    if len(values) > MAX_ANSWERS:
        raise ValueError(f"it exceeds the limit of {MAX_ANSWERS:,} answers")
    if not all(isinstance(item, str | int | float | None) for item in values):
        raise ValueError("an answer must be text, a number or a list of those")
    texts = (re.split(r"(?m)^####", str(item))[-1] for item in values if item is not None)
    return tuple(filter(None, map(_require_text, texts)))
