"""Rules on depths 2 and 4."""

from collections.abc import Callable, Iterable
from statistics import fmean, median

from grok_collapse.outcomes import SOLVED_ACCURACY, count_unsolved
from grok_collapse.schemas import FourierEntry, Masking

from .. import pairs
from ..pairs import DEPTH_4_PAIRS, Pair
from ..plan import DEPTH_4_HORIZON, FROZEN_FORK_STEPS
from ..results import DEPTH_4, EventNotObservedError, Results, index_by_step, require_value
from .freeze import compare_with_control
from .grokking import get_grok_values
from .verdicts import (
    Count,
    Finding,
    Real,
    Values,
    Verdict,
    combine_findings,
    combine_verdicts,
    count_unsolved_evaluations,
    decide_if_complete,
    decide_verdict,
    expect_earlier_grok,
    negate_verdict,
    weaken_verdict,
)

# ------------------------------------------------------------------------------------------ depth 2


def check_depth_2(results: Results) -> Finding:
    """Muon groks before AdamW. Stable Muon has no collapse and no evaluation below 95%, over a
    horizon in which Muon has such an evaluation."""
    muon, frozen, adamw = results.get_comparable_outcomes(
        "depth2/muon", "depth2/stable-muon", "depth2/adamw"
    )
    freeze = compare_with_control(frozen, muon)
    verdict = combine_verdicts([expect_earlier_grok(muon, adamw), freeze.verdict])
    values = get_grok_values(muon, adamw) | freeze.values
    values["Evaluations below 95%, AdamW"] = count_unsolved_evaluations(adamw)
    return Finding(verdict, values)


def check_wall_clock(results: Results) -> Finding:
    """Its grok step times its time per step is the smaller."""
    summaries = [results.get_run(f"depth2/{opt}")["summary"] for opt in ("muon", "adamw")]
    seconds = []
    for summary in summaries:
        if not summary["grok_step"]:
            raise EventNotObservedError("one of them has not grokked")
        seconds.append(summary["grok_step"] * require_value(summary["ms_per_step"]) / 1000)
    muon, adamw = seconds
    values: Values = {"Muon's seconds": Real(muon, ".0f"), "AdamW's seconds": Real(adamw, ".0f")}
    return Finding(decide_verdict(muon < adamw), values)


def check_step_time(results: Results) -> Finding:
    """Stable Muon's median step takes at least 3% less time than Muon's, the paper's smaller gain.
    A difference below 3% decides nothing: time both on an idle machine."""
    frozen = require_value(results.get_run("depth2/stable-muon")["summary"]["ms_per_step"])
    control = require_value(results.get_run("depth2/muon")["summary"]["ms_per_step"])
    verdict = decide_if_complete(frozen < control, abs(frozen / control - 1) >= 0.03)
    values: Values = {"Frozen, ms": Real(frozen, ".1f"), "Control, ms": Real(control, ".1f")}
    return Finding(verdict, values)


# ------------------------------------------------------------------------------------------ depth 4


def decide_at_depth_4(results: Results, holds: bool, horizon: int) -> Verdict:
    """Only a run of the paper's length counts against a claim."""
    return decide_verdict(holds, is_conclusive=horizon >= results.scale_steps(DEPTH_4_HORIZON))


def check_depth_4(results: Results) -> Finding:
    """Muon groks, and AdamW has not by step 300,000."""
    muon = results.get_outcome(DEPTH_4)
    adamw = results.get_outcome("depth4/adamw")
    verdicts = [
        decide_at_depth_4(results, muon.has_grokked, muon.horizon),
        negate_verdict(decide_at_depth_4(results, adamw.has_grokked, adamw.horizon)),
    ]
    return Finding(combine_verdicts(verdicts), get_grok_values(muon, adamw))


