"""The paper's figures. At paper size, stars mark the published values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from grok_collapse import plots
from grok_collapse.plots import (
    BLUE,
    GREEN,
    GREY,
    LEGEND_ABOVE,
    OPTIMIZER_COLORS,
    OPTIMIZER_LABELS,
    ORANGE,
    PINK,
    SKY,
    create_figure,
    to_percent,
)
from grok_collapse.schemas import CloseUp, FourierEntry, get_column

from . import pairs, published
from .formatting import build_text
from .plan import SEEDS
from .results import (
    ADAMW,
    CONTROL_NAMES,
    DEPTH_4,
    M0,
    MUON,
    EventNotObservedError,
    MissingResultError,
    Results,
    require_value,
)

type Style = dict[str, Any]  # keyword arguments of Axes.plot

MUON_COLOR = OPTIMIZER_COLORS["muon"]
PUBLISHED_STYLE: Style = dict(marker="*", ls="", ms=11, mfc="white", zorder=5)


@contextmanager
def annotate_missing(*axes: Axes) -> Iterator[None]:
    """If the block needs a missing result, write the reason on `axes` and continue."""
    try:
        yield
    except MissingResultError as error:
        for ax in axes:
            note = error.get_reason()
            if ax.has_data():
                note = f"the rest: {note}"
            else:
                ax.tick_params(left=False, bottom=False, labelleft=False, labelbottom=False)
            ax.text(0.5, 0.5, note, ha="center", va="center", color=GREY, transform=ax.transAxes)


def set_title(figure: Figure, results: Results, title: str) -> None:
    figure.suptitle(f"{title} (small preset)" if results.size == "small" else title)


def describe_close_up_run(results: Results) -> str:
    descriptions = {M0: "the run with a slower Muon (M0)", MUON: "the default run"}
    return build_text(lambda: descriptions[results.get_close_up_label()])


def draw_headline(results: Results) -> Figure:
    figure, axes = create_figure(2, 1, (9, 5.6), sharex=True)
    titles = {
        "muon": "Muon",
        "stable-muon": "Stable Muon: the same run, with embeddings and readout frozen",
    }
    for ax, (opt, title) in zip(axes, titles.items(), strict=True):
        ax.set_title(title, loc="left")
        with annotate_missing(ax):
            run = results.get_run(f"seeds/{opt} 0")
            plots.plot_accuracy(ax, run, OPTIMIZER_COLORS[opt])
            plots.mark_events(ax, run)
            plots.set_sqrt_step_axis(ax, run)
    axes[0].set_xlabel("")
    if axes[0].lines:
        axes[0].legend(**LEGEND_ABOVE, borderaxespad=0)
    set_title(figure, results, "Does the model stay grokked? Modular addition, seed 0")
    return figure


# ---------------------------------------------------------------------------------------- close-ups


def plot_spectra(
    axes: list[Axes], close_up: CloseUp, styles: dict[str, Style], scale: float, is_paper: bool
) -> None:
    """Plot the columns in `styles` around the collapse on axes[0], and after it on axes[1]."""
    collapse_ax, recovery_ax = axes
    collapse_step = require_value(close_up["collapse_step"])
    offsets = get_column(close_up["spectra"], "step") - collapse_step
    sample_offset = -collapse_step % 10  # the paper measures every ten steps
    for column, style in styles.items():
        values = scale * get_column(close_up["spectra"], column)
        collapse_ax.plot(offsets[offsets <= 40], values[offsets <= 40], marker=".", **style)
        recovery_ax.plot(offsets[offsets >= 0], values[offsets >= 0], **style)
        if is_paper and column in published.COLLAPSE_SAMPLES:
            x = [sample_offset - 10, sample_offset]
            y = published.COLLAPSE_SAMPLES[column]
            collapse_ax.plot(x, y, color=style["color"], **PUBLISHED_STYLE)


def draw_figure_1(results: Results) -> Figure:
    figure, axes = create_figure(3, 2, (10, 8), sharex="col", sharey="row")
    is_paper = results.size == "paper"
    with annotate_missing(*axes):
        close_up = results.get_close_up(results.get_close_up_label())
        if not close_up["spectra"]:
            raise MissingResultError
        control_label = f"the same, {CONTROL_NAMES[close_up['control']]}"
        accuracies: dict[str, Style] = {
            "test_acc": dict(label="the model", color=MUON_COLOR, lw=2.5),
            "alone_held_out": dict(label="its addition family alone", color="black"),
            "leak_free": dict(label=control_label, color=GREY, ls=":", lw=2.5),
            "new_state_old_readout": dict(label="new state, old readout", color=SKY, ls="--"),
            "old_state_new_readout": dict(label="old state, new readout", color=ORANGE, ls="-."),
        }
        progress_measures: dict[str, Style] = {
            "jaccard": dict(label="overlap of the top five frequencies", color=GREEN, ls=":"),
            "power_cosine": dict(label="cosine similarity of the spectra", color=PINK, lw=2.5),
            "family_share": dict(label="the addition family's share", color=BLUE, ls=(0, (6, 1))),
        }
        margin_label = "correct logit minus\nthe largest wrong one"
        margin: dict[str, Style] = {"family_margin": dict(label=margin_label, color="black")}
        plot_spectra(axes[0:2], close_up, accuracies, 100, is_paper)
        plot_spectra(axes[2:4], close_up, progress_measures, 100, is_paper)
        plot_spectra(axes[4:6], close_up, margin, 1, is_paper)
        for ax in axes[4:]:
            ax.axhline(0, color=GREY, lw=0.5)
            ax.set_xlabel(f"steps since the collapse at {close_up['collapse_step']:,}")
        if is_paper:
            label = "published, in each\nline's color"
            axes[-1].plot([], [], color="black", label=label, **PUBLISHED_STYLE)
        for ax in axes[1::2]:
            ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes[0].set(title="The collapse", ylabel="held-out accuracy (%)")
    axes[1].set(title="The recovery")
    axes[2].set(ylabel="progress measures (%)")
    axes[4].set(ylabel="the addition family's margin")
    run = describe_close_up_run(results)
    set_title(figure, results, f"Figure 1. Does the spectrum show the collapse? In {run}")
    return figure


def draw_figure_2(results: Results) -> Figure:
    figure, axes = create_figure(1, 3, (11, 4.4))
    gradient_ax, step_ax, update_ax = axes
    is_paper = results.size == "paper"
    with annotate_missing(*axes):
        close_up = results.get_close_up(results.get_close_up_label())
        first_step, last_step = require_value(close_up["window"])
        steps = get_column(close_up["steps"], "step")
        in_window = (first_step <= steps) & (steps <= last_step)
        offsets = steps[in_window] - close_up["fork_step"]

        def plot_column(ax: Axes, column: str, label: str, color: str, line: str = "-") -> None:
            values = get_column(close_up["steps"], column)[in_window]
            ax.plot(offsets, values, line, color=color, label=label)
            if is_paper and ax is update_ax:
                ax.plot(offsets[0], published.FIRST_UPDATE[column], color=color, **PUBLISHED_STYLE)

        plot_column(gradient_ax, "non_hidden_grad_norm", "non-hidden gradient", SKY, "--")
        plot_column(gradient_ax, "hidden_grad_norm", "hidden gradient", MUON_COLOR)
        plot_column(gradient_ax, "train_loss", "training loss", "black", ":")
        lines = {"hidden": (MUON_COLOR, "-"), "embed": (SKY, "--"), "readout": (ORANGE, "-.")}
        for group, (color, line) in lines.items():
            label = group
            if fit := close_up["elasticities"][group]:
                label += f" ∝ gradient$^{{{fit['slope']:+.2f}}}$"
                if is_paper:
                    label += f" (published {published.ELASTICITIES[group][0]})"
            plot_column(step_ax, f"{group}_driven", label, color, line)
        plot_column(update_ax, "hidden_driven", "gradient-driven step", MUON_COLOR)
        plot_column(update_ax, "hidden_decay", "weight decay", "black", "--")
        plot_column(update_ax, "hidden_net", "net step", GREY, "-.")
        if is_paper:
            update_ax.plot([], [], color="black", label="published", **PUBLISHED_STYLE)
        gradient_ax.set(yscale="log", ylabel="loss, or gradient norm")
        step_ax.set(yscale="log", ylabel="gradient-driven step (norm)")
        update_ax.set(ylim=0, ylabel="the hidden update (norm)")
        for ax in axes:
            ax.set_xlabel(f"steps since the fork at {close_up['fork_step']:,}")
            ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    title = "Figure 2. Does each step follow its gradient? Before a collapse of"
    set_title(figure, results, f"{title} {describe_close_up_run(results)}")
    return figure


# -------------------------------------------------------------------------------------------- seeds


def draw_figure_3(results: Results) -> Figure:
    figure, axes = create_figure(len(SEEDS), 1, (9, 7.5), sharex=True)
    for ax, seed in zip(axes, SEEDS, strict=True):
        ax.set(ylabel=f"seed {seed}", ylim=(-6, 106))
        ax.tick_params(labelbottom=True)
        with annotate_missing(ax):
            runs = results.get_runs(f"seeds/*muon {seed}")
            for opt, line in (("muon", "-"), ("stable-muon", "--")):
                color = OPTIMIZER_COLORS[opt]
                if run := runs.get(f"seeds/{opt} {seed}"):
                    curve = plots.get_accuracy_curve(run, "test")
                    ax.plot(*curve, line, color=color, label=OPTIMIZER_LABELS[opt])
                    plots.mark_collapses(ax, run, color)
                else:
                    note = f"{OPTIMIZER_LABELS[opt]}: not run"
                    ax.text(0.99, 0.06, note, ha="right", color=GREY, transform=ax.transAxes)
            if results.size == "paper":
                events = published.RUNS[f"seeds/muon {seed}"]
                for step, marker, label in (
                    (events.grok_step, "k^", "published: Muon groks"),
                    (events.first_unsolved_step, "ks", "published: its first evaluation below 95%"),
                ):
                    ax.plot(require_value(step), 3, marker, mfc="none", label=label)
    figure.supylabel("test accuracy (%)")
    axes[-1].set_xlabel("step")
    if axes[0].lines:
        axes[0].legend(**LEGEND_ABOVE | {"ncols": 2})
    set_title(figure, results, "Figure 3. Which seeds collapse, with and without the freeze?")
    return figure


# ------------------------------------------------------------------------------------ Fourier modes

MODE_RUNS = {  # the panels of Figure 4: label -> optimizer and operation
    ADAMW: ("adamw", "a + b"),
    MUON: ("muon", "a + b"),
    "no-ns/0.3, 0.01": ("muon-no-ns", "a + b"),
    "subtraction/adamw": ("adamw", "a - b"),
    "subtraction/muon": ("muon", "a - b"),
}


def plot_strongest_modes(ax: Axes, entry: FourierEntry, color: str) -> None:
    p = entry["config"]["p"]
    strongest = np.array(entry["top_20"])  # (20, 3): k, l and share
    modes = np.concatenate([strongest[:, :2], -strongest[:, :2]])  # (40, 2), with the conjugates
    k, l = ((modes + p // 2) % p - p // 2).T  # centered on 0
    for slope in (1, -1):
        ax.axline((0, 0), slope=slope, color=GREY, lw=0.5, zorder=0)
    ax.scatter(k, l, 4 + 500 * np.tile(strongest[:, 2], 2), "none", edgecolors=color)
    ax.set(xlim=(-0.6 * p, 0.6 * p), ylim=(-0.6 * p, 0.6 * p))


def draw_figure_4(results: Results) -> Figure:
    figure, (*axes, legend_ax) = create_figure(2, 3, (10, 7))
    for ax, (label, (opt, operation)) in zip(axes, MODE_RUNS.items(), strict=True):
        title = f"{OPTIMIZER_LABELS[opt]}, {operation}"
        with annotate_missing(ax):
            entry = results.get_solved_entries(label)[-1]
            plot_strongest_modes(ax, entry, OPTIMIZER_COLORS[opt])
            title += f"\nstep {entry['step']:,}; strongest {entry['top_20'][0][2]:.1%}"
            if results.size == "paper" and label in published.STRONGEST_PAIR_SHARES:
                title += f"\n(published: {published.STRONGEST_PAIR_SHARES[label]}%)"
        ax.set(title=title, xlabel="k (frequency in a)", ylabel="l (frequency in b)")
    legend_ax.axis("off")
    for share in (0.01, 0.1, 0.4):
        legend_ax.scatter([], [], 4 + 500 * share, "none", edgecolors="black", label=f"{share:.0%}")
    legend_title = (
        "Modes of a + b lie on /, of a - b on \\,\nand of a or b alone on the axes.\n"
        "The task needs a diagonal, however\nweak its individual modes are.\n\n"
        "A pair's share of the power:"
    )
    legend_ax.legend(title=legend_title, loc="center", frameon=False, labelspacing=1.2)
    title = "Figure 4. The 20 strongest pairs of modes, at the last solved checkpoint"
    set_title(figure, results, title)
    return figure


def plot_by_optimizer(ax: Axes, entries: list[FourierEntry], points: list[list[float]]) -> None:
    """Plot an accuracy against the model's: one of `points` for each of `entries`."""
    if not entries:
        raise MissingResultError
    ax.axline((0, 0), slope=1, color=GREY, lw=0.5)
    opts = np.array([entry["config"]["opt"] for entry in entries])
    for (opt, color), marker in zip(OPTIMIZER_COLORS.items(), "os^D", strict=True):
        if opt in opts:
            x, y = 100 * np.array(points)[opts == opt].T
            size = 11 if opt == "stable-muon" else 5  # the others would cover it
            ax.plot(x, y, marker, color=color, mfc="none", ms=size, label=OPTIMIZER_LABELS[opt])


