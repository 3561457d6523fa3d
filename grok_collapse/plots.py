"""The figures of train.py, branch.py and fourier.py, and the style that all figures share."""

import io
import math
import textwrap
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from . import diagnostics, outcomes, storage
from .cli import UsageError
from .schemas import CloseUp, LogRow, RunRecord, get_column

type Split = Literal["train", "test"]

SIGNATURE = "grok-collapse, with Matplotlib"
# Each format's metadata has the signature and no date, so that the same figure has the same bytes.
FORMAT_METADATA: dict[str, dict[str, str | None]] = {
    "png": {"Software": SIGNATURE},
    "pdf": {"Creator": SIGNATURE, "CreationDate": None},
    "svg": {"Creator": SIGNATURE, "Date": None},
}
FORMATS = tuple(FORMAT_METADATA)

# Okabe and Ito's palette, which color-blind readers can distinguish
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PINK = "#CC79A7"
SKY = "#56B4E9"
GREY = "#777777"
OPTIMIZER_COLORS = {"muon": RED, "stable-muon": BLUE, "adamw": GREEN, "muon-no-ns": PINK}
OPTIMIZER_LABELS = {
    "muon": "Muon",
    "stable-muon": "Stable Muon",
    "adamw": "AdamW",
    "muon-no-ns": "Muon, no Newton-Schulz",
}
LEGEND_ABOVE: dict[str, Any] = dict(
    loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False
)

# ------------------------------------------------------------------------------ creating and saving


@contextmanager
def use_default_style() -> Iterator[None]:
    """Apply Matplotlib's defaults in place of the caller's rcParams. Also usable as a decorator."""
    with matplotlib.style.context("default"):
        yield


