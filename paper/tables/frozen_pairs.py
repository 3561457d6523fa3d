"""Tables 16 and 17, which compare a control with its frozen fork."""

from contextlib import suppress
from functools import partial
from statistics import fmean

import numpy as np

from grok_collapse.outcomes import count_unsolved
from grok_collapse.schemas import FourierEntry

from .. import pairs, published
from ..formatting import Table, build_row, format_integer, format_number, format_percent
from ..pairs import DEPTH_4_PAIRS, PAIRS, Pair
from ..plan import FROZEN_FORKS
from ..results import MissingResultError, Results, get_task_family
from .checkpoints import format_control_score


def describe_pair(results: Results, pair: Pair) -> str:
    if not pair.fork:
        return "depth 1"
    fork_step, _ = FROZEN_FORKS[results.size][pair.fork]
    return f"depth 4, frozen from step {fork_step:,}"


def select_checkpoints(
    results: Results, pair: Pair
) -> dict[str, tuple[FourierEntry, FourierEntry]]:
    """Return a row of Table 16 -> the control's and the frozen run's entry. The control's accuracy
    selects the steps."""
    control, frozen = pairs.get_trajectories(results, pair)
    frozen_by_step = {entry["step"]: entry for entry in frozen}
    control = [entry for entry in control if entry["step"] in frozen_by_step]
    accuracies = [entry["accuracy"] for entry in control]
    lowest = int(np.argmin(accuracies))
    indices = {
        "the fork": 0,
        "lowest": lowest,
        "best after that": lowest + int(np.argmax(accuracies[lowest:])),
        "last": -1,
    }
    if failed := [index for index, accuracy in enumerate(accuracies) if accuracy < 0.1]:
        indices["first below 10%"] = failed[0]
    return {
        name: (control[index], frozen_by_step[control[index]["step"]])
        for name, index in indices.items()
    }


def build_checkpoint_table(results: Results, pair: Pair) -> Table:
    def format_entry(entry: FourierEntry) -> str:
        scores = (get_task_family(entry)["share"], entry["alone"], entry["accuracy"])
        return " / ".join([str(entry["task_pairs_in_top_20"]), *map(format_percent, scores)])

    def compute_cells(name: str) -> list[str]:
        entries = select_checkpoints(results, pair).get(name)
        if entries is None:
            return ["never", "-", "-", "-", "-"]
        return [
            format_integer(entries[0]["step"]),
            *map(format_entry, entries),
            " / ".join(format_control_score(entry["leak_free"], entry) for entry in entries),
            " / ".join(entry["label"] for entry in entries),
        ]

    rows = [
        build_row(name, partial(compute_cells, name), [*cells, None, None])
        for name, cells in published.PAIR_CHECKPOINTS.items()
    ]
    header = ["Checkpoint", "Step", "Control", "Frozen", "Memorization control of each", "Labels"]
    note = (
        f"**Ours at {describe_pair(results, pair)}**, one seed; the authors' is at depth 4. Cells"
        " are task pairs in the top 20 / family share / family alone / model."
    )
    return Table(header, rows, note)


def build_accuracy_table(results: Results) -> Table:
    def compute_cells(pair: Pair, side: str) -> list[str]:
        accuracies = pairs.get_test_accuracies(results, pair)[side]
        return [
            format_integer(len(accuracies)),
            format_percent(fmean(accuracies)),
            format_percent(min(accuracies)),
            format_percent(count_unsolved(accuracies) / len(accuracies), 1),
        ]

    def get_published_cells(pair: Pair, side: str) -> list[str]:
        """At our number of evaluations if the authors' are known there, or else over all theirs."""
        count = max(published.PAIR_ACCURACIES)
        with suppress(MissingResultError):
            measured_count = len(pairs.get_test_accuracies(results, pair)[side])
            if measured_count in published.PAIR_ACCURACIES:
                count = measured_count
        return [format_integer(count), *published.PAIR_ACCURACIES[count][side]]

    rows = []
    for pair in DEPTH_4_PAIRS:
        for side in ("control", "frozen"):
            name = f"{describe_pair(results, pair)}: {side} run"
            cells = get_published_cells(pair, side)
            rows.append(build_row(name, partial(compute_cells, pair, side), cells))
    header = ["After the fork", "Evaluations", "Mean test accuracy", "Lowest", "Share below 95%"]
    note = (
        "Over all 1,738 evaluations of the authors' pair, the means are 48.07 and 97.50, and 10.1%"
        " of the frozen run's are below 95%. Their other frozen depth-4 run has 33.1% below 95%"
        " (659 of the 1,988 from grokking on)."
    )
    return Table(header, rows, note)


def build_cross_readout_table(results: Results) -> Table:
    def compute_cells(pair: Pair) -> list[str]:
        comparison, step = pairs.get_final_comparison(results, pair)
        patch = pairs.get_patch_scores(comparison)
        return [
            format_integer(step),
            format_percent(comparison["this_state_other_readout"]["alone"]),
            format_percent(comparison["other_state_this_readout"]["alone"]),
            f"{comparison['readout_cosine']:.3f}",
            f"{format_percent(patch['donor_readout'])} / {format_percent(patch['own_readout'])}",
        ]

    rows = []
    for pair in PAIRS:
        cells = published.CROSS_READOUT if pair in DEPTH_4_PAIRS else [None] * 5
        rows.append(build_row(describe_pair(results, pair), partial(compute_cells, pair), cells))
    header = ["Pair", "Step", "Control's family", "Frozen run's family", "Readout cosine"]
    note = (
        "At a pair's last step, each run's task family is decoded by the other's readout. Then the"
        " frozen run's family is patched into the control's last MLP write, and decoded by the"
        " frozen run's readout / the control's."
    )
    return Table([*header, "Patched"], rows, note)


def build_pairs(results: Results) -> list[Table]:
    tables = [build_checkpoint_table(results, pair) for pair in PAIRS]
    caveat = "The two fork steps at depth 4 were chosen after the control had run."
    tables[0].note = f"{caveat}\n\n{tables[0].note}"
    return [*tables, build_accuracy_table(results), build_cross_readout_table(results)]


def build_margin_table(results: Results, pair: Pair) -> Table:
    def format_margins(entry: FourierEntry, component: str) -> str:
        margins = entry["masking"]["margins"][component]
        values = (margins["mean"], margins["on_correct"], margins["on_wrong"], margins["positive"])
        return " / ".join(format_number(value, ".2f") for value in values)

    def compute_cells(component: str) -> list[str]:
        checkpoints = select_checkpoints(results, pair)
        control_lowest, _ = checkpoints["lowest"]
        entries = (*checkpoints["last"], control_lowest)
        return [format_margins(entry, component) for entry in entries]

    rows = [
        build_row(component, partial(compute_cells, component), [*cells, None])
        for component, cells in published.MARGINS.items()
    ]
    note = (
        f"**Ours at {describe_pair(results, pair)}**, at Table 16's checkpoints. Cells are the mean"
        " margin / on correct examples / on wrong ones / the share that is positive."
    )
    return Table(["Component", "Control, last", "Frozen, last", "Control, lowest"], rows, note)


def build_margins(results: Results) -> list[Table]:
    return [build_margin_table(results, pair) for pair in PAIRS]
