"""Replaces absolute paths with short labels, so that a shared report exposes no local directory."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import is_dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

type Parts = tuple[str, ...]


def shorten_paths(names: Iterable[str]) -> dict[str, str]:
    """A distinct label for each name. An absolute path keeps its file name, and only those
    directories that distinguish it from other paths with that file name."""
    names = list(names)
    paths = {name: PureWindowsPath(name).parts for name in names if _is_absolute(name)}
    labels = _label_paths(set(paths.values()), depth=1)
    return {name: "/".join(labels[paths[name]]) if name in paths else name for name in names}


class PathRedactor:
    """Finds the absolute paths that are values in `results`, and replaces them in any text."""

    def __init__(self, results: object) -> None:
        paths: set[str] = set()

        def collect_paths(text: str) -> str:
            paths.update(filter(_is_absolute, text.split(", ")))  # a title lists several models
            return text

        _map_strings(results, collect_paths)
        self._labels = shorten_paths(paths)
        self._labels |= {_escape_quotes(p): _escape_quotes(v) for p, v in self._labels.items()}
        longest_first = sorted(self._labels, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._pattern = re.compile(rf"""(?<![^\s'"])(?:{alternatives})""")

    def redact_paths[Value](self, value: Value) -> Value:
        redacted: Value = _map_strings(value, self._redact_text)
        return redacted

    def _redact_text(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._labels[match[0]], text)


def _is_absolute(name: str) -> bool:
    """PureWindowsPath accepts both separators, and results may come from another system."""
    return bool((path := PureWindowsPath(name)).root and path.name)


def _label_paths(paths: Collection[Parts], depth: int) -> dict[Parts, Parts]:
    """Groups `paths` by the component at `depth` from the end, until each is alone."""
    groups: dict[Parts, list[Parts]] = defaultdict(list)
    for path in paths:
        groups[path[-depth:][:1] if depth <= len(path) else ()].append(path)
    labels: dict[Parts, Parts] = {}
    for component, group in groups.items():
        suffix = component if depth == 1 or len(groups) > 1 else ()
        suffix = tuple(filter(None, (part.strip(":\\") for part in suffix)))  # without the root
        prefixes = _label_paths(group, depth + 1) if len(group) > 1 else {group[0]: ()}
        labels |= {path: prefix + suffix for path, prefix in prefixes.items()}
    return labels


def _escape_quotes(text: str) -> str:
    """As `shlex.quote` writes `text` between its quotes."""
    return text.replace("'", "'\"'\"'")


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    match value:
        case str():
            return convert(value)
        case list() | tuple():
            return type(value)(_map_strings(item, convert) for item in value)
        case dict():
            return {convert(key): _map_strings(item, convert) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{k: _map_strings(v, convert) for k, v in vars(value).items()})
    return value
