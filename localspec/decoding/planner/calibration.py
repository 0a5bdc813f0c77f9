"""Estimates the acceptance probability of each draft token, given all drafters' proposals.

The model is a multinomial logit, fitted online. A token's score is the sum of the calibrated logits
of the drafters that proposed it, against a fixed score for a miss. So drafters that agree add up,
and one that is mostly wrong, or that only repeats another, gets a low weight.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from localspec.decoding.protocols import Guess

type Proposals = Mapping[str, Sequence[Guess]]
"""The draft tokens for one position, by drafter name."""

MISS_SCORE = 2.0
"""The score of the event that no drafter proposed the next token."""

CONFIDENCE_EPSILON = 0.005
"""A drafter's confidence is kept this far from 0 and 1."""

OFFSET_PROCESS_NOISE = 0.001
"""The variance added at each outcome, so that the fit follows a change of topic."""

MODEL_PRIOR, STANDALONE_PRIOR, JOINT_PRIOR = (0.8, 0.8), (1.2, 0.8), (0.2, 0.25)
"""The initial (offset, slope) of a model drafter, and of a model-free drafter without and with one.
They are slightly below the fit for SmolLM2, because selection favors overestimated tokens."""

HIT_RATE_PRIOR = {0.01: 0.1, 0.15: 0.05, 0.3: 0.05, 0.45: 0.1, 0.6: 0.25, 0.75: 0.35, 0.9: 0.1}
"""The possible hit rates of a model drafter, with their prior probabilities."""

FULL_WEIGHT_HIT_RATE = 0.65
"""From this hit rate up, a model drafter's proposals have full weight."""

HIT_SHARE_BY_RANK = 0.74, 0.17, 0.09
"""How a model drafter's hits divide among its first, second and third draft tokens."""

HIT_RATE_RESET_PROBABILITY = 0.005
"""The probability, at each position, that the hit rate is drawn again from its prior."""


class LogitCalibrator:
    """offset + slope * a draft token's log odds, fitted by an extended Kalman filter."""

    def __init__(self, offset: float, slope: float) -> None:
        self._offset, self._slope = offset, slope
        self._covariance = 0.2, 0.0, 0.02

    def __call__(self, log_odds: float) -> float:
        return self._offset + self._slope * log_odds

    def update_fit(self, log_odds: float, probability: float, accepted: bool) -> None:
        # The lower bound limits the step that rejecting a near-certain token causes.
        information = max(probability * (1 - probability), 0.03)
        offset_variance, covariance, slope_variance = self._covariance
        offset_gain = offset_variance + covariance * log_odds
        slope_gain = covariance + slope_variance * log_odds
        damping = 1 / (1 + information * (offset_gain + slope_gain * log_odds))
        residual = accepted - probability
        self._offset = min(max(self._offset + offset_gain * damping * residual, -8), 8)
        self._slope = min(max(self._slope + slope_gain * damping * residual, 0), 3)
        shrinkage = information * damping
        self._covariance = (
            offset_variance - shrinkage * offset_gain * offset_gain + OFFSET_PROCESS_NOISE,
            covariance - shrinkage * offset_gain * slope_gain,
            slope_variance - shrinkage * slope_gain * slope_gain,
        )


type CandidateFeatures = tuple[LogitCalibrator, int, float]
"""A draft token: its drafter's calibrator, its ID, and its log odds against that drafter's miss."""


class HitRatePosterior:
    """How often a model drafter proposes the next token where the model-free drafters miss it.

    With a discrete posterior, a few misses identify a useless draft model. A moving average would
    stay near its optimistic initial value for longer.
    """

    def __init__(self) -> None:
        self._set_posterior(HIT_RATE_PRIOR)

    def record_outcome(self, hit: bool) -> None:
        weights = {rate: p * (rate if hit else 1 - rate) for rate, p in self._posterior.items()}
        scale = (1 - HIT_RATE_RESET_PROBABILITY) / sum(weights.values())
        self._set_posterior(
            {
                rate: scale * weights[rate] + HIT_RATE_RESET_PROBABILITY * prior
                for rate, prior in HIT_RATE_PRIOR.items()
            }
        )

    def _set_posterior(self, posterior: Mapping[float, float]) -> None:
        self._posterior = posterior
        self.mean = sum(rate * probability for rate, probability in posterior.items())


