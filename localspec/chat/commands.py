"""The table of slash commands, for the composer, key bindings, the command palette and /help."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class SlashCommand:
    """`ChatScreen.action_<name>` implements it."""

    name: str
    help: str
    argument: str = ""
    """The argument's metavar, in brackets if it is optional."""
    key: str = ""

    @property
    def needs_argument(self) -> bool:
        return self.argument[:1] not in ("", "[")


COMMANDS = {
    command.name: command
    for command in (
        SlashCommand("regen", "Answer the last message again", key="ctrl+r"),
        SlashCommand("edit", "Edit the last message", key="ctrl+g"),
        SlashCommand("copy", "Copy the last answer, or its last code", "[code]"),
        SlashCommand("read", "Add a text file to the next message", "FILE"),
        SlashCommand("system", "Set the system prompt, or clear it", "[TEXT]"),
        SlashCommand("think", "Unfold or fold the model's thinking"),
        SlashCommand("tokens", "Show where each token came from", key="ctrl+t"),
        SlashCommand("compare", "Answer again beside the last answer", "[CHANGE]", "ctrl+b"),
        SlashCommand("model", "Change the model", "MODEL"),
        SlashCommand("quant", "Change its quantization", "QUANT"),
        SlashCommand("draft", "Change the draft: a model, auto or none", "MODEL"),
        SlashCommand("accept", "Change the rule, or go plain", "RULE"),
        SlashCommand("set", "Change a setting, or show them all", "[NAME VALUE]", "ctrl+s"),
        SlashCommand("chats", "Resume, export or delete a saved chat", key="ctrl+o"),
        SlashCommand("export", "Write this chat as .md or .json", "FILE"),
        SlashCommand("clear", "Start a new chat"),
        SlashCommand("help", "List the commands"),
        SlashCommand("exit", "Quit", key="ctrl+q"),
    )
}

_COMMAND_PATTERN = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)


def parse_command(text: str) -> tuple[str, str] | None:
    """Return (name, argument), or None if `text` is no command, as a path is not."""
    return (
        (match[1].lower(), match[2] or "") if (match := _COMMAND_PATTERN.fullmatch(text)) else None
    )


def format_help() -> str:
    lines = [
        f"{f'/{command.name} {command.argument}':<19}{command.help:<41}{command.key.title()}"
        for command in COMMANDS.values()
    ]
    key_hints = "Enter sends · Ctrl+J new line · ↑ history · Esc stops · PgUp scrolls"
    return "\n".join([*map(str.rstrip, lines), key_hints])
