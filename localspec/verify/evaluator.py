"""Scores an endpoint's answers with the local quants."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from localspec.api.reply_parser import EndpointReply
from localspec.evaluation.evaluator import Evaluator
from localspec.evaluation.model_set import ModelFile
from localspec.evaluation.statistics import FRACTION, estimate_ratio
from localspec.system.progress import Progress
from localspec.verify.acceptance import check_acceptance
from localspec.verify.caching_client import CompletionRoute
from localspec.verify.quant import check_quant, compute_answer_logits, score_transcripts
from localspec.verify.results import AcceptanceCheck, EndpointTemperaturePoint, TemperatureCheck
from localspec.verify.transcripts import MAX_TRANSCRIPT_TOKENS, Transcriber, Transcript
from localspec.verify.truncation import TruncationEvidence, check_truncation, compute_evidence

Exchanges = list[tuple[str, EndpointReply]]
"""Prompts with their replies."""

_PROMPT_MISMATCH_CAVEAT = (
    "The endpoint's prompts are not known to be as long as the local ones, so it may use another "
    "chat template, and that would look like another model."
)


class EndpointEvaluator:
    """Checks the quant first, because the other checks use the closest one."""

    def __init__(
        self,
        quants: Sequence[ModelFile],
        evaluator: Evaluator,
        transcriber: Transcriber,
        route: CompletionRoute,
        greedy: Exchanges,
        progress: Progress,
    ) -> None:
        self._evaluator = evaluator
        self._transcriber = transcriber
        self._route = route
        prompts_match = all(transcriber.has_same_prompt(route, *exchange) for exchange in greedy)
        has_other_vocabulary = transcriber.has_other_vocabulary([reply for _, reply in greedy])
        self._caveat = None if prompts_match or has_other_vocabulary else _PROMPT_MISMATCH_CAVEAT
        self._greedy = self._build_transcripts(greedy)
        self._quant_scores = {}
        for quant in quants:
            with evaluator.load_runner(quant, MAX_TRANSCRIPT_TOKENS) as model:
                report_progress = partial(progress, f"{quant.label} reads the answers")
                self._quant_scores[quant.label] = score_transcripts(
                    model, self._greedy, report_progress
                )
        self.quant_check = check_quant(self._quant_scores, self._caveat)
        if has_other_vocabulary:
            reason = "Its tokens are of another vocabulary."
            self.quant_check = replace(
                self.quant_check, verdict="nothing fits", reason=reason, consistent_with=[]
            )
        self._closest = next((q for q in quants if q.label == self.quant_check.closest), quants[0])

    def check_acceptance(self) -> AcceptanceCheck:
        scores = self._quant_scores[self._closest.label]
        return check_acceptance(self._greedy, scores, self.quant_check, self._caveat)

    def check_temperature(self, sweep: Mapping[float, Exchanges]) -> TemperatureCheck:
        with self._evaluator.load_runner(self._closest, MAX_TRANSCRIPT_TOKENS) as model:
            evidence = {
                temp: [
                    compute_evidence(
                        compute_answer_logits(model, transcript), transcript.tokens, temp
                    )
                    for transcript in self._build_transcripts(exchanges)
                ]
                for temp, exchanges in sweep.items()
            }
        fit_caveat = (
            None
            if self.quant_check.consistent_with
            else "No local model fits, so ranks say little."
        )
        truncation = check_truncation(
            (entry for temp in evidence if temp for entry in evidence[temp]),
            self._caveat or fit_caveat,
        )
        ranked = tuple(
            _add_ranks(point, evidence[point.temp]) for point in measure_rates(sweep).sweep
        )
        return TemperatureCheck(**vars(truncation), sweep=ranked)

    def _build_transcripts(self, exchanges: Exchanges) -> list[Transcript]:
        transcripts = (
            self._transcriber.build_transcript(self._route, *exchange) for exchange in exchanges
        )
        return [transcript for transcript in transcripts if transcript.tokens]


def measure_rates(sweep: Mapping[float, Exchanges]) -> TemperatureCheck:
    """The token rates of the temperature check, which need no local model."""
    points = tuple(
        _measure_point(temp, [reply for _, reply in exchanges]) for temp, exchanges in sweep.items()
    )
    return TemperatureCheck(
        "can't tell", "With no local model, there are only rates.", sweep=points
    )


def _measure_point(temp: float, replies: Sequence[EndpointReply]) -> EndpointTemperaturePoint:
    timed = [reply for reply in replies if reply.seconds]
    tokens = [(reply.completion_tokens or reply.chunks) - 1 for reply in timed]
    return EndpointTemperaturePoint(
        temp, len(replies), estimate_ratio(tokens, [reply.seconds for reply in timed])
    )


def _add_ranks(
    point: EndpointTemperaturePoint, evidence: Sequence[TruncationEvidence]
) -> EndpointTemperaturePoint:
    if not (ranks := [rank for answer in evidence for rank in answer.ranks]):
        return point
    first_ranked = estimate_ratio(
        [entry.ranks.count(1) for entry in evidence],
        [len(entry.ranks) for entry in evidence],
        FRACTION,
    )
    return replace(
        point,
        first_ranked=first_ranked,
        median_rank=float(np.median(ranks)),
        highest_rank=max(ranks),
    )
