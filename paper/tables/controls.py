"""Controls that limit what the Fourier measurements show."""

import functools
from statistics import fmean

import numpy as np

import fourier
import train

from .. import published
from ..formatting import Row, Table, build_row, format_mean_range, format_percent
from ..plan import HEALTHY_FORK
from ..results import (
    COLLAPSE_CONTROL,
    MUON,
    Results,
    get_basis_error,
    get_edit_scores,
    get_task_family,
)


@functools.cache
def score_lookup_table(size: str) -> dict[str, float]:
    """Return an edit -> the full-grid accuracy of the class-normalized lookup table at seed 0."""
    table = fourier.build_lookup_table(train.configure(preset=size), normalized=True)
    alone = fourier.keep(table.final, "addition")
    rng = np.random.default_rng(0)
    scores = {
        "alone": table.score(alone),
        "removed": table.score(fourier.remove(table.final, "addition")),
        "single_pair": min(fourier.score_single_pairs(table)),
    }
    for key, edit in fourier.RANDOM_EDITS.items():
        scores[key] = fmean(table.score(edit(alone, table.op, rng)) for _ in range(10))
    return scores


def build_lookup_table_control(results: Results) -> Table:
    def compute_trained_cells() -> list[str]:
        entries = results.get_solved_entries("seeds/*", sampled=True)
        cells = [
            format_percent(fmean(get_task_family(entry)[key] for entry in entries))
            for key in ("alone", "removed")
        ]
        cells.append("not measured")
        for key in fourier.RANDOM_EDITS:
            cells.append(format_percent(fmean([*get_edit_scores(entry, key) for entry in entries])))
        return cells

    cells = [format_percent(score) for score in score_lookup_table(results.size).values()]
    rows = [
        Row("Lookup table", cells, published.NORMALIZED_LOOKUP_TABLE),
        build_row("The five-seed study", compute_trained_cells, [None] * 6),
    ]
    header = ["Model", "Family alone", "Family removed", "Worst single pair"]
    header += [f"`{key}`" for key in fourier.RANDOM_EDITS]
    note = (
        "**A lookup table has no circuit, and passes the tests inside the family.** It stores each"
        " training answer, divided by its class's count. Any one frequency pair solves the task,"
        " and relocation and scrambling break it. Of these scores, only that without the family"
        " separates it from a trained model. Ours is seed 0's split on the full grid, with ten"
        " draws of each edit. The authors' random edits are on held-out pairs, with 100 draws."
    )
    return Table(header, rows, note)


def build_basis_control(results: Results) -> Table:
    def compute_failing_cells() -> list[str]:
        labels = results.find_available("seeds/muon *", COLLAPSE_CONTROL, "fourier.json")
        entries = [results.get_entries(label, COLLAPSE_CONTROL)[0] for label in labels]
        return [str(len(entries)), format_mean_range(map(get_basis_error, entries))]

    def compute_healthy_cells() -> list[str]:
        entry = results.get_entries(MUON, HEALTHY_FORK)[0]
        return ["1", format_percent(get_basis_error(entry))]

    rows = [
        build_row("The failing update", compute_failing_cells, published.FAILING_BASIS_ERROR),
        build_row("Healthy training", compute_healthy_cells, published.HEALTHY_BASIS_ERROR),
    ]
    note = (
        "**Healthy training is not a change of basis either.** The error is that of a linear map"
        " between two final residuals, as mean [range]. Our healthy pair is one update apart, as"
        " the failing ones are, from the shipped paper-size state. The authors' healthy pairs are"
        " 6 to 508 updates apart."
    )
    return Table(["Across", "Seeds", "Error"], rows, note)


def build_ablation_control(results: Results) -> Table:
    def compute_cells() -> list[str]:
        entries = results.get_solved_entries("no-ns/*")
        scores = [
            format_mean_range(get_task_family(entry)[key] for entry in entries)
            for key in ("alone", "removed")
        ]
        return [str(len(entries)), *scores]

    row = build_row("No Newton-Schulz", compute_cells, [None, *published.ABLATION_FAMILY])
    note = "**The task family without Newton-Schulz,** at solved checkpoints, as mean [range]."
    return Table(["Runs", "Checkpoints", "Family alone", "Family removed"], [row], note)


def build_controls(results: Results) -> list[Table]:
    return [
        build_lookup_table_control(results),
        build_basis_control(results),
        build_ablation_control(results),
    ]
