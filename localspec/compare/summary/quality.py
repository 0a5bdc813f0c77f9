"""Each quant's perplexity and KLD on the text."""

from collections.abc import Mapping, Sequence

import numpy as np

from localspec.compare.divergence import ChunkScores
from localspec.compare.results import TextQuality
from localspec.evaluation.statistics import FRACTION, SIGNED, Bootstrap

ScoresByChunk = Mapping[int, ChunkScores]


def summarize_quality(label: str, quants: Mapping[str, ScoresByChunk]) -> TextQuality | None:
    if not (chunks := _sort_chunks(own := quants.get(label, {}))):
        return None
    bootstrap = Bootstrap(len(chunks))
    klds = np.array([chunk.kld for chunk in chunks])
    loss = bootstrap.resample_mean([chunk.loss for chunk in chunks])
    reference_loss = bootstrap.resample_mean([chunk.reference_loss for chunk in chunks])
    return TextQuality(
        chunks=len(chunks),
        perplexity=bootstrap.build_estimate(loss).apply_exp(),
        perplexity_ratio=bootstrap.build_estimate(loss - reference_loss, SIGNED).apply_exp(),
        kld_mean=bootstrap.build_estimate(bootstrap.resample_mean(klds.mean(axis=1))),
        kld_median=bootstrap.build_estimate(bootstrap.resample_quantile(klds, 0.5)),
        kld_p99=bootstrap.build_estimate(bootstrap.resample_quantile(klds, 0.99)),
        kld_p999=bootstrap.build_estimate(bootstrap.resample_quantile(klds, 0.999)),
        delta_p_mean=bootstrap.build_estimate(
            bootstrap.resample_mean([chunk.delta_p for chunk in chunks]), SIGNED
        ),
        delta_p_rms=bootstrap.build_estimate(
            np.sqrt(bootstrap.resample_mean([c.delta_p_squared for c in chunks]))
        ),
        same_top=bootstrap.build_estimate(
            bootstrap.resample_mean([chunk.same_top for chunk in chunks]), FRACTION
        ),
        ties=[name for name, other in quants.items() if name != label and _is_tied(own, other)],
    )


def _sort_chunks(chunks: ScoresByChunk) -> Sequence[ChunkScores]:
    """The order in which cells finished must not change a resample."""
    return [chunks[index] for index in sorted(chunks)]


def _is_tied(own: ScoresByChunk, other: ScoresByChunk) -> bool:
    """Tests the ratio of the means, because a hard chunk scales the KLD of every quant."""
    shared = sorted(own.keys() & other.keys())
    own_sums, other_sums = ([sum(chunks[index].kld) for index in shared] for chunks in (own, other))
    if len(shared) < 2 or min(own_sums + other_sums) <= 0:
        return bool(shared) and own_sums == other_sums
    bootstrap = Bootstrap(len(shared))
    return not bootstrap.build_estimate(
        np.log(bootstrap.resample_ratio(own_sums, other_sums)), SIGNED
    ).excludes_value(0)
