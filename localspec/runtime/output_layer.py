"""A model's output layer (LM head) on its own, which projects final hidden states to logits."""

from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from localspec.decoding.sampling import Logits
from localspec.errors import ModelError
from localspec.runtime.library import load_ggml_library
from localspec.runtime.metadata import GGUFMetadata, map_tensor
from localspec.system.ggml import GgmlBindings

_TYPE_F32 = 0
_BUFFER_ALIGNMENT = 32
_CONTEXT_BYTES = 1 << 20

_ggml = GgmlBindings(load_ggml_library("ggml-base"), load_ggml_library("ggml-cpu"))


class OutputLayer:
    """ggml's matmul over the weight matrix, memory-mapped from the GGUF file.

    The logits are wrong for an output layer with a bias, a scale or a soft cap, so callers compare
    them with those of a forward pass.
    """

    def __init__(self, weight_type: int, weight_data: NDArray[np.uint8], thread_count: int) -> None:
        self._weight_type = weight_type
        self._weight_data = weight_data
        self._thread_count = thread_count

    @classmethod
    def from_metadata(cls, metadata: GGUFMetadata, thread_count: int) -> OutputLayer | None:
        for name in ("output.weight", "token_embd.weight"):  # the second for tied embeddings
            if tensor := map_tensor(metadata.path, name):
                return cls(*tensor, thread_count)
        return None

    def count_outputs(self, hidden_size: int) -> int:
        """The number of logits for each state, or 0 if `hidden_size` is not in whole blocks."""
        if hidden_size % _ggml.blck_size(self._weight_type):
            return 0
        return len(self._weight_data) // int(_ggml.row_size(self._weight_type, hidden_size))

    def __call__(self, states: Logits) -> Logits:
        row_count, hidden_size = states.shape
        output_count = self.count_outputs(hidden_size)
        states = np.ascontiguousarray(states)
        logits = np.empty((row_count, output_count), np.float32)
        with _ggml.open_context(_CONTEXT_BYTES, no_alloc=True) as context, ExitStack() as cleanup:
            weights = _ggml.new_tensor_2d(context, self._weight_type, hidden_size, output_count)
            inputs = _ggml.new_tensor_2d(context, _TYPE_F32, hidden_size, row_count)
            product = _ggml.mul_mat(context, weights, inputs)
            for tensor, array in (
                (weights, self._weight_data),
                (inputs, states),
                (product, logits),
            ):
                # ggml requires an aligned buffer, but accepts an unaligned tensor in it.
                address = array.ctypes.data
                padding = address % _BUFFER_ALIGNMENT
                buffer = _ggml.backend_cpu_buffer_from_ptr(
                    address - padding, array.nbytes + padding
                )
                cleanup.callback(_ggml.backend_buffer_free, buffer)
                _ggml.backend_tensor_alloc(buffer, tensor, address)
            graph = _ggml.new_graph(context)
            _ggml.build_forward_expand(graph, product)
            backend = _ggml.backend_cpu_init()
            cleanup.callback(_ggml.backend_free, backend)
            _ggml.backend_cpu_set_n_threads(backend, self._thread_count)
            status = _ggml.backend_graph_compute(backend, graph)
        if status:
            raise ModelError(f"ggml failed to compute the output layer (status {status})")
        return logits
