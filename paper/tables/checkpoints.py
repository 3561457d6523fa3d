"""Tables of the Fourier analyses of checkpoints."""

from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean, median

import numpy as np

import fourier
import train
from grok_collapse.schemas import FourierEntry

from .. import published
from ..formatting import (
    Row,
    Table,
    build_row,
    build_text,
    describe_sample,
    format_integer,
    format_mean_range,
    format_percent,
)
from ..plan import OPTIMIZERS
from ..results import (
    CONTROL_NAMES,
    DEPTH_4,
    Results,
    get_edit_scores,
    get_task_family,
    group_control_scores,
    require_value,
)
from .runs import build_run_table

OPERATION_RUNS = {  # the rows of Table 14
    "addition, depths 2 and 4": "depth?/*",
    "addition, depth 1": "seeds/[ma]* 0",  # Muon and AdamW
    "subtraction, depth 1": "subtraction/*",
}


def format_control_score(score: float, entry: FourierEntry) -> str:
    """Label a `leak_free` value of `entry` as the control that it is."""
    return f"{CONTROL_NAMES[entry['control']]}: {format_percent(score)}"


def format_control_summary(
    entries: Iterable[FourierEntry], format_scores: Callable[[list[float]], str]
) -> str:
    scores = group_control_scores(entries)
    return "; ".join(f"{name}: {format_scores(values)}" for name, values in scores.items())


def describe_seed_study(results: Results) -> str:
    def compute_text() -> str:
        count = len(results.get_solved_entries("seeds/*", sampled=True))
        sample = describe_sample(results, "seeds/*", "fourier.json")
        return f"{count} solved checkpoints (seeds; horizon: {sample})"

    return f"Full grid, mean [range]. Published: 43 (5; 100,000). Ours: {build_text(compute_text)}."


def build_mode_counts(results: Results) -> list[Table]:
    masks = fourier.get_family_masks(train.configure(preset=results.size).p)
    rows = [
        Row(family, [format_integer(int(masks[family].sum()))], [count])
        for family, count in published.MODE_COUNTS.items()
    ]
    return [Table(["Family", "Modes"], rows, "Counted from the masks that the analysis uses.")]


def build_interventions(results: Results) -> list[Table]:
    def compute_cells(edit: str) -> list[str]:
        entries = results.get_solved_entries("seeds/*", sampled=True)
        return [format_mean_range([*get_edit_scores(entry, edit) for entry in entries])]

    rows = [
        build_row(f"`{edit}`", partial(compute_cells, edit), [score])
        for edit, score in published.INTERVENTIONS.items()
    ]
    note = (
        "The paper's table only describes the interventions, as docs/fourier.md does. These are"
        f" their scores. {describe_seed_study(results)}"
    )
    return [Table(["Intervention", "Accuracy"], rows, note)]


def build_families(results: Results) -> list[Table]:
    def compute_cells(family: str) -> list[str]:
        entries = results.get_solved_entries("seeds/*", sampled=True)
        return [
            format_mean_range(entry["families"][family]["alone"] for entry in entries),
            format_mean_range(entry["families"][family]["removed"] for entry in entries),
            format_control_summary(entries, format_mean_range) if family == "addition" else "-",
        ]

    rows = [
        build_row(family, partial(compute_cells, family), [*cells, None])
        for family, cells in published.FAMILIES.items()
    ]
    header = ["Family", "Alone", "Removed", "Memorization control"]
    return [Table(header, rows, describe_seed_study(results))]


def build_operations(results: Results) -> list[Table]:
    columns = {
        "(k, k) alone": ("addition", "alone"),
        "(k, -k) alone": ("subtraction", "alone"),
        "(k, k) removed": ("addition", "removed"),
        "(k, -k) removed": ("subtraction", "removed"),
        "Generic alone": ("generic", "alone"),
    }

    def compute_cells(pattern: str) -> list[str]:
        entries = results.get_solved_entries(pattern, sampled=True)
        means = [
            fmean(entry["families"][family][key] for entry in entries)
            for family, key in columns.values()
        ]
        return [
            describe_sample(results, pattern, "fourier.json"),
            str(len(entries)),
            *map(format_percent, means),
            format_control_summary(entries, lambda scores: format_percent(fmean(scores))),
        ]

    rows = [
        build_row(name, partial(compute_cells, pattern), [None, *published.OPERATIONS[name], None])
        for name, pattern in OPERATION_RUNS.items()
    ]
    header = ["Runs", "Seeds; horizon", "Checkpoints", *columns, "Memorization control"]
    note = "Means over solved checkpoints. The authors' runs have 100,000 steps or more."
    return [Table(header, rows, note)]


