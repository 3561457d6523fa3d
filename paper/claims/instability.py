"""Rules on which runs lose accuracy after grokking."""

from ..plan import FULL_HORIZON, MUON_SWEEP, SEEDS
from ..results import COLLAPSE_CONTROL, MUON, Outcome, Results, index_by_step
from .verdicts import (
    MIN_HORIZON,
    Finding,
    Real,
    SeedCount,
    Values,
    Verdict,
    combine_findings,
    combine_verdicts,
    count_unsolved_evaluations,
    decide_if_complete,
    decide_verdict,
    expect_collapses,
    expect_event,
    expect_instability,
    expect_only_first_unstable,
    get_seed_pairs,
    get_stability_rows,
    get_stability_values,
)


def check_muon_instability(results: Results) -> Finding:
    """Seed 0 has an evaluation below 95% by step 30,000."""
    outcome = results.get_outcome(MUON)
    values: Values = {"First below 95%": min(outcome.unsolved_steps, default=None)}
    verdict = expect_event(results, outcome.is_unstable, outcome)
    return Finding(verdict, values | get_stability_values(outcome))


def check_joint_collapse(results: Results) -> Finding:
    """Each of five seeds' first collapse is replayed with an evaluation every ten steps, as in the
    paper. At the evaluation with the lowest test accuracy, training accuracy is within ten points
    of it."""
    cases = {}
    for label, run in results.get_runs("seeds/muon *", COLLAPSE_CONTROL).items():
        lowest = min(index_by_step(run["log"]).values(), key=lambda row: row["test_acc"])
        values: Values = {
            "Training accuracy": Real(lowest["train_acc"], ".0%"),
            "Test accuracy": Real(lowest["test_acc"], ".0%"),
        }
        holds = abs(lowest["train_acc"] - lowest["test_acc"]) <= 0.1
        cases[label] = Finding(decide_verdict(holds), values)
    return combine_findings(cases, "Seeds", len(SEEDS))


def check_collapse_on_all_seeds(results: Results) -> Finding:
    """Each of five seeds has a collapse by step 30,000."""
    cases = expect_collapses(results, results.get_outcomes("seeds/muon *"))
    return combine_findings(cases, "Seeds", len(SEEDS))


def check_sweep_instability(results: Results) -> Finding:
    """All nine have an evaluation below 95% by step 100,000."""
    cases = expect_instability(results, results.get_outcomes("muon-sweep/*"), FULL_HORIZON)
    return combine_findings(cases, "Configurations", len(MUON_SWEEP))


def is_comparable(results: Results, outcome: Outcome) -> bool:
    """Return whether the run is long enough for its count of evaluations below 95% to matter."""
    return outcome.has_grokked and outcome.horizon >= results.scale_steps(MIN_HORIZON)


def check_adamw_stability(results: Results) -> Finding:
    """On each of five seeds, at 30,000 steps or more, AdamW has fewer evaluations below 95%."""
    cases = {}
    for seed, (adamw, muon) in get_seed_pairs(results, "adamw", "muon").items():
        holds = len(adamw.unsolved_steps) < len(muon.unsolved_steps)
        values: Values = {
            "AdamW's evaluations below 95%": count_unsolved_evaluations(adamw),
            "Muon's evaluations below 95%": count_unsolved_evaluations(muon),
            "AdamW's collapses": len(adamw.collapse_steps),
            "Muon's collapses": len(muon.collapse_steps),
        }
        cases[seed] = Finding(decide_if_complete(holds, is_comparable(results, adamw)), values)
    return combine_findings(cases, "Seeds", len(SEEDS))


def check_adamw_rate(results: Results) -> Finding:
    """Of the fastest configurations at 1e-3, 3e-3 and 1e-2, each has more evaluations below 95%
    than the one before, by step 100,000. At 1e-2 a run may never grok, so there it must hold for
    each of the five seeds that does."""

    def expect_increase(slower: Outcome, faster: Outcome) -> Verdict:
        holds = len(slower.unsolved_steps) < len(faster.unsolved_steps)
        horizon = min(slower.horizon, faster.horizon)
        return decide_verdict(holds, is_conclusive=horizon >= results.scale_steps(FULL_HORIZON))

    low, middle = results.get_comparable_outcomes("adamw-sweep/0.001, 3", "adamw-sweep/0.003, 1")
    high = results.get_outcomes("hot-adamw/*")
    verdicts = [expect_increase(low, middle)]
    verdicts += [expect_increase(middle, run) for run in high.values() if run.has_grokked]
    verdict = Verdict.UNRESOLVED
    if is_comparable(results, low) and is_comparable(results, middle):
        verdict = combine_verdicts(verdicts, required_count=2)
    outcomes = {"1e-3": low, "3e-3": middle}
    values: Values = {
        f"Evaluations below 95% at {rate}": count_unsolved_evaluations(outcome)
        for rate, outcome in outcomes.items()
    }
    outcomes |= {f"1e-2, seed {label.split('/')[1]}": run for label, run in high.items()}
    return Finding(verdict, values, get_stability_rows(outcomes))


def check_high_rate_adamw(results: Results) -> Finding:
    """At least three of five seeds have an evaluation below 95%, or have not grokked by step
    100,000."""
    outcomes = results.get_outcomes("hot-adamw/*")
    horizon = results.scale_steps(FULL_HORIZON)
    failed_count = sum(
        outcome.is_unstable or (not outcome.has_grokked and outcome.horizon >= horizon)
        for outcome in outcomes.values()
    )
    verdict = Verdict.UNRESOLVED
    if len(outcomes) == len(SEEDS):
        is_conclusive = all(outcome.horizon >= horizon for outcome in outcomes.values())
        verdict = decide_verdict(failed_count >= 3, is_conclusive)
    values: Values = {"Seeds that fail": SeedCount(failed_count, len(outcomes))}
    return Finding(verdict, values, get_stability_rows(outcomes))


def check_subtraction_instability(results: Results) -> Finding:
    """Over 30,000 steps or more, Muon has an evaluation below 95%, and AdamW has none. Only
    AdamW needs the whole horizon."""
    muon = results.get_outcome("subtraction/muon")
    adamw = results.get_outcome("subtraction/adamw")
    return expect_only_first_unstable(results, {"Muon": muon, "AdamW": adamw})


def check_readout_sweeps(results: Results) -> Finding:
    """All six have an evaluation below 95% by step 100,000."""
    outcomes = results.get_outcomes("readout/[lw]*")  # lr and wd
    cases = expect_instability(results, outcomes, FULL_HORIZON)
    return combine_findings(cases, "Configurations", required_count=6)
