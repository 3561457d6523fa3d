"""Rules on the Fourier circuit at depth 1."""

import math
from collections.abc import Iterable
from contextlib import suppress
from statistics import fmean, median

from grok_collapse.schemas import FourierEntry

from ..plan import FULL_HORIZON, OPTIMIZERS, SEEDS, VARIANTS
from ..results import (
    ADAMW,
    COLLAPSE_CONTROL,
    CONTROL_NAMES,
    DEPTH_4,
    MUON,
    EventNotObservedError,
    Results,
    get_edit_scores,
    get_task_family,
    group_control_scores,
)
from .verdicts import (
    Count,
    Finding,
    Real,
    Values,
    Verdict,
    combine_findings,
    decide_if_complete,
    decide_verdict,
)


def decide_on_runs(holds: bool, entries: Iterable[FourierEntry], required_count: int) -> Verdict:
    """The claim is refuted on any entries, but holds only on those of `required_count` runs."""
    runs = {(entry["config"]["opt"], entry["config"]["seed"]) for entry in entries}
    return decide_if_complete(holds, not holds or len(runs) == required_count)


def conclude_seed_study(holds: bool, entries: list[FourierEntry], values: Values) -> Finding:
    verdict = decide_on_runs(holds, entries, len(OPTIMIZERS) * len(SEEDS))
    return Finding(verdict, values | {"Checkpoints": len(entries)})


def get_lowest_scores(entries: list[FourierEntry]) -> Values:
    """Return the lowest score of the task family alone, and of each memorization control."""
    values: Values = {"Lowest, alone": Real(min(entry["alone"] for entry in entries), ".2%")}
    for name, scores in group_control_scores(entries).items():
        values[f"Lowest, {name}"] = Real(min(scores), ".2%")
    return values


def check_sufficiency(results: Results) -> Finding:
    """It scores at least 99.9% at up to four solved checkpoints of each of 15 runs."""
    entries = results.get_solved_entries("seeds/*", sampled=True)
    holds = all(entry["alone"] >= 0.999 for entry in entries)
    return conclude_seed_study(holds, entries, get_lowest_scores(entries))


def check_necessity(results: Results) -> Finding:
    """Without the addition family, up to four solved checkpoints of each of 15 runs all score below
    10%."""
    entries = results.get_solved_entries("seeds/*", sampled=True)
    scores = [get_task_family(entry)["removed"] for entry in entries]
    values: Values = {"Mean": Real(fmean(scores), ".2%"), "Highest": Real(max(scores), ".2%")}
    return conclude_seed_study(max(scores) < 0.1, entries, values)


def check_random_edits(results: Results) -> Finding:
    """Relocation and both scrambles each score below 10% on average."""
    entries = results.get_solved_entries("seeds/*", sampled=True)
    means = {
        edit: fmean(fmean(get_edit_scores(entry, edit)) for entry in entries)
        for edit in ("relocate", "scramble_pairs", "scramble_channels")
    }
    values: Values = {f"`{edit}`": Real(mean, ".2%") for edit, mean in means.items()}
    return conclude_seed_study(max(means.values()) < 0.1, entries, values)


def check_sparsity(results: Results) -> Finding:
    """Over five seeds, AdamW's median number of pairs needed (the paper's bound) is the smaller."""
    medians = {}
    is_complete = True
    for opt in ("adamw", "muon"):
        entries = results.get_solved_entries(f"seeds/{opt} *", sampled=True)
        bounds = [entry["inside"]["pairs_needed_bound"] or math.inf for entry in entries]
        medians[opt] = median(bounds)
        is_complete &= len({entry["config"]["seed"] for entry in entries}) == len(SEEDS)
    return Finding(
        decide_if_complete(medians["adamw"] < medians["muon"], is_complete),
        {
            "AdamW's median": Real(medians["adamw"], "g"),
            "Muon's median": Real(medians["muon"], "g"),
        },
    )


def check_subtraction_family(results: Results) -> Finding:
    """Under both optimizers, subtraction alone scores at least 99.9%, and addition below 10%."""
    entries = results.get_solved_entries("subtraction/muon", "subtraction/adamw", sampled=True)
    addition = max(entry["families"]["addition"]["alone"] for entry in entries)
    holds = all(entry["alone"] >= 0.999 for entry in entries) and addition < 0.1
    values = get_lowest_scores(entries) | {"Highest, addition alone": Real(addition, ".2%")}
    return Finding(decide_on_runs(holds, entries, required_count=2), values)