def get_generalized_entries(results: Results) -> list[FourierEntry]:
    """Return the depth-4 checkpoints from the first evaluation at 95% on. Before that, a model
    that has only memorized would count as failed or masked."""
    log = index_by_step(results.get_run(DEPTH_4)["log"])
    entries = results.get_trajectory(DEPTH_4)
    solved_steps = [step for step, row in log.items() if row["test_acc"] >= SOLVED_ACCURACY]
    if not solved_steps:
        raise EventNotObservedError("the run never generalizes")
    return [entry for entry in entries if entry["step"] >= solved_steps[0]]


def get_maskings(results: Results) -> list[Masking]:
    entries = get_generalized_entries(results)
    maskings = [entry["masking"] for entry in entries if entry["label"] == "masked"]
    if not maskings:
        raise EventNotObservedError("no masked checkpoint")
    return maskings


def count_label(entries: list[FourierEntry], label: str) -> Count:
    return Count(sum(entry["label"] == label for entry in entries), len(entries))


def check_failure_and_masking(results: Results) -> Finding:
    """After it first generalizes, the run has a checkpoint of each kind."""
    entries = get_generalized_entries(results)
    failed = count_label(entries, "failed")
    masked = count_label(entries, "masked")
    holds = failed.matching > 0 and masked.matching > 0
    verdict = decide_at_depth_4(results, holds, results.get_outcome(DEPTH_4).horizon)
    return Finding(verdict, {"Failed checkpoints": failed, "Masked checkpoints": masked})


def check_rescaling(results: Results) -> Finding:
    """Most of the depth-4 run's masked checkpoints reach 95% at a factor of at most 6."""
    maskings = get_maskings(results)
    factors = [masking["alpha_needed"] for masking in maskings]
    sufficient = [factor for factor in factors if factor is not None]
    values: Values = {"Checkpoints that reach 95%": Count(len(sufficient), len(factors))}
    if sufficient:
        values["Median factor"] = Real(median(sufficient), ".2f")
    return Finding(decide_verdict(2 * len(sufficient) > len(factors)), values)


def check_masked_margins(results: Results) -> Finding:
    """At most of the depth-4 run's masked checkpoints, it is positive on 99% of examples or more,
    and the remainder's mean margin is negative."""
    margins = [masking["margins"] for masking in get_maskings(results)]
    count = sum(
        margin["task"]["positive"] >= 0.99 and margin["remainder"]["mean"] < 0 for margin in margins
    )
    remainder = median(margin["remainder"]["mean"] for margin in margins)
    values: Values = {
        "Checkpoints where it holds": Count(count, len(margins)),
        "Remainder's median": Real(remainder, ".2f"),
    }
    return Finding(decide_verdict(2 * count > len(margins)), values)


# --------------------------------------------------------------------------------- the frozen forks


def check_each_pair(results: Results, check: Callable[[Pair], Finding]) -> Finding:
    cases = {
        f"fork at {pairs.get_fork_step(results, pair):,}": check(pair) for pair in DEPTH_4_PAIRS
    }
    return combine_findings(cases, "Forks")


def is_long_enough(results: Results, pair: Pair, step: int, paper_steps: int) -> bool:
    """Return whether `step` is at least `paper_steps` after the pair's fork."""
    return step - pairs.get_fork_step(results, pair) >= results.scale_steps(paper_steps)


def check_cross_readout(results: Results) -> Finding:
    """At the end of each depth-4 pair, each family scores below 10% through the other's readout. A
    failure counts from 23,800 steps after the fork, when the authors' pair met this rule."""

    def check_pair(pair: Pair) -> Finding:
        comparison, step = pairs.get_final_comparison(results, pair)
        control = comparison["this_state_other_readout"]["alone"]
        frozen = comparison["other_state_this_readout"]["alone"]
        values: Values = {
            "Control's family": Real(control, ".2%"),
            "Frozen run's family": Real(frozen, ".2%"),
            "Readout cosine": Real(comparison["readout_cosine"], ".3f"),
        }
        is_conclusive = is_long_enough(results, pair, step, 23_800)
        return Finding(decide_verdict(max(control, frozen) < 0.1, is_conclusive), values)

    return check_each_pair(results, check_pair)


