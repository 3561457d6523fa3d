"""Rules for the authors' later revision, which attributes the collapse to rounding error."""

from collections.abc import Callable

from grok_collapse.outcomes import SOLVED_ACCURACY, get_first_collapse_step
from grok_collapse.schemas import ModelComparison

from ..plan import FULL_HORIZON, HEALTHY_FORK, SEEDS
from ..results import (
    COLLAPSE_CONTROL,
    CONTROL_NAMES,
    MUON,
    EventNotObservedError,
    Results,
    compute_outcome,
    get_basis_error,
    index_by_step,
    require_value,
)
from .verdicts import (
    Finding,
    Real,
    SeedCount,
    Values,
    combine_findings,
    combine_verdicts,
    decide_verdict,
    expect_collapses,
    expect_event,
    expect_no_event,
    expect_prevention,
    get_stability_rows,
    get_stability_values,
    weaken_verdict,
)

MUON_SEEDS = "seeds/muon *"
RMS_HORIZON = 50_000  # the authors' runs with RMS normalization collapse late

# ----------------------------------------------------------------------------------------- the loss


def check_rounding_error(results: Results) -> Finding:
    """On five seeds, at the last evaluation before the collapse, the logit gradient's error is
    above 5%, and the mean residual is at least three times its norm at step 15,000."""
    reference_step = results.scale_steps(15_000)
    cases = {}
    for label, run in results.get_runs(MUON_SEEDS).items():
        collapse_step = get_first_collapse_step(run)
        if collapse_step is None or collapse_step <= reference_step:
            continue
        log = index_by_step(run["log"])
        early = log[reference_step]
        late = log[max(step for step in log if step < collapse_step)]
        growth = late["mean_residual_norm"] / early["mean_residual_norm"]
        values: Values = {
            f"Error at {reference_step:,}": Real(early["logit_grad_error"], ".1%"),
            "Error before the collapse": Real(late["logit_grad_error"], ".1%"),
            "Growth of the mean": Real(growth, ".1f"),
        }
        holds = late["logit_grad_error"] > 0.05 and growth >= 3
        cases[label] = Finding(decide_verdict(holds), values)
    if not cases:
        raise EventNotObservedError(f"no collapse after step {reference_step:,}")
    return combine_findings(cases, "Seeds", len(SEEDS))


def check_prevention(results: Results, suffix: str) -> Finding:
    """The arm `suffix` must not collapse, on each seed whose parent does by the same step."""
    cases = {}
    arms = results.get_outcomes(MUON_SEEDS, suffix)
    for label, arm in arms.items():
        parent = compute_outcome(results.get_run(label, is_evidence=False), arm.horizon)
        verdict = expect_prevention(arm.has_collapsed, arm, parent.has_collapsed)
        cases[label] = Finding(verdict, get_stability_values(arm))
    finding = combine_findings(cases, "Seeds", len(SEEDS))
    collapsed_count = sum(arm.has_collapsed for arm in arms.values())
    finding.values["Seeds that collapse"] = SeedCount(collapsed_count, len(arms))
    return finding


def check_accurate_loss(results: Results) -> Finding:
    """Forked soon after grokking, none of five seeds collapses, over a horizon in which each
    parent does."""
    return check_prevention(results, "_early/loss=accurate")


def check_zero_sum_loss(results: Results) -> Finding:
    """Forked shortly before the collapse, none of five seeds collapses."""
    return check_prevention(results, "_collapse/loss=zero-sum")


def check_lower_rate(results: Results) -> Finding:
    """Forked soon after grokking, each seed collapses by step 100,000."""
    arms = results.get_outcomes(MUON_SEEDS, "_slower/lr=0.003")
    return combine_findings(expect_collapses(results, arms, FULL_HORIZON), "Seeds")


def check_subtraction_loss(results: Results) -> Finding:
    """Over 30,000 steps or more, the stock loss collapses, and the accurate one does not. Only the
    latter needs the whole horizon."""
    stock = results.get_outcome("subtraction/muon")
    accurate = results.get_outcome("subtraction/accurate")
    verdicts = [
        expect_event(results, stock.has_collapsed, stock),
        expect_no_event(results, accurate.has_collapsed, accurate),
    ]
    values: Values = {
        "First collapse, stock": min(stock.collapse_steps, default=None),
        "First collapse, accurate": min(accurate.collapse_steps, default=None),
    }
    rows = get_stability_rows({"stock": stock, "accurate": accurate})
    return Finding(combine_verdicts(verdicts), values, rows)


def check_rms_losses(results: Results) -> Finding:
    """Both collapse. A run without a collapse counts against the claim only from step 50,000,
    because the authors' runs collapse late."""
    cases = expect_collapses(results, results.get_outcomes("rms/*"), RMS_HORIZON)
    return combine_findings(cases, "Losses", required_count=2)


