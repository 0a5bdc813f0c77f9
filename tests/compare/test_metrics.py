"""The metrics against direct reference implementations."""

import shutil
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax

from localspec import Engine, LocalspecError, Request, Sampling, Setup, Stats, Token
from localspec.compare.cells import answers, reference_logits
from localspec.compare.cells.answers import AnswerCell, GeneratedAnswer
from localspec.compare.cells.executor import CellExecutor
from localspec.compare.divergence import split_into_chunks
from localspec.compare.grid import Grid
from localspec.compare.plan import BUILTIN_DIRECTORY, ComparisonPlan
from localspec.compare.recommendation import RecommendationLimits
from localspec.compare.runner import ComparisonRunner
from localspec.compare.summary.speed import TimedAnswers, predict_speedup
from localspec.engine.loading import LoadedModels
from localspec.evaluation.evaluator import Evaluator
from localspec.prompting.template import load_chat_template
from localspec.system.progress import ignore_progress

TEXT = (BUILTIN_DIRECTORY / "text.txt").read_text(encoding="utf-8")


def run_comparison(model, **options):
    grid = Grid(
        Setup(model, gpu_layers=0), **{"chunks": 2, "max_prompts": 3, "max_tokens": 20, **options}
    )
    return ComparisonRunner(
        ComparisonPlan(grid, ignore_progress), RecommendationLimits()
    ).run_comparison(None, lambda status: None)


def compute_logits(model, tokens, first):
    with closing(LoadedModels(Setup(model, gpu_layers=0), ignore_progress, scoring=True)) as models:
        return np.concatenate(
            [rows.astype(np.float64) for rows in models.target.compute_logits(tokens, first)]
        )


def load_chunks(model):
    with load_chat_template(model) as template:
        return split_into_chunks(TEXT, template.vocabulary)[:2]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mamba"])
def test_quality_metrics_match_their_definitions(tiny_model, architecture):
    """Gemma 2's logits are soft-capped, so the output layer cannot reconstruct them."""
    reference, quant = (tiny_model(architecture, quant) for quant in ("F16", "Q4_0"))
    comparison, _ = run_comparison(
        reference, quants=(str(quant),), measure=("text",), rules=("exact",)
    )
    chunks = load_chunks(reference)
    p, q = (
        softmax(
            np.concatenate([compute_logits(model, chunk[:-1], 256) for chunk in chunks]), axis=1
        )
        for model in (reference, quant)
    )
    next_token_indexes = np.arange(510), np.concatenate([chunk[257:] for chunk in chunks])
    kld = rel_entr(p, q).sum(axis=1)
    delta_p = q[next_token_indexes] - p[next_token_indexes]
    expected = {
        "perplexity": np.exp(-np.log(q[next_token_indexes]).mean()),
        "perplexity_ratio": np.exp(np.log(p[next_token_indexes] / q[next_token_indexes]).mean()),
        "kld_mean": kld.mean(),
        "kld_median": np.median(kld),
        "kld_p99": np.percentile(kld, 99),
        "kld_p999": np.percentile(kld, 99.9),
        "delta_p_mean": delta_p.mean(),
        "delta_p_rms": np.sqrt((delta_p**2).mean()),
        "same_top": (p.argmax(axis=1) == q.argmax(axis=1)).mean(),
    }
    actual = {key: getattr(comparison.rows[0].quality, key).value for key in expected}
    assert actual == pytest.approx(expected, rel=0.02, abs=2e-5)


@pytest.mark.parametrize("quant", ["F32", "F16", "BF16", "Q8_0", "Q4_K_M"])
def test_a_copy_of_the_reference_has_zero_kld(tiny_model, tmp_path, quant):
    (copy := tmp_path / "copy.gguf").write_bytes(tiny_model(quant=quant).read_bytes() + b"\0")
    comparison, _ = run_comparison(
        copy, quants=(quant,), reference=str(tiny_model(quant=quant)), measure=("text",)
    )
    quality = comparison.rows[0].quality
    assert comparison.reference.file.sha256 != comparison.quants["copy"].sha256
    assert abs(quality.kld_mean.value) < (
        reference_logits.MAX_RECONSTRUCTION_KLD if "Q" in quant else 1e-6
    )
    assert quality.perplexity_ratio.value == pytest.approx(1, abs=1e-4)


