"""Grades tool calls, and counts them under the names of Moonshot's K2 Vendor Verifier."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jsonschema import SchemaError
from jsonschema.validators import validator_for
from pydantic import ValidationError
from pydantic_core import from_json
from referencing import Registry

from localspec.api.requests import ChatCompletionRequest
from localspec.config.messages import ToolCall
from localspec.config.request import Request
from localspec.config.sampling import Sampling
from localspec.engine.engine import Engine
from localspec.errors import LocalspecError
from localspec.evaluation.records import read_records
from localspec.evaluation.statistics import (
    FRACTION,
    Bootstrap,
    Estimate,
    Replicates,
    estimate_proportion,
)

BUILTIN_CASES = Path(__file__).parent / "builtin" / "tools.jsonl"

DEFAULT_MAX_TOKENS = 1024
"""The token limit of a local model, if the case sets none."""

type ToolFault = Literal[
    "no call",
    "unparsed call",
    "unknown tool",
    "ignores tool_choice",
    "not JSON",
    "breaks the schema",
]

_CALL_MARKUP = re.compile(
    r"<\W{0,2}(?:tool|function)[_\u2581]?call"  # Hermes, Granite, Gemma, DeepSeek, Kimi
    r"|\[TOOL_CALLS\]|<\|python_tag\|>|<function=|<invoke name=|\bto=functions\."
)
_JSON_CALL = re.compile(
    r"""["']name["']\s*:\s*["']([^"']*)["']\s*,\s*["'](?:arguments|parameters)"""
)


@dataclass(frozen=True)
class ToolOutcome:
    finish_reason: str
    called: bool = False
    """Whether the answer attempts a call, valid or not, and ends before the token limit."""
    fault: ToolFault | None = None
    truncated: bool = False
    """Whether the token limit ended an answer with a call, which therefore is not graded."""


@dataclass(frozen=True)
class ToolCase:
    number: int
    body: Mapping[str, Any]
    """A request to /v1/chat/completions."""

    def grade_answer(self, finish_reason: str, calls: Sequence[ToolCall], text: str) -> ToolOutcome:
        """Servers also return calls with the finish reason "stop", or leave them in `text`."""
        faults = [self._find_fault(call) for call in calls]
        if self._has_unparsed_call(text):
            faults.append("unparsed call")
        if finish_reason == "length":
            return ToolOutcome(finish_reason, truncated=bool(faults))
        if faults:
            return ToolOutcome(finish_reason, True, next(filter(None, faults), None))
        claims_call = finish_reason == "tool_calls"
        is_missing = claims_call or self._requires_call()
        return ToolOutcome(finish_reason, claims_call, "no call" if is_missing else None)

    def run_on_engine(
        self, engine: Engine, seed: int, rule: str, *, constrained: bool
    ) -> ToolOutcome | None:
        """None if the request is invalid for a local model."""
        body = dict(self.body)
        body |= {"seed": seed + self.number, "accept": rule, "constrain_tools": constrained, "n": 1}
        # Every file gets the same sampling, regardless of its `general.sampling.*` metadata.
        defaults = Request("", DEFAULT_MAX_TOKENS, Sampling().resolve_defaults({}))
        try:
            (request,) = ChatCompletionRequest.model_validate(body).build_requests(defaults)
            result = engine.generate(request)
        except LocalspecError, ValidationError:
            return None
        return self.grade_answer(result.finish_reason, result.tool_calls, result.text)

    def _find_fault(self, call: ToolCall) -> ToolFault | None:
        schemas = _get_tool_schemas(self.body)
        if call.name not in schemas:
            return "unknown tool"
        if not self._allows_tool(call.name):
            return "ignores tool_choice"
        try:  # unlike json.loads, this has a fixed nesting limit
            arguments = from_json(call.arguments, allow_inf_nan=False)
        except ValueError:
            return "not JSON"
        schema = schemas[call.name]
        try:  # an explicit registry never fetches a $ref
            valid = validator_for(schema)(schema, registry=Registry()).is_valid(arguments)
        except Exception:  # an unresolvable or cyclic $ref is the request's error, not the answer's
            valid = True
        return None if valid and isinstance(arguments, dict) else "breaks the schema"

    def _has_unparsed_call(self, text: str) -> bool:
        schemas = _get_tool_schemas(self.body)
        names_tool = any(name in schemas for name in _JSON_CALL.findall(text))
        return names_tool or bool(schemas and _CALL_MARKUP.search(text))

    def _requires_call(self) -> bool:
        match self.body.get("tool_choice"):
            case "required" | {"function": _} | {"allowed_tools": {"mode": "required"}}:
                return True
        return False

    def _allows_tool(self, name: str) -> bool:
        match self.body.get("tool_choice"):
            case "none":
                return False
            case {"function": _} as tool_choice:
                return _is_named(tool_choice, name)
            case {"allowed_tools": {"tools": list(allowed)}}:
                return any(_is_named(tool, name) for tool in allowed)
        return True


def read_tool_cases(path: Path | None) -> list[ToolCase]:
    def parse_case(number: int, body: Mapping[str, Any]) -> ToolCase:
        json.dumps(
            body, allow_nan=False, ensure_ascii=False
        ).encode()  # raises if it is not sendable
        messages = body.get("messages")
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            raise ValueError("it needs a list of messages")
        try:
            for schema in _get_tool_schemas(body).values():
                validator_for(schema).check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"a tool's schema is invalid: {error.message}") from error
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError("each tool needs a function, with a name") from error
        # Moonshot's own samples have this role, which its script sends as "system".
        turns = [m | {"role": "system"} if m.get("role") == "_input" else m for m in messages]
        return ToolCase(number, {**body, "messages": turns})

    return read_records(path or BUILTIN_CASES, parse_case)


def compute_tool_metrics(
    outcomes: Sequence[ToolOutcome | None], reference: Sequence[ToolOutcome | None] = ()
) -> ToolCallMetrics:
    """None is a failed request, which is counted separately and excluded from every rate."""
    answered = [outcome for outcome in outcomes if outcome]
    finish_counts = Counter(outcome.finish_reason for outcome in answered)
    faults = [outcome.fault for outcome in answered if outcome.called or outcome.fault]
    other_finish_counts = {
        name: n for name, n in finish_counts.items() if name not in ("stop", "tool_calls")
    }
    metrics = ToolCallMetrics(
        success_count=len(answered),
        failure_count=len(outcomes) - len(answered),
        finish_stop=finish_counts["stop"],
        finish_tool_calls=finish_counts["tool_calls"],
        finish_others=sum(other_finish_counts.values()),
        finish_others_detail=other_finish_counts,
        successful_tool_call_count=faults.count(None),
        schema_validation_error_count=len(faults) - faults.count(None),
        schema_errors=dict(Counter(map(str, filter(None, faults)))),
        schema_accuracy=estimate_proportion([not fault for fault in faults]),
    )
    pairs = [(a.called, b.called) for a, b in zip(outcomes, reference, strict=False) if a and b]
    if not pairs:
        return metrics
    bootstrap = Bootstrap(len(pairs))
    return replace(
        metrics,
        tool_call_precision=estimate_proportion([b for a, b in pairs if a]),
        tool_call_recall=estimate_proportion([a for a, b in pairs if b]),
        tool_call_f1=bootstrap.build_optional_estimate(
            _compute_f1(bootstrap, *zip(*pairs, strict=True)), FRACTION
        ),
    )


def _compute_f1(
    bootstrap: Bootstrap, called: Sequence[bool], reference: Sequence[bool]
) -> Replicates:
    predicted = np.array(called, int)
    expected = np.array(reference, int)
    return bootstrap.resample_ratio(2 * predicted * expected, predicted + expected)


def _is_named(tool: object, name: str) -> bool:
    match tool:
        case {"function": {"name": str(tool_name)}}:
            return tool_name == name
    return False


def _get_tool_schemas(body: Mapping[str, Any]) -> dict[str, Any]:
    functions = (tool["function"] for tool in body.get("tools") or ())
    return {function["name"]: function.get("parameters") or {} for function in functions}


@dataclass(frozen=True)
class ToolCallMetrics:
    """Counts and rates of tool calls, under the K2 Vendor Verifier's names."""

    success_count: int
    failure_count: int
    finish_stop: int
    finish_tool_calls: int
    finish_others: int
    finish_others_detail: dict[str, int]
    successful_tool_call_count: int
    schema_validation_error_count: int
    schema_errors: dict[str, int]
    schema_accuracy: Estimate | None
    tool_call_precision: Estimate | None = None
    tool_call_recall: Estimate | None = None
    tool_call_f1: Estimate | None = None
