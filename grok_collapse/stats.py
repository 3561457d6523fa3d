"""Statistics of the step at which an event happens, when some runs end before it does.

Such data are right-censored. A sample has one `Observation` for each independent run.
Intervals are at the 95% level, and tests are two-sided.
"""

import itertools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

ALPHA = 0.05
Z = NormalDist().inv_cdf(1 - ALPHA / 2)
# The range of n values contains the true median with probability 1 - 2 / 2**n: 94% for five.
MIN_RUNS_FOR_INTERVAL = 5
MAX_PERMUTATIONS = 20_000  # enough to enumerate eight runs against eight


class Observation(NamedTuple):
    step: int  # of the event, or else the last step of the run
    has_event: bool


class SurvivalCurve(NamedTuple):
    """A step function: each value holds from its step to the next. All arrays have shape (K,)."""

    steps: np.ndarray  # 0, then each distinct step of the sample
    survival: np.ndarray  # the estimated probability that the event has not happened
    lower: np.ndarray
    upper: np.ndarray


class Median(NamedTuple):
    step: float | None  # None if the curve is still above 0.5 at `last_step`
    lower: float  # 0 if the sample gives no lower limit
    upper: float  # infinity if it gives no upper limit
    last_step: int


class Significance(NamedTuple):
    p_value: float
    min_p_value: float  # the smallest that the test can give on this many runs and events
    excess_events: float  # positive if the event comes earlier in the sample than in the baseline


# ---------------------------------------------------------------------------------------- estimates


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return Wilson's score interval for a proportion. No trials give (0, 1)."""
    if trial_count == 0:
        return 0.0, 1.0
    variance = success_count * (trial_count - success_count) / trial_count
    center = (success_count + Z**2 / 2) / (trial_count + Z**2)
    half_width = Z * math.sqrt(variance + Z**2 / 4) / (trial_count + Z**2)
    return max(0.0, center - half_width), min(1.0, center + half_width)


