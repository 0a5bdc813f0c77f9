"""Selects the tool-call format for a template, and adapts a conversation to it."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from localspec.config.messages import Message, Tool
from localspec.prompting.template import ChatTemplate
from localspec.prompting.tools.arguments import JsonNotation
from localspec.prompting.tools.inlining import add_instructions, inline_tool_use
from localspec.prompting.tools.probe import NO_SUPPORT, ToolSupport, probe_template
from localspec.prompting.tools.schemas import ArgumentSchema, has_joint_keywords
from localspec.prompting.tools.syntax import CallSyntax
from localspec.prompting.turns import merge_consecutive_messages

_support_cache: WeakKeyDictionary[ChatTemplate, ToolSupport] = WeakKeyDictionary()


def select_support(template: ChatTemplate, tools: Sequence[Tool] = ()) -> ToolSupport:
    """The template's own support, unless its notation can't enforce a strict tool's schema."""
    if template not in _support_cache:
        _support_cache[template] = probe_template(template)
    support = _support_cache[template]
    if isinstance(support.syntax.notation, JsonNotation):
        return support
    objects = (
        branch
        for tool in tools
        if tool.strict
        for branch in ArgumentSchema(tool.schema).list_objects()
    )
    return NO_SUPPORT if any(map(has_joint_keywords, objects)) else support


def select_syntax(template: ChatTemplate, tools: Sequence[Tool]) -> CallSyntax:
    """The format in which the model calls `tools`."""
    return select_support(template, tools).syntax


def adapt_conversation(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[Sequence[Message], Sequence[Tool]]:
    """The messages and tools to pass to `template`. What it can't render becomes message text."""
    if not tools and not any(message.uses_tools for message in messages):
        return messages, tools
    support = select_support(template, tools)
    messages = list(inline_tool_use(messages, support, may_call=bool(tools)))
    if tools and not support.lists_tools:
        messages, tools = add_instructions(messages, tools, support.syntax), ()
    if not support.renders_results:
        messages = merge_consecutive_messages(messages)
    return messages, tools
