"""Tree batches, rollback and cache growth, against plain decoding on a second runner."""

from itertools import pairwise

import llama_cpp
import numpy as np
import psutil
import pytest

from localspec.engine.model_runner import ModelRunner
from localspec.runtime.library import list_gpus
from localspec.runtime.metadata import read_metadata
from localspec.runtime.model import Model


@pytest.fixture
def create_runner():
    runners = []

    def open_runner(path, capacity=700, *, tuned=True, initial_size=None):
        gpu_layer_count = -1 if list_gpus() and not tuned else 0
        model = Model(read_metadata(path), 2, gpu_layer_count, tuned=tuned)
        runners.append(ModelRunner(model, capacity, initial_size=initial_size))
        return runners[-1]

    yield open_runner
    for runner in runners:
        runner.close()
        runner.model.close()


def create_random_tree(rng):
    paths = [()]
    for token in rng.permutation(250)[: rng.integers(0, 32)].tolist():
        paths.append((*paths[-1 if rng.random() < 0.5 else rng.integers(len(paths))], token))
    return paths


def score_random_trees(rng, runner):
    """Yield (tokens, logits) for the nodes of random trees, in batches of random size and padding.

    After each tree, the text accepts a random path and sometimes rolls back.
    """
    tokens = rng.integers(0, 250, 240).tolist()
    for _ in range(25):
        paths = create_random_tree(rng)
        boundaries = sorted(
            {0, len(paths), *rng.integers(0, len(paths), rng.integers(0, 4)).tolist()}
        )
        for start, stop in pairwise(boundaries):
            padded_size = int(rng.integers(0, 33))
            logits = runner.score(tokens, paths[start:stop], padded_size).copy()
            yield from zip(([*tokens, *path] for path in paths[start:stop]), logits, strict=True)
        tokens = [*tokens, *paths[rng.integers(len(paths))], int(rng.integers(250))]
        if rng.random() < 0.15:
            tokens = tokens[: -rng.integers(1, 40)]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3"])
@pytest.mark.parametrize("seed", range(2))
def test_tree_logits_are_bit_exact_on_tuned_kernels(
    kernels, create_runner, tiny_model, architecture, seed
):
    tree_runner, plain_runner = (create_runner(tiny_model(architecture, "Q4_0")) for _ in range(2))
    assert tree_runner.coverage.bit_exact
    for tokens, logits in score_random_trees(np.random.default_rng(seed), tree_runner):
        plain_runner.score(tokens[:-1], [()])
        np.testing.assert_array_equal(logits, plain_runner.score(tokens, [()])[0])


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3"])
def test_tree_logits_approximate_plain_decoding_on_any_backend(
    create_runner, tiny_model, architecture
):
    path = tiny_model(architecture, "F32", head_size=128)  # CUDA has no soft cap for smaller heads
    tree_runner, plain_runner = (create_runner(path, tuned=False) for _ in range(2))
    for tokens, logits in score_random_trees(np.random.default_rng(0), tree_runner):
        np.testing.assert_allclose(logits, plain_runner.score(tokens, [()])[0], atol=0.1)


def test_padded_batches_reuse_one_compute_graph(create_runner, tiny_model):
    runner = create_runner(tiny_model())
    rng = np.random.default_rng(0)
    tokens = [1, 2, 3]
    llama_cpp.llama_perf_context_reset(runner.context.handle)
    for _ in range(10):
        paths = create_random_tree(rng)[:8]
        for batch_paths in (paths[:3], paths[3:]):
            assert len(runner.score(tokens, batch_paths or [()], padded_size=12)) == len(
                batch_paths or [()]
            )
        tokens = [*tokens, *paths[-1], 5]
    assert llama_cpp.llama_perf_context(runner.context.handle).n_reused == 19


def test_a_full_cache_is_not_padded(create_runner, tiny_model):
    runner = create_runner(tiny_model(), 512)
    tokens = [7] * 510
    runner.score(tokens, [()])
    assert (
        len(runner.score(tokens, [(), (1,), (2,)], padded_size=16)) == runner.shape.row_count == 3
    )


def test_the_first_chain_stays_cached_and_other_branches_are_recomputed(create_runner, tiny_model):
    runner = create_runner(tiny_model())
    tokens = [1, 2, 3]
    runner.score(tokens, [(), (4,), (4, 5), (4, 6), (7,)])
    assert runner.unread([*tokens, 4, 5, 9]) == 1
    assert runner.unread([*tokens, 4, 6, 9]) == 2
    assert runner.unread([1, 8, 8]) == 2


