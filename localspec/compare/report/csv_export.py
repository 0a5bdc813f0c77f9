"""CSV, safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from localspec.compare.results import AnswerSample, Comparison
from localspec.evaluation.serialization import to_json_value


def render_rows(comparison: Comparison) -> str:
    """One column per metric, such as `quality.kld_mean` and `quality.kld_mean_low`."""
    return _format_csv([dict(_flatten_fields(to_json_value(row))) for row in comparison.rows])


def render_samples(samples: Sequence[AnswerSample]) -> str:
    return _format_csv(
        [
            {
                "quant": sample.quant,
                "draft": sample.draft,
                "accept": sample.accept,
                "temp": sample.temp,
                "prompt": sample.prompt,
                "question": sample.messages[-1]["content"],
                "expected": " | ".join(sample.expected),
                "text": sample.text,
                "right": sample.right,
                "finish_reason": sample.finish_reason,
                "tokens": len(sample.tokens),
                "relaxed": len(sample.relaxed),
                "loss": sample.loss and sum(sample.loss) / len(sample.loss),
            }
            for sample in samples
        ]
    )


def _flatten_fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Omits lists of records, such as the position buckets, which only the JSON has."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _flatten_fields(member, f"{name}.{key}" if name else key)
    elif name.endswith("_ci"):
        yield from zip((f"{name[:-3]}_low", f"{name[:-3]}_high"), value or (), strict=False)
    elif name.endswith("hosts"):
        yield name, " ".join(value)
    elif value is not None and not isinstance(value, list):
        yield name, value


def _format_csv(records: list[dict[str, Any]]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(
        buffer, list(dict.fromkeys(key for record in records for key in record))
    )
    writer.writeheader()
    writer.writerows(
        {key: _escape_formula(value) for key, value in record.items()} for record in records
    )
    return buffer.getvalue()


def _escape_formula(value: Any) -> Any:
    """A leading apostrophe prevents a spreadsheet from evaluating text as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if is_formula else value
