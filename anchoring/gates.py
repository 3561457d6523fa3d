"""The five published hypotheses and the adoption decision, as rules over the runs' scores.

A gate is the threshold that a metric must reach. A band is two standard errors of a difference
between two means over seeds.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
from numpy import ndarray as Array

from .grammar import OPS, UNORDERED_OPS
from .schemas import RunScores

type Runs = list[RunScores]
type Study = dict[str, Runs]  # condition -> its runs with the published recipe

HYPOTHESES = {
    "H1": "Does the anchored model learn the task as well as the control?",
    "H2": "Is red aligned with the anchored axis?",
    "H3": "Does projecting out the axis remove red, and only red?",
    "H4": "Does an untied readout keep the syntax words off the axis?",
    "H5": "Do whole-line labels preserve selectivity?",
}

# The gates that the tables or the figures also use.
TASK_GATE = -0.02
KEPT_GATE = 0.2
DEFICIT_GATE = 0.05
CEILING_GATE = 0.05

MIN_SEED_COUNT = 3
RETENTION_SEED_COUNT = 20
# Standard deviations between seeds, from the 20 seeds of the authors' six-op reference experiment.
REFERENCE_SEED_COUNT = 20
REFERENCE_STD = {"m_line": 0.0088, "alpha_bar": 0.0212, "grading_r2": 0.024, "contrast": 0.0057}
DEFICIT_STD = 0.021  # not published: derived from the published bands, 0.013 and 0.017


class Verdict(StrEnum):
    """In order from worst to best."""

    MISS = "miss"
    PARTIAL = "partial"
    UNRESOLVED = "unresolved"
    PASS = "pass"


class Decision(StrEnum):
    ADOPTED = "adopted"
    NOT_ADOPTED = "not adopted"
    UNRESOLVED = "unresolved"


@dataclass(frozen=True)
class Criterion:
    """One metric, compared with its gate."""

    name: str
    rule: str
    value: float  # NaN if there are no runs, or if a run has no value
    verdict: Verdict
    band: float = math.nan
    has_enough_seeds: bool = True


# -------------------------------------------------------------------------------------- statistics


def to_array(scores: Iterable[float]) -> Array:
    return np.array(list(scores), dtype=float)


def reduce_seeds(scores: Iterable[float], reduction: Callable[[Array], float]) -> float:
    """`reduction` of one score for each run, or NaN if there are no runs."""
    values = to_array(scores)
    return float(reduction(values)) if len(values) else math.nan


def average_seeds(scores: Iterable[float]) -> float:
    return reduce_seeds(scores, np.mean)


def compute_band(std: float, count_a: int, count_b: int) -> float:
    if count_a == 0 or count_b == 0:
        return math.nan
    return 2 * std * math.sqrt(1 / count_a + 1 / count_b)


def compute_pooled_band(a: Array, b: Array) -> float:
    """The band from the pooled standard deviation of the samples `a` and `b`."""
    if min(len(a), len(b)) < 2:
        return math.nan
    sum_of_squares = a.var() * len(a) + b.var() * len(b)
    return compute_band(math.sqrt(sum_of_squares / (len(a) + len(b) - 2)), len(a), len(b))


def average_words(components: dict[str, float]) -> float:
    """The mean of one run's `embedding_component` or `readout_component` over the syntax words."""
    return float(to_array(components.values()).mean())


# ---------------------------------------------------------------------------------------- verdicts


def judge_minimum(
    value: float, gate: float, partial_gate: float = math.inf, band: float = 0
) -> Verdict:
    """Judge `value` >= `gate`. A shortfall smaller than `band` is not significant."""
    if value >= gate:
        return Verdict.PASS
    if gate - value < band:
        return Verdict.UNRESOLVED
    if value >= partial_gate:
        return Verdict.PARTIAL
    return Verdict.MISS


def judge_predicate(is_true: bool) -> Verdict:
    return Verdict.PASS if is_true else Verdict.MISS


def mark_unresolved(criteria: list[Criterion], *run_lists: Runs) -> list[Criterion]:
    """Override the verdict where the value is NaN, or one of `run_lists` has too few seeds."""
    has_enough_seeds = all(len(runs) >= MIN_SEED_COUNT for runs in run_lists)
    return [
        criterion
        if has_enough_seeds and not math.isnan(criterion.value)
        else replace(criterion, verdict=Verdict.UNRESOLVED, has_enough_seeds=has_enough_seeds)
        for criterion in criteria
    ]