def test_a_chunk_starts_with_bos_only_with_add_bos(tiny_model):
    without, with_bos = (load_chunks(tiny_model(add_bos=add_bos)) for add_bos in (False, True))
    assert [len(chunk) for chunk in (*without, *with_bos)] == [512] * 4
    assert with_bos[0][1:] == without[0][:-1]
    assert with_bos[0][0] == with_bos[1][0] != without[0][0]


@pytest.mark.parametrize(("architecture", "width"), [("llama", 256), ("gemma2", 261)])
def test_scratch_space_is_checked_first_and_leaves_no_file(
    tiny_model, home, monkeypatch, architecture, width
):
    model = tiny_model(architecture, "F16")
    model_file = ComparisonPlan(
        Grid(Setup(model), quants=("F16",), measure=("text",)), ignore_progress
    ).models.reference
    monkeypatch.setattr(reference_logits, "MAX_IN_MEMORY_BYTES", 1000)
    usage = shutil.disk_usage(home)
    required_bytes = 2 * 255 * width * 4
    with (
        Evaluator(Setup(gpu_layers=0)).load_runner(model_file, 512) as runner,
        ExitStack() as cleanup,
    ):
        monkeypatch.setattr(
            shutil, "disk_usage", lambda path: usage._replace(free=required_bytes - 1)
        )
        with pytest.raises(LocalspecError, match="scratch space"):
            reference_logits.ReferenceLogits(
                runner, load_chunks(model), cleanup, lambda chunk_count: None
            )
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=required_bytes))
        cached_logits = reference_logits.ReferenceLogits(
            runner, load_chunks(model), cleanup, lambda chunk_count: None
        )
        assert sum(map(len, cached_logits.load_logits(1))) == 255
        assert not [path for path in home.iterdir() if path.is_file()]


def test_answer_loss_is_the_references_negative_logprob(tiny_model):
    reference = tiny_model(quant="F16")
    draft = str(tiny_model(quant="Q4_0"))
    comparison, samples = run_comparison(
        reference, quants=("Q8_0",), drafts=(draft,), measure=("answers",)
    )
    with Engine(Setup(reference, gpu_layers=0)) as engine:
        for sample in samples:
            prompt = engine.encode(Request(sample.messages[0]["content"]))
            log_p = log_softmax(engine.read(prompt + sample.tokens[:-1], len(prompt) - 1), axis=1)
            expected = -log_p[np.arange(len(log_p)), sample.tokens]
            assert sample.loss == pytest.approx(expected, abs=0.02)
    exact, lossy = (row.answers for row in comparison.rows)
    lossy_samples = [sample for sample in samples if sample.row == 1]
    assert (
        lossy.relaxed.value
        == sum(len(s.relaxed) for s in lossy_samples) / 60
        > 0
        == exact.relaxed.value
    )
    assert lossy.loss.value == pytest.approx(np.mean([sample.loss for sample in lossy_samples]))
    assert lossy.along[1].loss.value == pytest.approx(
        np.mean([s.loss[8:16] for s in lossy_samples])
    )
    first = [sample.relaxed[0] + 1 for sample in lossy_samples if sample.relaxed]
    assert lossy.against_exact.first_divergence.value == pytest.approx(np.mean(first))
    assert lossy.against_exact.added_loss.value == pytest.approx(
        lossy.loss.value - exact.loss.value
    )


def test_d_lk_is_zero_for_the_model_itself_and_the_total_variation_for_another(tiny_model):
    model = tiny_model()
    other = tiny_model(seed=1)
    options = {"measure": ("speed",), "rules": ("exact",), "temps": (0.0, 1.5), "max_prompts": 1}
    same, _ = run_comparison(model, drafts=(str(model),), **options)
    assert [(point.temp, point.truncated) for point in same.temperature] == [
        (0, True),
        (1.5, True),
        (1.5, False),
    ]
    assert [point.d_lk.value for point in same.temperature] == pytest.approx([0] * 3, abs=1e-6)

    plan = ComparisonPlan(
        Grid(Setup(model), drafts=(str(other),), max_tokens=20, **options), ignore_progress
    )
    cell = plan.groups[-1][0]
    trial = cell.run_measurement(CellExecutor(Setup(gpu_layers=0)))[-1]
    prompt, generated = plan.pair_with_prompt(cell.prompt.number, trial.answer.ids)
    tokens = (prompt + generated)[:-1]
    p, q = (
        softmax(compute_logits(m, tokens, len(prompt) - 1) / 1.5, axis=1) for m in (model, other)
    )
    assert trial.d_lk == pytest.approx(np.abs(p - q).sum(axis=1) / 2, abs=0.02)


