"""Converts result dataclasses to and from JSON."""

import json
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import TypeAdapter

from localspec.evaluation.statistics import Estimate


def to_json_value(value: Any) -> Any:
    """Convert dataclasses to dicts. An Estimate becomes two keys, `<key>` and `<key>_ci`."""
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if not is_dataclass(value):
        return value
    members: dict[str, Any] = {}
    for key in (item.name for item in fields(value)):
        if isinstance(member := getattr(value, key), Estimate):
            members |= {key: member.value, f"{key}_ci": to_json_value(member.ci)}
        else:
            members[key] = to_json_value(member)
    return members


def dump_json(value: object, indent: int | None = 1) -> str:
    return json.dumps(to_json_value(value), indent=indent, allow_nan=False) + "\n"


def parse_results[Results](text: str, results_type: type[Results], format: int) -> Results:
    """Raises ValueError if `text` is not a `results_type` in `format`."""
    document = json.loads(text, object_hook=_join_estimates)
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError(f"it is not a {results_type.__name__.lower()}")
    if document["format"] != format:
        raise ValueError(f"its format is {document['format']!r}, and this localspec reads {format}")
    return TypeAdapter(results_type).validate_python(document)


def _join_estimates(members: dict[str, Any]) -> dict[str, Any]:
    keys = [key for key in members if f"{key}_ci" in members]
    return members | {key: {"value": members[key], "ci": members[f"{key}_ci"]} for key in keys}
