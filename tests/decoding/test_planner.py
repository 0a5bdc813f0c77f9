"""The planners on simulated hardware. The clock is simulated too, so no test here is timed."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from localspec.decoding import step
from localspec.decoding.planner import padding, search
from simulated import (
    ChainPlanner,
    FakeClock,
    MarkovModel,
    create_adaptive_planner,
    create_deterministic_planner,
    get_token_ids,
    run_steps,
)

H100_BATCH_SIZES = 1, 4, 8, 16, 24, 32
H100_MILLISECONDS = (3.9, 3.6, 3.9, 4.7, 5.8, 9.5), (5.7, 5.2, 5.5, 6.4, 7.5, 11.9)
"""For an 8B Q4_K model: with the shape of the previous batch, and with another."""

LATENCIES = {
    "flat": lambda rows, reshaped: 1 + 0.01 * rows,
    "kinked": lambda rows, reshaped: max(1, rows / 6),
    "steep": lambda rows, reshaped: 1 + 0.9 * (rows - 1),
    "H100": lambda rows, reshaped: (
        np.interp(rows, H100_BATCH_SIZES, H100_MILLISECONDS[reshaped]) / H100_MILLISECONDS[0][0]
    ),
}
TOKEN_COUNT = 500


class Simulation(NamedTuple):
    speedup: float
    target: MarkovModel
    draft: MarkovModel
    planner: object


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    for module in (step, search, padding):
        monkeypatch.setattr(module, "perf_counter", clock)
    return clock


@pytest.fixture
def simulate(clock):
    def run_simulation(
        machine, create_planner=create_adaptive_planner, error=1.0, draft_cost=0.08, max_draft=31
    ):
        """`error` is the standard deviation of the draft model's logits around the target's."""
        rng, get_latency = np.random.default_rng(0), LATENCIES[machine]
        logits = 4 * rng.standard_normal((150, 150, 150), np.float32)
        draft_logits = logits + error * rng.standard_normal(logits.shape, np.float32)
        target = MarkovModel(logits, clock, lambda *s: get_latency(*s) * rng.normal(1, 0.04))
        draft = MarkovModel(draft_logits, clock, lambda n, _: draft_cost * (1 + 0.05 * (n - 1)))
        planner, start = create_planner(target, draft), clock.now
        steps = run_steps(target, planner, TOKEN_COUNT, max_draft=max_draft, seed=1)
        assert len(get_token_ids(steps)) == TOKEN_COUNT
        speedup = TOKEN_COUNT * get_latency(1, False) / (clock.now - start)
        return Simulation(speedup, target, draft, planner)

    return run_simulation


@pytest.mark.parametrize("machine", LATENCIES)
def test_the_adaptive_planner_matches_the_best_fixed_draft_length(simulate, machine):
    fixed_speedups = [
        simulate(machine, lambda _, draft, n=length: ChainPlanner(draft, n)).speedup
        for length in (0, 1, 2, 4, 8)
    ]
    assert simulate(machine).speedup > 0.96 * max(fixed_speedups)


def test_batches_are_larger_where_rows_are_cheaper(simulate):
    machines = "flat", "kinked", "steep"
    flat, kinked, steep = (np.mean(simulate(name).target.batch_sizes) for name in machines)
    assert flat > 1.5 * kinked > 3 * steep


@pytest.mark.parametrize("machine", LATENCIES)
def test_an_inaccurate_draft_model_costs_under_three_percent(simulate, machine):
    assert simulate(machine, error=100).speedup > 0.97


def test_a_draft_model_slower_than_its_estimate_is_dropped(simulate):
    create_planner = partial(create_adaptive_planner, cost=0.1)
    assert simulate("kinked", create_planner, draft_cost=1.2).speedup > 0.97


def test_a_draft_model_as_large_as_the_target_never_runs(simulate):
    create_planner = partial(create_adaptive_planner, cost=1.0)
    assert simulate("kinked", create_planner, draft_cost=1.0).draft.batch_sizes == []


def test_a_costly_reshape_leads_to_one_large_padded_size(simulate):
    def create_unpadded_planner(target, draft):
        planner = create_adaptive_planner(target, draft)
        planner.padding = padding.NoPaddingPolicy(planner.padding.latency, target.shape)
        return planner

    speedup, target, *_ = simulate("H100")
    late_sizes = np.array(target.batch_sizes[len(target.batch_sizes) // 2 : -3])
    assert np.median(late_sizes) >= 12
    assert np.mean(late_sizes[1:] != late_sizes[:-1]) < 0.2
    assert speedup > 1.1 * simulate("H100", create_unpadded_planner).speedup


def test_plain_decoding_is_not_padded_after_a_padded_request(simulate):
    _, target, _, planner = simulate("H100")
    run_steps(target, planner, 20, max_draft=0)
    assert target.batch_sizes[-20:] == [1] * 20


def test_costly_rows_get_under_three_percent_padding(simulate):
    target = simulate("steep").target
    assert sum(target.batch_sizes) < 1.03 * sum(target.tree_sizes)


@pytest.mark.parametrize(
    ("reshape_cost", "row_cost", "pads"), [(1.0, 0.02, True), (0.02, 0.5, False)]
)
def test_a_draft_model_is_padded_only_where_that_saves_time(clock, reshape_cost, row_cost, pads):
    draft = MarkovModel(
        np.zeros((9, 9)), clock, lambda n, reshaped: 1 + row_cost * n + reshape_cost * reshaped
    )
    scorer = padding.PaddedScorer(draft)
    for tree_size in np.random.default_rng(0).integers(1, 6, 200):
        scorer.score([0], [(), *((token,) for token in range(1, tree_size))])
    padded_share = np.mean(np.array(draft.batch_sizes[100:]) > draft.tree_sizes[100:])
    assert padded_share > 0.9 if pads else padded_share < 0.1


def test_the_warm_up_detects_an_inaccurate_draft_model():
    logits = 9 * np.random.default_rng(0).standard_normal((2, 200, 200))
    target, hit_rates = MarkovModel(logits[0]), []
    planner = create_deterministic_planner(target, None)
    prompt = [0, *get_token_ids(run_steps(target, planner, 40, prompt=[0], seed=1, temp=3))]
    for draft in map(MarkovModel, logits):
        planner = create_adaptive_planner(target, draft, cost=0.05)
        run_steps(target, planner, 60, prompt=prompt, temp=0)
        hit_rates.append(planner.estimator.estimate_hit_rates("model")[0])
    assert hit_rates[0] > 0.4 > 0.05 > hit_rates[1]


def test_the_latency_model_recovers_from_stalls_in_the_first_large_batches(simulate, monkeypatch):
    stall_factors = [3.0] * 3

    def get_stalled_latency(rows, reshaped):
        factor = stall_factors.pop() if rows > 2 and stall_factors else 1
        return LATENCIES["kinked"](rows, reshaped) * factor

    monkeypatch.setitem(LATENCIES, "stalled", get_stalled_latency)
    create_planner = partial(create_adaptive_planner, tuned=True)
    stalled, steady = (
        simulate(machine, create_planner).target.batch_sizes for machine in ("stalled", "kinked")
    )
    assert np.mean(stalled[-60:]) == pytest.approx(np.mean(steady[-60:]), rel=0.1)


def test_max_draft_limits_the_tree_size(simulate):
    assert max(simulate("flat", max_draft=3).target.tree_sizes) == 4


def test_the_deterministic_planner_drafts_alike_on_every_machine(simulate):
    first, *others = (
        simulate(machine, create_deterministic_planner).target.batch_sizes for machine in LATENCIES
    )
    assert others == [first] * len(others)