def compare_dispersion(results: Results, name: str, pattern: str) -> Finding:
    """Muon must have at least ten times the effective pairs of the runs that match `pattern`."""
    muon = fmean(entry["effective_pairs"] for entry in results.get_solved_entries(MUON))
    other = fmean(entry["effective_pairs"] for entry in results.get_solved_entries(pattern))
    values: Values = {
        "Effective pairs, Muon": Real(muon, ".1f"),
        f"Effective pairs, {name}": Real(other, ".1f"),
    }
    return Finding(decide_verdict(muon >= 10 * other), values)


def check_dispersion(results: Results) -> Finding:
    """At seed 0's solved checkpoints, Muon has at least ten times the effective pairs."""
    return compare_dispersion(results, "AdamW", ADAMW)


def check_ablation_dispersion(results: Results) -> Finding:
    """Without Newton-Schulz, there are at most a tenth of Muon's effective pairs."""
    finding = compare_dispersion(results, "no Newton-Schulz", "no-ns/*")
    families = [get_task_family(entry) for entry in results.get_solved_entries("no-ns/*")]
    for key in ("alone", "removed"):
        mean = fmean(family[key] for family in families)
        finding.values[f"Its task family {key}"] = Real(mean, ".2%")
    return finding


def check_family_dispersion(results: Results) -> Finding:
    """In each of the three variants that both optimizers solve, Muon's participation ratio is the
    larger at the last solved checkpoint."""
    cases = {}
    for variant in VARIANTS:
        with suppress(EventNotObservedError):
            muon, adamw = (
                results.get_solved_entries(label)[-1]["family_participation_ratio"]
                for label in (f"variants/{variant}, muon", f"variants/{variant}, adamw")
            )
            values: Values = {"Muon": Real(muon, ".1f"), "AdamW": Real(adamw, ".1f")}
            cases[variant] = Finding(decide_verdict(muon > adamw), values)
    finding = combine_findings(cases, "Variants")
    finding.values["Variants that both solve"] = Count(len(cases), len(VARIANTS))
    return finding


def get_entry_before_grokking(results: Results) -> FourierEntry:
    step = results.scale_steps(3000)
    return min(results.get_trajectory("trajectory/A1"), key=lambda entry: abs(entry["step"] - step))


def check_early_filter(results: Results) -> Finding:
    """At step 3,000 of the A1 run the family alone scores 90% or more, and the model below 10%."""
    entry = get_entry_before_grokking(results)
    values: Values = {
        "Step": entry["step"],
        "Family alone": Real(entry["alone_held_out"], ".2%"),
        "Model": Real(entry["test_acc"], ".2%"),
    }
    holds = entry["alone_held_out"] >= 0.9 and entry["test_acc"] < 0.1
    return Finding(decide_verdict(holds), values)


def check_filter_leak(results: Results) -> Finding:
    """At step 3,000 of the A1 run, the memorization control scores below half of the filter."""
    entry = get_entry_before_grokking(results)
    values: Values = {
        "Family alone": Real(entry["alone_held_out"], ".2%"),
        CONTROL_NAMES[entry["control"]].capitalize(): Real(entry["leak_free"], ".2%"),
    }
    return Finding(decide_verdict(entry["leak_free"] < entry["alone_held_out"] / 2), values)


