"""Chat messages, tool definitions and tool calls."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from localspec.errors import UsageError

TOOL_NAME_PATTERN = r"[\w.:/-]{1,128}"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"properties": {}})
    """The JSON Schema of its arguments."""
    strict: bool = False
    """Whether a schema keyword that can't be enforced is an error, instead of being skipped."""

    def __post_init__(self) -> None:
        if not re.fullmatch(TOOL_NAME_PATTERN, self.name):
            raise UsageError(
                f"a tool's name must be 1 to 128 letters, digits and _.:/-, not {self.name[:200]!r}"
            )
        if self.schema["type"] != "object":
            raise UsageError(f"the parameters of the tool {self.name} must have the type object")

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", **self.parameters}

    def to_openai_schema(self) -> dict[str, Any]:
        """The tool definition in the format of OpenAI's API and of chat templates."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON text."""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")

    def parse_arguments(self) -> dict[str, Any]:
        """Parse `arguments` for a chat template. This never fails, and does not validate them.

        Truncated JSON is closed. Any other text becomes the value of the key "arguments".
        """
        from pydantic_core import from_json  # unlike `json`, it limits the nesting depth

        data = self.arguments.strip().encode(errors="replace") or b"{}"
        value = None
        try:
            value = from_json(data)
        except ValueError as error:
            if str(error).startswith("EOF"):
                with suppress(ValueError):
                    value = from_json(data, allow_partial="trailing-strings")
        return value if isinstance(value, dict) else {"arguments": self.arguments}


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    """For the role "tool": the `id` of the call whose result is `content`."""
    reasoning: str = ""

    def __repr__(self) -> str:
        """Omits empty optional fields. The resume keys of saved comparisons hash this text."""
        fields = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if value or name in ("role", "content")
        )
        return f"Message({', '.join(fields)})"

    @property
    def uses_tools(self) -> bool:
        return bool(self.tool_calls) or self.role == "tool"

    @property
    def character_count(self) -> int:
        call_length = sum(len(call.name) + len(call.arguments) for call in self.tool_calls)
        return len(self.content) + len(self.reasoning) + call_length
