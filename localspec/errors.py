"""The exceptions that users see. Each message is one line that names the cause."""


class LocalspecError(Exception):
    """The base class of the errors that the user can correct."""

    exit_code = 1


class UsageError(LocalspecError, ValueError):
    """An option or argument is invalid, regardless of the files and the hardware."""

    exit_code = 2


class ModelError(LocalspecError):
    """A model can't be found, fetched, converted or loaded."""


class ResourceError(ModelError):
    """An allocation failed or a model's file was modified. The request itself is valid."""


class ContextError(LocalspecError):
    """The prompt exceeds the context length, or the limit on its message count."""
