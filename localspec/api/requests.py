"""OpenAI request bodies, and their conversion to the engine's `Request`.

An undefined field is ignored, and the response lists it in `ignored_fields`.
"""

import json
import math
from dataclasses import fields, replace
from typing import Annotated, Any, Literal, override

from pydantic import BaseModel, ConfigDict, Field, Json, StrictInt, model_validator

from localspec.config.messages import Message, Tool, ToolCall
from localspec.config.request import RESERVED_VARIABLES, Request
from localspec.config.sampling import Sampling
from localspec.engine.validation import validate_request
from localspec.errors import UsageError

MAX_CHOICES = 16
MAX_TOP_LOGPROBS = 20
DEFAULT_COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""

ALIASES = {
    # llama-server
    "n_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "n_cmpl": "n",
    # vLLM
    "repetition_penalty": "repeat_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "structured_outputs.json": "json_schema",
    "structured_outputs.regex": "regex",
    "structured_outputs.grammar": "grammar",
    "structured_outputs.choice": "guided_choice",
    # Ollama
    "reasoning.effort": "reasoning_effort",
    "num_predict": "max_tokens",
    "options.num_predict": "max_tokens",
    "options.temperature": "temperature",
    "options.stop": "stop",
    **{f"options.{field.name}": field.name for field in fields(Sampling) if field.name != "temp"},
}
"""Other servers' field names, each with its canonical field, which takes precedence."""

_ALIAS_PARENTS = {alias.partition(".")[0] for alias in ALIASES if "." in alias}

TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _drop_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class WireModel(BaseModel):
    """Ignores unknown keys, which clients add to messages, and treats null as omitted."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_input(cls, value: Any) -> Any:
        return cls._resolve_aliases(_drop_nulls(value)) if type(value) is dict else value

    @classmethod
    def _resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values


class TextPartParam(WireModel):
    type: Literal["text"]
    text: str


class FunctionCallParam(WireModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCallParam(WireModel):
    id: str = ""
    function: FunctionCallParam

    def to_tool_call(self) -> ToolCall:
        arguments = self.function.arguments
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return ToolCall(self.function.name, text, self.id)


class MessageParam(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPartParam] = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCallParam] = []
    tool_call_id: str = ""
    function_call: None = None

    @override
    @classmethod
    def _resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        reasoning = values.get("reasoning")  # vLLM's and Ollama's name
        return {"reasoning_content": reasoning} | values if isinstance(reasoning, str) else values

    def to_message(self) -> Message:
        content = self.content
        return Message(
            "system" if self.role == "developer" else self.role,
            content if isinstance(content, str) else "\n".join(part.text for part in content),
            [call.to_tool_call() for call in self.tool_calls],
            self.tool_call_id,
            self.reasoning_content,
        )


class FunctionParam(WireModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class ToolParam(WireModel):
    type: Literal["function"] = "function"
    function: FunctionParam

    def to_tool(self) -> Tool:
        function = self.function
        parameters = function.parameters or {"properties": {}}
        return Tool(function.name, function.description, parameters, function.strict)


class AllowedToolsParam(WireModel):
    mode: Literal["auto", "required"]
    tools: list[ToolParam]


class AllowedToolsChoiceParam(WireModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedToolsParam


class JsonSchemaParam(WireModel):
    value: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormatParam(JsonSchemaParam):
    """llama-server also accepts `schema` as a sibling of `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaParam | None = None


class StreamOptions(WireModel):
    include_usage: bool = False


class TemplateOptions(WireModel):
    """Any other key is a variable for the chat template."""

    model_config = ConfigDict(extra="allow")
    enable_thinking: bool | None = None


class RequestBody(WireModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=-1)
    stop: str | Annotated[list[str], Field(max_length=64)] | None = None
    seed: int | None = None
    temp: float | None = Field(None, alias="temperature", ge=0, le=1000)
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormatParam = ResponseFormatParam(type="text")
    json_schema: dict[str, Any] | Json[dict[str, Any]] | None = None
    format: dict[str, Any] | Literal["json", ""] = ""
    guided_choice: list[str] = []
    regex: str | None = None
    grammar: str | None = None
    accept: str | None = None
    cache_prompt: bool = True
    echo: bool = False
    model: str = ""
    """Ignored: the server has one model."""

    @override
    @classmethod
    def _resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        for parent in _ALIAS_PARENTS:
            if isinstance(values.get(parent), dict):
                children = _drop_nulls(values.pop(parent))
                values |= {f"{parent}.{key}": value for key, value in children.items()}
        names = {field.alias or name for name, field in cls.model_fields.items()}
        for alias, name in ALIASES.items():
            if alias in values and alias not in names and name in names and name not in values:
                values[name] = values.pop(alias)
        return values

    def list_ignored_fields(self) -> list[str]:
        return sorted(self.model_extra or ())

    def build_requests(self, defaults: Request) -> list[Request]:
        """Return one request for each choice of the response."""
        raise NotImplementedError

    def _build_choice_requests(
        self, defaults: Request, token_limit: int | None, **overrides: Any
    ) -> list[Request]:
        sampling_options = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        if self.seed not in (None, -1):  # clients send any 64-bit integer, signed or not
            sampling_options["seed"] %= 2**64
        sampling = defaults.sampling.apply_options(**sampling_options)
        seed = sampling.seed
        stop_strings = [self.stop] if isinstance(self.stop, str) else self.stop
        overrides |= {
            "max_tokens": defaults.max_tokens if token_limit in (None, -1) else token_limit,
            "stop": defaults.stop if stop_strings is None else list(filter(None, stop_strings)),
            "accept": defaults.accept if self.accept is None else self.accept,
            "logit_bias": {
                token: -math.inf if bias == -100 else bias
                for token, bias in self.logit_bias.items()
            },
            "json_schema": self._get_json_schema(),
            "regex": self.regex,
            "grammar": self._get_grammar(),
            "repeatable": seed is not None,
            "cache_prompt": self.cache_prompt,
        }
        seeds = (None if seed is None else (seed + index) % 2**64 for index in range(self.n))
        request = validate_request(replace(defaults, **overrides))
        return [replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds]

    def _get_grammar(self) -> str | None:
        if not self.guided_choice:
            return self.grammar or None
        if self.grammar:
            raise UsageError("give only one of grammar and guided_choice")
        literals = (json.dumps(choice, ensure_ascii=False) for choice in self.guided_choice)
        return "root ::= " + " | ".join(literals)

    def _get_json_schema(self) -> dict[str, Any] | None:
        response_format = self.response_format
        if (
            sum((response_format.type != "text", self.json_schema is not None, self.format != ""))
            > 1
        ):
            raise UsageError("give only one of response_format, json_schema and format")
        if self.format != "":
            return self.format if isinstance(self.format, dict) else {"type": "object"}
        if response_format.type == "text":
            return self.json_schema
        if response_format.type == "json_schema" and not response_format.json_schema:
            raise UsageError("response_format has the type json_schema, but no json_schema")
        return (response_format.json_schema or response_format).value


class ChatCompletionRequest(RequestBody):
    messages: list[MessageParam] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    reasoning_effort: str | None = None
    think: bool | str | None = None
    """Ollama's flag for reasoning, or its name for reasoning_effort."""
    continue_final_message: bool | Literal["content"] = True
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    tools: list[ToolParam] = Field([], max_length=256)
    tool_choice: Literal["auto", "none", "required"] | ToolParam | AllowedToolsChoiceParam = "auto"
    parallel_tool_calls: bool = True
    constrain_tools: bool | None = None
    modalities: list[Literal["text"]] = []

    @override
    def list_ignored_fields(self) -> list[str]:
        reserved = RESERVED_VARIABLES.intersection(self.chat_template_kwargs.model_extra or ())
        names = (f"chat_template_kwargs.{name}" for name in reserved)
        return sorted([*super().list_ignored_fields(), *names])

    @override
    def build_requests(self, defaults: Request) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise UsageError("top_logprobs needs logprobs to be true")
        tools = [tool_param.to_tool() for tool_param in self.tools]
        choice = self.tool_choice
        if isinstance(choice, AllowedToolsChoiceParam):
            tools = [
                _find_tool(tool_param.to_tool(), tools) for tool_param in choice.allowed_tools.tools
            ]
            choice = choice.allowed_tools.mode
        options = self.chat_template_kwargs
        variables = options.model_dump(exclude=set(RESERVED_VARIABLES), exclude_none=True)
        enable_thinking = variables.pop("enable_thinking", None)
        if effort := self.reasoning_effort or (isinstance(self.think, str) and self.think):
            variables["reasoning_effort"] = effort
        switches = (
            enable_thinking,
            self.think,
            effort != "none" if effort else None,
            defaults.reasoning,
        )
        constrain = self.constrain_tools
        return self._build_choice_requests(
            defaults,
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            prompt=[message.to_message() for message in self.messages],
            odds=self.logprobs,
            rivals=self.top_logprobs,
            reasoning=next((switch for switch in switches if isinstance(switch, bool)), None),
            template_variables=variables,
            continue_final_message=bool(self.continue_final_message),
            tools=tools,
            tool_choice=choice if isinstance(choice, str) else _find_tool(choice.to_tool(), tools),
            parallel_calls=self.parallel_tool_calls,
            constrain_tools=defaults.constrain_tools if constrain is None else constrain,
        )


class CompletionRequest(RequestBody):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    logprobs: TopLogprobCount | None = None
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1

    @override
    def build_requests(self, defaults: Request) -> list[Request]:
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if is_batch else [prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise UsageError(
                f"{len(prompts)} prompts with n={self.n} exceed the limit of {MAX_CHOICES} choices"
            )
        if self.echo and (self.logprobs is not None or not isinstance(prompts[0], str)):
            raise UsageError("echo is supported only for a prompt of text, without logprobs")
        default_limit = (
            DEFAULT_COMPLETION_TOKENS if defaults.max_tokens is None else defaults.max_tokens
        )
        token_limit = default_limit if self.max_tokens is None else self.max_tokens
        overrides = {"raw": True, "odds": self.logprobs is not None, "rivals": self.logprobs or 0}
        return [
            request
            for prompt in prompts
            for request in self._build_choice_requests(
                defaults, token_limit, prompt=prompt, **overrides
            )
        ]


def _find_tool(chosen_tool: Tool, tools: list[Tool]) -> Tool:
    if match := next((tool for tool in tools if tool.name == chosen_tool.name), None):
        return match
    raise UsageError(f"tool_choice names {chosen_tool.name}, which is not in tools")
