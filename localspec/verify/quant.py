"""Finds the local quants that are consistent with an endpoint's greedy answers.

The error is the mean difference between the endpoint and a quant in the logit gap from the top
token to each alternative. Two runs of one quant also differ, by rounding. That noise is measured
for each quant by rescoring some answers at shifted positions, which changes only the rounding.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from localspec.decoding.sampling import Floats, Logits, find_top_k
from localspec.engine.model_runner import ModelRunner
from localspec.evaluation.statistics import Bootstrap, Estimate, Replicates
from localspec.verify.caching_client import TOP_LOGPROB_COUNT
from localspec.verify.results import QuantCheck, QuantFit
from localspec.verify.transcripts import Transcript

MIN_TOKEN_COUNT = 100
"""The fewest tokens that a verdict requires."""

NOISE_ANSWER_COUNT = 4
"""The number of answers that are rescored to measure the noise."""
POSITION_SHIFT = 37
NOISE_MULTIPLE = 1.3
"""Other kernels may have this multiple of the local noise."""
NOISE_FLOOR = 0.08
"""The error that other kernels and BF16 logits may add."""

MAX_ERROR_RATIO = 2
"""A quant with this multiple of the closest quant's error is rejected, regardless of its noise."""

MAX_TOKEN_ERROR = 3.0
"""Each error is clipped to this."""

ERROR_SCALES = np.geomspace(0.005, 8, 80)
"""The candidate errors of the maximum-likelihood estimate, used without logprobs."""

OUTLIER_FRACTION = 0.002
"""The fraction of tokens that may differ for other reasons, such as tokenization."""


@dataclass(frozen=True)
class AnswerScores:
    """One answer under one quant."""

    errors: list[float]
    """The error at each token that has logprobs."""
    logit_gaps: Floats
    """The maximum logit minus that of each token."""
    top_tokens: list[int]
    log_likelihoods: Floats
    """The log likelihood of the tokens, for each error in ERROR_SCALES."""


@dataclass(frozen=True)
class QuantScores:
    answers: list[AnswerScores]
    noise: float

    @property
    def allowed_error(self) -> float:
        return math.hypot(NOISE_MULTIPLE * self.noise, NOISE_FLOOR)

    @property
    def has_logprobs(self) -> bool:
        return sum(len(answer.errors) for answer in self.answers) >= MIN_TOKEN_COUNT

    def resample_error(self, bootstrap: Bootstrap) -> Replicates:
        if self.has_logprobs:
            errors = [answer.errors for answer in self.answers]
            return bootstrap.resample_ratio(list(map(sum, errors)), list(map(len, errors)))
        replicates: Replicates = ERROR_SCALES[
            bootstrap.resample_sum([a.log_likelihoods for a in self.answers]).argmax(axis=1)
        ]
        return replicates


def compute_answer_logits(model: ModelRunner, transcript: Transcript, shift: int = 0) -> Logits:
    text = [*transcript.prompt, *transcript.tokens[:-1]]
    with model.shift_positions(shift):
        return np.concatenate(
            [rows.copy() for rows in model.compute_logits(text, len(transcript.prompt) - 1)]
        )


def score_transcripts(
    model: ModelRunner, transcripts: Sequence[Transcript], report_progress: Callable[[float], None]
) -> QuantScores:
    answers = []
    noise_errors = []
    for transcript in transcripts:
        logits = compute_answer_logits(model, transcript)
        answers.append(_score_answer(model, logits, transcript))
        if len(answers) <= NOISE_ANSWER_COUNT:
            shifted_logits = compute_answer_logits(model, transcript, POSITION_SHIFT)
            top_logprobs = [
                {id: float(row[id]) for id in find_top_k(row, TOP_LOGPROB_COUNT).tolist()}
                for row in shifted_logits
            ]
            noise_errors += _compute_gap_errors(logits, top_logprobs)
        report_progress(len(answers) / len(transcripts))
    return QuantScores(answers, float(np.mean(noise_errors)) if noise_errors else 0.0)


