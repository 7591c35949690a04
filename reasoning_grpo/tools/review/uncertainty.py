"""How far a score may lie from the one that many more runs would give. docs/scoring.md explains the method."""

from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95
TIE_CONFIDENCE = 0.96  # the errors are estimates, and the margin keeps false differences under 5%
DRAWS = 20_000


def score_errors(
    minutes: Sequence[float],
    samples: Sequence[float] = (),
    reference_samples: Sequence[float] = (),
    reference_mean: float = 0.0,
) -> np.ndarray:
    """Simulated values of log(score ÷ true score). They are seeded, so a reviewer gets the same again.

    With references, a score is the time for a sample, times the larger of the runs' samples and the reference's.
    """
    noise, runs = np.random.default_rng(0), len(minutes)
    paces = np.log(minutes) - (np.log(samples) if reference_samples else 0)
    # An olympic mean varies more than a plain one, above all that of three runs, which is their median.
    trimming = 1.32 if runs == 3 else 1 + 0.6 / runs
    pace_error = trimming * paces.std(ddof=1) / np.sqrt(runs)
    luck = _luck(noise, samples, reference_samples, reference_mean) if reference_samples else np.zeros(DRAWS)
    # The pace's spread rests on these few runs. Welch's degrees of freedom weigh that by its share of the whole.
    share = pace_error**2 / max(pace_error**2 + (np.quantile(np.abs(luck), CONFIDENCE) / 2) ** 2, 1e-30)
    freedom = (runs - 1) / max(share, 1e-3) ** 2
    return (luck + noise.normal(0, pace_error, DRAWS)) / np.sqrt(noise.chisquare(freedom, DRAWS) / freedom)


def _luck(
    noise: np.random.Generator, samples: Sequence[float], reference_samples: Sequence[float], reference_mean: float
) -> np.ndarray:
    """Seeds are drawn from the reference runs, and from any of these runs that lie outside their range."""
    unlike = [one for one in samples if not min(reference_samples) <= one <= max(reference_samples)]
    known = np.array([*reference_samples, *unlike], float)
    needed = np.sort(noise.choice(known, (DRAWS, len(samples))))[:, 1:-1].mean(axis=1)
    return np.log(np.maximum(needed, reference_mean) / max(known.mean(), reference_mean))


def interval_factor(errors: np.ndarray, confidence: float = CONFIDENCE) -> float:
    """By which the score may be off, either way."""
    return float(np.exp(np.quantile(np.abs(errors), confidence)))


def is_beyond_luck(ratio: float, errors: np.ndarray, other_errors: np.ndarray) -> bool:
    """Whether two equal systems would show so large a ratio, in either direction, less than one time in twenty."""
    independent = np.roll(other_errors, 1)  # both come from the same seed
    return ratio > interval_factor(errors - independent, TIE_CONFIDENCE)
