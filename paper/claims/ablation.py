"""Rules on Muon without the Newton-Schulz iteration."""

from ..plan import FULL_HORIZON
from ..results import Results, compute_outcome, index_by_step
from .verdicts import (
    Finding,
    Real,
    Values,
    combine_findings,
    expect_event,
    get_stability_values,
    negate_verdict,
)


def check_stability(results: Results) -> Finding:
    """Each run groks, and has no evaluation below 95%. One that does not diverge counts from step
    40,000, by which all of the authors' had diverged."""
    cases = {}
    for label, outcome in results.get_outcomes("no-ns/*").items():
        by_step = 0 if outcome.has_diverged else 40_000
        verdict = negate_verdict(expect_event(results, outcome.is_unstable, outcome, by_step))
        cases[label] = Finding(verdict, get_stability_values(outcome))
    return combine_findings(cases, "Runs")


def check_divergence(results: Results) -> Finding:
    """Each run diverges by step 100,000."""
    cases = {}
    for label, outcome in results.get_outcomes("no-ns/*").items():
        verdict = expect_event(results, outcome.has_diverged, outcome, FULL_HORIZON)
        cases[label] = Finding(verdict, {"Diverges at": outcome.diverged_step})
    return combine_findings(cases, "Runs")


def check_hidden_norm(results: Results) -> Finding:
    """In each run it decreases by a third or more, from step 5,000 to 22,000 or to divergence."""
    cases = {}
    for label, run in results.get_runs("no-ns/*").items():
        outcome = compute_outcome(run, results.scale_steps(22_000))
        norms = {
            step: row["hidden_weight_norm"]
            for step, row in index_by_step(run["log"]).items()
            if results.scale_steps(5000) <= step <= outcome.horizon
            and step != outcome.diverged_step
        }
        if len(norms) > 1:
            first, *_, last = norms.values()
            values: Values = {"First norm": Real(first, ".1f"), "Last norm": Real(last, ".1f")}
            verdict = expect_event(results, last <= first * 2 / 3, outcome, 22_000)
            cases[label] = Finding(verdict, values | {"Last step": max(norms)})
    return combine_findings(cases, "Runs")