def check_frozen_fork(results: Results) -> Finding:
    """After each fork, the control has a failed checkpoint, and the frozen run has none."""

    def check_pair(pair: Pair) -> Finding:
        control, frozen = pairs.get_trajectories(results, pair)
        control_failed = count_label(control[1:], "failed")  # they share the first checkpoint
        frozen_failed = count_label(frozen[1:], "failed")
        accuracies = pairs.get_test_accuracies(results, pair)  # evaluations, as the authors use
        unsolved_share = count_unsolved(accuracies["frozen"]) / len(accuracies["frozen"])
        values: Values = {
            "Steps after the fork": frozen[-1]["step"] - pairs.get_fork_step(results, pair),
            "Failed, frozen": frozen_failed,
            "Failed, control": control_failed,
            "Mean accuracy, frozen": Real(fmean(accuracies["frozen"]), ".1%"),
            "Mean accuracy, control": Real(fmean(accuracies["control"]), ".1%"),
            "Evaluations below 95%, frozen": Real(unsolved_share, ".0%"),
        }
        if frozen_failed.matching:
            return Finding(Verdict.DIFFERS, values)
        is_conclusive = is_long_enough(results, pair, frozen[-1]["step"], FROZEN_FORK_STEPS)
        return Finding(decide_verdict(control_failed.matching > 0, is_conclusive), values)

    finding = check_each_pair(results, check_pair)
    finding.values["Control's grok step"] = results.get_outcome(DEPTH_4).grok_step
    return finding


def check_patching(results: Results) -> Finding:
    """With each frozen run's task family patched into the control's last MLP write, the frozen
    run's readout scores 95%, and the control's below 50%. A failure counts from 33,800 steps after
    the fork."""

    def check_pair(pair: Pair) -> Finding:
        comparison, step = pairs.get_final_comparison(results, pair)
        scores = pairs.get_patch_scores(comparison)
        holds = scores["donor_readout"] >= SOLVED_ACCURACY and scores["own_readout"] < 0.5
        values: Values = {
            "Frozen run's readout": Real(scores["donor_readout"], ".2%"),
            "Control's readout": Real(scores["own_readout"], ".2%"),
        }
        return Finding(decide_verdict(holds, is_long_enough(results, pair, step, 33_800)), values)

    return check_each_pair(results, check_pair)


# -------------------------------------------------------------------------------------- both depths


def decide_on_both_depths(holds: bool, entries: Iterable[FourierEntry]) -> Verdict:
    """The claim is refuted at either depth, but holds only on entries of both."""
    depths = {entry["config"]["depth"] for entry in entries}
    return decide_if_complete(holds, not holds or depths == {2, 4})


def check_formation_stage(results: Results) -> Finding:
    """At Muon's solved checkpoints of both depths, the first stage where a phase scramble halves
    the accuracy is an MLP's activation or write. It needs eleven checkpoints, as the authors have.
    At depth 4 the paper's rule selects no solved checkpoint of ours, so we selected two."""
    entries = results.get_solved_entries("depth?/muon", required_key="stages")
    count = 0
    for entry in entries:
        halved_stages = (
            stage
            for stage, scores in entry["stages"].items()
            if scores["scramble_pairs"] < entry["accuracy"] / 2
        )
        count += "mlp" in next(halved_stages, "")
    verdict = decide_on_both_depths(count == len(entries), entries)
    if len(entries) < 11:
        verdict = weaken_verdict(verdict)
    return Finding(verdict, {"Checkpoints where it holds": Count(count, len(entries))})


def check_last_block(results: Results) -> Finding:
    """At solved checkpoints of depths 2 and 4, the readout scores below 50% before that block."""
    entries = results.get_solved_entries("depth?/*", required_key="direct_readout")
    highest = max(block["accuracy"] for entry in entries for block in entry["direct_readout"][:-1])
    values: Values = {"Highest before it": Real(highest, ".1%"), "Checkpoints": len(entries)}
    return Finding(decide_on_both_depths(highest < 0.5, entries), values)
