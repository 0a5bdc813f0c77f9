"""The recommendation, when the reference is one of the candidates or no row meets the limits."""

from dataclasses import replace
from pathlib import Path

import pytest

from localspec import LocalspecError
from localspec.cli.report import enforce_kld_limit
from localspec.compare.recommendation import RecommendationLimits, add_recommendation
from localspec.compare.report import render_comparison
from localspec.compare.results import ModelFileInfo
from localspec.compare.storage import load_comparison
from localspec.evaluation.output_directory import OutputDirectory
from localspec.evaluation.statistics import Estimate


def build_comparison(reference, **files):
    """Each file is (GiB, mean KLD, perplexity ratio, tokens per second)."""
    saved = load_comparison(OutputDirectory(Path(__file__).parent / "format-1"))
    template = saved.rows[0]
    rows = []
    for label, (size, kld, ratio, tps) in files.items():
        margin = 0 if label == reference else 0.02
        ratio = Estimate(ratio, (ratio - margin, ratio + margin))
        quality = replace(template.quality, kld_mean=Estimate(kld), perplexity_ratio=ratio, ties=[])
        speed = replace(template.speed, tps=Estimate(tps), speedup=Estimate(2), ties=[])
        sizes = {"bytes": size << 30, "memory": size << 30}
        rows.append(replace(template, quant=label, quality=quality, speed=speed, **sizes))
    entries = {label: ModelFileInfo(label, f"{label}.gguf", label) for label in (reference, *files)}
    reference = replace(saved.reference, quant=reference, file=entries[reference])
    return replace(saved, reference=reference, rows=rows, quants={k: entries[k] for k in files})


@pytest.mark.parametrize(
    ("reference", "other", "expected"),
    [
        ((4, 0, 1, 40), (4, 0.2, 0.9, 40), "other"),
        ((4, 0, 1, 40), (4, 0.2, 1.1, 50), "own"),
        ((4, 0, 1, 40), (4, 0.2, 1.01, 50), "other"),
        ((8, 0, 1, 30), (4, 0.2, 0.8, 50), "other"),
        ((8, 0, 1, 30), (4, 0.2, 1.1, 50), "own"),
        ((8, 0, 1, 30), (4, 0.01, 1.03, 50), "other"),
    ],
    ids=["better", "worse", "tied and faster", "smaller and better", "over limit", "within limit"],
)
def test_ranking_does_not_favor_the_reference(reference, other, expected):
    comparison = add_recommendation(
        build_comparison("own", own=reference, other=other), RecommendationLimits()
    )
    recommended = comparison.rows[comparison.recommendation.row]
    assert (recommended.quant, recommended.pareto) == (expected, True)
    assert "KLD 0.0000" not in render_comparison("markdown", comparison, list)


def test_the_reference_is_not_on_the_pareto_front_by_default():
    comparison = build_comparison("own", own=(4, 0, 1, 40), other=(4, 0.2, 0.9, 45))
    assert [row.pareto for row in add_recommendation(comparison, RecommendationLimits()).rows] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("limits", "sentence"),
    [
        (RecommendationLimits(), "The best is large, with a mean KLD of 0.1000."),
        (RecommendationLimits(max_memory=3 << 30), "The best that fits in memory is small,"),
        (RecommendationLimits(max_memory=1 << 30), "The smallest is small, which needs 3.00 GiB."),
    ],
)
def test_the_best_row_is_named_when_none_meets_the_limits(limits, sentence):
    comparison = build_comparison("F16", small=(3, 0.3, 1.3, 50), large=(4, 0.1, 1.1, 40))
    recommendation = add_recommendation(comparison, limits).recommendation
    assert recommendation.row is None
    assert sentence in recommendation.reason


def test_the_kld_limit_rejects_a_file_that_is_its_own_reference():
    with pytest.raises(LocalspecError, match="needs a more precise reference than own"):
        enforce_kld_limit(build_comparison("own", own=(4, 0, 1, 40)), 0.01)
