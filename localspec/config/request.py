"""A generation request: the prompt and its options."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from localspec.config.forms import Form, Gbnf, Json, Regex
from localspec.config.messages import Message, Tool
from localspec.config.sampling import MAX_DRAFT, Sampling
from localspec.errors import UsageError

RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
)
"""Template variables that a request can't set."""


@dataclass(frozen=True)
class Request:
    """One prompt, with its options.

    The constructor checks ranges and combinations. Plugins interpret `accept`, the constraint and
    the tools' schemas, so `engine.validation` checks those when the request runs.
    """

    prompt: str | Sequence[Message] | Sequence[int]
    """One user message, a conversation for the chat template, or token IDs if `raw` is set."""
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    accept: str = "exact"
    """The acceptance rule for draft tokens, as `--accept` takes it."""
    stop: str | Sequence[str] = ()
    """Stop strings."""
    raw: bool = False
    """Text completion: skip the chat template, and parse control tokens in the prompt."""
    reasoning: bool | None = None
    """The template's `enable_thinking`. None, like True, enables reasoning."""
    max_draft: int = MAX_DRAFT
    """The maximum number of draft tokens in one forward pass. 0 disables speculation."""
    odds: bool = False
    """Logprobs: whether each `Token` has the target's logprobs, in `Token.odds`."""
    repeatable: bool = True
    """Whether a seed must be deterministic under every rule, even if that needs a full prefill."""
    rivals: int = 0
    """Top logprobs: how many of the most probable tokens `Token.odds.rivals` lists."""
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    penalize_prompt: bool = True
    """Whether the penalties count the prompt's tokens, as well as the generated ones."""
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    """A grammar in llama.cpp's GBNF."""
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_calls: bool = True
    """OpenAI's `parallel_tool_calls`."""
    constrain_tools: bool = True
    """Whether a grammar constrains each call's arguments to its tool's schema."""
    cache_prompt: bool = True
    """Whether the prefill may reuse the KV cache of the previous request."""
    template_variables: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """JSON values for the chat template, such as `reasoning_effort`."""
    continue_final_message: bool = True
    """Whether the output continues a final assistant message, instead of starting a new turn."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 0:
            raise UsageError(f"max_tokens (-n) must be 0 or more, not {self.max_tokens}")
        if self.max_draft < 0:
            raise UsageError(
                f"max_draft (--spec-draft-n-max) must be 0 or more, not {self.max_draft}"
            )
        if self.rivals < 0:
            raise UsageError(f"rivals must be 0 or more, not {self.rivals}")
        if not all(abs(bias) <= 1e4 or bias == -math.inf for bias in self.logit_bias.values()):
            raise UsageError("a logit bias must be between -10,000 and 10,000, or -inf")
        if "" in self.stop_strings:
            raise UsageError("a stop string can't be empty")
        self._check_prompt()
        self._check_tools()
        self._check_template_variables()
        if sum(value is not None for value in (self.json_schema, self.regex, self.grammar)) > 1:
            raise UsageError("a request takes only one of a JSON Schema, a regex and a grammar")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def constraint(self) -> Form | None:
        """The form of `json_schema`, `regex` or `grammar`, whichever is set."""
        if self.json_schema is not None:
            return Json(self.json_schema)
        if self.regex is not None:
            return Regex(self.regex)
        return None if self.grammar is None else Gbnf(self.grammar)

    @property
    def offered_tools(self) -> Sequence[Tool]:
        """The tools that the prompt lists."""
        return () if self.tool_choice == "none" else self.tools

    @property
    def named_tool(self) -> Tool | None:
        """The tool that `tool_choice` forces a call to."""
        return self.tool_choice if isinstance(self.tool_choice, Tool) else None

    @property
    def assistant_prefill(self) -> Message | None:
        """The assistant prefill: the final assistant message, if the output continues it.

        A constraint describes a whole message, so constrained output starts a new turn.
        """
        final = self.prompt[-1] if self.prompt else None
        if isinstance(final, Message) and final.role == "assistant" and not final.tool_calls:
            return final if self.continue_final_message and not self.constraint else None
        return None

    def _check_template_variables(self) -> None:
        if reserved := RESERVED_VARIABLES & self.template_variables.keys():
            raise UsageError(f"template_variables can't set {min(reserved)}")
        try:
            json.dumps(dict(self.template_variables))
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"template_variables must contain JSON values: {error}") from error

    def _check_prompt(self) -> None:
        if isinstance(self.prompt, str):
            return
        if self.raw and not all(isinstance(token, int) for token in self.prompt):
            raise UsageError("a raw prompt is plain text, so it takes no system prompt or messages")
        if not self.raw and not all(isinstance(message, Message) for message in self.prompt):
            raise UsageError("the prompt must be text, or a list of Message(role, content)")

    def _check_tools(self) -> None:
        names = [tool.name for tool in self.tools]
        if self.raw and names:
            raise UsageError("a raw prompt takes no tools")
        if len(set(names)) < len(names):
            raise UsageError(f"two tools are named {max(names, key=names.count)}")
        if not self.named_tool and self.tool_choice not in ("auto", "none", "required"):
            raise UsageError("tool_choice must be auto, none, required or one of the tools")
        if self.named_tool and self.named_tool not in self.tools:
            raise UsageError(f"tool_choice names {self.named_tool.name}, which is not in tools")
        if self.tool_choice == "required" and not names:
            raise UsageError("tool_choice is required, but there are no tools")
