"""Detects relaxed acceptance: tokens that are not the argmax, at temperature 0."""

from collections.abc import Iterator, Sequence

from localspec.evaluation.statistics import estimate_proportion, estimate_ratio
from localspec.verify.quant import MIN_TOKEN_COUNT, AnswerScores, QuantScores
from localspec.verify.results import AcceptanceCheck, QuantCheck
from localspec.verify.transcripts import Transcript

OUTLIER_ERROR_MULTIPLE = 5
"""A token is an outlier if its logit gap exceeds this multiple of the allowed error."""

MIN_CONFIRMED_GAP = 0.1
"""It is also one if the local gap and that in the endpoint's own logprobs both exceed this."""

MIN_OUTLIER_COUNT = 3
"""The fewest outliers that the verdict `relaxed` requires."""

PENALTY_WINDOW = 64
"""The typical `repeat_last_n` of a repetition penalty."""


def check_acceptance(
    transcripts: Sequence[Transcript], scores: QuantScores, quant: QuantCheck, caveat: str | None
) -> AcceptanceCheck:
    """`scores` are those of the closest quant. A `caveat` makes them unreliable."""
    threshold = OUTLIER_ERROR_MULTIPLE * scores.allowed_error
    outliers_by_answer = [
        list(_find_outliers(t, r, threshold))
        for t, r in zip(transcripts, scores.answers, strict=True)
    ]
    outliers = [outlier for answer_outliers in outliers_by_answer for outlier in answer_outliers]
    lengths = [len(answer_scores.top_tokens) for answer_scores in scores.answers]
    has_fit = bool(quant.consistent_with) and not caveat
    confirmed_count = sum(is_confirmed for is_confirmed, _ in outliers)
    outlier_count = len(outliers) if has_fit else confirmed_count

    if sum(lengths) < MIN_TOKEN_COUNT:
        verdict = "can't tell"
        reason = f"Only {sum(lengths)} tokens could be read."
    elif outlier_count >= MIN_OUTLIER_COUNT and sum(
        repeats for _, repeats in outliers
    ) >= 0.9 * len(outliers):
        verdict = "can't tell"
        reason = (
            "It passes over the likeliest token only where that would repeat, as a penalty does."
        )
    elif outlier_count >= MIN_OUTLIER_COUNT and sum(map(bool, outliers_by_answer)) > 1:
        verdict = "relaxed"
        reason = "It keeps tokens that are not the likeliest: it relaxes acceptance, or it samples."
    elif not has_fit:
        verdict = "can't tell"
        reason = (
            caveat or "No local model fits, so a token that is out of place may be its model's own."
        )
    elif len(outliers) >= MIN_OUTLIER_COUNT:
        verdict = "can't tell"
        reason = "Tokens are out of place, but all in one answer."
    else:
        verdict = "exact"
        reason = "Its tokens are the likeliest, to within noise."
    outlier_rate = (
        estimate_ratio(list(map(len, outliers_by_answer)), lengths)
        if outliers
        else estimate_proportion([False] * sum(lengths))
    )
    return AcceptanceCheck(
        verdict, reason, sum(lengths), len(outliers), confirmed_count, threshold, outlier_rate
    )


def _find_outliers(
    transcript: Transcript, answer_scores: AnswerScores, threshold: float
) -> Iterator[tuple[bool, bool]]:
    """For each outlier: whether the endpoint's logprobs confirm it, and whether the local argmax
    would have repeated a recent token."""
    for index, (logit_gap, top_token) in enumerate(
        zip(answer_scores.logit_gaps, answer_scores.top_tokens, strict=True)
    ):
        token = transcript.tokens[index]
        top_logprobs = transcript.top_logprobs[index]
        is_confirmed = (
            token in top_logprobs
            and max(top_logprobs.values()) - top_logprobs[token] > MIN_CONFIRMED_GAP
        )
        if logit_gap > threshold or (is_confirmed and logit_gap > MIN_CONFIRMED_GAP):
            yield (
                is_confirmed,
                top_token in [*transcript.prompt, *transcript.tokens[:index]][-PENALTY_WINDOW:],
            )
