"""Recovers the JSON Schema that llama-cpp-python compiled to GBNF.

Its GBNF fixes the order of properties and loses bounds, so the engine takes the schema instead.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Self, override

from llama_cpp import llama_grammar
from llama_cpp.llama_grammar import JSON_GBNF, json_schema_to_gbnf

from localspec.config.forms import Form, Gbnf, Json
from localspec.errors import UsageError
from localspec.plugin import find_grammars

type Schema = Mapping[str, Any]

_ANY_OBJECT = {"type": "object"}


class LlamaGrammar(llama_grammar.LlamaGrammar):
    """llama_cpp's LlamaGrammar, with the schema that it was compiled from."""

    schema: Schema | None = None

    @classmethod
    @override
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> Self:
        grammar = cls(_grammar=json_schema_to_gbnf(json_schema))
        grammar.schema = json.loads(json_schema)
        return grammar


def attach_schema(
    grammar: llama_grammar.LlamaGrammar,
    chat_arguments: Mapping[str, Any] | None,
    prompt: str | list[int],
) -> llama_grammar.LlamaGrammar:
    """`grammar`, with the schema among the arguments in `chat` that it was compiled from."""
    if getattr(grammar, "schema", None) is not None or not chat_arguments:
        return grammar
    schemas = {
        name: schema
        for name, schema in _list_schemas(chat_arguments)
        if _compile_schema(schema) == grammar._grammar
    }
    if not schemas:
        return grammar
    # Tools may share a GBNF. A chat handler ends the prompt with the called tool's name.
    text = prompt.removesuffix("<|content|>").rstrip(":\n") if isinstance(prompt, str) else ""
    name = max(filter(text.endswith, schemas), key=len, default=next(iter(schemas)))
    attached = LlamaGrammar(_grammar=grammar._grammar)
    attached.schema = schemas[name]
    return attached


def build_form(grammar: llama_grammar.LlamaGrammar) -> Form:
    """Keywords that can't be enforced are skipped. An invalid schema falls back to the GBNF."""
    if (schema := getattr(grammar, "schema", None)) is not None:
        with suppress(UsageError):
            find_grammars().check(form := Json(schema, strict=False))
            return form
    return Json(_ANY_OBJECT) if grammar._grammar == JSON_GBNF else Gbnf(grammar._grammar)


def _compile_schema(schema: Schema | None) -> str:
    with suppress(Exception):  # the converter fails in many ways, and handlers then allow any JSON
        return JSON_GBNF if schema is None else str(json_schema_to_gbnf(json.dumps(schema)))
    return JSON_GBNF


def _list_schemas(chat_arguments: Mapping[str, Any]) -> Iterator[tuple[str, Schema | None]]:
    """Each schema that a handler may compile, with its tool's name or "", by precedence."""
    functions = [
        *(chat_arguments["functions"] or ()),
        *(tool["function"] for tool in chat_arguments["tools"] or ()),
    ]
    tools = {
        function["name"]: function["parameters"]
        for function in functions
        if "parameters" in function
    }
    choice = chat_arguments["function_call"] or chat_arguments["tool_choice"]
    if isinstance(choice, dict) and (name := choice.get("function", choice).get("name")) in tools:
        yield name, tools[name]
        return
    if (response_format := chat_arguments["response_format"] or {}).get("type") == "json_object":
        yield "", response_format.get("schema")
    yield from tools.items()