class AcceptanceEstimator:
    def __init__(self, model_free_names: Collection[str], model_names: Collection[str]) -> None:
        self._hit_rates = {name: HitRatePosterior() for name in model_names}
        self._standalone = {name: LogitCalibrator(*STANDALONE_PRIOR) for name in model_free_names}
        self._joint = {name: LogitCalibrator(*JOINT_PRIOR) for name in model_free_names}
        self._joint |= {name: LogitCalibrator(*MODEL_PRIOR) for name in model_names}

    def estimate_hit_rates(self, model_name: str) -> list[float]:
        """The hit rates of a model drafter's first, second and third draft tokens."""
        return [self._hit_rates[model_name].mean * share for share in HIT_SHARE_BY_RANK]

    def estimate_probabilities(self, proposals: Proposals) -> dict[int, float]:
        """A model drafter with a low hit rate is mixed with the estimate that excludes it."""
        joint = _compute_probabilities(self._extract_features(proposals))
        hit_rates = [rate.mean for name, rate in self._hit_rates.items() if name in proposals]
        if not hit_rates or (weight := max(hit_rates) / FULL_WEIGHT_HIT_RATE) >= 1:
            return joint
        standalone = self.estimate_probabilities(self._select_model_free(proposals))
        return {
            token: weight * probability + (1 - weight) * standalone.get(token, 0)
            for token, probability in joint.items()
        }

    def record_outcome(self, proposals: Proposals, token: int) -> None:
        """Update the fit from the `proposals` for a position and the `token` generated there."""
        features = self._extract_features(proposals)
        probabilities = _compute_probabilities(features)
        for calibrator, draft_token, log_odds in features:
            calibrator.update_fit(log_odds, probabilities[draft_token], draft_token == token)
        if model_names := proposals.keys() & self._hit_rates.keys():
            self.record_outcome(self._select_model_free(proposals), token)
            hit_names = {name for name in proposals if _contains_token(proposals[name], token)}
            if hit_names <= model_names:
                for name in model_names:
                    self._hit_rates[name].record_outcome(name in hit_names)

    def record_warm_up(
        self, model_name: str, proposals: Sequence[Sequence[Guess]], tokens: Sequence[int]
    ) -> None:
        """Update a hit rate from the drafter's `proposals` for the prompt's `tokens`."""
        for guesses, token in zip(proposals, tokens, strict=False):
            self._hit_rates[model_name].record_outcome(_contains_token(guesses, token))

    def _select_model_free(self, proposals: Proposals) -> Proposals:
        return {name: proposals[name] for name in self._standalone if name in proposals}

    def _extract_features(self, proposals: Proposals) -> list[CandidateFeatures]:
        has_model = not self._hit_rates.keys().isdisjoint(proposals)
        calibrators = self._joint if has_model else self._standalone
        features = []
        for name, guesses in proposals.items():
            miss_probability = 1 + CONFIDENCE_EPSILON
            for guess in guesses:
                miss_probability -= guess.confidence
            miss_probability = max(miss_probability, CONFIDENCE_EPSILON)
            for guess in guesses:
                log_odds = math.log((guess.confidence + CONFIDENCE_EPSILON) / miss_probability)
                features.append((calibrators[name], guess.token, log_odds))
        return features


def _contains_token(guesses: Sequence[Guess], token: int) -> bool:
    return any(guess.token == token for guess in guesses[: len(HIT_SHARE_BY_RANK)])


def _compute_probabilities(features: Sequence[CandidateFeatures]) -> dict[int, float]:
    weights: dict[int, float] = {}
    for calibrator, token, log_odds in features:
        weights[token] = weights.get(token, 1) * math.exp(calibrator(log_odds))
    total = math.exp(MISS_SCORE) + sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}
