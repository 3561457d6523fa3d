"""Each group's estimates, and its test against the baseline. docs/sweeps.md gives the rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import outcomes, stats
from .grouping import Group, Run, has_repeated_seed
from .schemas import RunRecord
from .stats import Median, Observation


class CollapseShare(NamedTuple):
    """Of the runs that grokked, how many collapse within the group's longest planned length."""

    collapsed_count: int
    unknown_count: int  # these ended sooner, without a collapse
    grokked_count: int
    lower: float  # Wilson's lower limit if no unknown run collapses
    upper: float  # and the upper limit if all do


@dataclass
class BaselineTest:
    name: str
    sample_size: str
    effect: str
    significance: stats.Significance
    adjusted_p_value: float = 1.0

    @property
    def is_supported(self) -> bool:
        """Whether any outcome on this sample could have been significant."""
        return self.significance.min_p_value <= stats.ALPHA


@dataclass
class GroupSummary:
    group: Group
    grok_sample: list[Observation]  # without forks that had grokked already
    collapse_sample: list[Observation]  # only the runs that grokked
    grok_median: Median | None  # None if the sample is empty
    collapse_median: Median | None
    share: CollapseShare
    test: BaselineTest | None = None  # None for the baseline, and see `find_test_obstacle`


# --------------------------------------------------------------------------------------------- runs


def get_start_step(record: RunRecord) -> int:
    return record["fork"]["step"] if record["fork"] else 0


def get_step_count(record: RunRecord) -> int:
    return record["log"]["step"][-1] - get_start_step(record)


def is_stopped_early(record: RunRecord) -> bool:
    is_incomplete = record["log"]["step"][-1] < record["config"]["steps"]
    return is_incomplete and record["summary"]["diverged_step"] is None


def observe_event(record: RunRecord, step: int | None) -> Observation:
    """Count `step` from the run's start. If it is None, censor the run at its last step."""
    if step is None:
        return Observation(get_step_count(record), has_event=False)
    return Observation(step - get_start_step(record), has_event=True)


def observe_collapse(run: Run) -> Observation:
    return observe_event(run.record, outcomes.get_first_collapse_step(run.record))


# ------------------------------------------------------------------------------------------- groups


def get_grokked_runs(group: Group) -> list[Run]:
    return [run for run in group.runs if run.record["summary"]["grok_step"] is not None]


def is_forked(group: Group) -> bool:
    return group.runs[0].record["fork"] is not None


def estimate_share(group: Group, sample: Sequence[Observation]) -> CollapseShare:
    horizon = max(run.record["config"]["steps"] - get_start_step(run.record) for run in group.runs)
    collapsed_count = sum(observation.has_event for observation in sample)
    unknown_count = sum(not has_event and step < horizon for step, has_event in sample)
    lower, _ = stats.compute_wilson_interval(collapsed_count, len(sample))
    _, upper = stats.compute_wilson_interval(collapsed_count + unknown_count, len(sample))
    return CollapseShare(collapsed_count, unknown_count, len(sample), lower, upper)


def summarize_group(group: Group) -> GroupSummary:
    grok_sample = []
    for run in group.runs:
        observation = observe_event(run.record, run.record["summary"]["grok_step"])
        if not (is_forked(group) and observation.has_event and observation.step <= 0):
            grok_sample.append(observation)
    collapse_sample = [observe_collapse(run) for run in get_grokked_runs(group)]
    return GroupSummary(
        group,
        grok_sample,
        collapse_sample,
        grok_median=stats.estimate_median(grok_sample) if grok_sample else None,
        collapse_median=stats.estimate_median(collapse_sample) if collapse_sample else None,
        share=estimate_share(group, collapse_sample),
    )


# -------------------------------------------------------------------------------------------- tests


def find_test_obstacle(group: Group, baseline: Group) -> str | None:
    """Return the reason that `group` cannot be tested against `baseline`, if there is one."""
    if is_forked(group) != is_forked(baseline):
        return "only one of the two groups counts steps from a fork"
    if has_repeated_seed(group) or has_repeated_seed(baseline):
        return "a seed is repeated, so the runs are not independent"
    if not get_grokked_runs(group):
        return "no run grokked"
    if not get_grokked_runs(baseline):
        return "no run of the baseline grokked"
    return None


def run_baseline_test(group: Group, baseline: Group) -> BaselineTest:
    """Test the first collapse's step: in pairs if most seeds of each group are in the other."""
    runs = {run.seed: run for run in get_grokked_runs(group)}
    baseline_runs = {run.seed: run for run in get_grokked_runs(baseline)}
    shared_seeds = runs.keys() & baseline_runs.keys()
    if 2 * len(shared_seeds) > max(len(runs), len(baseline_runs)):
        earlier_count, later_count = stats.count_ordered_pairs(
            [observe_collapse(runs[seed]) for seed in shared_seeds],
            [observe_collapse(baseline_runs[seed]) for seed in shared_seeds],
        )
        return BaselineTest(
            name="sign test, paired by seed",
            sample_size=f"{earlier_count + later_count} ordered of {len(shared_seeds)} pairs",
            effect=f"earlier in {earlier_count}, later in {later_count}",
            significance=stats.run_sign_test(earlier_count, later_count),
        )

    horizon = min(get_step_count(run.record) for run in (*runs.values(), *baseline_runs.values()))
    sample, baseline_sample = (
        stats.censor_sample([observe_collapse(run) for run in side.values()], horizon)
        for side in (runs, baseline_runs)
    )
    significance = stats.run_log_rank_test(sample, baseline_sample)
    event_count = sum(observation.has_event for observation in sample)
    return BaselineTest(
        name=f"permutation log-rank test, to step {horizon:,}",
        sample_size=f"{len(runs)} against {len(baseline_runs)} runs",
        effect=f"{event_count} collapsed, {event_count - significance.excess_events:.1f} expected",
        significance=significance,
    )


def summarize_groups(groups: Sequence[Group], baseline: Group) -> list[GroupSummary]:
    summaries = [summarize_group(group) for group in groups]
    tests = []
    for summary in summaries:
        if summary.group is not baseline and not find_test_obstacle(summary.group, baseline):
            summary.test = run_baseline_test(summary.group, baseline)
            tests.append(summary.test)
    adjusted_p_values = stats.adjust_p_values([test.significance.p_value for test in tests])
    for test, adjusted_p_value in zip(tests, adjusted_p_values, strict=True):
        test.adjusted_p_value = adjusted_p_value
    return summaries
