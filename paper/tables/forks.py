"""Tables of the forks made shortly before a collapse."""

from functools import partial

from .. import published
from ..formatting import (
    Table,
    build_row,
    build_text,
    format_integer,
    format_number,
    format_percent,
)
from ..plan import COLLAPSE_ARMS, SEEDS
from ..results import COLLAPSE_CONTROL, M0, Results, index_by_step, require_value


def describe_fork(results: Results) -> str:
    def compute_text() -> str:
        label = results.get_close_up_label()
        fork_step = results.get_close_up(label)["fork_step"]
        text = f"one seed of `{results.names[label]}`, forked at step {fork_step:,}."
        if label != M0:
            text += " It substitutes for M0, which has no close-up in these results."
        return text

    return f"Published: M0, forked at step 44,000. Ours: {build_text(compute_text)}"


def build_close_up(results: Results) -> list[Table]:
    def compute_values(column: str) -> list[str]:
        close_up = results.get_close_up(results.get_close_up_label())
        first_step, last_step = require_value(close_up["window"])
        collapse_step = require_value(close_up["collapse_step"])
        rows = index_by_step(close_up["steps"])
        window_steps = [first_step + (last_step - first_step) * index // 3 for index in range(4)]
        sample_steps = [step for step in rows if step >= collapse_step and step % 10 == 0][:2]
        sample_steps += [collapse_step] * (2 - len(sample_steps))  # if the fork ended before them
        steps = [*window_steps, *sample_steps, collapse_step]
        if column == "step":
            return [format_integer(step) for step in steps]
        return [format_number(rows[step][column]) for step in steps]

    def compute_fit(group: str) -> list[str]:
        fit = results.get_close_up(results.get_close_up_label())["elasticities"][group]
        return [f"{fit['slope']:+.3f}", f"{fit['r2']:.2f}"] if fit else ["-", "-"]

    value_rows = [
        build_row(column, partial(compute_values, column), [*cells, None])
        for column, cells in published.CLOSE_UP.items()
    ]
    fit_rows = [
        build_row(group, partial(compute_fit, group), cells)
        for group, cells in published.ELASTICITIES.items()
    ]
    header = ["Quantity", "Quiet 1", "Quiet 2", "Quiet 3", "Quiet 4"]
    header += ["Sample 1", "Sample 2", "Collapse"]
    note = (
        f"{describe_fork(results)} The columns are four evenly spaced steps of the quiet window,"
        " the first two samples of the collapse at the paper's interval of ten steps, and the"
        " collapse step itself. A row's norms are those of the preceding update; `hidden_driven` is"
        " Muon's step before weight decay."
    )
    return [Table(header, value_rows, note), Table(["Group", "Elasticity", "R²"], fit_rows)]


def build_arm_table(results: Results, fork: str, note: str) -> Table:
    def compute_cells(arm: str) -> list[str]:
        table = results.get_branch_table(results.get_close_up_label(), fork)
        # The keys are spelled as they were typed, whereas a directory name is normalized.
        row = require_value({row["folder"]: row for row in table["arms"].values()}.get(arm))
        fork_step = table["fork"]["step"]
        collapse_step = row.get("early_collapse") or row["first_collapse"]
        return [
            format_integer(row["last_step"] - fork_step),
            format_integer(None if collapse_step is None else collapse_step - fork_step),
            format_percent(row["min_test_acc"]),
            format_percent(row["final_test_acc"]),
            format_number(row["max_non_hidden_grad_norm"]),
        ]

    published_cells = {arm: ("2,000", *cells) for arm, cells in published.BRANCHES.items()}
    rows = [
        build_row(f"`{arm}`", partial(compute_cells, arm), published_cells.get(arm, [None] * 5))
        for arm in COLLAPSE_ARMS
    ]
    header = ["Arm", "Steps", "Collapses after", "Lowest test", "Final test"]
    return Table([*header, "Largest non-hidden gradient"], rows, note)


def build_branches(results: Results) -> list[Table]:
    note = describe_fork(results)
    note += " Our gradients are measured at every step, and the authors' every ten steps."
    note += " [Claims 22 to 24](claims.md#either_freeze) have every seed."
    tables = [build_arm_table(results, "_collapse", note)]
    if results.size == "paper":
        note = "The same seed at its second collapse, which is the one that the authors fork."
        tables.append(build_arm_table(results, "_second", note))
    return tables


def build_swaps(results: Results) -> list[Table]:
    def compute_cells(seed: int) -> list[str]:
        entry = results.get_entries(f"seeds/muon {seed}", COLLAPSE_CONTROL)[0]
        swap = require_value(entry.get("against"))["swap"]
        accuracies = [*swap.values(), require_value(entry.get("refit"))]
        return [format_integer(entry["step"]), *map(format_percent, accuracies)]

    rows = [
        build_row(str(seed), partial(compute_cells, seed), [None, *published.SWAPS[seed]])
        for seed in SEEDS
    ]
    header = ["Seed", "Step", "W0 h0", "W0 h1", "W1 h0", "W1 h1"]
    header += ["Mean part", "Centred part", "Refitted"]
    note = (
        "Held-out accuracy with the readout W and the state h from before (0) or after (1) the"
        " failing update of Muon's first collapse."
    )
    return [Table(header, rows, note)]
