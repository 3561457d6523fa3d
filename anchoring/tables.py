"""The Markdown tables of report.md. Published values follow the measured ones, in parentheses."""

import math
from functools import cache
from typing import Final, Literal

import numpy as np
from numpy import ndarray as Array

from grok_collapse.markdown import format_table

from . import gates, grammar, published
from .gates import Criterion, Runs, Study, average_seeds
from .grammar import OPS, ORDERED_OPS
from .model import OPERATORS
from .schemas import OP2_WALK_SUFFIX, RunScores

type Column = dict[str, float]  # row label -> value
type RemovalKey = Literal[
    "kept",
    "kept_red_op1",
    "kept_red_op2",
    "kept_hue",
    "deficit",
    "deficit_without_red_answers",
    "red_answer_loss",
    "answer_move",
]

EXACT_OPS: Final = ("lighten", "darken", "difference")  # their results never need rounding


def format_number(value: float, placeholder: str = "not run") -> str:
    if math.isnan(value):
        return placeholder
    return f"{value:z.3f}"  # z prints -0.000 as 0.000


def format_columns(
    columns: dict[str, Column],
    published_cells: dict[tuple[str, str], str] | None = None,
    placeholder: str = "not run",
) -> str:
    """A table of `columns`, which share their row labels. NaN is shown as `placeholder`."""

    def format_cell(row: str, column: str) -> str:
        measured = format_number(columns[column][row], placeholder)
        if published_cells and (row, column) in published_cells:
            return f"{measured} *({published_cells[row, column]})*"
        return measured

    row_labels = next(iter(columns.values()))
    rows = [[row, *(format_cell(row, column) for column in columns)] for row in row_labels]
    return format_table(["", *columns], rows)


# ---------------------------------------------------------------------------------------- verdicts


def collect_verdicts(study: Study) -> list[tuple[str, str, str]]:
    """(label, measured verdict, published verdict) for each hypothesis, then for the decision."""
    rows: list[tuple[str, str, str]] = []
    for name, criteria in gates.judge_hypotheses(study).items():
        verdict = gates.combine_verdicts(name, criteria)
        rows.append((f"{name}. {gates.HYPOTHESES[name]}", verdict, published.VERDICTS[name]))
    return [*rows, ("Decision", gates.judge_adoption(study), published.DECISION)]


def format_criteria(criteria: list[Criterion]) -> str:
    rows = []
    for criterion in criteria:
        name = criterion.name
        value = format_number(
            criterion.value, "no value" if criterion.has_enough_seeds else "not run"
        )
        if name == "seeds above 0.07":  # a count
            value = value.removesuffix(".000")
        band = format_number(criterion.band, placeholder="")
        rows.append([name, criterion.rule, value, band, criterion.verdict, published.METRICS[name]])
    return format_table(["Metric", "Rule", "Measured", "Band", "Verdict", "Published"], rows)


def format_ceiling_verdict(run: RunScores) -> str:
    verdict, gaps = gates.judge_ceiling(run)
    gap_text = ", ".join(f"{op} {gap:.3f}" for op, gap in gaps.items())
    return f"seed {run['seed']} {verdict}: {gap_text}"


def format_control_sweep(control_runs: Runs) -> str:
    rows = []
    for settings, published_verdict in published.CONTROL_SWEEP.items():
        verdicts = [
            format_ceiling_verdict(run)
            for run in control_runs
            if (run["lines"], run["epochs"], run["layers"]) == settings
        ]
        measured = "; ".join(verdicts) or "not run"
        rows.append([*(f"{value:,}" for value in settings), measured, published_verdict])
    return format_table(["Lines", "Epochs", "Layers", "Measured", "Published"], rows)


# ---------------------------------------------------------------------------------- all conditions


def format_exact_match(study: Study) -> str:
    all_runs = [*runs for runs in study.values()]
    columns = {
        "ceiling": {op: average_seeds(run["ceiling"][op] for run in all_runs) for op in OPS},
        "control, trainable pairs": {
            op: average_seeds(run["eem_seen"][op] for run in study["control"]) for op in OPS
        },
    }
    for condition, runs in study.items():
        columns[condition] = {op: average_seeds(run["eem"][op] for run in runs) for op in OPS}
    return format_columns(columns)


def average_placement(runs: Runs, walk: str) -> Column:
    keys: Final = ("m_line", "grading_r2", "contrast", "lead", "latch", "latch_at_op1", "alpha_bar")
    return {key: average_seeds(run["placement"][walk][key] for run in runs) for key in keys}


def average_removal(runs: Runs, key: RemovalKey, operator: str = "projection") -> Column:
    return {op: average_seeds(run["removal"][operator][op][key] for run in runs) for op in OPS}