def check_quant(quants: Mapping[str, QuantScores], caveat: str | None) -> QuantCheck:
    """With a `caveat`, the errors are reported but no quant is rejected."""
    first = next(iter(quants.values()))
    tokens = max(
        sum(len(answer.top_tokens) for answer in quant_scores.answers)
        for quant_scores in quants.values()
    )
    if tokens < MIN_TOKEN_COUNT or len(first.answers) < NOISE_ANSWER_COUNT:
        reason = f"Only {tokens} tokens in {len(first.answers)} answers could be read."
        return QuantCheck("can't tell", reason, list(quants), None, tokens, [])
    bootstrap = Bootstrap(len(first.answers))
    errors = {name: scores.resample_error(bootstrap) for name, scores in quants.items()}
    estimates = {name: bootstrap.build_estimate(error) for name, error in errors.items()}
    best = min(errors, key=lambda name: errors[name][0])

    def is_rejected(name: str) -> bool:
        is_worse = (
            _get_lower_bound(
                bootstrap.build_estimate(errors[name] / np.maximum(errors[best], 1e-3))
            )
            > MAX_ERROR_RATIO
        )
        exceeds_allowed = _get_lower_bound(estimates[name]) > quants[name].allowed_error
        return exceeds_allowed or (is_worse and first.has_logprobs)

    fits = [
        QuantFit(
            name,
            estimates[name],
            quant_scores.noise,
            quant_scores.allowed_error,
            _compute_argmax_agreement(quant_scores),
        )
        for name, quant_scores in quants.items()
    ]
    evidence = "logprobs" if first.has_logprobs else "text"
    if caveat:
        return QuantCheck("can't tell", caveat, list(quants), evidence, tokens, fits, best)
    # If the closest quant is rejected, a noisier one must not pass by its larger tolerance.
    consistent = [] if is_rejected(best) else [name for name in quants if not is_rejected(name)]
    if not consistent:
        reason = "It runs another model, or a quant that was not tried"
        reason += "." if first.has_logprobs else ", or it doesn't take the likeliest token."
        return QuantCheck("nothing fits", reason, [], evidence, tokens, fits, best)
    if len(consistent) == len(quants) > 1:
        reason = "Every quant that was tried fits."
        return QuantCheck("can't tell", reason, consistent, evidence, tokens, fits, best)
    reason = f"It is consistent with {' or '.join(consistent)}."
    return QuantCheck("consistent", reason, consistent, evidence, tokens, fits, best)


def _score_answer(model: ModelRunner, logits: Logits, transcript: Transcript) -> AnswerScores:
    tokens = list(transcript.tokens)
    top_tokens = logits.argmax(axis=1).tolist()
    if transcript.is_retokenized:
        # Stop where the argmax is a prefix of the remaining text: the tokenizations differ there.
        pieces = list(map(get_piece := model.model.vocabulary.get_piece, tokens))
        mismatches = (
            index
            for index, top_token in enumerate(top_tokens)
            if top_token != tokens[index]
            and get_piece(top_token)
            and b"".join(pieces[index:]).startswith(get_piece(top_token))
        )
        del tokens[next(mismatches, len(tokens)) :]
    rows = logits[: len(tokens)]
    top_logits = np.array([row[find_top_k(row, 16)] for row in rows], np.float64).reshape(-1, 16)
    logit_gaps = top_logits[:, 0] - rows[np.arange(len(tokens)), tokens]
    # With Gumbel noise in each logit, a gap's error is logistic, with a mean magnitude of ln 4.
    temps = ERROR_SCALES / math.log(4)
    normalizers = np.exp((top_logits - top_logits[:, :1])[..., None] / temps).sum(axis=1)
    probabilities = np.exp(-logit_gaps[:, None] / temps) / normalizers
    likelihood = np.log(probabilities + OUTLIER_FRACTION / 16).sum(axis=0)
    return AnswerScores(
        _compute_gap_errors(rows, transcript.top_logprobs),
        logit_gaps,
        top_tokens[: len(tokens)],
        likelihood,
    )


def _compute_gap_errors(logits: Logits, top_logprobs: Sequence[Mapping[int, float]]) -> list[float]:
    errors = []
    for row, logprobs in zip(logits, top_logprobs, strict=False):
        if len(ids := sorted(logprobs, key=logprobs.__getitem__, reverse=True)) > 1:
            offsets = np.array([logprobs[id] for id in ids]) - row[ids]
            errors.append(float(np.fmin(np.abs(offsets[1:] - offsets[0]), MAX_TOKEN_ERROR).mean()))
    return errors


def _compute_argmax_agreement(scores: QuantScores) -> float:
    return float(np.mean(np.concatenate([answer.logit_gaps for answer in scores.answers]) == 0))


def _get_lower_bound(estimate: Estimate) -> float:
    return estimate.ci[0] if estimate.ci else estimate.value