def check_random_subsets(results: Results) -> Finding:
    """At seed 0's first solved checkpoint, random subsets of each of the three sizes score 95% or
    more on average under Muon, and below 10% under AdamW, as Muon's do at its last. A subset has as
    many pairs as hold 50, 75 or 90% of the family's power, so Muon's are far larger."""

    def compute_means(entry: FourierEntry) -> dict[str, float]:
        tests = entry["inside"]
        return {
            "50% of the power": fmean(tests["random_subset_50"]["scores"]),
            "75% of the power": fmean(tests["random_subset_75"]["scores"]),
            "90% of the power": fmean(tests["random_subset_90"]["scores"]),
        }

    entries = results.get_solved_entries(MUON)
    last_step = entries[-1]["step"]
    muon_first = compute_means(entries[0])
    muon_last = compute_means(entries[-1])
    adamw = compute_means(results.get_solved_entries(ADAMW)[0])
    is_conclusive = last_step >= results.scale_steps(FULL_HORIZON)
    verdicts = [
        decide_verdict(min(muon_first.values()) >= 0.95),
        decide_verdict(max(adamw.values()) < 0.1),
        decide_verdict(max(muon_last.values()) < 0.1, is_conclusive),
    ]
    names = ("Muon, first solved", "AdamW, first solved", f"Muon, step {last_step:,}")
    cases = {
        name: Finding(verdict, {size: Real(mean, ".1%") for size, mean in means.items()})
        for name, verdict, means in zip(
            names, verdicts, (muon_first, adamw, muon_last), strict=True
        )
    }
    finding = combine_findings(cases, "Checkpoints")
    scores = [
        compute_means(results.get_solved_entries(label)[-1])["90% of the power"]
        for label in results.find_available("seeds/muon *", file="fourier.json")
    ]
    name = "90% subset at each Muon seed's last solved checkpoint"
    finding.values[name] = " / ".join(f"{score:.1%}" for score in scores)
    return finding


def check_other_family_share(results: Results) -> Finding:
    """Over seed 0's solved checkpoints of each operation, both ends of Muon's range are above those
    of AdamW's. The paper's text gives AdamW at most 0.3% on both, which their own logs exceed."""

    def compare_shares(muon_label: str, adamw_label: str, family: str) -> Finding:
        muon, adamw = (
            [entry["families"][family]["share"] for entry in results.get_solved_entries(label)]
            for label in (muon_label, adamw_label)
        )
        values: Values = {
            "Muon's lowest": Real(min(muon), ".1%"),
            "Muon's highest": Real(max(muon), ".1%"),
            "AdamW's lowest": Real(min(adamw), ".1%"),
            "AdamW's highest": Real(max(adamw), ".1%"),
        }
        return Finding(decide_verdict(min(muon) > min(adamw) and max(muon) > max(adamw)), values)

    cases = {
        "a + b": compare_shares(MUON, ADAMW, "subtraction"),
        "a - b": compare_shares("subtraction/muon", "subtraction/adamw", "addition"),
    }
    return combine_findings(cases, "Operations")


def count_filter_costs(entries: list[FourierEntry]) -> Count:
    """Count the checkpoints at which the family alone is a point or more below the model."""
    return Count(sum(entry["alone"] <= entry["accuracy"] - 0.01 for entry in entries), len(entries))


def check_filter_cost(results: Results) -> Finding:
    """The family alone is never a point or more below the model, at the analysed checkpoints of the
    studies that the authors count: the five seeds, subtraction, no Newton-Schulz, both depths and
    the depth-4 control. The variants, and states in the middle of a collapse, are shown but do not
    count: the authors' 98 checkpoints include neither."""
    entries_by_key: dict[tuple[str, int], FourierEntry] = {}
    for pattern in ("seeds/*", "subtraction/*", "no-ns/*", "depth?/*"):
        for label in results.find_available(pattern, file="fourier.json"):
            entries_by_key |= {
                (label, entry["step"]): entry for entry in results.get_entries(label)
            }
    entries_by_key |= {(DEPTH_4, entry["step"]): entry for entry in results.get_trajectory(DEPTH_4)}
    costs = count_filter_costs(list(entries_by_key.values()))
    (worst_label, worst_step), worst = min(
        entries_by_key.items(), key=lambda item: item[1]["alone"] - item[1]["accuracy"]
    )
    collapse_entries = [
        results.get_entries(label, COLLAPSE_CONTROL, is_evidence=False)[0]
        for label in results.find_labels("seeds/muon *")
        if results.has_file(label, COLLAPSE_CONTROL, "fourier.json")
    ]
    values: Values = {
        "Checkpoints where it costs a point": costs,
        "Worst case, family alone": Real(worst["alone"], ".1%"),
        "Worst case, model": Real(worst["accuracy"], ".1%"),
        "Worst case, run": f"`{results.names[worst_label]}` at step {worst_step:,}",
        "In the middle of a collapse": count_filter_costs(collapse_entries),
        "Over every analysed checkpoint": count_filter_costs(results.list_entries()),
    }
    return Finding(decide_verdict(costs.matching == 0), values)