def test_a_chunked_prefill_can_be_interrupted_and_resumed(kernels, create_runner, tiny_model):
    runner = create_runner(tiny_model(), 2000)
    tokens = np.random.default_rng(0).integers(0, 250, 1500)

    def raise_interrupt(fraction_done):
        if fraction_done:
            raise KeyboardInterrupt

    runner.on_prefill_batch = raise_interrupt
    with pytest.raises(KeyboardInterrupt):
        runner.score(tokens.tolist(), [()])
    assert 0 < runner.unread(tokens.tolist()) < len(tokens)
    runner.on_prefill_batch = lambda fraction_done: None
    expected = create_runner(tiny_model(), 2000).score(tokens.tolist(), [()])
    np.testing.assert_array_equal(runner.score(tokens.tolist(), [()]), expected)


@pytest.mark.parametrize("architecture", ["mamba", "lfm2", "qwen35"])
def test_a_recurrent_state_rolls_back_to_any_prefix(
    kernels, create_runner, tiny_model, architecture, monkeypatch
):
    rng = np.random.default_rng(0)
    runner, plain_runner = (create_runner(tiny_model(architecture)) for _ in range(2))
    batch_sizes = []
    decode = llama_cpp.llama_decode

    def record_batch_size(handle, batch):
        batch_sizes.append(batch.n_tokens)
        return decode(handle, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", record_batch_size)
    tokens = rng.integers(250, size=40).tolist()
    for _ in range(60):
        chain = rng.integers(250, size=rng.integers(runner.max_chain_length + 1)).tolist()
        paths = [tuple(chain[:n]) for n in range(len(chain) + 1)]
        batch_sizes.clear()
        uncached_count = runner.unread(tokens)
        logits = runner.score(tokens, paths)
        assert sum(batch_sizes) == uncached_count + len(chain)
        plain_runner.clear_cache()
        batches = plain_runner.compute_logits(tokens + chain, len(tokens) - 1)
        expected = np.concatenate([batch.copy() for batch in batches])
        np.testing.assert_array_equal(logits, expected)
        rollback_count = rng.choice([0, 0, 0, 3, 12])
        appended_count = rng.choice([1, 1, 1, 15])
        tokens = [*tokens[: len(tokens) - rollback_count or 1], *paths[rng.integers(len(paths))]]
        tokens += rng.integers(250, size=appended_count).tolist()


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "qwen35"])
def test_growth_preserves_the_cached_tokens(
    create_runner, tiny_model, architecture, tuned, monkeypatch
):
    """The cache grows twice, each time right after a draft was partly rejected."""
    monkeypatch.setattr("localspec.engine.memory.ALLOCATION_STEP", 256)
    path = tiny_model(architecture)
    rng = np.random.default_rng(0)
    growing, fixed = (create_runner(path, 1024, tuned=tuned, initial_size=n) for n in (256, 1024))
    tokens = rng.integers(250, size=170).tolist()
    for step in range(60):
        chain = tuple(rng.integers(250, size=3).tolist())
        paths = [chain[:length] for length in range(4)]
        if growing.max_chain_length is None:
            paths.append((250,))
        assert growing.unread(tokens) == fixed.unread(tokens) <= (20 if step else 170)
        logits, expected = growing.score(tokens, paths), fixed.score(tokens, paths)
        np.testing.assert_allclose(logits, expected, atol=0 if tuned else 0.1, rtol=0)
        tokens += [*chain[:2], *rng.integers(250, size=rng.choice([1, 8])).tolist()]
    assert growing.cell_count == 1024


@pytest.mark.skipif(not psutil.LINUX, reason="other systems clear the cache up front")
def test_unused_cache_cells_are_not_resident(create_runner, tiny_model):
    path = tiny_model(kv_heads=4, head_size=256)
    cell_count = 2**17
    initial_rss = psutil.Process().memory_info().rss
    create_runner(path, cell_count).score([1, 2, 3], [()])
    rss_increase = psutil.Process().memory_info().rss - initial_rss
    assert rss_increase < 0.5 * read_metadata(path).cache_bytes_per_token * cell_count
