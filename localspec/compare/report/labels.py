"""The names of a comparison's rows."""

from collections import Counter
from string import ascii_uppercase

from localspec.compare.results import Comparison, ComparisonRow


class RowLabels:
    """If a quant has several draft models, they get a column and a letter each."""

    def __init__(self, comparison: Comparison) -> None:
        draft_counts = Counter(
            quant for quant, _ in {(row.quant, row.draft) for row in comparison.rows}
        )
        self._has_several_drafts = max(draft_counts.values(), default=0) > 1
        self._has_several_temps = len({row.temp for row in comparison.rows}) > 1
        self.draft_letters = (
            dict(zip(comparison.drafts, ascii_uppercase, strict=False))
            if self._has_several_drafts
            else {}
        )
        self.header = ["Quant", "Draft", "Rule"] if self._has_several_drafts else ["Quant", "Rule"]

    def format_cells(self, row: ComparisonRow) -> list[str]:
        if not self._has_several_drafts:
            return [row.quant, row.accept]
        return [row.quant, self.draft_letters.get(row.draft, row.draft), row.accept]

    def format_name(self, row: ComparisonRow, *, temp: bool = False) -> str:
        name = f"{row.quant} {row.accept}"
        if self._has_several_drafts:
            name += f" draft {self.draft_letters.get(row.draft, row.draft)}"
        if temp and self._has_several_temps:
            name += f" T {row.temp:g}"
        return name
