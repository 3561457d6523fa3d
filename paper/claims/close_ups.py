"""Rules on the steps around a collapse, and on the arms forked shortly before it.

The paper forks the second collapse of one M0 run. We fork the first and the second of five seeds,
and each fork is a case.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from grok_collapse.schemas import CloseUp

from .. import published
from ..plan import ARM_STEPS, COLLAPSE_FORKS, FROZEN_ARM, HIDDEN_ARM, HIDDEN_ARM_STEPS, M0_LABELS
from ..results import (
    COLLAPSE_CONTROL,
    MUON,
    EventNotObservedError,
    MissingResultError,
    Outcome,
    Results,
    StepValues,
    index_by_step,
)
from .verdicts import (
    Finding,
    Real,
    SeedCount,
    Values,
    Verdict,
    combine_findings,
    combine_verdicts,
    count_holding,
    decide_verdict,
    negate_verdict,
)

SAMPLE_INTERVAL = 10  # steps between the paper's measurements
COLLAPSE_NAMES = {1: "first collapse", 2: "second collapse"}


@dataclass
class Collapse:
    """A close-up that has a quiet window and a collapse."""

    close_up: CloseUp
    step: int
    window: list[StepValues]

    def get_samples(self, table: Literal["steps", "spectra"]) -> tuple[StepValues, StepValues]:
        """Return the rows at the last sample before the collapse and at the first from it on."""
        if not self.close_up[table]:
            raise EventNotObservedError("no healthy sample before the collapse")
        rows = index_by_step(self.close_up[table])
        after = math.ceil(self.step / SAMPLE_INTERVAL) * SAMPLE_INTERVAL
        return rows[after - SAMPLE_INTERVAL], rows.get(after, rows[self.step])

    def get_elasticity(self, group: str) -> float:
        fit = self.close_up["elasticities"][group]
        if fit is None:
            raise EventNotObservedError("too short a quiet window")
        return fit["slope"]

    def compute_rms_ratio(self, row: StepValues, quantity: str) -> float:
        """Return the hidden group's `quantity` over the other groups', per parameter."""
        sizes = self.close_up["sizes"]
        other_norm = math.hypot(row[f"embed_{quantity}"], row[f"readout_{quantity}"])
        size_ratio = (sizes["embed"] + sizes["readout"]) / sizes["hidden"]
        return row[f"hidden_{quantity}"] / other_norm * math.sqrt(size_ratio)


def list_forked_labels(results: Results) -> list[str]:
    """Return M0's seeds. If none has a fork, the default Muon run substitutes for them."""
    if not any(results.has_file(label, COLLAPSE_CONTROL) for label in M0_LABELS):
        if results.has_file(MUON, COLLAPSE_CONTROL):
            return [MUON]
    return M0_LABELS


def lacks_collapse(results: Results, label: str, collapse_number: int) -> bool:
    """Return whether the run exists, and ended before that collapse."""
    if not results.has_file(label):
        return False
    return len(results.get_outcome(label, is_evidence=False).collapse_steps) < collapse_number


def check_each_fork(results: Results, check: Callable[[str, str], Finding]) -> Finding:
    """Call `check(label, fork suffix)` for each seed and collapse. A fork for which it raises
    MissingResultError is not run, and is not a case."""
    labels = list_forked_labels(results)
    cases: dict[str, Finding] = {}
    values: Values = {}
    missing_labels = set()
    for fork, collapse_number in COLLAPSE_FORKS.items():
        collapse_name = COLLAPSE_NAMES[collapse_number]
        fork_cases = {}
        for seed, label in enumerate(labels):
            name = f"seed {seed}, {collapse_name}"
            try:
                fork_cases[name] = check(label, fork)
            except EventNotObservedError as error:
                fork_cases[name] = Finding(Verdict.UNRESOLVED, {"Not observed": str(error)})
            except MissingResultError:
                if lacks_collapse(results, label, collapse_number):
                    horizon = results.get_outcome(label, is_evidence=False).horizon
                    values[name.capitalize()] = f"not reached by step {horizon:,}"
                elif label != MUON:
                    missing_labels.add(label)
        values[f"Seeds where it holds, {collapse_name}"] = count_holding(
            fork_cases.values(), SeedCount
        )
        cases |= fork_cases
    if not cases:
        raise MissingResultError
    finding = combine_findings(cases, "Forks")
    del finding.values["Forks where it holds"]  # the two forks of a seed are not independent
    finding.values = values | finding.values
    finding.missing_labels = sorted(missing_labels)
    if labels == [MUON]:
        finding.values["Run"] = "the selected run, not M0"
    return finding


