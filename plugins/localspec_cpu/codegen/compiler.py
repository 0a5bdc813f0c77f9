"""Compiles a kernel generator's IR, caches the object code on disk, and loads it."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from localspec.plugin import open_atomic
from localspec_cpu.codegen.isa import Isa

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CompiledModule:
    """Loaded machine code. Its addresses are valid for the lifetime of this object."""

    def __init__(self, object_code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def get_address(self, function_name: str) -> int:
        address: int = self._engine.get_function_address(function_name)
        return address


def get_host_features() -> dict[str, bool]:
    return dict(llvm.get_host_cpu_features())


def compute_cache_key(inputs: object) -> str:
    """The file name of an artifact that this toolchain built from `inputs`."""
    return hashlib.sha256(f"{_hash_toolchain()} {inputs!r}".encode()).hexdigest()[:32]


@cache
def build_module(
    cache_directory: Path, generator: Callable[..., None], *arguments: Any
) -> CompiledModule:
    """Load the code that `generator(module, *arguments)` emits, compiling it on a cache miss.

    The cache key uses the `repr` of `arguments`, which must therefore determine the code.
    """
    key = compute_cache_key((generator.__module__, generator.__name__, arguments))
    path = cache_directory / "code" / key
    with suppress(OSError):
        content = path.read_bytes()
        checksum, object_code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(object_code).digest() == checksum:
            return CompiledModule(object_code)

    module = ir.Module()
    generator(module, *arguments)
    isa = next((argument for argument in arguments if isinstance(argument, Isa)), None)
    object_code = _compile_module(module, isa.disabled_features if isa else ())
    with suppress(OSError):  # without a writable cache, the next run compiles again
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_atomic(path, sync=False) as stream:  # the checksum detects a torn write
            stream.write(hashlib.sha256(object_code).digest() + object_code)
    return CompiledModule(object_code)


def _compile_module(module: Any, disabled_features: Sequence[str]) -> bytes:
    machine = _create_target_machine(disabled_features)
    parsed_module = llvm.parse_assembly(str(module))
    parsed_module.triple = machine.triple
    parsed_module.data_layout = str(machine.target_data)
    parsed_module.verify()
    # The generators unroll and vectorize, so only cleanup passes are needed.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed_module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(2)))
    object_code: bytes = machine.emit_object(parsed_module)
    return object_code


def _create_target_machine(disabled_features: Sequence[str] = ()) -> Any:
    features = llvm.get_host_cpu_features().flatten()
    features += "".join(f",-{feature}" for feature in disabled_features)
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)


@cache
def _hash_toolchain() -> str:
    """A digest of the other inputs to compilation: the whole plugin's source, LLVM and the CPU."""
    sources = [file.read_bytes() for file in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))]
    inputs = llvmlite.__version__, llvm.get_host_cpu_name(), get_host_features(), sources
    return hashlib.sha256(repr(inputs).encode()).hexdigest()
