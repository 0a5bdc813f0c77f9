"""Converts a KV cache in place between ggml's layout and that of `kernels/attention.py`."""

import ctypes
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from localspec_cpu.codegen.isa import Isa
from localspec_cpu.ggml.graph_scan import LayerCache
from localspec_cpu.kernels.attention import get_panel_width

type CacheView = NDArray[np.uint16]


def convert_to_ggml(cache: LayerCache, isa: Isa) -> None:
    for ggml_view, kernel_view in _create_views(cache, isa):
        ggml_view[:] = kernel_view  # NumPy copies a source that overlaps its destination


def convert_from_ggml(cache: LayerCache, isa: Isa, cell_count: int) -> None:
    for ggml_view, kernel_view in _create_views(cache, isa):
        panel_count = -(-cell_count // ggml_view.shape[1])
        kernel_view[:panel_count] = ggml_view[:panel_count]


def _create_views(cache: LayerCache, isa: Isa) -> Iterator[tuple[CacheView, CacheView]]:
    """The keys, then the values, in both layouts as [panel][cell in panel][head][dimension]."""
    tensors = cache.keys, cache.values
    panel_widths = get_panel_width(isa), 1
    for tensor, head_size, panel_width in zip(tensors, cache.head_sizes, panel_widths, strict=True):
        pointer = ctypes.cast(tensor.data, ctypes.POINTER(ctypes.c_uint16))
        data = np.ctypeslib.as_array(pointer, (tensor.ne[0] * tensor.ne[1],))
        head_count = tensor.ne[0] // head_size
        yield (
            data.reshape(-1, panel_width, head_count, head_size),
            data.reshape(head_count, -1, head_size, panel_width).transpose(1, 3, 0, 2),
        )
