"""Renders an untrusted Jinja template, with transformers' extensions and with resource limits."""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache, wraps
from types import FrameType
from typing import Any, NoReturn, override

import psutil
from jinja2 import Template
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from localspec.errors import ModelError

BASE_TIMEOUT_SECONDS = 2
TIMEOUT_SECONDS_PER_MESSAGE = 0.02
MAX_MEMORY_BYTES = 2**28
MAX_SOURCE_LENGTH = 2**18
MAX_PRODUCT = 1_000_000
MAX_EXPONENT = 64

_AMPLIFYING_FUNCTIONS = {
    *("batch", "center", "expandtabs", "format", "indent", "join", "ljust", "replace", "rjust"),
    *("slice", "to_bytes", "tojson", "translate", "wordwrap", "zfill"),
}
"""Filters and methods whose result can be as large as the product of their arguments."""


def render_template(source: str, context: Mapping[str, Any]) -> str:
    """`context` holds the template's variables, including `messages`."""
    template = _compile_template(source)
    timeout_seconds = BASE_TIMEOUT_SECONDS + TIMEOUT_SECONDS_PER_MESSAGE * len(context["messages"])
    with _limit_resources(timeout_seconds):
        return template.render(context)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(4)
def _compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE_LENGTH:
        raise OverflowError(f"its source is longer than {MAX_SOURCE_LENGTH:,} characters")
    extensions = ["jinja2.ext.loopcontrols", _GenerationExtension]
    environment = _SizeLimitedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=extensions
    )
    environment.filters["tojson"] = to_json
    for name in _AMPLIFYING_FUNCTIONS & environment.filters.keys():
        environment.filters[name] = _add_size_check(name, environment.filters[name])
    environment.globals["raise_exception"] = _raise_template_error
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    del environment.globals["lipsum"]
    return environment.from_string(source)


class _SizeLimitedEnvironment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox restricts access. This one also limits what one operation can allocate."""

    intercepted_binops = frozenset({"*", "**", "%"})

    @override
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A fast path: loops mostly read namespaces, whose public attributes need no check."""
        if type(obj) is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    @override
    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator != "%":
            left_size, right_size = _get_size(left), _get_size(right)
            if left_size * right_size > MAX_PRODUCT or (
                operator == "**" and right_size > MAX_EXPONENT
            ):
                raise OverflowError(f"the result of {operator} is too large")
        if operator == "**":
            _check_result_size(operator, abs(left) ** right)
        elif operator == "%" and isinstance(left, str):
            _check_result_size("format", left, right)
        return super().call_binop(context, operator, left, right)

    @override
    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if (name := getattr(function, "__name__", "")) in _AMPLIFYING_FUNCTIONS:
            receiver = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            _check_result_size(name, receiver, *arguments, *options.values())
        return super().call(context, function, *arguments, **options)


def _add_size_check(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call_checked(*arguments: Any, **options: Any) -> Any:
        _check_result_size(name, *arguments, *options.values())
        return function(*arguments, **options)

    return call_checked


def _get_size(operand: Any) -> Any:
    return len(operand) if isinstance(operand, Sized) else abs(operand)


def _check_result_size(name: str, *operands: Any) -> None:
    sizes = [_get_size(operand) for operand in operands if isinstance(operand, Sized | int)]
    if name == "format":  # the numbers in a format string are field widths
        format_string = next((operand for operand in operands if isinstance(operand, str)), "")
        sizes += map(int, re.findall(r"\d+", format_string))
    if math.prod(filter(None, sorted(sizes)[-2:])) > MAX_MEMORY_BYTES:
        raise OverflowError(f"the result of {name} is too large")


@contextmanager
def _limit_resources(timeout_seconds: float) -> Iterator[None]:
    """Limit CPU time and memory with a trace function, because Jinja has no hook in loops."""
    process = psutil.Process()
    previous_trace = sys.gettrace()
    max_rss = process.memory_info().rss + MAX_MEMORY_BYTES
    deadline = time.thread_time() + timeout_seconds
    last_check_time = time.perf_counter()

    def check_limits(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal last_check_time
        if frame.f_code.co_filename != "<template>":
            return None
        if (now := time.perf_counter()) > last_check_time + 0.001:
            last_check_time = now
            if time.thread_time() > deadline:
                raise TimeoutError(f"it exceeded the timeout of {timeout_seconds:.0f} s")
            if process.memory_info().rss > max_rss:
                raise MemoryError(f"it exceeded the memory limit of {MAX_MEMORY_BYTES >> 20} MiB")
        return check_limits

    sys.settrace(check_limits)
    try:
        yield
    finally:
        sys.settrace(previous_trace)


class _GenerationExtension(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012

    @override
    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_template_error(message: str) -> NoReturn:
    raise ModelError(f"the model's chat template rejects these messages: {message}")