def create_figure(
    row_count: int, column_count: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes in row-major order. Without pyplot, no window opens."""
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    axes = list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def validate_format(format: str) -> None:
    if format not in FORMATS:
        raise UsageError(f"the figure format is {format!r}, expected one of {', '.join(FORMATS)}")


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format that the suffix of `path` names."""
    format = path.suffix.lower().removeprefix(".")
    validate_format(format)
    buffer = io.BytesIO()
    # Publishers reject the default Type 3 fonts, and without a salt an SVG's ids are random.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": SIGNATURE}):
        figure.savefig(buffer, format=format, metadata=FORMAT_METADATA[format])
    storage.write_bytes(path, buffer.getvalue())


def validate_replaceable(path: Path) -> None:
    """Reject an existing `path` that `save_figure` did not write. Format 1's figures lack the
    signature, so call this only in a directory that grok-collapse has not yet written to."""
    storage.validate_replaceable(path, SIGNATURE)


def validate_report_directory(
    directory: Path, page_names: Sequence[str], figure_names: Sequence[str]
) -> None:
    """Reject a page that grok-collapse did not write, and such a figure if there is no page."""
    for name in page_names:
        storage.validate_replaceable(directory / name, "Made by `python")
    if not any((directory / name).exists() for name in page_names):
        for name in figure_names:
            validate_replaceable(directory / name)


@contextmanager
def report_draw_errors(path: Path) -> Iterator[Path]:
    """Report an exception in the block and continue, so that a figure never stops training."""
    try:
        yield path
    except Exception as error:
        if not isinstance(error, OSError | UsageError):
            traceback.print_exc()
        print(f"note: {path.name} was not drawn ({' '.join(str(error).split())})")


# ---------------------------------------------------------------------------------- accuracy curves


def get_run_color(run: RunRecord) -> str:
    return OPTIMIZER_COLORS.get(run["config"]["opt"], ORANGE)


def to_percent(fractions: ArrayLike | Sequence[float | None]) -> np.ndarray:
    return 100 * np.array(fractions, dtype=float)  # None becomes NaN, a gap in the line


def get_accuracy_curve(run: RunRecord, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Return the logged steps, and the accuracy at each in percent."""
    return np.array(run["log"]["step"]), to_percent(get_column(run["log"], f"{split}_acc"))


def get_collapse_minima(
    run: RunRecord, split: Split, *, early: bool
) -> list[tuple[int, int, float]]:
    """Return the first step, last step and minimum accuracy in percent of each collapse: of those
    before grokking if `early`, and otherwise of those after it."""
    collapses = run["summary"]["early_collapses"] if early else run["summary"]["collapses"]
    minima = []
    for collapse in collapses or []:
        last_step = collapse["recovered_step"] or run["log"]["step"][-1]
        accuracy = collapse["min_test_acc"] if split == "test" else collapse["min_train_acc"]
        minima.append((collapse["step"], last_step, 100 * accuracy))
    return minima


def mark_collapses(ax: Axes, run: RunRecord, color: str) -> None:
    """Shade each collapse from its first step to its recovery, and mark its minimum test accuracy.
    The step of that minimum is not recorded, so the marker is not joined to the curve."""
    for early, label, fill_color in (
        (False, "collapse (its minimum)", color),
        (True, "collapse before grokking", "white"),
    ):
        minima = get_collapse_minima(run, "test", early=early)
        if not minima:
            continue
        for first_step, last_step, _ in minima:
            ax.axvspan(first_step, last_step, color=color, alpha=0.3, lw=1, zorder=0)
        steps, _, accuracies = zip(*minima, strict=True)
        ax.plot(steps, accuracies, "v", mfc=fill_color, mec="black", mew=0.6, label=label)


def plot_accuracy(ax: Axes, run: RunRecord, color: str) -> None:
    ax.plot(*get_accuracy_curve(run, "train"), color=GREY, lw=3.2, alpha=0.55, label="train")
    ax.plot(*get_accuracy_curve(run, "test"), color=color, lw=1.3, label="test (unseen pairs)")
    mark_collapses(ax, run, color)
    ax.set(ylim=(-5, 105), ylabel="accuracy (%)")


def mark_events(ax: Axes, run: RunRecord) -> None:
    summary = run["summary"]
    logged_steps = run["log"]["step"]
    for label, step, y in (  # y, in percent, keeps the labels apart
        ("memorized", summary["memorized_step"], 30),
        ("grokked", summary["grok_step"], 3),
        ("frozen", summary["freeze_step"], 3),
        ("diverged", summary["diverged_step"], 3),
    ):
        if step is not None and logged_steps[0] <= step <= logged_steps[-1]:
            ax.axvline(step, ymin=y / 100, color="black", lw=0.7, ls=":")
            text = f"{label} {step:,}"
            ax.annotate(text, (step, y), (3, 0), textcoords="offset points", rotation=90, size=9)


def set_sqrt_step_axis(ax: Axes, run: RunRecord) -> None:
    """Give a long run a square-root axis, since memorization takes only its first hundredth."""
    last_step = run["log"]["step"][-1]
    if run["log"]["step"][0] > 0 or last_step < 1000:
        ax.set_xlabel("step")
        return
    ax.set_xscale("function", functions=(lambda x: np.sqrt(np.maximum(x, 0)), np.square))
    ax.set(xlim=(0, 1.01 * last_step), xlabel="step (square-root scale)")
    ticks = [float(f"{last_step * position**2:.1g}") for position in (0, 0.12, 0.3, 0.5, 0.7)]
    ticks.append(last_step)
    ax.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])


def note_unrecorded_collapses(ax: Axes, run: RunRecord) -> None:
    """Add a legend entry if the file predates `early_collapses`: no marker would imply none."""
    summary = run["summary"]
    grok_step = summary["grok_step"]
    starts_before_grokking = grok_step is None or run["log"]["step"][0] < grok_step
    if summary["early_collapses"] is None and starts_before_grokking:
        ax.plot([], [], " ", label="before grokking: not recorded")


@use_default_style()
def draw_curves(run: RunRecord, title: str, path: Path) -> None:
    """Draw a run's accuracy above its loss."""
    figure, (accuracy_ax, loss_ax) = create_figure(2, 1, (8, 6), sharex=True)
    color = get_run_color(run)
    plot_accuracy(accuracy_ax, run, color)
    mark_events(accuracy_ax, run)
    note_unrecorded_collapses(accuracy_ax, run)
    accuracy_ax.legend(**LEGEND_ABOVE | {"ncols": 4, "fontsize": 9, "columnspacing": 1})
    for column, label, line_color, width, style in (
        ("train_loss", "train", GREY, 1, "-"),
        ("train_loss64", "train, in float64", "black", 1, ":"),
        ("test_loss", "test", color, 1.8, "-"),
    ):
        losses = get_column(run["log"], column)
        losses[losses == 0] = np.nan  # zero has no position on a logarithmic axis
        loss_ax.plot(run["log"]["step"], losses, label=label, color=line_color, lw=width, ls=style)
    loss_ax.set(yscale="log", ylabel="loss")
    set_sqrt_step_axis(loss_ax, run)
    loss_ax.legend(**LEGEND_ABOVE, fontsize=9)
    lines = [f"It {outcomes.describe_outcome(run)}", title]
    figure.suptitle("\n".join(textwrap.fill(line, 80) for line in lines), parse_math=False)
    save_figure(figure, path)


@use_default_style()
def draw_arms(runs: Mapping[str, RunRecord], path: Path) -> None:
    """Draw one panel for each arm, since the curves of stable arms coincide at 100%."""
    figure, axes = create_figure(len(runs), 1, (8, 1.6 + 1.25 * len(runs)), sharex=True)
    legend_handles: dict[str, Artist] = {}
    for ax, (arm, run) in zip(axes, runs.items(), strict=True):
        plot_accuracy(ax, run, get_run_color(run))
        note_unrecorded_collapses(ax, run)
        ax.set_ylabel("")
        title = f"{arm}: {outcomes.describe_outcome(run)}"
        if collapses := run["summary"]["collapses"]:
            first = collapses[0]
            title += f" (first collapse: step {first['step']:,}, to {first['min_test_acc']:.0%})"
        ax.set_title(textwrap.fill(title, 90), loc="left", size=10, parse_math=False)
        handles, labels = ax.get_legend_handles_labels()
        legend_handles |= dict(zip(labels, handles, strict=True))
    figure.legend(
        legend_handles.values(), legend_handles, loc="outside lower center", ncols=4, fontsize=9
    )
    figure.suptitle("Forks of one model, with one change in each: which of them collapse?")
    figure.supylabel("accuracy (%)")
    axes[-1].set_xlabel("step")
    save_figure(figure, path)


# -------------------------------------------------------------------------------------- fourier.png

MAX_POWER_MAPS = 8
FAMILY_LABEL_POSITIONS = {  # beside each family's line, with the map spanning -1 to 1
    "a + b": (0.72, 0.88),
    "a - b": (-0.72, 0.88),
    "a alone": (0.75, 0.12),
    "b alone": (0.22, -0.85),
}


@use_default_style()
def draw_power_maps(maps: Sequence[tuple[str, np.ndarray]], path: Path) -> None:
    """Draw up to eight evenly spaced `maps`. Each is a title, and every mode's share of the
    non-constant power, of shape (p, p)."""
    indices = np.unique(np.linspace(0, len(maps) - 1, MAX_POWER_MAPS).round().astype(int))
    row_count = math.ceil(len(indices) / 4)
    column_count = math.ceil(len(indices) / row_count)
    size = (1.2 + 3.6 * column_count, 0.9 + 3.6 * row_count)
    figure, axes = create_figure(row_count, column_count, size)
    while len(axes) > len(indices):
        axes.pop().remove()
    for ax, index in zip(axes, indices, strict=True):
        title, shares = maps[index]
        limit = len(shares) / 2
        image = ax.imshow(
            np.fft.fftshift(shares).T.clip(1e-6),  # frequency 0 at the center, and k along x
            origin="lower",
            extent=(-limit, limit, -limit, limit),
            cmap="magma_r",
            norm=LogNorm(1e-5, 0.3),
            interpolation="nearest",
        )
        ax.set_title(title, size=9, parse_math=False)
        ax.set(xlabel="k (frequency in a)", ylabel="l (frequency in b)")
        background = dict(facecolor="white", alpha=0.8, lw=0, pad=1)
        for name, (x, y) in FAMILY_LABEL_POSITIONS.items():
            ax.text(x * limit, y * limit, name, size=8, ha="center", va="center", bbox=background)
    figure.colorbar(image, ax=axes, shrink=0.8, label="share of non-constant power")
    figure.suptitle(
        "Which modes is the final state made of?\nThose on the rising diagonal depend on a + b"
    )
    save_figure(figure, path)


# ------------------------------------------------------------------------------------- close_up.png

ZOOM_STEPS = 40  # on each side of the collapse
DIAGNOSTIC_LABELS = {  # a column of the close-up -> the label of its row of panels
    "logit_grad_error": "rounding error in the\nloss's gradient (%)",
    "mean_residual_norm": "norm of the\nmean final state",
    "readout_sharpness": "the readout's\nsharpness",
    "train_acc": "training\naccuracy (%)",
}
SWAP_LABELS = {
    "W0_h0": "old state,\nold readout",
    "W0_h1": "new state,\nold readout",
    "W1_h0": "old state,\nnew readout",
    "W1_h1": "new state,\nnew readout",
    "mean_part": "the readout's change,\ntimes the mean state only",
    "centred_part": "the readout's change,\ntimes all but the mean",
}


def plot_diagnostics(
    axes: Sequence[Axes], columns: Mapping[str, np.ndarray], stability_limit: float
) -> None:
    """Plot the columns of DIAGNOSTIC_LABELS, one on each of `axes`."""
    error_ax, norm_ax, sharpness_ax, accuracy_ax = axes
    steps = columns["step"]
    sharpness = columns["readout_sharpness"]
    error_ax.plot(steps, to_percent(columns["logit_grad_error"]), color=ORANGE)
    norm_ax.plot(steps, columns["mean_residual_norm"], color=GREEN)
    sharpness_ax.plot(steps, sharpness, color=BLUE)
    label = f"Adam's stability limit, {stability_limit:.3g}"
    sharpness_ax.axhline(stability_limit, color="black", ls="--", lw=0.8, label=label)
    y_min = np.nanmin([stability_limit / 1000, sharpness[0] / 2])
    sharpness_ax.set(yscale="log", ylim=(y_min, 30 * stability_limit))  # the peak is off the scale
    accuracy_ax.plot(steps, to_percent(columns["train_acc"]), color=RED)
    accuracy_ax.set(ylim=(-5, 105), xlabel="step")
    for ax in axes:
        ax.set_xlim(steps[0] - 1, steps[-1] + 1)
        ax.ticklabel_format(axis="x", useOffset=False)
        ax.locator_params(axis="x", nbins=4, integer=True)
        ax.tick_params(labelbottom=ax is accuracy_ax)
        ax.spines[["top", "right"]].set_visible(False)


def plot_swaps(ax: Axes, accuracies: Mapping[str, float]) -> None:
    bars = ax.barh(
        [0, 1, 2, 3, 4.5, 5.5],
        to_percent([accuracies[key] for key in SWAP_LABELS]),
        color=[GREY, GREY, RED, RED, ORANGE, GREY],
        tick_label=list(SWAP_LABELS.values()),
    )
    ax.bar_label(bars, fmt="%.0f%%", padding=3)
    ax.set(xlim=(0, 120), xticks=[0, 50, 100], xlabel="accuracy on unseen pairs (%)")
    ax.set_title("Which part failed? The\nmodel before and after\nthe failing step, mixed")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)


@use_default_style()
def draw_close_up(
    close_up: CloseUp, beta1: float, parent_rows: Sequence[LogRow], path: Path
) -> None:
    """Draw an arm's diagnostics at every step. The end of the parent's log, `parent_rows`, comes
    first, because the rounding error rises before the fork."""
    if not close_up["steps"]:
        raise UsageError("the arm took no step")
    first_step = get_column(close_up["steps"], "step")[0]
    rows = [row for row in parent_rows if 0.6 * close_up["fork_step"] <= row["step"] < first_step]
    columns = {}
    for name in ("step", *DIAGNOSTIC_LABELS):
        parent_values = np.array([row.get(name) for row in rows], dtype=float)
        columns[name] = np.append(parent_values, get_column(close_up["steps"], name))

    views = {"The parent's log, and then the replay": columns}
    collapse_step = close_up["collapse_step"]
    if collapse_step is not None:
        mask = abs(columns["step"] - collapse_step) <= ZOOM_STEPS
        zoomed_columns = {name: values[mask] for name, values in columns.items()}
        views[f"Around the collapse at {collapse_step:,}"] = zoomed_columns
    width_ratios = [1.3] * len(views)
    if close_up["swap"]:
        width_ratios.append(0.9)

    figure = Figure(figsize=(2.5 + 3.8 * len(width_ratios), 7.5), dpi=120, layout="constrained")
    grid = figure.add_gridspec(4, len(width_ratios), width_ratios=width_ratios)
    for view_index, (title, view_columns) in enumerate(views.items()):
        axes = [figure.add_subplot(grid[row_index, view_index]) for row_index in range(4)]
        plot_diagnostics(axes, view_columns, diagnostics.adam_edge(beta1))
        axes[0].set_title(title)
        for ax, label in zip(axes, DIAGNOSTIC_LABELS.values(), strict=True):
            if view_index == 0:
                ax.set_ylabel(label)
            if collapse_step is not None:
                ax.axvline(collapse_step, color=GREY, lw=0.6)
        if view_index == 0:
            axes[2].legend(frameon=False, loc="upper left", fontsize=9)
    if close_up["swap"]:
        plot_swaps(figure.add_subplot(grid[:, -1]), close_up["swap"])
    if collapse_step is None:
        figure.suptitle(
            f"Diagnostics of an arm with no collapse by step {columns['step'][-1]:,.0f}"
        )
    else:
        figure.suptitle(
            "Does rounding error enlarge the mean state,"
            " and so take the readout to its stability limit?"
        )
    save_figure(figure, path)
