"""A comparison's progress on stderr: a bar on a terminal, and a line for each cell in a log."""

import sys
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from localspec.cli import terminal
from localspec.compare.runner import ComparisonStatus
from localspec.system.escaping import escape_control_characters


class ETADisplay:
    """Redraws only when called, because a refresh thread would disturb timings."""

    def __init__(self) -> None:
        self._task = ""
        self._live = Live(
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __call__(self, status: ComparisonStatus) -> None:
        task = escape_control_characters(status.task)
        remaining = _format_remaining_time(status.remaining_seconds)
        if sys.stderr.isatty():
            line = Table.grid(padding=(0, 1))
            bar = ProgressBar(1, status.fraction, width=20)
            line.add_row(
                bar,
                Text(f"{status.fraction:4.0%} {remaining}"),
                Text(task, no_wrap=True, overflow="ellipsis"),
            )
            self._live.start()
            self._live.update(line, refresh=True)
        elif task != self._task:
            terminal.print_notice(f"{status.fraction:.0%}, {remaining}: {task}")
        self._task = task

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()


def _format_remaining_time(seconds: float | None) -> str:
    if seconds is None:
        return "starting"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min left"
    return f"{minutes} min left" if seconds >= 90 else f"{max(5 * round(seconds / 5), 5)} s left"