def summarize_condition(runs: Runs) -> Column:
    column = average_placement(runs, "mix")
    column["retention"] = average_seeds(run["retention"] for run in runs)
    column["anneal_retention"] = average_seeds(run["anneal_retention"] for run in runs)
    for op in ("mix", "hsvmix"):
        column[f"kept, {op}"] = average_removal(runs, "kept")[op]
        column[f"deficit, {op}"] = average_removal(runs, "deficit")[op]
        column[f"deficit under operands, {op}"] = average_removal(runs, "deficit", "operands")[op]
    for matrix, components in (
        ("embedding", [run["embedding_component"] for run in runs]),
        ("readout", [run["readout_component"] for run in runs]),
    ):
        column[f"syntax words, {matrix}"] = average_seeds(map(gates.average_words, components))
        for word in ("=", "newline"):
            column[f"{word}, {matrix}"] = average_seeds(by_word[word] for by_word in components)
    for colour in ("op1", "op2", "answer"):
        r2_values = [run["decodability"][colour] for run in runs]
        column[f"decodability, {colour}"] = average_seeds(r2_values)
    rounded_ops = [op for op in OPS if op not in EXACT_OPS]
    for key in ("kl", "p_mode"):
        op_means = [average_seeds(run[key][op] for run in runs) for op in rounded_ops]
        column[key] = float(np.mean(op_means))
    column["kl, hsvmix"] = average_seeds(run["kl"]["hsvmix"] for run in runs)
    return column


def format_conditions(study: Study) -> str:
    columns = {condition: summarize_condition(runs) for condition, runs in study.items()}
    return format_columns(columns, published.CONDITION_CELLS)


# ----------------------------------------------------------------------------------- one condition


def format_kept_fractions(runs: Runs) -> str:
    columns = {operator: average_removal(runs, "kept", operator) for operator in OPERATORS}
    columns["projection, hue lines"] = average_removal(runs, "kept_hue")
    return format_columns(columns, published.KEPT_CELLS)


def format_deficits(runs: Runs) -> str:
    columns = {f"deficit, {name}": average_removal(runs, "deficit", name) for name in OPERATORS}
    columns["projection, without red answers"] = average_removal(
        runs, "deficit_without_red_answers"
    )
    columns["lost on red answers"] = average_removal(runs, "red_answer_loss")
    return format_columns(columns, placeholder="no such line" if runs else "not run")


def format_ordered_ops(runs: Runs) -> str:
    kept_op1 = average_removal(runs, "kept_red_op1")
    kept_op2 = average_removal(runs, "kept_red_op2")
    columns = {}
    for operand, kept, suffix in (("op1", kept_op1, ""), ("op2", kept_op2, OP2_WALK_SUFFIX)):
        columns[f"kept, red at {operand}"] = {op: kept[op] for op in ORDERED_OPS}
        columns[f"m_line, {operand} walk"] = {
            op: average_placement(runs, op + suffix)["m_line"] for op in ORDERED_OPS
        }
    return format_columns(columns, published.ORDERED_OP_CELLS)


def format_hsvmix_placement(runs: Runs) -> str:
    return format_columns({op: average_placement(runs, op) for op in ("mix", "hsvmix")})


def compute_rank_correlation(x: Array, y: Array) -> float:
    """Spearman's correlation, with ties at their mean rank. NaN if `y` is constant or has NaN."""
    if not np.ptp(y) > 0:
        return math.nan
    ranks = [(v[:, None] > v).sum(1) + (v[:, None] == v).sum(1) / 2 for v in (x, y)]
    return float(np.corrcoef(*ranks)[0, 1])


def format_answer_shifts(runs: Runs) -> str:
    columns = {"true shift": {op: summarize_probe_set(op)[1] for op in OPS}}
    for operator in OPERATORS:
        columns[operator] = average_removal(runs, "answer_move", operator)
    shifts = {name: gates.to_array(column.values()) for name, column in columns.items()}
    correlation = compute_rank_correlation(shifts["true shift"], shifts["projection"])
    largest_difference = max(shifts["operands"] - shifts["projection"], key=abs)
    return (
        f"{format_columns(columns)}\n\n"
        f"Rank correlation of the true shift with the projection's: {format_number(correlation)} "
        f"*({published.SHIFT_CORRELATION})*. Largest difference, operands minus projection: "
        f"{format_number(largest_difference)} *({published.SHIFT_DIFFERENCE})*."
    )


# ---------------------------------------------------------------------------------------- the data


@cache
def summarize_probe_set(op: str) -> tuple[dict[str, int], float]:
    """The line count of each group, and the mean true answer shift on the removal lines."""
    lines = grammar.build_probe_set(op)
    groups = grammar.classify_lines(lines)
    line_counts = {name: int(mask.sum()) for name, mask in groups.items()}
    return line_counts, float(grammar.compute_shift_without_red(lines)[groups["removal"]].mean())


def format_op_statistics() -> str:
    rows = []
    for op in OPS:
        line_counts, _ = summarize_probe_set(op)
        fractions = [f"{fraction:.0%}" for fraction in grammar.compute_op_relevance(op)]
        rows.append([op, *map(str, line_counts.values()), *fractions])
    group_names = [name.replace("_", " ") for name in line_counts]
    return format_table(["Op", *group_names, "0 other ops", "1", "2", "3 or more"], rows)
