import ctypes

import llama_cpp
import numpy as np
import pytest
from scipy.stats import chisquare

from localspec import Sampling, UsageError
from localspec.decoding.sampling import Sampler, find_top_k


def compute_llama_cpp_distribution(logits, history, settings):
    """The token probabilities from llama.cpp's own sampler chain."""
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    penalties = (
        settings.repeat_last_n,
        settings.repeat_penalty,
        settings.frequency_penalty,
        settings.presence_penalty,
    )
    for sampler in (
        llama_cpp.llama_sampler_init_penalties(len(logits), *penalties),
        llama_cpp.llama_sampler_init_top_k(settings.top_k),
        llama_cpp.llama_sampler_init_top_p(settings.top_p, 1),
        llama_cpp.llama_sampler_init_min_p(settings.min_p, 1),
        llama_cpp.llama_sampler_init_temp(settings.temp),
        llama_cpp.llama_sampler_init_dist(0),
    ):
        llama_cpp.llama_sampler_chain_add(chain, sampler)
    for token in history:
        llama_cpp.llama_sampler_accept(chain, token)
    data = (llama_cpp.llama_token_data * len(logits))(
        *((token, logit, 0) for token, logit in enumerate(logits))
    )
    array = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
    llama_cpp.llama_sampler_apply(chain, ctypes.byref(array))
    llama_cpp.llama_sampler_free(chain)
    return {entry.id: entry.p for entry in array.data[: array.size]}


def compute_distribution(sampler, logits, history):
    """The nonzero probabilities, by token."""
    distribution = sampler.create_row(logits, history).distribution
    return {token: probability for token, probability in enumerate(distribution) if probability}


@pytest.mark.parametrize("seed", range(40))
def test_the_distribution_matches_llama_cpp(seed):
    rng = np.random.default_rng(seed)
    logits = (3 * rng.standard_normal(rng.choice([50, 3000]))).astype(np.float32)
    history = rng.choice(find_top_k(logits, 20), 80).tolist()
    settings = Sampling(
        temp=rng.choice([0.3, 0.8, 2]),
        top_k=int(rng.choice([0, 1, 5, 40, 5000])),
        top_p=rng.choice([0, 0.5, 0.95, 1]),
        min_p=rng.choice([0, 0.05, 0.5]),
        repeat_penalty=rng.choice([1, 1.2]),
        presence_penalty=rng.choice([0, 0.5]),
        frequency_penalty=rng.choice([0, 0.3]),
    )
    actual = compute_distribution(Sampler(settings), logits, history)
    assert actual == pytest.approx(
        compute_llama_cpp_distribution(logits, history, settings), abs=1e-5
    )


@pytest.mark.parametrize("spread", [1, 3, 9])
@pytest.mark.parametrize("top_k", [0, 5, 40, 300])
def test_the_distribution_matches_llama_cpp_over_a_large_vocabulary(spread, top_k):
    logits = spread * np.random.default_rng(top_k).standard_normal(151936, np.float32)
    logits[-1] = logits.max() - 0.1  # in the remainder after `find_top_k`'s matrix
    settings = Sampling(top_k=top_k, min_p=0.05 if top_k else 0)
    actual = compute_distribution(Sampler(settings), logits, [0])
    expected = compute_llama_cpp_distribution(logits, [0], settings)
    # Rounding in a sum of thousands of floats moves the top-p cutoff by a few tokens.
    assert len(actual) == pytest.approx(len(expected), rel=0 if top_k else 0.005)
    assert all(
        abs(actual.get(token, 0) - probability) < 1e-5 for token, probability in expected.items()
    )


def test_samples_across_positions_follow_the_distribution():
    sampler = Sampler(Sampling(seed=3, min_p=0))
    logits = np.array([2, 1, 0, 1.5, -1, 0.5], np.float32)
    expected = compute_distribution(sampler, logits, [0])
    samples = [sampler.create_row(logits, range(position)).pick for position in range(1, 6001)]
    counts = [samples.count(token) for token in expected]
    assert (
        chisquare(counts, [6000 * probability for probability in expected.values()]).pvalue > 0.01
    )


@pytest.mark.parametrize("seed", range(20))
def test_find_top_k_breaks_ties_by_token_id(seed):
    rng = np.random.default_rng(seed)
    logits = rng.integers(0, 400, rng.integers(1, 9000 if seed % 2 else 160000)).astype(np.float32)
    k = int(rng.integers(1, 60))
    assert (
        find_top_k(logits, k).tolist()
        == sorted(range(len(logits)), key=lambda token: -logits[token])[:k]
    )


@pytest.mark.parametrize("seed", range(30))
def test_contenders_include_the_sampled_token_and_are_sorted(seed):
    rng = np.random.default_rng(seed)
    logits = (rng.choice([0.5, 3, 9]) * rng.standard_normal(20000)).astype(np.float32)
    settings = Sampling(temp=rng.choice([0, 0.8, 3]), top_k=int(rng.choice([0, 3, 40])), seed=seed)
    row = Sampler(settings).create_row(logits, [0])
    ids, margins = row.contenders(8)
    assert row.pick in ids
    assert margins[0] == 0
    assert len(set(ids)) == len(ids) <= 8
    assert all(np.diff(margins) <= 0)


@pytest.mark.parametrize(
    "invalid_fields",
    [{"temp": -1}, {"temp": float("nan")}, {"top_p": 2}, {"repeat_penalty": 0}, {"seed": -5}],
)
def test_the_error_names_an_invalid_setting(invalid_fields):
    with pytest.raises(UsageError, match=next(iter(invalid_fields)).replace("_", "-")):
        Sampling(**invalid_fields)
