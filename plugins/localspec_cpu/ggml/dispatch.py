"""Assigns dispatch entries to tensors: compiled kernels, packed weights and scratch memory."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, addressof, c_bool, c_void_p
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from time import perf_counter

from localspec_cpu.codegen.compiler import CompiledModule, build_module, compute_cache_key
from localspec_cpu.codegen.isa import Isa
from localspec_cpu.ggml import weight_cache
from localspec_cpu.ggml.bindings import Ggml
from localspec_cpu.ggml.graph_scan import LayerCache
from localspec_cpu.ggml.hook import emit_hook
from localspec_cpu.ggml.weight_cache import ByteArray
from localspec_cpu.kernels import attention, matmul
from localspec_cpu.kernels.formats import FORMATS
from localspec_cpu.kernels.packing import compute_packed_size
from localspec_cpu.kernels.structs import SCRATCH_HEADER_BYTES, DispatchEntry, Tensor

_PackFunction = CFUNCTYPE(None, c_void_p, c_void_p)
_HookFunction = CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)


class KernelDispatcher:
    """Owns the dispatch entries and their buffers, so it must outlive the last forward pass."""

    def __init__(
        self,
        ggml: Ggml,
        isa: Isa,
        thread_count: int,
        cache_directory: Path,
        model_stamp: str = "",
        like_ggml: bool = False,
    ) -> None:
        """`model_stamp` is the cache key of the weights. If it is empty, they are not cached."""
        self.ggml = ggml
        self.isa = isa
        self.thread_count = thread_count
        self.cache_directory = cache_directory
        self.hook_address = build_module(cache_directory, emit_hook, ggml.op_codes).get_address(
            "hook"
        )
        self._model_stamp = model_stamp
        self._like_ggml = like_ggml
        # Tensors hold raw pointers to these objects, which the lists keep alive.
        self._model_allocations: list[object] = []
        self._context_allocations: list[object] = []
        self._unsaved_weights: dict[Path, ByteArray] = {}

    def register_weights(self, weights: Sequence[Tensor]) -> None:
        """Pack those of `weights` that have no dispatch entry, and give each one."""
        weights = [tensor for tensor in weights if not tensor.dispatch_entry]
        if not weights:
            return
        isa = self.isa
        modules = []
        scratch_size = 0
        for tensor in weights:
            format = FORMATS[self.ggml.get_type_name(tensor)]
            if self._like_ggml:
                format = replace(format, groups_per_scale=format.groups_per_block)
            modules.append(
                build_module(
                    self.cache_directory, matmul.emit_matmul, format, isa, tensor.has_experts
                )
            )
            scratch_size = max(scratch_size, matmul.compute_scratch_size(format, tensor.ne[0], isa))
        packed_sizes = (compute_packed_size(tensor, isa) for tensor in weights)
        *offsets, total_size = accumulate(packed_sizes, initial=0)
        key = compute_cache_key((self._model_stamp, isa, [tensor.name for tensor in weights]))
        path = self.cache_directory / "packed" / key
        cached = None
        if self._model_stamp:
            cached = weight_cache.load_weights(path, total_size, self.thread_count)
        packed = weight_cache.allocate_aligned(total_size) if cached is None else cached
        scratch = self._allocate_scratch(scratch_size)
        self._model_allocations += packed, scratch

        def register_tensor(tensor: Tensor, module: CompiledModule, offset: int) -> None:
            address = packed.ctypes.data + offset
            if cached is None:
                _PackFunction(module.get_address("pack"))(addressof(tensor), address)
            if tensor.buffer and self.ggml.backend_buffer_name(tensor.buffer) == b"CPU_Mapped":
                weight_cache.release_pages(tensor.data, self.ggml.nbytes(tensor))
            entry = _attach_entry(
                tensor, scratch, module.get_address("matmul"), packed_weights=address
            )
            self._model_allocations.append(entry)

        start_time = perf_counter()
        with ThreadPoolExecutor(self.thread_count) as pool:
            list(pool.map(register_tensor, weights, modules, offsets))
        is_slow = perf_counter() - start_time > weight_cache.MIN_PACKING_SECONDS
        if self._model_stamp and cached is None and is_slow:
            self._unsaved_weights[path] = packed

    def save_packed_weights(self) -> None:
        """Write the weights that were slow to pack to the disk cache."""
        while self._unsaved_weights:
            weight_cache.save_weights(*self._unsaved_weights.popitem(), self.thread_count)

    def register_caches(self, caches: Sequence[LayerCache]) -> None:
        """Give `caches` dispatch entries, and free the entries and scratch of the previous call.

        Invariant: a model has one context at a time. The KV cache tensors of an earlier context
        that was still in use would be left with dangling pointers.
        """
        scratch_sizes = (
            attention.compute_scratch_size(*cache.head_sizes, cache.keys.ne[1], self.isa)
            for cache in caches
        )
        scratch = self._allocate_scratch(max(scratch_sizes, default=0))
        self._context_allocations = [scratch]
        for cache in caches:
            module = build_module(
                self.cache_directory, attention.emit_attention, *cache.head_sizes, self.isa
            )
            attend = module.get_address("attend")
            for tensor, name in ((cache.keys, "store_keys"), (cache.values, "store_values")):
                entry = _attach_entry(
                    tensor, scratch, attend, store_kernel=module.get_address(name)
                )
                self._context_allocations.append(entry)

    def rewrite_nodes(self, nodes: Sequence[Tensor]) -> None:
        """Call the hook for each of `nodes`, as llama.cpp does before a forward pass."""
        null_observer = c_void_p()
        for node in nodes:
            _HookFunction(self.hook_address)(addressof(node), True, addressof(null_observer))

    def _allocate_scratch(self, size: int) -> ByteArray:
        """For each thread, a zeroed header and at least `size` bytes, in whole pages."""
        size += SCRATCH_HEADER_BYTES
        size += -size % 4096
        scratch = weight_cache.allocate_aligned(self.thread_count * size)
        scratch = scratch.reshape(self.thread_count, size)
        scratch[:, :SCRATCH_HEADER_BYTES] = 0
        return scratch


def _attach_entry(
    tensor: Tensor,
    scratch: ByteArray,
    compute_kernel: int,
    *,
    store_kernel: int = 0,
    packed_weights: int = 0,
) -> DispatchEntry:
    entry = DispatchEntry(
        compute_kernel, store_kernel, packed_weights, scratch.ctypes.data, scratch.shape[1]
    )
    tensor.dispatch_entry = addressof(entry)
    return entry