def check_rms_seeds(results: Results) -> Finding:
    """Seeds 1 to 4 each collapse. As for seed 0, a run without a collapse counts only from step
    50,000."""
    cases = expect_collapses(results, results.get_outcomes("rms-seeds/*"), RMS_HORIZON)
    return combine_findings(cases, "Seeds", required_count=4)


# ------------------------------------------------------------------------------- the failing update


def check_each_update(results: Results, check: Callable[[ModelComparison], Finding]) -> Finding:
    """`check` receives the comparison of a seed's states after and before its failing update."""
    cases = {}
    for label in results.find_available(MUON_SEEDS, COLLAPSE_CONTROL, "fourier.json"):
        entry = results.get_entries(label, COLLAPSE_CONTROL)[0]
        cases[label] = check(require_value(entry.get("against")))
    return combine_findings(cases, "Seeds", len(SEEDS))


def check_readout_update(results: Results) -> Finding:
    """On five seeds the new readout costs the old state more accuracy than the new state costs the
    old readout, and the update's mean part costs more than its centred part."""

    def check_update(comparison: ModelComparison) -> Finding:
        swap = comparison["swap"]
        values: Values = {
            "New readout, old state": Real(swap["W1_h0"], ".2%"),
            "Old readout, new state": Real(swap["W0_h1"], ".2%"),
            "Mean part": Real(swap["mean_part"], ".2%"),
            "Centred part": Real(swap["centred_part"], ".2%"),
        }
        holds = swap["W1_h0"] < swap["W0_h1"] and swap["mean_part"] < swap["centred_part"]
        return Finding(decide_verdict(holds), values)

    return check_each_update(results, check_update)


def check_descent_direction(results: Results) -> Finding:
    """On five seeds, a thousandth or a hundredth of it lowers the training loss."""

    def check_update(comparison: ModelComparison) -> Finding:
        losses = require_value(comparison.get("losses_on_the_way"))
        values: Values = {
            f"Loss at {fraction} of it": Real(losses[fraction], ".3e")
            for fraction in ("0", "0.001", "0.01")
        }
        return Finding(decide_verdict(min(losses["0.001"], losses["0.01"]) < losses["0"]), values)

    return check_each_update(results, check_update)


def check_basis_error(results: Results) -> Finding:
    """On five seeds, a linear map across the failing update has an error of 0.1% or more. That is
    100 times its error on a true change of basis, which a test applies to a trained state."""

    def check_update(comparison: ModelComparison) -> Finding:
        error = require_value(comparison.get("basis_error"))
        return Finding(decide_verdict(error >= 0.001), {"Error": Real(error, ".2%")})

    finding = check_each_update(results, check_update)
    name = "Error across one healthy update"
    finding.values[name] = "not run"
    if results.has_file(MUON, HEALTHY_FORK, "fourier.json"):
        entry = results.get_entries(MUON, HEALTHY_FORK, is_evidence=False)[0]
        finding.values[name] = Real(get_basis_error(entry), ".2%")
    return finding


def check_refitted_readout(results: Results) -> Finding:
    """On five seeds, a readout refitted at the collapse's lowest accuracy scores at least 95% on
    held-out pairs. Where that state was not analysed, the collapse's first step is used if the
    model scores below 70% there, as all the authors' do."""
    cases = {}
    for label in results.find_available(MUON_SEEDS, COLLAPSE_CONTROL, "fourier.json"):
        entry = results.get_entries(label, COLLAPSE_CONTROL)[0]
        if results.has_file(label, COLLAPSE_CONTROL, "lowest.json"):
            entry = results.get_entries(label, COLLAPSE_CONTROL, "lowest.json")[0]
        elif entry["test_acc"] >= 0.7:
            continue
        refit = require_value(entry.get("refit"))
        values: Values = {"Model": Real(entry["test_acc"], ".0%"), "Refitted": Real(refit, ".2%")}
        cases[label] = Finding(decide_verdict(refit >= SOLVED_ACCURACY), values)
    finding = combine_findings(cases, "Seeds")
    if len(cases) < len(SEEDS):
        finding.verdict = weaken_verdict(finding.verdict)
    return finding


def check_control_before_collapse(results: Results) -> Finding:
    """On five seeds it scores 95% or more at the last sample (one every ten steps) before the
    collapse."""
    cases = {}
    for label in results.find_available(MUON_SEEDS, COLLAPSE_CONTROL, "close_up.json"):
        close_up = results.get_close_up(label)
        if close_up["spectra"]:
            step = require_value(close_up["reference_step"])
            score = index_by_step(close_up["spectra"])[step]["leak_free"]
            values: Values = {
                "Score": Real(score, ".2%"),
                "Control": CONTROL_NAMES[close_up["control"]],
            }
            cases[label] = Finding(decide_verdict(score >= SOLVED_ACCURACY), values)
    return combine_findings(cases, "Seeds", len(SEEDS))
