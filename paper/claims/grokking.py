"""Rules on when each optimizer memorizes and groks."""

from statistics import fmean

from grok_collapse import stats

from ..plan import ADAMW_SWEEP, FULL_HORIZON, MUON_SWEEP, SEEDS, VARIANTS
from ..results import ADAMW, MUON, EventNotObservedError, Outcome, Results
from .verdicts import (
    MIN_HORIZON,
    Count,
    Finding,
    Real,
    Values,
    combine_findings,
    decide_if_complete,
    decide_verdict,
    expect_earlier_grok,
    get_seed_pairs,
)


def check_memorization(results: Results) -> Finding:
    """Every configuration of the two sweeps that groks has memorized by step 800."""
    summaries = [run["summary"] for run in results.get_runs("*-sweep/*").values()]
    steps = [summary["memorized_step"] for summary in summaries if summary["grok_step"] is not None]
    if not steps:
        raise EventNotObservedError("no grokking")
    latest = None if None in steps else max(step or 0 for step in steps)
    verdict = decide_verdict(latest is not None and latest <= results.scale_steps(800))
    return Finding(verdict, {"Runs that grok": len(steps), "Latest memorized step": latest})


def check_muon_grok_step(results: Results) -> Finding:
    """Seed 0 groks within 20% of step 5,400."""
    outcome = results.get_outcome(MUON)
    expected = results.scale_steps(5400)
    if outcome.grok_step is None:
        verdict = decide_verdict(False, is_conclusive=outcome.horizon > 1.3 * expected)
    else:
        verdict = decide_verdict(abs(outcome.grok_step - expected) <= 0.2 * expected)
    return Finding(verdict, {"Grok step": outcome.grok_step})


def get_grok_values(muon: Outcome, adamw: Outcome) -> Values:
    return {"Muon's grok step": muon.grok_step, "AdamW's grok step": adamw.grok_step}


def compare_grok_steps(results: Results, muon_label: str, adamw_label: str) -> Finding:
    muon, adamw = results.get_comparable_outcomes(muon_label, adamw_label)
    return Finding(expect_earlier_grok(muon, adamw), get_grok_values(muon, adamw))


def check_muon_first(results: Results) -> Finding:
    """At seed 0, Muon's grok step is the smaller."""
    finding = compare_grok_steps(results, MUON, ADAMW)
    capabilities = [results.get_run(label)["env"]["cpu_capability"] for label in (MUON, ADAMW)]
    if len(set(capabilities)) > 1:  # their rounding differs
        finding.values["CPUs"] = " and ".join(capabilities)
    return finding


def check_muon_first_on_all_seeds(results: Results) -> Finding:
    """On five seeds, Muon's median grok step and its range are both the smaller."""
    pairs = get_seed_pairs(results, "muon", "adamw")
    muon, adamw = (
        [stats.Observation(run.grok_step or run.horizon, run.has_grokked) for run in outcomes]
        for outcomes in zip(*pairs.values(), strict=True)
    )
    muon_median = stats.estimate_median(muon)
    adamw_median = stats.estimate_median(adamw)
    muon_range = max(muon).step - min(muon).step
    adamw_range = max(adamw).step - min(adamw).step
    holds = (muon_median.step or 0) < (adamw_median.step or 0) and muon_range < adamw_range
    is_complete = len(pairs) == len(SEEDS) and all(run.has_event for run in muon + adamw)
    return Finding(
        decide_if_complete(holds, is_complete),
        {"Muon's median": muon_median, "AdamW's median": adamw_median},
        {seed: get_grok_values(*pair) for seed, pair in pairs.items()},
    )


def are_sweeps_complete(results: Results, paper_step: int) -> bool:
    """Return whether every run of both sweeps has grokked, or has reached `paper_step`."""
    outcomes = results.get_outcomes("*-sweep/*").values()
    return len(outcomes) == len(MUON_SWEEP) + len(ADAMW_SWEEP) and all(
        outcome.has_grokked or outcome.horizon >= results.scale_steps(paper_step)
        for outcome in outcomes
    )


def check_sweep_grok_shares(results: Results) -> Finding:
    """With both sweeps at 30,000 steps or more, a larger share of Muon's has grokked. A failure
    counts once each run has grokked, or reached step 100,000."""

    def count_grokked(pattern: str) -> Count:
        outcomes = results.get_outcomes(pattern).values()
        return Count(sum(outcome.has_grokked for outcome in outcomes), len(outcomes))

    muon = count_grokked("muon-sweep/*")
    adamw = count_grokked("adamw-sweep/*")
    holds = muon.matching / muon.total > adamw.matching / adamw.total
    is_complete = are_sweeps_complete(results, MIN_HORIZON if holds else FULL_HORIZON)
    values: Values = {"Muon runs that grok": muon, "AdamW runs that grok": adamw}
    return Finding(decide_if_complete(holds, is_complete), values)


def check_muon_first_in_variants(results: Results) -> Finding:
    """In all three variants Muon groks before AdamW."""
    cases = {
        name: compare_grok_steps(results, f"variants/{name}, muon", f"variants/{name}, adamw")
        for name in VARIANTS
    }
    return combine_findings(cases, "Variants")


def check_plateau(results: Results) -> Finding:
    """Muon's mean number of steps from memorizing to grokking is the smaller. A run that has not
    grokked is left out, as in the paper, so each must have grokked, or reached step 100,000."""

    def list_plateaus(pattern: str) -> list[int]:
        return [
            summary["grok_step"] - summary["memorized_step"]
            for summary in (run["summary"] for run in results.get_runs(pattern).values())
            if summary["grok_step"] and summary["memorized_step"]
        ]

    muon = list_plateaus("muon-sweep/*")
    adamw = list_plateaus("adamw-sweep/*")
    if not (muon and adamw):
        raise EventNotObservedError("no grokking")
    return Finding(
        decide_if_complete(fmean(muon) < fmean(adamw), are_sweeps_complete(results, FULL_HORIZON)),
        {"Muon's mean": Real(fmean(muon), ",.0f"), "AdamW's mean": Real(fmean(adamw), ",.0f")},
    )