def test_a_difference_from_plain_decoding_is_reported_with_its_logit_gap(tiny_model, monkeypatch):
    def replace_fourth_token(engine, request, prompt, rule):
        generated = generate_answer(engine, request, prompt, rule)
        tokens = [*generated.tokens[:3], Token(65), *generated.tokens[4:]]
        return replace(generated, tokens=tokens) if rule == "exact" else generated

    generate_answer = answers.generate_answer
    monkeypatch.setattr(answers, "generate_answer", replace_fourth_token)
    options = {"measure": ("speed",), "temps": (0.0,), "max_prompts": 1}
    comparison, samples = run_comparison(tiny_model(), drafts=(str(tiny_model()),), **options)
    exact, lossy = (row.speed for row in comparison.rows)
    with Engine(Setup(tiny_model(), gpu_layers=0)) as engine:
        prompt = engine.encode(Request(samples[0].messages[0]["content"]))
        logits = engine.read(prompt + samples[0].tokens[:3], len(prompt) + 2)[0]
    assert (exact.matches_plain, lossy.matches_plain) == (False, None)
    assert [(mismatch.prompt, mismatch.position) for mismatch in exact.mismatches] == [(1, 4)]
    assert exact.mismatches[0].logit_gap == pytest.approx(logits.max() - logits[65], abs=0.1)


def test_acceptance_by_position_and_by_drafter():
    both = frozenset({"model", "lookup"})
    model = frozenset({"model"})
    passes = [
        [Token(0)],
        [Token(0, "model", offers=both), Token(0, "lookup", offers=both), Token(0, offers=model)],
        [Token(0, offers=model)],
        [Token(0, "model", offers=model), Token(0)],
    ]
    tokens = [token for pass_tokens in passes for token in pass_tokens]
    stats = Stats(generated_tokens=7, decode_seconds=2.0, target_passes=4)
    timings = TimedAnswers([GeneratedAnswer(1, "exact", tokens, [], "", "stop", stats)])

    def get_acceptance(**filters):
        estimate = timings.estimate_acceptance(**filters)
        return estimate.offered, estimate.acceptance.value

    assert (get_acceptance(), timings.tps[0]) == ((5, 3 / 5), 3)
    assert [get_acceptance(depth=depth) for depth in (1, 2, 3)] == [(3, 2 / 3), (1, 1), (1, 0)]
    assert (get_acceptance(drafter="model"), get_acceptance(drafter="lookup")) == (
        (5, 2 / 5),
        (2, 1 / 2),
    )


def test_predicted_speedup_is_expected_tokens_over_expected_time():
    alpha = np.array([0.8, 1.0, 0.0])
    gamma = np.array([5, 3, 0])
    expected = [sum(0.8**n for n in range(6)) / 1.25, 4 / 1.15, 1]
    assert predict_speedup(alpha, gamma, 0.05 * gamma) == pytest.approx(expected, rel=1e-5)


def test_timed_quants_alternate_in_reversing_order(tiny_model):
    grid = Grid(Setup(tiny_model(quant="F16")), ("Q8_0", "Q4_0"), max_prompts=4, repeats=3)
    cells = [cell for group in ComparisonPlan(grid, ignore_progress).groups for cell in group]
    timed = [c.model.label for c in cells if isinstance(c, AnswerCell) and c.repeat is not None]
    assert timed == ["Q8_0", "Q4_0", "Q4_0", "Q8_0", "Q8_0", "Q4_0"]


def test_forget_clears_the_kv_cache(tiny_model):
    with Engine(Setup(tiny_model(), gpu_layers=0)) as engine:
        request = Request("the same prompt", 8, Sampling(temp=0))
        first = engine.generate(request)
        assert engine.generate(request).stats.cached_tokens == len(engine.encode(request)) - 1
        engine.forget()
        second = engine.generate(request)
        assert second.stats.cached_tokens == 0
        assert second.tokens == first.tokens