def plot_rescaling(ax: Axes, results: Results) -> None:
    entries = results.get_trajectory(DEPTH_4)
    maskings = [entry["masking"] for entry in entries if entry["label"] == "masked"]
    if not maskings:
        raise EventNotObservedError("no masked checkpoint")
    accuracies = to_percent([masking["alpha_accuracy"] for masking in maskings])  # (N, factors)
    ax.plot(maskings[0]["alpha"], accuracies.T, color=MUON_COLOR, lw=0.7, alpha=0.6)
    ax.plot([], [], color=MUON_COLOR, lw=0.7, label=f"our {len(maskings)} masked, depth 4")
    if results.size == "paper":
        label = "published, depth 4"
        ax.plot(published.RESCUE_FACTOR, 95, color="black", label=label, **PUBLISHED_STYLE)
    ax.axhline(95, color=GREY, lw=0.5)
    ax.axvline(1, color=GREY, lw=0.5)
    ax.legend(loc="lower right", frameon=False)


def draw_figure_5(results: Results) -> Figure:
    figure, axes = create_figure(2, 2, (9, 8.5), sharey=True)
    alone_ax, rescaling_ax, *control_axes = axes
    entries = results.list_entries()
    for ax in (alone_ax, *control_axes):
        ax.set(xlim=(-4, 104), ylim=(-4, 104))

    alone_ax.set_title("The task family alone\n(a lookup table passes too)")
    alone_ax.set(xlabel="the model's accuracy (%)", ylabel="accuracy (%)")
    with annotate_missing(alone_ax):
        points = [[entry["accuracy"], entry["alone"]] for entry in entries]
        plot_by_optimizer(alone_ax, entries, points)
        if results.size == "paper":
            cells = [control.split(" / ") for _, control, _ in published.PAIR_CHECKPOINTS.values()]
            _, _, alone, model = np.array(cells, dtype=float).T
            label = "published, depth 4"
            alone_ax.plot(model, alone, color="black", label=label, **PUBLISHED_STYLE)
        alone_ax.legend(loc="lower right", frameon=False)

    rescaling_ax.set_title("Scaling the family up\nwhere the remainder masks it")
    rescaling_ax.set_xlabel("factor on the family")
    with annotate_missing(rescaling_ax):
        plot_rescaling(rescaling_ax, results)

    # A checkpoint has one control or the other, so each control has its own panel.
    exclusions = ("without the training pairs", "without the training pairs and their mirrors")
    for ax, control, exclusion in zip(control_axes, CONTROL_NAMES, exclusions, strict=True):
        selected = [entry for entry in entries if entry["control"] == control]
        name = CONTROL_NAMES[control].capitalize()
        ax.set_title(f"{name}, at {len(selected)} checkpoints\n({exclusion})")
        ax.set_xlabel("the model's held-out accuracy (%)")
        with annotate_missing(ax):
            points = [[entry["test_acc"], entry["leak_free"]] for entry in selected]
            plot_by_optimizer(ax, selected, points)
    control_axes[0].set_ylabel("the task family's held-out accuracy (%)")
    title = f"Figure 5. Does the task family outscore the model? {len(entries)} checkpoints"
    set_title(figure, results, title)
    return figure


