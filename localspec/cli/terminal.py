"""Output to a terminal or a pipe, progress bars, and SIGINT handling."""

import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from localspec.system.escaping import escape_control_characters

if TYPE_CHECKING:
    import rich.progress

INTERRUPT_EXIT_CODE = 130

_SHOW_CURSOR = b"\x1b[?25h"
_CLOSED_PIPE_ERRNOS = {errno.EPIPE, errno.EINVAL} if sys.platform == "win32" else {errno.EPIPE}
_PROGRESS_DELAY = 0.4
"""The seconds from the first progress report until a bar is displayed."""


def write_output(text: str, *, stderr: bool = False) -> None:
    """Write and flush `text`. Control characters are escaped for a terminal, but not for a pipe."""
    if (stream := sys.stderr if stderr else sys.stdout) is None:
        return
    try:
        stream.write(escape_control_characters(text) if stream.isatty() else text)
        stream.flush()
    except OSError as error:
        if error.errno in _CLOSED_PIPE_ERRNOS:  # a reader such as `head` exited, which is no error
            os._exit(0)
        if not stderr:
            print_notice(f"error: can't write the output: {error.strerror}")
        os._exit(1)  # `sys.exit` would flush the stream again


def print_notice(line: str) -> None:
    write_output(f"localspec: {line}\n", stderr=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        write_output("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() + "\n")


def quit_on_interrupt() -> None:
    """Make SIGINT exit the process immediately.

    An exception can't unwind through llama.cpp's callbacks, and the store is crash-safe.
    """

    def exit_process(*signal_arguments: object) -> None:
        if sys.stderr.isatty():
            os.write(sys.stderr.fileno(), _SHOW_CURSOR + b"\n")
        os._exit(INTERRUPT_EXIT_CODE)

    signal.signal(signal.SIGINT, exit_process)


@contextmanager
def cancel_on_interrupt() -> Iterator[threading.Event]:
    """In this block, the first SIGINT only sets the yielded event, and a second one exits."""
    cancel = threading.Event()

    def request_cancel(*signal_arguments: object) -> None:
        quit_on_interrupt()
        cancel.set()

    signal.signal(signal.SIGINT, request_cancel)
    try:
        yield cancel
    finally:
        quit_on_interrupt()


class ProgressBar:
    """A Progress that draws the current task on stderr, if that is a terminal."""

    def __init__(self) -> None:
        self._start_time: float | None = None
        self._task = ""
        self._is_disabled = False
        self._bar: rich.progress.Progress | None = None

    def __call__(self, task: str, fraction_done: float) -> None:
        self._start_time = self._start_time or time.monotonic()
        elapsed = time.monotonic() - self._start_time
        if self._is_disabled or elapsed < _PROGRESS_DELAY or not sys.stderr.isatty():
            return
        if self._bar is None or task != self._task:
            self._bar = self._start_bar(task)
            self._task = task
        self._bar.update(self._bar.task_ids[0], completed=fraction_done)

    def clear_bar(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def disable_output(self) -> None:
        self._is_disabled = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear_bar()

    def _start_bar(self, task: str) -> rich.progress.Progress:
        from rich import console, progress

        self.clear_bar()
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
        )
        bar.add_task(escape_control_characters(task), total=1.0)
        bar.start()
        return bar
