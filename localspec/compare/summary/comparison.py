"""Builds a comparison's results and samples from the finished cells."""

import platform
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import date
from importlib.metadata import version

from localspec.compare import results
from localspec.compare.cells.answers import PLAIN
from localspec.compare.plan import ComparisonPlan
from localspec.compare.results import (
    AnswerSample,
    Comparison,
    ComparisonRow,
    ModelFileInfo,
    TemperaturePoint,
)
from localspec.compare.summary.answers import GradedAnswer, estimate_accuracy, summarize_answers
from localspec.compare.summary.quality import summarize_quality
from localspec.compare.summary.result_index import CellOutcomes, ResultIndex, RowKey
from localspec.compare.summary.speed import TimedAnswers, summarize_speed
from localspec.compare.summary.tools import build_tool_rows
from localspec.evaluation.evaluator import describe_local_host
from localspec.evaluation.model_set import ModelFile
from localspec.evaluation.statistics import FRACTION, estimate_ratio
from localspec.plugin import find_rule
from localspec.runtime.library import VERSION
from localspec.runtime.metadata import list_shards


class ComparisonBuilder:
    def __init__(self, plan: ComparisonPlan, outcomes: CellOutcomes) -> None:
        self._plan = plan
        self._index = ResultIndex(plan, outcomes)
        self._tool_rows = build_tool_rows(plan, outcomes)
        self._row_keys = [
            ((quant, draft, sampling.temp), rule)
            for sampling in plan.grid.samplings
            for quant, drafts in plan.models.drafts.items()
            for draft in drafts
            for rule in plan.get_rules(draft)
        ]
        scores = {quant.label: self._index.scores[quant] for quant in plan.models.quants}
        self._quality = {label: summarize_quality(label, scores) for label in scores}
        self._reference_answers = {
            s.temp: self._index.get_reference_answers(s.temp) for s in plan.grid.samplings
        }

    def build_comparison(self, run_id: str, *, complete: bool) -> Comparison:
        models = self._plan.models
        drafts = {draft for drafts in models.drafts.values() for draft in drafts if draft}
        return Comparison(
            format=results.FORMAT,
            id=run_id,
            complete=complete,
            date=date.today().isoformat(),
            machine=self._describe_machine(),
            settings=self._build_settings(),
            reference=self._summarize_reference(),
            quants={quant.label: _describe_file(quant) for quant in models.quants},
            drafts={
                draft.name: _describe_file(draft) for draft in sorted(drafts, key=_get_draft_name)
            },
            notices=list(dict.fromkeys(self._list_notices())),
            rows=self._build_rows(),
            temperature=list(self._build_sweep()),
            tools=self._tool_rows,
        )

    def build_samples(self) -> Iterator[AnswerSample]:
        reference = self._plan.models.reference
        if reference not in self._plan.models.quants:
            for temp, graded in self._reference_answers.items():
                yield from self._build_row_samples(None, (reference, None, temp), "exact", graded)
        for index, (key, rule) in enumerate(self._row_keys):
            yield from self._build_row_samples(
                index, key, rule, self._index.get_graded_answers(key, rule)
            )

    def _build_rows(self) -> list[ComparisonRow]:
        rows = [self._build_row(key, rule) for key, rule in self._row_keys]
        timings = {
            index: TimedAnswers.from_runs(
                self._index.timed_runs[key], PLAIN if rows[index].prefers_plain else rule
            )
            for index, (key, rule) in enumerate(self._row_keys)
            if self._index.timed_runs[key]
        }
        for index, row in enumerate(rows):
            if row.speed:
                others = (
                    other_index
                    for other_index in timings
                    if other_index != index and rows[other_index].temp == row.temp
                )
                ties = [
                    other_index
                    for other_index in others
                    if timings[index].is_tied_with(timings[other_index])
                ]
                rows[index] = replace(row, speed=replace(row.speed, ties=ties))
        return rows

    def _build_row(self, key: RowKey, rule: str) -> ComparisonRow:
        (quant, draft, temp) = key
        index = self._index
        context = self._plan.get_context_size(quant)
        own = index.get_graded_answers(key, rule)
        exact = index.get_graded_answers(key, "exact")
        has_answers = "answers" in self._plan.grid.measured_parts
        return ComparisonRow(
            quant=quant.label,
            draft=_get_draft_name(draft),
            accept=rule,
            temp=temp,
            lossy=find_rule(rule).keeps == "neither",
            bytes=sum(file.stat().st_size for file in list_shards(quant.metadata.path)),
            memory=sum(
                model.metadata.estimate_memory(context) for model in (quant, draft) if model
            ),
            context=context,
            kernels="/".join(sorted(index.kernels[quant])) or None,
            quality=self._quality[quant.label],
            answers=summarize_answers(own, exact, self._reference_answers[temp])
            if has_answers
            else None,
            speed=summarize_speed(index.timed_runs[key], rule) if index.timed_runs[key] else None,
        )

    def _build_sweep(self) -> Iterator[TemperaturePoint]:
        if not (sweep := self._index.sweep):
            return
        cell = sweep[0][0]
        for index, sampling in enumerate(cell.samplings):
            trials = [trials[index] for _, trials in sweep]
            timings = TimedAnswers(trial.answer for trial in trials)
            yield TemperaturePoint(
                quant=cell.model.label,
                draft=_get_draft_name(cell.draft),
                temp=sampling.temp,
                truncated=bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p),
                hosts=sorted({trial.host.name for trial in trials}),
                acceptance=timings.estimate_acceptance().acceptance,
                d_lk=estimate_ratio(
                    [sum(t.d_lk) for t in trials], [len(t.d_lk) for t in trials], FRACTION
                ),
                tps=timings.bootstrap.build_optional_estimate(timings.tps),
            )

    def _build_row_samples(
        self, row: int | None, key: RowKey, rule: str, graded: dict[int, GradedAnswer]
    ) -> Iterator[AnswerSample]:
        timings: dict[int, list[dict[str, str | int | float]]] = {}
        for run in self._index.timed_runs[key]:
            for timed_answer in (
                timed_answer for timed_answer in run.answers if timed_answer.rule in (rule, PLAIN)
            ):
                timing = {
                    "host": run.host.name,
                    "decoding": timed_answer.rule,
                    **asdict(timed_answer.stats),
                }
                timings.setdefault(timed_answer.prompt, []).append(timing)
        for prompt in (prompt for prompt in self._plan.prompts if prompt.number in graded):
            answer = graded[prompt.number].answer
            yield AnswerSample(
                row=row,
                quant=key[0].label,
                draft=_get_draft_name(key[1]),
                accept=rule,
                temp=key[2],
                prompt=prompt.number,
                messages=[{"role": m.role, "content": m.content} for m in prompt.messages],
                expected=list(prompt.expected),
                text=answer.text,
                finish_reason=answer.finish_reason,
                right=graded[prompt.number].is_correct,
                tokens=answer.ids,
                pieces=answer.pieces,
                relaxed=[index for index, token in enumerate(answer.tokens) if token.relaxed],
                loss=graded[prompt.number].loss,
                timings=timings.get(prompt.number, []),
            )

    def _summarize_reference(self) -> results.ReferenceSummary:
        model = self._plan.models.reference
        own_quality = summarize_quality(model.label, {model.label: self._index.scores[model]})
        reference_accuracy = estimate_accuracy(next(iter(self._reference_answers.values())))
        return results.ReferenceSummary(
            model.label,
            _describe_file(model),
            own_quality.perplexity if own_quality else None,
            reference_accuracy,
        )

    def _list_notices(self) -> Iterator[str]:
        yield from (*self._plan.notices, *self._index.notices)
        if len({(host.devices, host.threads) for host in self._index.hosts}) > 1:
            yield "the rates pool unlike hosts; each prompt's rows were timed on one of them"

    def _describe_machine(self) -> results.MachineInfo:
        local_host = describe_local_host(self._plan.grid.setup.threads)
        hosts = {h.name: f"{h.devices}; threads: {h.threads}" for h in self._index.hosts}
        system = f"{platform.system()} {platform.machine()}"
        return results.MachineInfo(
            system,
            local_host.devices,
            local_host.threads,
            version("localspec"),
            VERSION,
            dict(sorted(hosts.items())),
        )

    def _build_settings(self) -> results.ComparisonSettings:
        grid = self._plan.grid
        return results.ComparisonSettings(
            model=self._plan.models.display_name,
            text=grid.text.name if grid.text else None,
            prompts=grid.prompts.name if grid.prompts else None,
            max_tokens=grid.max_tokens,
            repeats=grid.repeats,
            seed=grid.sampling.seed,
            top_k=grid.sampling.top_k,
            top_p=grid.sampling.top_p,
            min_p=grid.sampling.min_p,
            raw=grid.raw,
            reasoning={True: "on", False: "off", None: "auto"}[self._plan.reasoning],
            context=grid.setup.context,
            threads=grid.setup.threads,
            gpu_layers=grid.setup.gpu_layers,
            draft_gpu_layers=grid.setup.draft_gpu_layers,
            kernels=grid.setup.kernels,
        )


def _get_draft_name(draft: ModelFile | None) -> str:
    return draft.name if draft else "none"


def _describe_file(model: ModelFile) -> ModelFileInfo:
    return ModelFileInfo(model.name, str(model.metadata.path), model.sha256)