# -------------------------------------------------------------------------------------------- depth

STAGE_NAMES = {
    "attn_write": "attention's output",
    "post_attn": "after attention",
    "mlp_act": "neurons",
    "mlp_write": "MLP's output",
    "post_block": "after the MLP",
}


def describe_stage(stage: str) -> str:
    """Convert "block0.mlp_act" to "block 0: neurons"."""
    block, _, part = stage.rpartition(".")
    return f"block {block.removeprefix('block')}: {STAGE_NAMES[part]}" if block else stage


def plot_stage_edits(ax: Axes, results: Results) -> None:
    """Plot the first solved checkpoint of the deepest run that has one."""
    entries = results.get_solved_entries("depth?/muon", required_key="stages")
    entry = max(entries, key=lambda entry: entry["config"]["depth"])
    styles: dict[str, Style] = {
        "relocate": dict(label="frequencies relocated", color=MUON_COLOR, marker="o", lw=4, ms=9),
        "scramble_pairs": dict(label="phases scrambled", color="black", marker="s", ls="--", ms=4),
        "zeroed": dict(label="set to zero", color=SKY, marker="^", ls=":"),
    }
    names = [describe_stage(stage) for stage in entry["stages"]]
    for edit, style in styles.items():
        ax.plot(names, to_percent([scores[edit] for scores in entry["stages"].values()]), **style)
    ax.tick_params(axis="x", rotation=90)
    title = f"Depth-{entry['config']['depth']} Muon, step {entry['step']:,}"
    ax.set_title(title, loc="left", pad=24)  # above the legend
    ax.legend(**LEGEND_ABOVE | {"fontsize": 9})


