"""The callback through which a long operation reports progress to its front end."""

from collections.abc import Callable

type Progress = Callable[[str, float], None]
"""Called with the task's description and its completed fraction, from 0 to 1."""


def ignore_progress(task: str, fraction: float) -> None:
    """A Progress callback that does nothing."""
