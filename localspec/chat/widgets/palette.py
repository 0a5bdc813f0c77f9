"""Colours and styles, for dark themes and for light ones."""

from dataclasses import dataclass
from functools import cached_property

from rich.console import Console
from rich.style import Style
from rich.theme import Theme

SOURCE_LABELS = {
    "target": "target",
    "model": "draft model",
    "lookup": "lookup",
    "recycling": "recycling",
    "relaxed": "relaxed",
}


@dataclass(frozen=True)
class Palette:
    accent: str
    muted: str
    drafted: str
    model_free: str
    warning: str
    panel: str
    code_theme: str

    def get_source_style(self, name: str) -> Style:
        """The style for a `TokenInfo.source`. A text attribute distinguishes it without colour."""
        return self._source_styles.get(name, self._source_styles["lookup"])

    @cached_property
    def _source_styles(self) -> dict[str, Style]:
        return {
            "target": Style(),
            "model": Style(color=self.drafted, underline=True),
            "lookup": Style(color=self.model_free, bold=True),
            "recycling": Style(color=self.model_free, italic=True),
            "relaxed": Style(color=self.warning, reverse=True),
        }

    @cached_property
    def console(self) -> Console:
        parts = ("list", "item.number", "link_url", "table.border")
        styles = {
            **dict.fromkeys(parts, self.accent),
            **dict.fromkeys(("h1", "h2", "h3", "h4", "table.header"), f"bold {self.accent}"),
            "code": f"{self.drafted} on {self.panel}",
            "code_block": "none",
            "block_quote": self.muted,
            "link": "none",
        }
        theme = Theme({f"markdown.{part}": style for part, style in styles.items()})
        return Console(theme=theme, color_system="truecolor", force_terminal=True, no_color=False)


DARK = Palette("#6cb6ff", "#8b949e", "#6bd18a", "#d2a8ff", "#ffa657", "#24292f", "github-dark")
LIGHT = Palette("#0550ae", "#59636e", "#116329", "#7129cc", "#b33c00", "#f6f8fa", "default")
