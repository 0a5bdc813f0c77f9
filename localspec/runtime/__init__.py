"""llama.cpp as a library.

library          initialization, logging, devices, and bindings for ggml's functions
gguf_file        the keys and tensors of one GGUF file
metadata         a model's description and memory requirements, without loading weights
model            loaded weights, with their kernels and tokenizer
vocabulary       tokenization, and the bytes of each token
context          a `llama_context`, and the batches that run on it
kv_cache         the KV cache: prefix reuse, rollback, and sequence IDs for draft trees
recurrent_cache  the same for a recurrent state, by snapshots and a checkpoint
paging           demand paging for cache buffers
threads          the thread count of each forward pass
output_layer     the projection from hidden states to logits
quantize         llama.cpp's quantizer
"""

import os
from importlib import import_module

SPIN_COUNT = 40_000
"""The iterations, about 1 ms, for which an OpenMP thread spins before it sleeps.

That spans the usual gap between two passes, so a thread rarely needs waking. With libgomp's default
of 300,000, a thread spins for a whole time slice at each barrier while another is descheduled.
"""


def _load_llama_cpp() -> None:
    """libgomp reads its environment once, as it loads. Child processes must not inherit it."""
    if os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}:
        return
    os.environ["GOMP_SPINCOUNT"] = str(SPIN_COUNT)
    try:
        import_module("llama_cpp")
    finally:
        del os.environ["GOMP_SPINCOUNT"]


_load_llama_cpp()