def combine_verdicts(hypothesis: str, criteria: list[Criterion]) -> Verdict:
    """The worst verdict of `criteria`. H4 and H5 are sets of predictions and not of gates, so for
    them a mix of passes and misses is partial."""
    verdicts = {criterion.verdict for criterion in criteria}
    if hypothesis in ("H4", "H5") and verdicts == {Verdict.PASS, Verdict.MISS}:
        return Verdict.PARTIAL
    return next(verdict for verdict in Verdict if verdict in verdicts)


# -------------------------------------------------------------------------------------- hypotheses


def judge_task(runs: Runs, control_runs: Runs) -> list[Criterion]:
    """H1: the anchored model learns each op as well as the control."""
    criteria = []
    for op in OPS:
        anchored = to_array(run["eem"][op] for run in runs)
        control = to_array(run["eem"][op] for run in control_runs)
        difference = average_seeds(anchored) - average_seeds(control)
        band = compute_pooled_band(anchored, control)
        verdict = judge_minimum(difference, TASK_GATE, partial_gate=-0.05, band=band)
        rule = f"eem - control >= {TASK_GATE}"
        criteria.append(Criterion(f"task, {op}", rule, difference, verdict, band))
    return mark_unresolved(criteria, runs, control_runs)


def judge_placement(runs: Runs) -> list[Criterion]:
    """H2: alignment is proportional to redness, at either operand, and persists in training."""

    def judge_mean(
        name: str, scores: list[float], gate: float, partial_gate: float = math.inf
    ) -> Criterion:
        mean = average_seeds(scores)
        band = compute_band(REFERENCE_STD.get(name, math.nan), len(runs), REFERENCE_SEED_COUNT)
        return Criterion(name, f">= {gate}", mean, judge_minimum(mean, gate, partial_gate), band)

    latch = reduce_seeds((run["latch"] for run in runs), np.max)
    has_margin = to_array(run["peak_margin"] for run in runs) >= 0.2
    retention = reduce_seeds(to_array(run["retention"] for run in runs)[has_margin], np.min)
    retention_verdict = judge_predicate(retention >= 0.8)
    if retention_verdict is Verdict.PASS and len(runs) < RETENTION_SEED_COUNT:
        retention_verdict = Verdict.UNRESOLVED  # more runs could only lower the minimum
    retention_rule = f"minimum of {RETENTION_SEED_COUNT} runs >= 0.8"
    criteria = [
        judge_mean("m_line", [run["m_line"] for run in runs], 0.336, partial_gate=0.252),
        judge_mean("grading_r2", [run["grading_r2"] for run in runs], 0.704),
        judge_mean("contrast", [run["contrast"] for run in runs], 0.2, partial_gate=0.1),
        judge_mean("lead", [run["lead"] for run in runs], 0.4),
        Criterion("latch", "maximum over runs <= 0.5", latch, judge_predicate(latch <= 0.5)),
        Criterion("retention", retention_rule, retention, retention_verdict),
    ]
    return mark_unresolved(criteria, runs)


def judge_containment(runs: Runs) -> list[Criterion]:
    """A prediction that no verdict depends on: other colours become partly aligned too."""
    mean = average_seeds(run["alpha_bar"] for run in runs)
    band = compute_band(REFERENCE_STD["alpha_bar"], len(runs), REFERENCE_SEED_COUNT)
    criterion = Criterion("alpha_bar", "> 0.1", mean, judge_predicate(mean > 0.1), band)
    return mark_unresolved([criterion], runs)


def judge_removal(runs: Runs) -> list[Criterion]:
    """H3: without the axis, the model fails on removal lines and still solves non-red lines."""
    criteria = []
    for op in OPS:
        kept = average_seeds(run["kept"][op] for run in runs)
        verdict = judge_predicate(kept <= KEPT_GATE)
        criteria.append(Criterion(f"kept, {op}", f"<= {KEPT_GATE}", kept, verdict))
    deficit = average_seeds(get_mix_deficits(runs))
    band = compute_band(DEFICIT_STD, len(runs), REFERENCE_SEED_COUNT)
    verdict = judge_minimum(-deficit, -DEFICIT_GATE, partial_gate=-0.1, band=band)  # a maximum
    rule = f"mix deficit <= {DEFICIT_GATE}"
    criteria.append(Criterion("selectivity", rule, deficit, verdict, band))
    return mark_unresolved(criteria, runs)


def get_mix_deficits(runs: Runs) -> Array:
    return to_array(run["deficit"]["mix"] for run in runs)


