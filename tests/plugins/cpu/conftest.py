import pytest

pytest.importorskip("llvmlite")

from localspec_cpu.codegen.compiler import get_host_features
from localspec_cpu.codegen.isa import list_supported_isas
from localspec_cpu.ggml.dispatch import KernelDispatcher


@pytest.fixture(params=list_supported_isas(get_host_features()), ids=lambda isa: isa.name)
def make_dispatcher(kernels, request):
    """A factory from a thread count to a dispatcher, for each instruction set of the host."""
    base = kernels.dispatcher
    return lambda thread_count: KernelDispatcher(
        base.ggml, request.param, int(thread_count), base.cache_directory
    )