def check_each_collapse(results: Results, check: Callable[[Collapse], Finding]) -> Finding:
    def check_fork(label: str, fork: str) -> Finding:
        close_up = results.get_close_up(label, f"{fork}/control")
        if close_up["window"] is None or close_up["collapse_step"] is None:
            raise EventNotObservedError("no quiet window before a collapse")
        first_step, last_step = close_up["window"]
        rows = index_by_step(close_up["steps"])
        window = [row for step, row in rows.items() if first_step <= step <= last_step]
        return check(Collapse(close_up, close_up["collapse_step"], window))

    return check_each_fork(results, check_fork)


# -------------------------------------------------------------------------------------- the updates


def check_muon_elasticity(results: Results) -> Finding:
    """The hidden group's elasticity is within 0.1 of zero."""

    def check_collapse(collapse: Collapse) -> Finding:
        slope = collapse.get_elasticity("hidden")
        return Finding(decide_verdict(abs(slope) < 0.1), {"Elasticity": Real(slope, "+.3f")})

    return check_each_collapse(results, check_collapse)


def check_adamw_elasticity(results: Results) -> Finding:
    """The embeddings' and the readout's elasticities are both within 20% of the published ones."""

    def check_collapse(collapse: Collapse) -> Finding:
        slopes = {group: collapse.get_elasticity(group) for group in ("embed", "readout")}
        holds = all(
            abs(slope / float(published.ELASTICITIES[group][0]) - 1) <= 0.2
            for group, slope in slopes.items()
        )
        values: Values = {
            "Embeddings' elasticity": Real(slopes["embed"], "+.2f"),
            "Readout's elasticity": Real(slopes["readout"], "+.2f"),
        }
        return Finding(decide_verdict(holds), values)

    return check_each_collapse(results, check_collapse)


def check_decay_cancellation(results: Results) -> Finding:
    """At the start of the quiet window, the decay is within 20% of the gradient-driven step, and
    the net update is below half of that step."""

    def check_collapse(collapse: Collapse) -> Finding:
        row = collapse.window[0]
        driven = row["hidden_driven"]
        holds = abs(row["hidden_decay"] / driven - 1) < 0.2 and row["hidden_net"] < driven / 2
        values: Values = {
            "Step": Real(driven, ".4f"),
            "Decay": Real(row["hidden_decay"], ".4f"),
            "Net": Real(row["hidden_net"], ".4f"),
        }
        return Finding(decide_verdict(holds), values)

    return check_each_collapse(results, check_collapse)


def check_displacement_ratio(results: Results) -> Finding:
    """At the end of the quiet window, their displacement per parameter is at least 8 times the
    others', less 20%."""

    def check_collapse(collapse: Collapse) -> Finding:
        ratio = collapse.compute_rms_ratio(collapse.window[-1], "displacement")
        return Finding(decide_verdict(ratio >= 0.8 * 8), {"Ratio": Real(ratio, ".1f")})

    return check_each_collapse(results, check_collapse)


