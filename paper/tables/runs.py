"""Tables of training runs: their settings, their events and their speed."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, cast

import train
from grok_collapse import metrics
from grok_collapse.outcomes import is_unsolved_at_end
from grok_collapse.schemas import RunRecord

from .. import published
from ..formatting import Row, Table, build_row, format_integer, format_percent
from ..plan import FULL_HORIZON, STEP_SCALE
from ..results import ADAMW, MUON, Outcome, Results, compute_outcome, require_value

type Event = Literal["freeze_step", "diverged_step"]  # an optional last column of a run table

EVENT_HEADERS = {"freeze_step": "Frozen at", "diverged_step": "Not finite at"}


def format_event(step: int | None, horizon: int) -> str:
    """Format the step of an event, marking one that occurs after `horizon`."""
    if step is not None and step > horizon:
        return f"none until {step:,}"
    return format_integer(step)


def format_published_cells(run: published.Run, horizon: int) -> list[str]:
    """Return the grok step, and the first, count and minimum of the evaluations below 95%."""
    grok = format_event(run.grok_step, horizon)
    if run.grok_step is None or run.grok_step > horizon:
        return [grok, "-", "-", "-"]
    if horizon in run.by_horizon:
        count, minimum = run.by_horizon[horizon]
        first = format_event(run.first_unsolved_step, horizon)
        return [grok, first, format_integer(count), f"{minimum:.2f}"]
    if run.first_unsolved_step is None or run.first_unsolved_step > horizon:
        return [grok, "none", "0", "not given"]
    return [grok, format_integer(run.first_unsolved_step), "not given", "not given"]


def format_collapses(run: RunRecord, outcome: Outcome) -> str:
    if outcome.has_collapsed:
        return f"{len(outcome.collapse_steps)}, from {outcome.collapse_steps[0]:,}"
    if outcome.has_diverged:
        return "0; diverged"
    return "0; below 95% at the end" if is_unsolved_at_end(run) else "0"


def format_measured_cells(run: RunRecord, horizon: int) -> list[str]:
    outcome = compute_outcome(run, horizon)
    cells = [format_integer(outcome.horizon), format_event(run["summary"]["grok_step"], horizon)]
    if not outcome.has_grokked:  # a count of 0 would read as stable
        return [*cells, "-", "-", "-", "-"]
    first_unsolved_step = min(compute_outcome(run).unsolved_steps, default=None)
    return [
        *cells,
        format_event(first_unsolved_step, horizon),
        format_integer(len(outcome.unsolved_steps)),
        format_percent(outcome.min_test_acc),
        format_collapses(run, outcome),
    ]


def build_run_row(results: Results, label: str, event: Event | None = None) -> Row:
    """Compare a run with the authors' at the longest horizon that both have."""
    published_run = published.RUNS.get(label)
    published_horizons = published_run.by_horizon if published_run else {}
    reached = max(published_horizons, default=FULL_HORIZON)
    if results.has_file(label):
        reached = results.get_outcome(label).horizon * STEP_SCALE[results.size]
    horizon = max((step for step in published_horizons if step <= reached), default=reached)

    def compute_cells() -> list[str]:
        run = results.get_run(label)
        cells = format_measured_cells(run, results.scale_steps(horizon))
        if event:
            cells.append(format_integer(run["summary"][event]))
        return cells

    published_cells: list[str | None] = [None] * (7 if event else 6)
    if published_run:
        published_cells = [f"{horizon:,}", *format_published_cells(published_run, horizon), None]
        if event:
            published_cells.append(format_event(getattr(published_run, event), horizon))
    name = f"{label.split('/')[1]}: `{results.names[label]}`"
    return build_row(name, compute_cells, published_cells)


def build_run_table(
    results: Results, patterns: Sequence[str], note: str = "", event: Event | None = None
) -> list[Table]:
    header = ["Run", "Horizon", "Groks at", "First below 95%", "Evaluations below 95%"]
    header += ["Lowest", "Collapses"]
    if event:
        header.append(EVENT_HEADERS[event])
    rows = [build_run_row(results, label, event) for label in results.find_labels(*patterns)]
    return [Table(header, rows, f"{note} Each row is one seed.".strip())]


def build_parameter_groups(results: Results) -> list[Table]:
    model = train.Model(train.configure(preset=results.size))
    rows = [
        Row(group, [format_integer(len(metrics.flatten_weights(model, group)))], [count])
        for group, count in published.PARAMETER_COUNTS.items()
    ]
    note = "Counted from the depth-1 model. Muon updates the hidden group, and AdamW the other two."
    return [Table(["Group", "Parameters"], rows, note)]


def build_configurations(results: Results) -> list[Table]:
    def compute_cells(label: str) -> list[str]:
        config = cast(dict[str, float], results.get_run(label)["config"])
        prefixes = ("", "embed_", "readout_")
        return [f"{config[prefix + 'lr']:g}, {config[prefix + 'wd']:g}" for prefix in prefixes]

    rows = [
        build_row(name, partial(compute_cells, label), cells)
        for label, (name, *cells) in published.CONFIGURATIONS.items()
    ]
    note = (
        "Learning rate, weight decay. Stable Muon is M3 with the embeddings and the readout frozen."
    )
    return [Table(["Configuration", "Hidden", "Embeddings", "Readout"], rows, note)]


def build_definitions(results: Results) -> list[Table]:
    definitions = {
        "Memorized": ["first of five consecutive evaluations at 99.9% training accuracy", "six"],
        "Grokked": ["first of five consecutive evaluations at 95% test accuracy", "six"],
        "Plateau": ["the grok step minus the memorized step", "the same"],
        "Strictly stable": ["no evaluation below 95% from the grok step on", "the same"],
        "Collapse": ["both accuracies below 90% at any step after grokking", "training accuracy"],
    }
    rows = [Row(term, cells) for term, cells in definitions.items()]
    return [Table(["Term", "Ours", "The paper's table"], rows, "The authors' code also uses five.")]


TIMED_RUNS = (MUON, ADAMW, "depth2/muon", "depth2/adamw", "depth4/muon", "depth4/adamw")


def build_timing(results: Results) -> list[Table]:
    def compute_cells(label: str) -> list[str]:
        run = results.get_run(label)
        outcome = compute_outcome(run)
        ms_per_step = require_value(run["summary"]["ms_per_step"])
        seconds = round((outcome.grok_step or outcome.horizon) * ms_per_step / 1000)
        device = run["env"].get("device", "cpu")
        hardware = run["env"]["cpu_capability"] if device == "cpu" else device
        return [
            f"{outcome.horizon:,}; {hardware}",
            f"{ms_per_step:.1f}",
            f"{seconds:,}" if outcome.has_grokked else f"over {seconds:,}",
        ]

    rows = []
    for label in TIMED_RUNS:
        published_cells = published.TIMING.get(label, (None, None))
        rows.append(build_row(label, partial(compute_cells, label), [None, *published_cells]))
    note = (
        "Seed 0. On a CPU, ours is one thread on a loaded machine, and the authors' is Apple MPS:"
        " compare ratios, and only between runs on the same hardware."
    )
    return [Table(["Run", "Horizon; hardware", "ms per step", "Seconds to grok"], rows, note)]
