"""Rules on Stable Muon, which freezes the embeddings and the readout for the rest of the run."""

from ..plan import SEEDS, VARIANTS
from ..results import MUON, STABLE_MUON, Outcome, Results
from .verdicts import (
    Finding,
    SeedCount,
    Values,
    combine_findings,
    count_holding,
    count_unsolved_evaluations,
    expect_only_first_unstable,
    expect_prevention,
    get_seed_pairs,
)


def compare_with_control(frozen: Outcome, control: Outcome) -> Finding:
    has_failed = frozen.is_unstable or frozen.has_collapsed
    values: Values = {
        "Evaluations below 95%, frozen": count_unsolved_evaluations(frozen),
        "Evaluations below 95%, control": count_unsolved_evaluations(control),
        "Collapses, frozen": len(frozen.collapse_steps),
        "Collapses, control": len(control.collapse_steps),
    }
    return Finding(expect_prevention(has_failed, frozen, control.is_unstable), values)


def check_freeze(results: Results) -> Finding:
    """At seed 0, Stable Muon has no collapse and no evaluation below 95%, over a horizon in which
    Muon has such an evaluation."""
    return compare_with_control(*results.get_comparable_outcomes(STABLE_MUON, MUON))


def check_freeze_on_all_seeds(results: Results) -> Finding:
    """On each of five seeds, Stable Muon has no collapse and no evaluation below 95%, over a
    horizon in which Muon has such an evaluation."""
    pairs = get_seed_pairs(results, "stable-muon", "muon")
    cases = {seed: compare_with_control(*pair) for seed, pair in pairs.items()}
    return combine_findings(cases, "Seeds", len(SEEDS))


def check_freeze_in_variants(results: Results) -> Finding:
    """In each variant, and on each further seed at the other modulus, Stable Muon has no collapse
    and no evaluation below 95%, over a horizon in which Muon has such an evaluation."""
    cases = {}
    values: Values = {}
    for variant in VARIANTS:
        pairs = {0: (f"variants/{variant}, stable-muon", f"variants/{variant}, muon")}
        for seed in SEEDS[1:] if variant == "modulus" else []:
            labels = (f"modulus/stable-muon {seed}", f"modulus/muon {seed}")
            if all(results.has_file(label) for label in labels):
                pairs[seed] = labels
        variant_cases = []
        for seed, labels in pairs.items():
            case = compare_with_control(*results.get_comparable_outcomes(*labels))
            cases[f"{variant}, seed {seed}"] = case
            variant_cases.append(case)
        values[f"Seeds where it holds, {variant}"] = count_holding(variant_cases, SeedCount)
    finding = combine_findings(cases, "Pairs")
    finding.values |= values
    return finding


def check_readout_alone(results: Results) -> Finding:
    """With only the readout frozen the run has an evaluation below 95% by step 100,000, and with
    the embeddings frozen too it has none."""
    alone, both = results.get_comparable_outcomes(
        "readout/frozen alone", "readout/frozen with the embeddings"
    )
    outcomes = {"readout alone": alone, "with the embeddings": both}
    return expect_only_first_unstable(results, outcomes)