def check_step_at_collapse(results: Results) -> Finding:
    """At the first sample of the collapse (one every ten steps, as in the paper), the step is
    within 20% of the quiet window's median."""

    def check_collapse(collapse: Collapse) -> Finding:
        typical = median(row["hidden_driven"] for row in collapse.window)
        failing = index_by_step(collapse.close_up["steps"])[collapse.step]["hidden_driven"]
        _, sample = collapse.get_samples("steps")
        values: Values = {
            "At the sample": Real(sample["hidden_driven"], ".3f"),
            "In the failing update": Real(failing, ".3f"),
            "Window's median": Real(typical, ".3f"),
        }
        return Finding(decide_verdict(abs(sample["hidden_driven"] / typical - 1) < 0.2), values)

    return check_each_collapse(results, check_collapse)


def check_readout_decay(results: Results) -> Finding:
    """The readout's decay exceeds its gradient-driven step on at least half the published 14.9% of
    the quiet window's steps."""

    def check_collapse(collapse: Collapse) -> Finding:
        share = fmean(row["readout_decay"] > row["readout_driven"] for row in collapse.window)
        return Finding(decide_verdict(share >= 0.149 / 2), {"Share of steps": Real(share, ".1%")})

    return check_each_collapse(results, check_collapse)


def check_step_ratio_decrease(results: Results) -> Finding:
    """From the start of the quiet window to the last sample before the collapse, the ratio of the
    net steps per parameter decreases at least 2.5-fold, against the published fivefold."""

    def check_collapse(collapse: Collapse) -> Finding:
        sample, _ = collapse.get_samples("steps")
        first = collapse.compute_rms_ratio(collapse.window[0], "net")
        last = collapse.compute_rms_ratio(sample, "net")
        values: Values = {"First ratio": Real(first, ".1f"), "Last ratio": Real(last, ".1f")}
        return Finding(decide_verdict(first >= 2.5 * last), values)

    return check_each_collapse(results, check_collapse)


def check_loss_decrease(results: Results) -> Finding:
    """From the start of the quiet window to the last sample before the collapse, the training loss
    decreases by at least 10%, half the published decrease."""

    def check_collapse(collapse: Collapse) -> Finding:
        sample, _ = collapse.get_samples("steps")
        first = collapse.window[0]["train_loss"]
        last = sample["train_loss"]
        values: Values = {"First loss": Real(first, ".2e"), "Last loss": Real(last, ".2e")}
        return Finding(decide_verdict(last <= 0.9 * first), values)

    return check_each_collapse(results, check_collapse)


# -------------------------------------------------------------------------------------- the spectra


def check_progress_measures(results: Results) -> Finding:
    """At the first sample of the collapse (one every ten steps, as in the paper), the top five
    frequencies are unchanged and the power cosine is above 0.95."""

    def check_collapse(collapse: Collapse) -> Finding:
        _, row = collapse.get_samples("spectra")
        values: Values = {
            "Jaccard": Real(row["jaccard"], ".2f"),
            "Cosine": Real(row["power_cosine"], ".4f"),
        }
        return Finding(decide_verdict(row["jaccard"] == 1 and row["power_cosine"] > 0.95), values)

    return check_each_collapse(results, check_collapse)


def check_margin_sign(results: Results) -> Finding:
    """Its mean is positive at the last sample before the collapse, and negative at the next."""

    def check_collapse(collapse: Collapse) -> Finding:
        before, after = (row["family_margin"] for row in collapse.get_samples("spectra"))
        values: Values = {"Before": Real(before, "+.2f"), "After": Real(after, "+.2f")}
        return Finding(decide_verdict(before > 0 > after), values)

    return check_each_collapse(results, check_collapse)


# ----------------------------------------------------------------------------------------- the arms


def describe_arm(outcome: Outcome, fork_step: int) -> str:
    """Describe the arm's first failure, in steps after the fork."""
    if outcome.has_collapsed:
        return f"collapses after {outcome.collapse_steps[0] - fork_step:,}"
    if outcome.is_unstable:
        return f"below 95% after {outcome.unsolved_steps[0] - fork_step:,}, without a collapse"
    return f"stable for {outcome.horizon - fork_step:,}"


