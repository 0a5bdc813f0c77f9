"""Saves and loads a comparison's `results.json` and `samples.jsonl`."""

from collections.abc import Iterable

from pydantic import TypeAdapter

from localspec.compare.results import FORMAT, AnswerSample, Comparison
from localspec.evaluation.output_directory import RESULTS_FILE, SAMPLES_FILE, OutputDirectory
from localspec.evaluation.serialization import dump_json
from localspec.system.files import write_text


def save_comparison(
    directory: OutputDirectory, comparison: Comparison, samples: Iterable[AnswerSample]
) -> None:
    lines = (dump_json(sample, indent=None) for sample in samples)
    write_text(directory.path / SAMPLES_FILE, "".join(lines))
    write_text(directory.path / RESULTS_FILE, dump_json(comparison))


def load_comparison(directory: OutputDirectory) -> Comparison:
    return directory.load_results(Comparison, FORMAT)


def load_samples(directory: OutputDirectory) -> list[AnswerSample]:
    adapter = TypeAdapter(AnswerSample)
    with directory.read_file(SAMPLES_FILE) as text:
        return [adapter.validate_json(line) for line in text.split("\n") if line.strip()]
