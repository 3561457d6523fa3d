"""What sets the step of the collapse, and can an alarm predict it?

Steps are measured in time constants of Adam's second moment, 1 / (1 - beta2) steps each.

The trend: Muon's first collapse comes after 15 to 23 time constants. That range is a fit, not a
prediction: its ends are the extremes of prototypes that covered six of the nine combinations of
size and beta2.

The alarm: it triggers at the first evaluation after grokking where the logit gradient's error
reaches a threshold, which is half the lowest peak of any small `clock` run before its collapse.
"""

import math
from dataclasses import dataclass
from enum import Enum

from grok_collapse.outcomes import get_first_collapse_step
from grok_collapse.schemas import RunRecord, TrialRecord, get_column

from ..results import EventNotObservedError, Results, compute_outcome

FITTED_RANGE = (15, 23)  # time constants
ALARM_TIMEOUT = 10  # time constants after which an alarm without a collapse is false


def get_time_constant(run: RunRecord | TrialRecord) -> float:
    return 1 / (1 - run["config"]["beta2"])


def count_time_constants(steps: int, run: RunRecord | TrialRecord) -> float:
    return round(steps / get_time_constant(run), 6)  # 1 / (1 - 0.999) is not exactly 1,000


def can_test_range(run: RunRecord) -> bool:
    """Return whether `run` has collapsed, or has passed the end of FITTED_RANGE."""
    outcome = compute_outcome(run)
    return outcome.has_collapsed or count_time_constants(outcome.horizon, run) >= FITTED_RANGE[1]


def is_collapse_in_range(run: RunRecord) -> bool:
    low, high = FITTED_RANGE
    step = get_first_collapse_step(run)
    return step is not None and low <= count_time_constants(step, run) <= high


# ------------------------------------------------------------------------------------------- alarms


class AlarmResult(Enum):
    WARNED = "Warned"
    MISSED = "Missed"  # a collapse without an alarm
    FALSE_ALARM = "False alarm"
    QUIET = "Quiet"  # no alarm and no collapse
    UNDECIDED = "Undecided"  # the run ends before ALARM_TIMEOUT


@dataclass
class Alarm:
    result: AlarmResult
    step: int | None = None
    lead_time: int | None = None  # steps from the alarm to the collapse


def compute_running_maxima(run: RunRecord, column: str) -> list[list[float]]:
    """Return [step, value] at each new maximum of `column`, from grokking to the first collapse.
    These determine when an alarm triggers, at any threshold."""
    first_step = run["summary"]["grok_step"]
    if first_step is None:
        return []
    last_step = get_first_collapse_step(run) or math.inf
    maxima = []
    maximum = -math.inf
    for step, value in zip(run["log"]["step"], get_column(run["log"], column), strict=True):
        if first_step <= step < last_step and value > maximum:  # False for NaN
            maximum = float(value)
            maxima.append([step, maximum])
    return maxima


def compute_error_threshold(small: Results) -> float:
    peaks = []
    for run in small.get_runs("clock/*").values():
        maxima = compute_running_maxima(run, "logit_grad_error")
        if maxima and run["summary"]["collapses"]:
            peaks.append(maxima[-1][1])
    if not peaks:
        raise EventNotObservedError("no small run collapsed")
    return min(peaks) / 2


def evaluate_alarm(
    run: RunRecord | TrialRecord, maxima: list[list[float]], threshold: float, last_step: int
) -> Alarm:
    """Score an alarm that triggers at the first of the running `maxima` to reach `threshold`."""
    collapse_step = get_first_collapse_step(run)
    step = next((int(step) for step, value in maxima if value >= threshold), None)
    if step is None:
        return Alarm(AlarmResult.MISSED if collapse_step else AlarmResult.QUIET)
    if count_time_constants((collapse_step or last_step) - step, run) > ALARM_TIMEOUT:
        return Alarm(AlarmResult.FALSE_ALARM, step)
    if collapse_step is None:
        return Alarm(AlarmResult.UNDECIDED, step)
    return Alarm(AlarmResult.WARNED, step, collapse_step - step)


def evaluate_error_alarm(run: RunRecord, threshold: float) -> Alarm:
    maxima = compute_running_maxima(run, "logit_grad_error")
    return evaluate_alarm(run, maxima, threshold, compute_outcome(run).horizon)
