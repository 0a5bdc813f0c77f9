import itertools
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from simulated import (
    ChainPlanner,
    MarkovModel,
    create_deterministic_planner,
    get_token_ids,
    run_steps,
)

P = np.array([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4], [0.25] * 4, [0.7, 0.1, 0.1, 0.1]])
Q = np.array(
    [[0.1, 0.2, 0.6, 0.1], [0.3, 0.3, 0.3, 0.1], [0.7, 0.1, 0.1, 0.1], [0.4, 0.4, 0.1, 0.1]]
)


def create_model_pair(seed, size=12):
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((size, size, size))
    return MarkovModel(logits), MarkovModel(logits + rng.standard_normal(logits.shape))


def compute_p_value(accept, create_planner, max_draft):
    """Whether tokens two to four of many answers follow the target's own distribution."""
    target, draft, run_count = MarkovModel(np.log(P)), MarkovModel(np.log(Q)), 3000
    answers = (
        run_steps(target, create_planner(target, draft), 5, accept, max_draft=max_draft, seed=n)
        for n in range(run_count)
    )
    counts = Counter(tuple(get_token_ids(answer)[1:4]) for answer in answers)
    second = P[0] @ P
    texts = list(itertools.product(range(4), repeat=3))
    expected = [run_count * second[a] * P[a, b] * P[b, c] for a, b, c in texts]
    return chisquare([counts[text] for text in texts], expected).pvalue


@pytest.mark.parametrize("shape", ["chain", "tree", "small tree"])
@pytest.mark.parametrize(("accept", "keeps"), [("exact", 1), ("rejection", 1), ("top-k:3", 0)])
def test_only_lossless_rules_keep_the_targets_distribution(accept, keeps, shape):
    def create_planner(target, draft):
        return (
            ChainPlanner(draft, 3)
            if shape == "chain"
            else create_deterministic_planner(target, draft)
        )

    p = compute_p_value(accept, create_planner, max_draft=2 if shape == "small tree" else 31)
    assert p > 0.01 if keeps else p < 1e-9


@pytest.mark.parametrize("length", [1, 3, 6])
@pytest.mark.parametrize("accept", ["rejection", "exact"])
def test_tokens_per_pass_follow_leviathans_formula(accept, length):
    # With two tokens, shared noise also agrees with probability a = sum min(p, q).
    p, q = np.array([0.6, 0.4]), np.array([0.35, 0.65])
    a = np.minimum(p, q).sum()
    target, draft = MarkovModel(np.log([p, p])), MarkovModel(np.log([q, q]))
    passes = run_steps(target, ChainPlanner(draft, length), 8000, accept, seed=1)[1:-1]
    sizes = [len(step.tokens) for step in passes]
    error = np.std(sizes) / np.sqrt(len(sizes))
    assert np.mean(sizes) == pytest.approx((1 - a ** (length + 1)) / (1 - a), abs=3 * error)


@pytest.mark.parametrize("seed", range(12))
def test_exact_gives_the_plain_text_under_any_sampling(seed):
    rng = np.random.default_rng(seed)
    sampling = {
        "seed": seed,
        "temp": rng.choice([0, 0.8, 1.5]),
        "top_k": rng.choice([0, 3]),
        "top_p": rng.choice([0.7, 1]),
        "min_p": rng.choice([0, 0.1]),
        "repeat_penalty": rng.choice([1, 1.3]),
        "frequency_penalty": rng.choice([0, 0.2]),
    }
    target, draft = create_model_pair(seed)
    plain = run_steps(
        target, create_deterministic_planner(target, None), 150, max_draft=0, **sampling
    )
    speculative = run_steps(target, create_deterministic_planner(target, draft), 150, **sampling)
    assert get_token_ids(speculative) == get_token_ids(plain)
    assert len(speculative) < 0.7 * len(plain)


@pytest.mark.parametrize("count", range(12))
def test_a_limit_or_a_stop_token_inside_an_accepted_draft_ends_the_output(count):
    target = MarkovModel(20 * np.roll(np.eye(16), 1, axis=1))
    expected = list(range(1, count + 1))
    assert get_token_ids(run_steps(target, ChainPlanner(target, 5), count, temp=0)) == expected
    stopped = run_steps(target, ChainPlanner(target, 5), 99, stop_tokens={count + 1}, temp=0)
    assert get_token_ids(stopped) == [*expected, count + 1]


def test_a_lossy_rule_never_overrules_a_stop_token():
    target = MarkovModel([[0, 5, 0], [0, 4, 5], [0, 0, 0]])
    draft = MarkovModel([[0, 5, 0]] * 3)
    assert get_token_ids(run_steps(target, ChainPlanner(draft, 4), 6, "top-k:2", temp=0)) == [
        1,
        1,
        1,
        1,
        1,
        2,
    ]
    assert get_token_ids(
        run_steps(target, ChainPlanner(draft, 4), 6, "top-k:2", stop_tokens={2}, temp=0)
    ) == [1, 2]


def test_tokens_record_their_drafter_and_relaxation():
    target, draft = MarkovModel([[0, 5, 0], [0, 4, 5], [5, 0, 0]]), MarkovModel([[0, 5, 0]] * 3)
    tokens = [
        t
        for step in run_steps(target, ChainPlanner(draft, 1), 3, "top-k:2", temp=0)
        for t in step.tokens
    ]
    origins = [(token.id, token.drafter, token.relaxed) for token in tokens]
    assert origins == [(1, None, False), (1, "model", True), (2, None, False)]