def check_frozen_arms(results: Results, freezes: Sequence[str], should_collapse: bool) -> Finding:
    """Where the control collapses, each arm must collapse too, or else stay at 95% or more."""

    def check_fork(label: str, fork: str) -> Finding:
        arms = [f"freeze={parts}" for parts in freezes]
        arms = [arm for arm in arms if results.has_file(label, f"{fork}/{arm}")]
        if not arms:
            raise MissingResultError
        control = results.get_outcome(label, f"{fork}/control")
        if not control.has_collapsed:
            raise EventNotObservedError("no collapse in the control")
        fork_step = results.get_run(label, f"{fork}/control")["log"]["step"][0]
        values: Values = {"Fork": fork_step, "`control`": describe_arm(control, fork_step)}
        verdicts = []
        for arm in arms:
            outcome = results.get_outcome(label, f"{fork}/{arm}")
            values[f"`{arm}`"] = describe_arm(outcome, fork_step)
            required_steps = HIDDEN_ARM_STEPS if arm == HIDDEN_ARM else ARM_STEPS
            is_complete = outcome.horizon - fork_step >= results.scale_steps(required_steps)
            if should_collapse:
                verdicts.append(decide_verdict(outcome.has_collapsed, is_complete))
            else:
                has_failed = outcome.has_collapsed or outcome.is_unstable
                verdicts.append(negate_verdict(decide_verdict(has_failed, is_complete)))
        return Finding(combine_verdicts(verdicts, len(freezes)), values)

    return check_each_fork(results, check_fork)


def check_either_freeze(results: Results) -> Finding:
    """The control collapses. With the hidden group frozen for 6,000 steps, or all the rest for
    2,000, the arm has no collapse and no evaluation below 95%. A shorter arm without either decides
    nothing. The authors' arms end after 2,000 steps, which cannot exclude a delayed collapse."""
    return check_frozen_arms(results, ["hidden", "token,position,readout"], should_collapse=False)


def check_readout_freeze(results: Results) -> Finding:
    """The control collapses, and the arm with a frozen readout has no collapse and no evaluation
    below 95% in 2,000 steps."""
    return check_frozen_arms(results, ["readout"], should_collapse=False)


def check_embedding_freeze(results: Results) -> Finding:
    """The arms that freeze one embedding or both all collapse within 2,000 steps of the fork."""
    freezes = ["token", "position", "token,position"]
    return check_frozen_arms(results, freezes, should_collapse=True)


def check_frozen_displacement(results: Results) -> Finding:
    """With embeddings and readout frozen at the first fork, test accuracy stays at 99% or more, and
    the hidden weights' displacement grows from step 700 to 2,000, but less than in proportion."""
    label = results.get_close_up_label()
    suffix = f"_collapse/{FROZEN_ARM}"
    log = index_by_step(results.get_run(label, suffix)["log"])
    lowest = min(row["test_acc"] for row in log.values())
    values: Values = {"Lowest test accuracy": Real(lowest, ".2%")}
    if not results.has_file(label, suffix, "close_up.json"):
        return Finding(Verdict.UNRESOLVED, values | {"Displacement": "not measured"})
    close_up = results.get_close_up(label, suffix)
    displacements = {
        step - close_up["fork_step"]: row["hidden_displacement"]
        for step, row in index_by_step(close_up["steps"]).items()
    }
    if results.scale_steps(2000) not in displacements:
        return Finding(Verdict.DIFFERS, values | {"Displacement": "the arm collapses"})
    early = displacements[results.scale_steps(700)]
    late = displacements[results.scale_steps(2000)]
    values |= {"Early displacement": Real(early, ".2f"), "Late displacement": Real(late, ".2f")}
    return Finding(decide_verdict(early < late < early * 2000 / 700 and lowest >= 0.99), values)
