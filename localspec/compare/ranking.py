"""Ranks rows by quality, so that no file gains from being the reference.

KLD is a distance from the reference, and is 0 for the reference itself. It measures quality only
if the reference is more precise than the files that it is compared with. Otherwise rows are ranked
by perplexity, which does not depend on the reference.
"""

import math
from collections.abc import Sequence

from localspec.compare.results import Comparison, ComparisonRow, TextQuality
from localspec.store.tags import UNQUANTIZED

PEER_SIZE_RATIO = 0.9
"""A file with at least this fraction of the reference's size may be as precise as the reference."""


class QualityRanking:
    def __init__(self, comparison: Comparison) -> None:
        reference = comparison.reference
        self._reference_labels = {
            label
            for label, file in comparison.quants.items()
            if file.sha256 == reference.file.sha256
        }
        ratios = (row.quality.perplexity_ratio.value for row in comparison.rows if row.quality)
        self._lowest_ratio = min(ratios, default=1.0)
        is_unquantized = reference.quant.rpartition(":")[2] in UNQUANTIZED
        self.has_baseline = is_unquantized or self._is_reference_superior(comparison.rows)
        """Whether KLD from the reference measures the quality of the rows."""

    def is_reference(self, row: ComparisonRow) -> bool:
        return row.quant in self._reference_labels

    def get_quality_loss(self, row: ComparisonRow) -> float | None:
        """The quant's loss plus a lossy rule's added loss, in nats per token.

        The two are measured on different texts, so the sum ranks rows and is not a divergence.
        """
        if not row.quality:
            return None
        if self.has_baseline:
            quality_loss = row.quality.kld_mean.value
        else:
            quality_loss = math.log(row.quality.perplexity_ratio.value / self._lowest_ratio)
        if not row.lossy:
            return quality_loss
        added = row.answers.against_exact.added_loss if row.answers else None
        return quality_loss + max(added.value, 0) if added else None

    def _is_reference_superior(self, rows: Sequence[ComparisonRow]) -> bool:
        """True if it has no rows, or every other file is smaller and has no lower perplexity."""
        if not (reference := next(filter(self.is_reference, rows), None)):
            return True
        others = [row for row in rows if not self.is_reference(row)]
        return bool(others) and not any(
            row.bytes >= PEER_SIZE_RATIO * reference.bytes
            or (row.quality and _get_ratio_bounds(row.quality)[1] < 1)
            for row in others
        )


def select_lowest_perplexity(rows: Sequence[ComparisonRow]) -> list[ComparisonRow]:
    """The rows whose perplexity is not significantly higher than that of any other row."""
    bounds = [(row, *_get_ratio_bounds(row.quality)) for row in rows if row.quality]
    lowest_upper = min((upper for _, _, upper in bounds), default=0)
    return [row for row, lower, _ in bounds if lower <= lowest_upper]


def _get_ratio_bounds(quality: TextQuality) -> tuple[float, float]:
    ratio = quality.perplexity_ratio
    return ratio.ci or (ratio.value, ratio.value)
