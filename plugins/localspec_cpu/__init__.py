"""Batch-invariant matmul and attention for x86 CPUs, generated from Python.

Speculative decoding is faster only if a small batch costs little more than one row, and lossless
only if a row's result is independent of its batch. ggml's CPU kernels have neither property.
See docs/kernels.md. Each of these imports only from those below it:

backend  the Kernels protocol, for one model
ggml     the integration with ggml's graph
kernels  the generators of matmul and attention
codegen  the kernel language, its compiler and the instruction sets
"""

from importlib.util import find_spec

from localspec.plugin import Host, Kernels, Unavailable, hookimpl


@hookimpl
def localspec_kernels(host: Host) -> Kernels | Unavailable:
    if find_spec("llvmlite") is None:
        return Unavailable("the tuned kernels need an x86-64 CPU, and Linux or Windows")

    from localspec_cpu.backend import load_kernels

    return load_kernels(host)
