"""Digests of model files, and of the code, which can change while its version does not."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, entry_points, version
from importlib.util import find_spec
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.runtime.library import load_ggml_library
from localspec.runtime.metadata import list_shards
from localspec.system.files import write_text
from localspec.system.paths import compute_file_stamp, get_cache_directory
from localspec.system.progress import Progress, ignore_progress

DEPENDENCIES = "gguf", "jinja2", "jsonschema", "llguidance", "llvmlite", "numpy"
"""The other libraries that a measurement depends on."""


@cache
def compute_source_digest() -> str:
    """Of the Python source of localspec, its plugins and llama-cpp-python. It is the same on every
    machine that has the same code."""
    sha256 = hashlib.sha256()
    for name, path in _list_code_files(".py"):
        sha256.update(ascii((name, path.read_bytes().splitlines())).encode())
    return sha256.hexdigest()


@cache
def compute_build_digest() -> str:
    """Of the source, the native libraries of llama.cpp and the plugins, and `DEPENDENCIES`."""
    suffixes = ".so", ".dylib", ".dll", ".pyd"
    libraries = {path for _, path in _list_code_files(*suffixes)}
    loaded = Path(load_ggml_library()._name).parent  # LLAMA_CPP_LIB_PATH can select another build
    libraries |= {
        path
        for path in (*loaded.glob("*llama*"), *loaded.glob("*ggml*"))
        if path.suffix in suffixes
    }
    versions = {}
    for name in DEPENDENCIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    digests = sorted(compute_model_digest(path, ignore_progress) for path in libraries)
    return hashlib.sha256(ascii((compute_source_digest(), digests, versions)).encode()).hexdigest()


def _list_code_files(*suffixes: str) -> Iterator[tuple[str, Path]]:
    """Each file with one of `suffixes`, and its name relative to its installation directory."""
    plugins = {entry.module.partition(".")[0] for entry in entry_points(group="localspec")}
    for spec in filter(None, map(find_spec, sorted({"localspec", "llama_cpp", *plugins}))):
        for root in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            paths = root.rglob("*") if root.is_dir() else [root]
            code = (path for path in paths if path.suffix in suffixes and path.is_file())
            yield from sorted((path.relative_to(root.parent).as_posix(), path) for path in code)


def compute_model_digest(path: Path, progress: Progress) -> str:
    """The SHA-256 of a model's shards, cached until they change."""
    shards = list_shards(path)
    cache_file = get_cache_directory() / "sha256" / compute_file_stamp(shards)
    with suppress(OSError):
        return cache_file.read_text()
    total_bytes = sum(file.stat().st_size for file in shards)
    bytes_read = 0
    sha256 = hashlib.sha256()
    for file in shards:
        with file.open("rb") as stream:
            while block := stream.read(1 << 22):
                sha256.update(block)
                progress(
                    f"Checking {file.name}", (bytes_read := bytes_read + len(block)) / total_bytes
                )
    with suppress(OSError, LocalspecError):
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        write_text(cache_file, sha256.hexdigest())
    return sha256.hexdigest()