def count_events(sample: Sequence[Observation]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the K distinct steps, and at each the number of events and of runs at risk."""
    steps, indices, run_counts = np.unique(
        [observation.step for observation in sample], return_inverse=True, return_counts=True
    )
    event_counts = np.bincount(indices, [observation.has_event for observation in sample])
    at_risk_counts = run_counts[::-1].cumsum()[::-1]
    return steps, event_counts, at_risk_counts


def estimate_survival(sample: Sequence[Observation]) -> SurvivalCurve:
    """Return the Kaplan-Meier curve, with Greenwood's pointwise band on the log-log scale."""
    steps, event_counts, at_risk_counts = count_events(sample)
    steps = np.append(0, steps)
    event_counts = np.append(0, event_counts)
    at_risk_counts = np.append(len(sample), at_risk_counts)
    survival = np.cumprod(1 - event_counts / at_risk_counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = np.cumsum(event_counts / (at_risk_counts * (at_risk_counts - event_counts)))
        exponent = np.exp(Z * np.sqrt(variance) / -np.log(survival))
        lower = survival**exponent
        upper = survival ** (1 / exponent)

    # At 1 and at 0 Greenwood's band has no width, which would claim certainty. Use Wilson's there.
    for index in np.flatnonzero(survival == 1):
        remaining_count = at_risk_counts[min(int(index) + 1, len(steps) - 1)]
        lower[index], upper[index] = compute_wilson_interval(remaining_count, remaining_count)
    if survival[-1] == 0:
        lower[-1], upper[-1] = compute_wilson_interval(0, event_counts.sum())
    return SurvivalCurve(steps, survival, lower, upper)


def estimate_median(sample: Sequence[Observation]) -> Median:
    """Return the Kaplan-Meier median, with the steps at which the band crosses 0.5 as its interval
    (Brookmeyer and Crowley's method). Without censoring it is the ordinary median."""
    curve = estimate_survival(sample)
    last_step = int(curve.steps[-1])

    def find_first_step(condition: np.ndarray, default: float) -> float:
        return float(min(curve.steps[condition], default=default))

    # A curve that stays at 0.5 between two events, up to rounding, has its median midway.
    start = find_first_step(curve.survival < 0.5 + 1e-9, math.inf)
    end = find_first_step(curve.survival < 0.5 - 1e-9, start)
    step = (start + end) / 2 if math.isfinite(start) else None
    if len(sample) < MIN_RUNS_FOR_INTERVAL:
        return Median(step, 0, math.inf, last_step)
    lower = find_first_step(curve.lower <= 0.5, last_step)
    upper = find_first_step(curve.upper < 0.5, math.inf)
    return Median(step, lower, upper, last_step)


def format_median(median: Median) -> str:
    """Return '4,883 (4,100 to 6,020)', '4,883 (4,100 or later)' or 'not reached by step 8,000'."""
    if median.step is None:
        return f"not reached by step {median.last_step:,}"
    if math.isfinite(median.upper):
        return f"{median.step:,.0f} ({median.lower:,.0f} to {median.upper:,.0f})"
    if median.lower > 0:
        return f"{median.step:,.0f} ({median.lower:,.0f} or later)"
    return f"{median.step:,.0f} (no interval)"


def format_proportion(success_count: int, trial_count: int) -> str:
    """Return '4 of 5 (38% to 96%)', with Wilson's interval."""
    lower, upper = compute_wilson_interval(success_count, trial_count)
    return f"{success_count:,} of {trial_count:,} ({lower:.0%} to {upper:.0%})"


# -------------------------------------------------------------------------------------------- tests


def is_earlier(first: Observation, second: Observation) -> bool:
    """Return whether `first` has its event at a step that `second` passes without one."""
    if first.step == second.step:
        return first.has_event and not second.has_event
    return first.has_event and first.step < second.step


def count_ordered_pairs(
    sample: Sequence[Observation], baseline: Sequence[Observation]
) -> tuple[int, int]:
    """Count the pairs whose event is earlier in `sample`, and those where it is later. A tie, or a
    pair in which one run ends before either has the event, is in neither count."""
    pairs = list(zip(sample, baseline, strict=True))
    earlier_count = sum(is_earlier(first, second) for first, second in pairs)
    later_count = sum(is_earlier(second, first) for first, second in pairs)
    return earlier_count, later_count


def run_sign_test(earlier_count: int, later_count: int) -> Significance:
    """Test exactly whether both orders of a pair are equally likely."""
    pair_count = earlier_count + later_count
    tail = sum(math.comb(pair_count, k) for k in range(min(earlier_count, later_count) + 1))
    return Significance(
        p_value=min(1.0, 2 * tail / 2**pair_count),
        min_p_value=min(1.0, 2 / 2**pair_count),
        excess_events=(earlier_count - later_count) / 2,
    )


def censor_sample(sample: Sequence[Observation], horizon: int) -> list[Observation]:
    """Return what would have been observed if every run had ended by step `horizon`."""
    return [
        Observation(min(step, horizon), has_event and step <= horizon) for step, has_event in sample
    ]


def run_log_rank_test(
    sample: Sequence[Observation], baseline: Sequence[Observation]
) -> Significance:
    """Run the log-rank test by permuting the runs' groups. It is exact if all runs have the same
    horizon, which `censor_sample` ensures.

    Beyond MAX_PERMUTATIONS it draws that many, the observed one included, so that the p-value
    remains valid and is at least 1 / MAX_PERMUTATIONS.
    """
    pooled = [*sample, *baseline]
    steps, event_counts, at_risk_counts = count_events(pooled)
    cumulative_hazard = np.cumsum(event_counts / at_risk_counts)  # (K,)
    # A run's score is its observed minus its expected events. The scores sum to zero.
    indices = np.searchsorted(steps, [observation.step for observation in pooled])
    scores = np.array([run.has_event for run in pooled]) - cumulative_hazard[indices]  # (N,)
    size = len(sample)
    if math.comb(len(pooled), size) <= MAX_PERMUTATIONS:
        sums = [sum(subset) for subset in itertools.combinations(scores.tolist(), size)]
    else:
        generator = np.random.default_rng(0)
        sums = [scores[:size].sum()]
        while (batch_size := min(1000, MAX_PERMUTATIONS - len(sums))) > 0:  # to limit the memory
            permutations = generator.permuted(np.tile(scores, (batch_size, 1)), axis=1)  # (B, N)
            sums.extend(permutations[:, :size].sum(axis=1))
    magnitudes = np.abs(sums)  # the first is the observed one
    return Significance(
        p_value=float(np.mean(magnitudes >= magnitudes[0] - 1e-9)),
        min_p_value=float(np.mean(magnitudes >= magnitudes.max() - 1e-9)),
        excess_events=float(sums[0]),
    )


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction for several tests. The order is kept."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return adjusted.tolist()
