"""The Kernels protocol: scans a context's graph, self-tests its kernels, and registers tensors."""

import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, addressof, c_void_p, cast

from localspec.plugin import Coverage, Host, Unavailable, UsageError
from localspec_cpu.codegen.compiler import get_host_features
from localspec_cpu.codegen.isa import ISAS, list_supported_isas
from localspec_cpu.ggml.bindings import Ggml
from localspec_cpu.ggml.dispatch import KernelDispatcher
from localspec_cpu.ggml.graph_scan import LayerCache, find_supported_nodes
from localspec_cpu.ggml.kv_layout import convert_from_ggml, convert_to_ggml
from localspec_cpu.ggml.self_test import check_attention, check_matmul
from localspec_cpu.kernels.formats import FORMATS
from localspec_cpu.kernels.structs import Tensor

MOE_KNEE = 2
"""In a mixture of experts, each additional row reads the weights of additional experts."""


def load_kernels(host: Host) -> CpuKernels | Unavailable:
    if not (supported_isas := list_supported_isas(get_host_features())):
        return Unavailable(f"this CPU lacks {ISAS[-1].name}")
    isas_by_name = {_normalize_isa_name(isa.name): isa for isa in supported_isas}
    requested_name = os.environ.get("LOCALSPEC_ISA") or supported_isas[0].name
    if not (isa := isas_by_name.get(_normalize_isa_name(requested_name))):
        names = ", ".join(isa.name for isa in supported_isas)
        raise UsageError(
            f"LOCALSPEC_ISA must be an instruction set that this CPU supports: {names}"
        )
    ggml = Ggml(host.ggml_base, host.ggml_cpu)
    if not ggml.check_struct_layouts():
        return Unavailable("this build of ggml has an untested ggml_tensor layout")
    dispatcher = KernelDispatcher(
        ggml, isa, host.threads, host.cache / "cpu", host.stamp, host.like_ggml
    )
    return CpuKernels(dispatcher, host.keep_weights)


class CpuKernels:
    """Implements Kernels and CacheConverter for one model, which has one context at a time."""

    def __init__(self, dispatcher: KernelDispatcher, save_weights: bool) -> None:
        self.dispatcher = dispatcher
        self.name = dispatcher.isa.name
        self._save_weights = save_weights
        self._caches: list[LayerCache] = []
        self._observer = c_void_p()
        self.callback = dispatcher.hook_address, addressof(self._observer)

    def handles(self, weight_type: str) -> bool:
        return weight_type in FORMATS

    def adopt(self, trace: Callable[[], None]) -> Coverage:
        """The previous context must have been freed, since this frees its dispatch entries."""
        dispatcher = self.dispatcher
        ggml = dispatcher.ggml
        scan = find_supported_nodes(self._collect_nodes(trace), ggml, dispatcher.isa)
        variants = [(ggml.get_type_name(tensor), tensor.has_experts) for tensor in scan.weights]
        head_sizes = {cache.head_sizes for cache in scan.caches}

        # With more than one thread, OpenMP's workers would spin while the weights are packed.
        test_dispatcher = KernelDispatcher(ggml, dispatcher.isa, 1, dispatcher.cache_directory)
        passed_variants = {
            variant for variant in set(variants) if check_matmul(test_dispatcher, *variant)
        }
        passed_sizes = {sizes for sizes in head_sizes if check_attention(test_dispatcher, *sizes)}

        matmuls = zip(scan.weights, variants, strict=True)
        dispatcher.register_weights(
            [tensor for tensor, variant in matmuls if variant in passed_variants]
        )
        self._caches = [cache for cache in scan.caches if cache.head_sizes in passed_sizes]
        dispatcher.register_caches(self._caches)

        failures = _describe_kernels(set(variants) - passed_variants, head_sizes - passed_sizes)
        fallbacks = sorted(scan.fallback_reasons)
        fallbacks += (f"{name}, which failed its check" for name in failures)
        is_moe = any(has_experts for _, has_experts in variants)
        knee = MOE_KNEE if is_moe else dispatcher.isa.knee
        return Coverage(_describe_kernels(passed_variants, passed_sizes), tuple(fallbacks), knee)

    def export_cache(self) -> None:
        for cache in self._caches:
            convert_to_ggml(cache, self.dispatcher.isa)

    def import_cache(self, cell_count: int) -> None:
        for cache in self._caches:
            convert_from_ggml(cache, self.dispatcher.isa, cell_count)

    def close(self) -> None:
        if self._save_weights:
            self.dispatcher.save_packed_weights()

    def _collect_nodes(self, trace: Callable[[], None]) -> list[Tensor]:
        addresses: list[int] = []
        observer = CFUNCTYPE(None, c_void_p)(addresses.append)
        self._observer.value = cast(observer, c_void_p).value
        try:
            trace()
        finally:
            self._observer.value = None
        return [Tensor.from_address(address) for address in addresses]


def _normalize_isa_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _describe_kernels(
    matmul_variants: set[tuple[str, bool]], head_sizes: set[tuple[int, int]]
) -> tuple[str, ...]:
    matmuls = (
        f"matmul of {weight_type} experts" if has_experts else f"matmul of {weight_type}"
        for weight_type, has_experts in sorted(matmul_variants)
    )
    return *matmuls, *(f"attention with heads of {key_size}" for key_size, _ in sorted(head_sizes))
