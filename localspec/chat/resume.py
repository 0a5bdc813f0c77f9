"""Model names in a saved chat, and resolving them when the chat is resumed."""

import os
from contextlib import suppress
from pathlib import Path

from localspec.chat.conversation import Chat
from localspec.errors import LocalspecError, ModelError
from localspec.store.catalog import read_catalog, split_quant
from localspec.store.directory import ModelDirectory


def make_absolute(model: str) -> str:
    """`model` with an absolute path, if it names a local file or directory."""
    name, tag = split_quant(model.strip())
    path = os.path.expanduser(name)  # noqa: PTH111
    with suppress(LocalspecError):
        if os.path.exists(path) and name.lower() not in ("none", *read_catalog()):  # noqa: PTH110
            return ":".join(filter(None, (str(Path(path).absolute()), tag)))
    return model


def format_label(name: str, quant: str) -> str:
    """The short name that an answer shows for the model `name`."""
    stem = Path(name).name.removesuffix(".gguf")
    return stem if quant.lower() in stem.lower() else f"{stem}:{quant}"


def find_model(chat: Chat) -> str | None:
    """The `-m` value for the model of `chat`; None if it has neither `model` nor an answer."""
    if chat.model or not (answer := chat.last_answer) or not answer.run:
        return chat.model
    matches = _match_label(label := answer.run.model)
    if len(matches) != 1:
        cause = f"could be {' or '.join(matches)}" if matches else "can't be found"
        raise ModelError(f"this chat's model, {label}, {cause}; name it with /model or -m")
    return matches[0]


def _match_label(label: str) -> list[str]:
    """The models with this label in the catalog, the store and the working directory."""
    stem, quant = split_quant(label)
    repositories = (
        directory.name
        for directory in ModelDirectory.list_all()
        if directory.name.partition("/")[2] == stem.lower()
    )
    paths = (make_absolute(f"./{name}") for name in (stem, f"{stem}.gguf") if os.path.exists(name))  # noqa: PTH110
    stored_files = (
        str(file)
        for directory in ModelDirectory.list_all()
        for file in directory.find_files(f"{stem}.gguf")
    )
    names = [*(read_catalog().keys() & {stem})] or [*repositories, *paths] or [*stored_files]
    return [
        name if not quant or _get_default_quant(name) == quant else f"{name}:{quant}"
        for name in names
    ]


def _get_default_quant(name: str) -> str | None:
    """The quantization of the stored file that `name` resolves to without a tag, if any."""
    # These load llama.cpp, which the UI process otherwise doesn't need.
    from localspec.runtime.metadata import read_metadata
    from localspec.store.fetch import locate_model
    from localspec.store.reference import parse_reference

    model = parse_reference(name)
    return read_metadata(path).quant if not model.quant and (path := locate_model(model)) else None