def judge_untied_readout(runs: Runs, tied_runs: Runs) -> list[Criterion]:
    """H4: an untied readout lowers the syntax words' alignment, and with it the deficit."""

    def judge_excess(name: str, tied: Array, untied: Array, band: float) -> Criterion:
        excess = average_seeds(tied) - average_seeds(untied)
        verdict = judge_predicate(excess > band)
        return Criterion(name, "tied - handover > band", excess, verdict, band)

    untied = to_array(average_words(run["embedding_component"]) for run in runs)
    tied = to_array(average_words(run["embedding_component"]) for run in tied_runs)
    syntax = judge_excess("syntax component", tied, untied, compute_pooled_band(untied, tied))

    # The authors' baseline is nine runs in which this component is constrained to 0.
    components = to_array(run["embedding_component"]["="] for run in runs)
    mean = average_seeds(components)
    band = compute_pooled_band(components, np.zeros(9))
    equals = Criterion("component of =", "<= band", mean, judge_predicate(mean <= band), band)

    band = compute_band(DEFICIT_STD, len(runs), len(tied_runs))
    deficit = judge_excess(
        "deficit, tied", get_mix_deficits(tied_runs), get_mix_deficits(runs), band
    )
    return mark_unresolved([syntax, equals, deficit], runs, tied_runs)


def judge_whole_line_labels(runs: Runs, slot_runs: Runs) -> list[Criterion]:
    """H5: labelling whole lines gives no larger deficit than labelling only the prompts."""
    deficits = get_mix_deficits(runs)
    slot_deficits = get_mix_deficits(slot_runs)
    difference = average_seeds(deficits) - average_seeds(slot_deficits)
    band = compute_band(DEFICIT_STD, len(runs), len(slot_runs))
    verdict = judge_predicate(abs(difference) < band)
    means = Criterion("deficit, slot", "abs(handover - slot) < band", difference, verdict, band)

    excess = reduce_seeds(deficits > 0.07, np.sum) - reduce_seeds(slot_deficits > 0.07, np.sum)
    verdict = judge_predicate(excess <= 2)
    outliers = Criterion("seeds above 0.07", "handover - slot <= 2", excess, verdict)
    return mark_unresolved([means, outliers], runs, slot_runs)


def judge_hypotheses(study: Study) -> dict[str, list[Criterion]]:
    runs = study["handover"]
    return {
        "H1": judge_task(runs, study["control"]),
        "H2": judge_placement(runs),
        "H3": judge_removal(runs),
        "H4": judge_untied_readout(runs, study["handover-tied"]),
        "H5": judge_whole_line_labels(runs, study["handover-slot"]),
    }


# ---------------------------------------------------------------------------------------- decision


def judge_adoption_criteria(study: Study, condition: str) -> dict[str, Criterion]:
    """The criteria of H1 to H3 that the decision depends on, for the runs of `condition`."""
    runs = study[condition]
    criteria = [*judge_task(runs, study["control"]), *judge_placement(runs), *judge_removal(runs)]
    excluded = ("lead", "latch", "retention")
    return {criterion.name: criterion for criterion in criteria if criterion.name not in excluded}


def find_failure_causes(study: Study) -> dict[str, str]:
    """The cause of each adoption criterion that handover does not pass: the labeller if
    handover-slot passes it, the readout if handover-tied does, and otherwise the data."""
    ablations = {
        "the labeller": judge_adoption_criteria(study, "handover-slot"),
        "the readout": judge_adoption_criteria(study, "handover-tied"),
    }
    causes = {}
    for name, criterion in judge_adoption_criteria(study, "handover").items():
        if criterion.verdict is Verdict.PASS or not criterion.has_enough_seeds:
            continue
        passing = [cause for cause in ablations if ablations[cause][name].verdict is Verdict.PASS]
        if passing:
            causes[name] = " or ".join(passing)
        elif all(criteria[name].has_enough_seeds for criteria in ablations.values()):
            causes[name] = "the ops or corpus"
        else:
            causes[name] = "unresolved"
    return causes


def judge_adoption(study: Study) -> Decision:
    if find_failure_causes(study):
        return Decision.NOT_ADOPTED
    criteria = judge_adoption_criteria(study, "handover").values()
    if all(criterion.has_enough_seeds for criterion in criteria):
        return Decision.ADOPTED
    return Decision.UNRESOLVED


def judge_ceiling(run: RunScores) -> tuple[Verdict, dict[str, float]]:
    """Whether a control has learned the unordered ops, and the gap (ceiling - eem) of each op that
    misses the gate. If none does, the gap of the worst op."""
    gaps = {op: run["ceiling"][op] - run["eem"][op] for op in UNORDERED_OPS}
    missed = {op: gap for op, gap in gaps.items() if not gap <= CEILING_GATE}  # includes NaN
    if missed:
        return Verdict.MISS, missed
    worst_op = max(gaps, key=gaps.__getitem__)
    return Verdict.PASS, {worst_op: gaps[worst_op]}