def plot_direct_readout(ax: Axes, results: Results) -> None:
    """Plot the first solved checkpoint of each run."""
    entries: dict[tuple[str, int], FourierEntry] = {}
    for entry in results.get_solved_entries("depth?/*", required_key="direct_readout"):
        entries.setdefault((entry["config"]["opt"], entry["config"]["depth"]), entry)
    for (opt, depth), entry in entries.items():
        if opt != "stable-muon":  # that checkpoint precedes its freeze, so it equals Muon's
            scores = to_percent([block["accuracy"] for block in entry["direct_readout"]])
            label = f"{OPTIMIZER_LABELS[opt]}, depth {depth}"
            line = "o-" if depth == 4 else "s--"
            ax.plot(range(1, depth + 1), scores, line, color=OPTIMIZER_COLORS[opt], label=label)
    max_depth = max(depth for _, depth in entries)
    if results.size == "paper":  # the ends of Muon's ranges that least support the claim
        earlier_range, last_range = published.DIRECT_READOUT[f"depth{max_depth}/muon"]
        y = [float(earlier_range.split("-")[1]), float(last_range.split("-")[0])]
        label = "published, at worst"
        ax.plot([max_depth - 1, max_depth], y, color=MUON_COLOR, label=label, **PUBLISHED_STYLE)
    ax.set_xticks(range(1, max_depth + 1))
    ax.legend(**LEGEND_ABOVE | {"ncols": 2, "fontsize": 9})


