"""What a rule returns, and the logic that several rules share.

Step counts in the rules are the paper's. `Results.scale_steps` converts them for the small preset.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from grok_collapse.stats import Median

from ..plan import FULL_HORIZON, SEEDS
from ..results import MissingResultError, Outcome, Results

MIN_HORIZON = 30_000  # by default, a run this long without an event counts as not having it
RESULT_COLUMN = "Result"  # of a table of cases: the verdict on each


class Verdict(Enum):
    REPRODUCED = "reproduced"
    HOLDS_ON_LESS = "holds on less"  # on fewer or shorter runs than the claim's
    DIFFERS = "differs"
    UNRESOLVED = "unresolved"  # our horizon or number of runs cannot decide
    NOT_RUN = "not run"


class Real(NamedTuple):
    value: float
    format_spec: str  # such as ".1%"


class Count(NamedTuple):
    matching: int
    total: int


class SeedCount(Count):
    """A count of independent seeds, which the page gives a confidence interval."""


# None is the step of an event that did not occur.
type Value = int | str | Real | Count | Median | Verdict | None
type Values = dict[str, Value]  # by the name that the page shows


@dataclass
class Finding:
    verdict: Verdict
    values: Values
    rows: dict[str, Values] = field(default_factory=dict)  # a table with one run or fork per row
    missing_labels: list[str] = field(default_factory=list)  # runs that would add cases to it


# ----------------------------------------------------------------------------------------- verdicts


def decide_verdict(holds: bool, is_conclusive: bool = True) -> Verdict:
    """If more steps or seeds could still make the claim hold, pass `is_conclusive=False`."""
    if holds:
        return Verdict.REPRODUCED
    return Verdict.DIFFERS if is_conclusive else Verdict.UNRESOLVED


def decide_if_complete(holds: bool, is_complete: bool) -> Verdict:
    """For a claim that can neither hold nor fail until its runs are complete."""
    return decide_verdict(holds) if is_complete else Verdict.UNRESOLVED


def combine_verdicts(verdicts: Iterable[Verdict], required_count: int = 1) -> Verdict:
    """One counterexample refutes a claim. To hold, it needs `required_count` verdicts or more,
    none of them unresolved."""
    verdicts = list(verdicts)
    if Verdict.DIFFERS in verdicts:
        return Verdict.DIFFERS
    if Verdict.UNRESOLVED in verdicts or len(verdicts) < required_count:
        return Verdict.UNRESOLVED
    return Verdict.REPRODUCED


def negate_verdict(verdict: Verdict) -> Verdict:
    opposites = {Verdict.REPRODUCED: Verdict.DIFFERS, Verdict.DIFFERS: Verdict.REPRODUCED}
    return opposites.get(verdict, verdict)


def weaken_verdict(verdict: Verdict) -> Verdict:
    return Verdict.HOLDS_ON_LESS if verdict is Verdict.REPRODUCED else verdict


def expect_event(
    results: Results, has_event: bool, outcome: Outcome, by_step: int = MIN_HORIZON
) -> Verdict:
    """The claim is that an event follows grokking. Its absence counts from `by_step` on."""
    is_long_enough = outcome.has_grokked and outcome.horizon >= results.scale_steps(by_step)
    return decide_verdict(has_event, is_conclusive=is_long_enough)


def expect_no_event(results: Results, has_event: bool, outcome: Outcome) -> Verdict:
    """The claim is that no event follows grokking. That holds only if one had time to occur."""
    if outcome.has_diverged and not has_event:
        return Verdict.UNRESOLVED
    return negate_verdict(expect_event(results, has_event, outcome))


def expect_prevention(has_failed: bool, treated: Outcome, has_control_failed: bool) -> Verdict:
    """A run without a failure is evidence only if it stayed finite, and its control failed."""
    if has_failed:
        return Verdict.DIFFERS
    return decide_verdict(has_control_failed and not treated.has_diverged, is_conclusive=False)


def expect_earlier_grok(first: Outcome, second: Outcome) -> Verdict:
    is_earlier = (first.grok_step or math.inf) < (second.grok_step or math.inf)
    return decide_if_complete(is_earlier, first.has_grokked or second.has_grokked)


# ----------------------------------------------------------------------------------------- findings


def count_holding(cases: Iterable[Finding], count_type: type[Count]) -> Count:
    """Count the cases that hold, out of those that hold or fail."""
    verdicts = [case.verdict for case in cases]
    holding_count = verdicts.count(Verdict.REPRODUCED)
    return count_type(holding_count, holding_count + verdicts.count(Verdict.DIFFERS))


def combine_findings(cases: Mapping[str, Finding], unit: str, required_count: int = 1) -> Finding:
    """Apply pages.CASES_RULE: the claim must hold in each case. `unit` is a plural, as "Seeds"."""
    verdicts = [case.verdict for case in cases.values()]
    count_type = SeedCount if unit == "Seeds" else Count
    values: Values = {f"{unit} where it holds": count_holding(cases.values(), count_type)}
    if Verdict.UNRESOLVED in verdicts:
        values["Unresolved"] = verdicts.count(Verdict.UNRESOLVED)
    rows = {name: case.values | {RESULT_COLUMN: case.verdict} for name, case in cases.items()}
    return Finding(combine_verdicts(verdicts, required_count), values, rows)


def count_unsolved_evaluations(outcome: Outcome) -> Value:
    return len(outcome.unsolved_steps) if outcome.has_grokked else "no grokking"


def get_stability_values(outcome: Outcome) -> Values:
    """Return both measures of failure: the paper's, and the revision's."""
    return {
        "Evaluations below 95%": count_unsolved_evaluations(outcome),
        "Collapses": len(outcome.collapse_steps),
        "First collapse": min(outcome.collapse_steps, default=None),
    }


def get_stability_rows(outcomes: Mapping[str, Outcome]) -> dict[str, Values]:
    return {name: get_stability_values(outcome) for name, outcome in outcomes.items()}


def expect_instability(
    results: Results, outcomes: Mapping[str, Outcome], by_step: int
) -> dict[str, Finding]:
    """Return a case for each run: it has an evaluation below 95% by `by_step`."""
    return {
        label: Finding(
            expect_event(results, outcome.is_unstable, outcome, by_step),
            get_stability_values(outcome),
        )
        for label, outcome in outcomes.items()
    }


def expect_only_first_unstable(results: Results, outcomes: Mapping[str, Outcome]) -> Finding:
    """Of two named runs, the first has an evaluation below 95%, and the second has none."""
    first, second = outcomes.values()
    verdicts = [
        expect_event(results, first.is_unstable, first, FULL_HORIZON),
        expect_no_event(results, second.is_unstable, second),
    ]
    values: Values = {
        f"Evaluations below 95%, {name}": count_unsolved_evaluations(outcome)
        for name, outcome in outcomes.items()
    }
    return Finding(combine_verdicts(verdicts), values, get_stability_rows(outcomes))


def expect_collapses(
    results: Results, outcomes: Mapping[str, Outcome], by_step: int = MIN_HORIZON
) -> dict[str, Finding]:
    """Return a case for each run: it collapses by `by_step`."""
    return {
        label: Finding(
            expect_event(results, outcome.has_collapsed, outcome, by_step),
            get_stability_values(outcome),
        )
        for label, outcome in outcomes.items()
    }


def get_seed_pairs(results: Results, first_opt: str, second_opt: str) -> dict[str, list[Outcome]]:
    """Return "seed N" -> the two optimizers' comparable outcomes, for each seed that has both."""
    pairs = {}
    for seed in SEEDS:
        labels = (f"seeds/{first_opt} {seed}", f"seeds/{second_opt} {seed}")
        if all(results.has_file(label) for label in labels):
            pairs[f"seed {seed}"] = results.get_comparable_outcomes(*labels)
    if not pairs:
        raise MissingResultError
    return pairs