def build_dispersion(results: Results) -> list[Table]:
    def compute_cells(pattern: str) -> list[str]:
        entries = results.get_solved_entries(pattern)
        return [
            describe_sample(results, pattern, "fourier.json"),
            str(len(entries)),
            format_mean_range((entry["effective_pairs"] for entry in entries), scale=1),
            format_percent(fmean(get_task_family(entry)["share"] for entry in entries), 1),
            format_percent(fmean(entry["top_five_share"] for entry in entries), 1),
            format_percent(fmean(entry["strongest_pair_share"] for entry in entries), 1),
        ]

    rows = [
        build_row(pattern, partial(compute_cells, pattern), [None, *cells])
        for pattern, cells in published.DISPERSION.items()
    ]
    header = ["Runs", "Seeds; horizon", "Checkpoints", "Effective pairs", "Task family's share"]
    header += ["Top five's share", "Strongest pair's share"]
    note = (
        "Solved checkpoints; the authors' runs have 100,000 steps. Effective pairs are"
        " exp(entropy), as in the authors' code, not the participation ratio of their text."
    )
    return [Table(header, rows, note)]


def build_five_seeds(results: Results) -> list[Table]:
    def format_pair_counts(values: Iterable[int | None]) -> str:
        counts = [count for count in values if count]
        return f"{median(counts):g} [{min(counts)}, {max(counts)}]" if counts else "-"

    def compute_cells(opt: str) -> list[str]:
        pattern = f"seeds/{opt} *"
        solved = results.get_solved_entries(pattern)
        sample = results.get_solved_entries(pattern, sampled=True)
        return [
            describe_sample(results, pattern, "fourier.json"),
            format_mean_range((entry["effective_pairs"] for entry in solved), scale=1),
            format_pair_counts(entry["inside"]["pairs_needed_bound"] for entry in sample),
            format_pair_counts(entry["inside"]["pairs_needed"] for entry in sample),
        ]

    rows = [
        build_row(
            opt, partial(compute_cells, opt), ["5; 100,000", *published.SEED_SPECTRA[opt], None]
        )
        for opt in OPTIMIZERS
    ]
    header = ["Optimizer", "Seeds; horizon", "Effective pairs"]
    header += ["Pairs for 95%, the paper's bound", "Exact"]
    spectra = Table(header, rows, "Solved checkpoints. Pairs needed are median [range].")
    note = "Beside the authors' CPU runs, whose Stable Muon minima are over 100,000 steps."
    return [*build_run_table(results, [f"seeds/{opt} *" for opt in OPTIMIZERS], note), spectra]


def build_trajectory(results: Results) -> list[Table]:
    def compute_cells(paper_step: int) -> list[str]:
        entries = {entry["step"]: entry for entry in results.get_trajectory("trajectory/A1")}
        entry = require_value(entries.get(results.scale_steps(paper_step)))
        return [
            format_integer(entry["step"]),
            format_percent(entry["test_acc"]),
            format_percent(entry["alone_held_out"]),
            format_percent(entry["inside"]["top_five_alone_held_out"]),
            format_percent(get_task_family(entry)["share"]),
            format_control_score(entry["leak_free"], entry),
        ]

    rows = [
        build_row(str(number), partial(compute_cells, step), [f"{step:,}", *cells, None])
        for number, (step, cells) in enumerate(published.TRAJECTORY.items(), 1)
    ]
    header = ["Point", "Step", "Model", "Family alone", "Its top five", "Family's share"]
    header.append("Memorization control")
    return [Table(header, rows, "The A1 run, one seed, on held-out pairs.")]


def build_stages(results: Results) -> list[Table]:
    def compute_cells(stage: str) -> list[str]:
        entry = results.get_solved_entries(DEPTH_4)[0]
        scores = require_value(entry.get("stages", {}).get(stage))
        edits = ("relocate", "scramble_pairs", "zeroed", "alone")
        return [
            format_integer(entry["step"]),
            *(format_percent(scores[edit]) for edit in edits),
            format_control_score(scores["leak_free"], entry),
        ]

    rows = [
        build_row(f"`{stage}`", partial(compute_cells, stage), ["53,000", *cells, None, None])
        for stage, cells in published.STAGES.items()
    ]
    header = ["Stage", "Step", "Relocated", "Phases, per pair", "Zeroed", "Family alone"]
    header.append("Memorization control")
    note = (
        "Depth-4 Muon at the first solved checkpoint analysed, one seed. Blocks count from 0."
        " Our random edits are means of five draws, and the authors' are one draw."
    )
    return [Table(header, rows, note), build_direct_readout(results)]


def build_direct_readout(results: Results) -> Table:
    def format_range(scores: np.ndarray) -> str:
        return f"{format_percent(scores.min(), 1)}-{format_percent(scores.max(), 1)}"

    def compute_cells(label: str) -> list[str]:
        entries = results.get_solved_entries(label)
        readouts = [require_value(entry.get("direct_readout")) for entry in entries]
        scores = np.array([[block["accuracy"] for block in blocks] for blocks in readouts])
        return [
            describe_sample(results, label),
            str(len(entries)),
            format_range(scores[:, :-1]),  # (checkpoints, depth - 1)
            format_range(scores[:, -1]),
        ]

    rows = [
        build_row(label, partial(compute_cells, label), [None, None, *cells])
        for label, cells in published.DIRECT_READOUT.items()
    ]
    header = ["Direct readout", "Seeds; horizon", "Checkpoints"]
    return Table([*header, "After earlier blocks", "After the last"], rows)