def draw_depth(results: Results) -> Figure:
    figure, (stage_ax, readout_ax) = create_figure(1, 2, (11, 5), width_ratios=[2, 1], sharey=True)
    stage_ax.set(ylabel="accuracy (%)", xlabel="the edited stage")
    readout_ax.set(xlabel="blocks run before the readout")
    with annotate_missing(stage_ax):
        plot_stage_edits(stage_ax, results)
    with annotate_missing(readout_ax):
        plot_direct_readout(readout_ax, results)
    title = "Depth: where the Fourier code matters, and where the answer becomes readable"
    set_title(figure, results, title)
    return figure


def draw_frozen_forks(results: Results) -> Figure:
    figure, axes = create_figure(3, 1, (10, 7.5), sharex=True, sharey=True)

    def plot_run(ax: Axes, name: str, color: str, label: str, suffix: str = "") -> None:
        curve = plots.get_accuracy_curve(results.get_run(label, suffix), "test")
        ax.plot(*curve, color=color, lw=0.7, label=name)

    with annotate_missing(axes[0]):
        plot_run(axes[0], "Muon", MUON_COLOR, DEPTH_4)
        plot_run(axes[0], "AdamW", OPTIMIZER_COLORS["adamw"], "depth4/adamw")
    for ax, pair in zip(axes[1:], pairs.DEPTH_4_PAIRS, strict=True):
        with annotate_missing(ax):
            plot_run(ax, "the same Muon run", "0.8", pair.control_label)
            name = f"its fork, frozen from step {pairs.get_fork_step(results, pair):,}"
            color = OPTIMIZER_COLORS["stable-muon"]
            plot_run(ax, name, color, pair.frozen_label, pair.frozen_suffix)
    for ax in axes:
        if ax.lines:
            ax.legend(**LEGEND_ABOVE)
        ax.axhline(95, color="black", lw=0.5, ls=":")
    figure.supylabel("test accuracy (%)")
    axes[-1].set(xlabel="step", ylim=(-4, 104))
    title = "Depth 4: does the freeze stabilize the run? The dotted line is 95%"
    set_title(figure, results, title)
    return figure
