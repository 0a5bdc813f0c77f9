import gguf
import numpy as np
import pytest

from localspec.runtime.metadata import read_metadata
from localspec.runtime.output_layer import OutputLayer


@pytest.mark.parametrize("thread_count", [1, 48])
@pytest.mark.parametrize("quant", ["F32", "BF16", "Q8_0", "Q4_K_M"])
def test_logits_match_the_dequantized_weights_for_any_thread_count(tiny_model, quant, thread_count):
    path = tiny_model(quant=quant)
    tensor = next(entry for entry in gguf.GGUFReader(path).tensors if entry.name == "output.weight")
    states = np.random.default_rng(0).standard_normal((255, 256), np.float32)
    expected = states @ gguf.dequantize(tensor.data, tensor.tensor_type).T
    logits = OutputLayer.from_metadata(read_metadata(path), thread_count)(states)
    assert np.linalg.norm(logits - expected) < 0.01 * np.linalg.norm(expected)
