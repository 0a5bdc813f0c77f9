"""The one-line bars around the composer: status, progress and key hints."""

from pathlib import Path
from typing import override

from rich.cells import cell_len
from rich.text import Text
from textual.strip import Strip
from textual.widget import Widget

from localspec.chat.conversation import Turn
from localspec.chat.protocol import ProgressUpdate
from localspec.chat.session import Session
from localspec.chat.widgets.palette import DARK, Palette
from localspec.system.escaping import escape_control_characters


class TextBar(Widget):
    """One line, which is refreshed only when its text changes."""

    text = Text()

    def set_text(self, text: Text) -> None:
        if text != self.text:
            self.text = text
            self.refresh()

    @override
    def render_line(self, y: int) -> Strip:
        text = Text.assemble(self.text)
        text.truncate(self.size.width, overflow="ellipsis", pad=True)
        return Strip(text.render(DARK.console)).apply_style(self.rich_style)


def format_stats(turn: Turn | None) -> list[str]:
    """The rate, the speed-up over the estimated plain rate, and the acceptance rate."""
    if not turn or not turn.run or not (tokens_per_second := turn.tokens_per_second):
        return []
    parts = [
        f"{tokens_per_second:.0f} tok/s"
        if tokens_per_second >= 100
        else f"{tokens_per_second:.1f} tok/s"
    ]
    if turn.run.plain_tps and (acceptance_rate := turn.acceptance_rate) is not None:
        parts += [f"≈{tokens_per_second / turn.run.plain_tps:.1f}x", f"{acceptance_rate:.0%} kept"]
    return parts


def format_status(session: Session, width: int, palette: Palette) -> Text:
    """To fit `width`, shorten the separators first, and then the middle of the model's name."""
    if not (model_info := session.model_info):
        name = escape_control_characters(Path(session.settings.model).name)
        return Text(f"{name or 'no model'} · not loaded")
    turn = session.partial_answer or session.chat.last_answer
    context_used = turn.run.prompt_tokens + len(turn.marks) if turn and turn.run else 0
    answer_setup = turn and turn.run and (turn.run.model, turn.run.accept)
    turn = turn if answer_setup == (model_info.model, session.settings.request.accept) else None
    lossy = model_info.lossy and not session.settings.is_plain
    rule = Text(escape_control_characters(session.settings.request.accept))
    rule = Text(f"{rule} LOSSY", f"bold {palette.warning}") if lossy else rule
    parts = [
        Text(model_info.backend),
        rule,
        *map(Text, format_stats(turn)),
        Text(f"{context_used}/{model_info.max_context}"),
    ]
    name = escape_control_characters(model_info.model)
    parts_width = sum(part.cell_len for part in parts)
    separator = " · " if cell_len(name) + parts_width + 3 * len(parts) <= width else "  "
    if (name_width := max(width - parts_width - len(separator) * len(parts), 9)) < len(name):
        name = f"{name[: name_width - 8]}…{name[-7:]}"
    return Text(separator).join([Text(name, "bold"), *parts])


def format_progress(progress: ProgressUpdate, width: int, palette: Palette) -> Text:
    text = Text(escape_control_characters(progress.task), palette.muted)
    if progress.fraction_done is None:
        return text.append("…")
    filled_width = round(20 * min(max(progress.fraction_done, 0), 1))
    text.truncate(max(width - 27, 8), overflow="ellipsis")
    text.append(f" {'━' * filled_width}", palette.accent)
    return text.append(f"{'─' * (20 - filled_width)} {progress.fraction_done:4.0%}")
