"""The tables of our own studies."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from statistics import median

import train
from grok_collapse import stats
from grok_collapse.config import format_assignments
from grok_collapse.diagnostics import adam_edge
from grok_collapse.outcomes import SOLVED_ACCURACY, get_first_collapse_step
from grok_collapse.schemas import RunRecord, TrialRecord

from ..formatting import (
    Row,
    Table,
    build_row,
    build_text,
    describe_sample,
    format_integer,
    format_median_range,
    format_number,
)
from ..plan import BETA2
from ..results import MissingResultError, Results, index_by_step
from . import collapse_timing, stability_edge, trials
from .collapse_timing import Alarm, AlarmResult, evaluate_alarm
from .stability_edge import get_edge, get_first_levels, has_immediate_collapse
from .trials import CONTROL, find_records

GROUP_NAMES = {"hidden": "hidden", "embed": "embeddings", "readout": "readout"}
MODEL_NAMES = {"depth1": "Depth 1", "rms": "RMS normalization", "depth2": "Depth 2"}
ALARM_HEADER = [*(result.value for result in AlarmResult), "Lead time in steps"]


def filter_grokked[T: (RunRecord, TrialRecord)](runs: Iterable[T]) -> list[T]:
    return [run for run in runs if run["summary"]["grok_step"] is not None]


def has_failed(record: TrialRecord) -> bool:
    """Return whether the trial collapsed or diverged."""
    return bool(record["levels"] or record["summary"]["diverged_step"])


def format_first_collapses(records: Iterable[TrialRecord]) -> str:
    steps = map(get_first_collapse_step, filter_grokked(records))
    return "; ".join(map(format_integer, steps)) or "-"


# ---------------------------------------------------------------------------------- collapse timing


def build_timing_table(results: Results) -> list[Table]:
    def compute_cells(beta2: float) -> list[str]:
        pattern = f"clock/{beta2}, *"
        runs = list(results.get_runs(pattern).values())
        steps = [get_first_collapse_step(run) for run in runs]
        testable = [run for run in runs if collapse_timing.can_test_range(run)]
        in_range_count = sum(map(collapse_timing.is_collapse_in_range, testable))
        return [
            describe_sample(results, pattern),
            "; ".join(format_integer(run["summary"]["grok_step"]) for run in runs),
            "; ".join(map(format_integer, steps)),
            "; ".join(f"{step * (1 - beta2):.2f}" if step else "-" for step in steps),
            stats.format_proportion(in_range_count, len(testable)),
        ]

    rows = [
        build_row(str(beta2), partial(compute_cells, beta2), [None] * 5)
        for beta2 in BETA2[results.size]
    ]
    header = ["beta2", "Seeds; horizon", "Groks at", "First collapse", "In time constants"]
    low, high = collapse_timing.FITTED_RANGE
    note = (
        f"Not in the paper. A time constant is 1 / (1 - beta2) steps. The range, {low} to {high} of"
        " them, was fitted to prototypes of most of these settings."
    )
    return [Table([*header, "In the range"], rows, note)]


def format_alarms(alarms: Sequence[Alarm]) -> list[str]:
    """Return the cells under ALARM_HEADER."""
    counts = Counter(alarm.result for alarm in alarms)
    lead_times = [alarm.lead_time for alarm in alarms if alarm.lead_time]
    cells = [str(counts[result]) for result in AlarmResult]
    return [*cells, format_median_range(lead_times, ",.0f")]


ALARM_RUNS = (
    *("clock/*", "muon-sweep/*", "seeds/stable-muon *", "seeds/adamw *"),
    *("rms/*", "rms-seeds/*", "depth2/*", "readout/frozen alone"),
)


def build_error_alarm_table(results: Results) -> list[Table]:
    def compute_cells(pattern: str) -> list[str]:
        runs = filter_grokked(results.get_runs(pattern).values())
        threshold = collapse_timing.compute_error_threshold(results.small)
        alarms = [collapse_timing.evaluate_error_alarm(run, threshold) for run in runs]
        return [describe_sample(results, pattern), *format_alarms(alarms)]

    rows = [
        build_row(f"`{pattern}`", partial(compute_cells, pattern), [None] * 7)
        for pattern in ALARM_RUNS
    ]
    threshold = build_text(lambda: f"{collapse_timing.compute_error_threshold(results.small):.1%}")
    note = (
        f"An alarm triggers when the logit gradient's error reaches a threshold ({threshold}), set"
        " on the small `clock` runs alone. It is false if no collapse follows within"
        f" {collapse_timing.ALARM_TIMEOUT} time constants. Only runs that grokked are counted, and"
        " rows can share one. The lead time is median [range]."
    )
    return [Table(["Runs", "Seeds; horizon", *ALARM_HEADER], rows, note)]


def evaluate_alarms(
    paper: Results, column: str, get_threshold: Callable[[RunRecord | TrialRecord], float]
) -> list[Alarm]:
    """Score an alarm on the log's `column`, on every run that grokked and logs the sharpness."""
    alarms = []
    for results in (paper, paper.small):
        for record in filter_grokked(find_records(results)):
            maxima = record["highs"][column]
            last_step = record["last_step"]
            alarms.append(evaluate_alarm(record, maxima, get_threshold(record), last_step))
        for run in filter_grokked(results.list_runs()):
            if any(run["log"]["readout_sharpness"]):
                maxima = collapse_timing.compute_running_maxima(run, column)
                last_step = run["log"]["step"][-1]
                alarms.append(evaluate_alarm(run, maxima, get_threshold(run), last_step))
    return alarms


def evaluate_sharpness_alarms(paper: Results) -> list[Alarm]:
    def get_threshold(run: RunRecord | TrialRecord) -> float:
        return stability_edge.ALARM_FRACTION * adam_edge(run["config"]["beta1"])

    return evaluate_alarms(paper, "readout_sharpness", get_threshold)


def build_alarm_comparison(paper: Results) -> Table:
    sharpness_name = f"Sharpness at {stability_edge.ALARM_FRACTION:.0%} of the edge"
    alarms_by_name = {sharpness_name: evaluate_sharpness_alarms(paper)}
    with suppress(MissingResultError):
        threshold = collapse_timing.compute_error_threshold(paper.small)
        alarms = evaluate_alarms(paper, "logit_grad_error", lambda run: threshold)
        alarms_by_name["The gradient's rounding error"] = alarms
    rows = [
        Row(name, [str(len(alarms)), *format_alarms(alarms)])
        for name, alarms in alarms_by_name.items()
    ]
    note = (
        "Both alarms are scored on every run that grokked and logs the sharpness, at either size,"
        " up to its first collapse. Each arm of a fork counts as a run, so the runs are not"
        " independent. An alarm is false if no collapse follows within"
        f" {collapse_timing.ALARM_TIMEOUT} time constants of 1 / (1 - beta2) steps. The rounding"
        " error's threshold is [that of tables.md](tables.md#an-early-warning)."
    )
    return Table(["Alarm", "Runs", *ALARM_HEADER], rows, note)


# ---------------------------------------------------------------------------- the edge of stability


def format_level_cells(records: Sequence[TrialRecord]) -> list[str]:
    if not records:
        return ["not run", *["-"] * 7]
    edge = get_edge(records[0])
    levels = get_first_levels(records)
    later_levels = [level for record in records for level in record["levels"][1:]]
    later_ratios = [level / edge for level in later_levels if level is not None]
    in_range = "-"
    if levels:
        in_range = "yes" if stability_edge.is_ratio_in_range(records) else "**no**"
    return [
        f"{len(records)}; {records[0]['last_step']:,}",
        str(len(filter_grokked(records))),
        format_first_collapses(records),
        format_number(edge),
        format_median_range(levels),
        format_median_range(level / edge for level in levels),
        in_range,
        f"{format_median_range(later_ratios)}, of {len(later_ratios)}" if later_ratios else "-",
    ]


def build_level_table(paper: Results) -> Table:
    groups = stability_edge.group_by_setting(paper.small, paper)
    rows = [Row(name, format_level_cells(records)) for name, records in groups.items()]
    header = ["Setting", "Runs; to step", "Grok", "First collapses", "Edge", "Level"]
    header += ["Level / edge", "In the predicted range", "Level / edge, later collapses"]
    note = "The level before each run's first collapse, as median [range] over the seeds."
    return Table(header, rows, note)


def find_responsible_group(record: TrialRecord) -> str:
    """Return the group whose part of the failing update, applied alone, gives the highest loss."""
    return max(GROUP_NAMES, key=lambda group: record["approach"][f"{group}_alone_loss"][-1] or 0)


def format_attribution_cells(records: Sequence[TrialRecord]) -> list[str]:
    collapsed = [
        record
        for record in records
        if record["summary"]["collapses"] and not has_immediate_collapse(record)
    ]

    def format_column(column: str, is_relative_to_edge: bool) -> str:
        values = []
        for record in collapsed:
            value = record["approach"][column][-21]  # 20 steps before the collapse
            if value is not None:
                values.append(value / get_edge(record) if is_relative_to_edge else value)
        return format_median_range(values, ".2g")

    counts = Counter(map(find_responsible_group, collapsed)).most_common()
    return [
        stats.format_proportion(len(collapsed), len(records)) if records else "not run",
        ", ".join(f"{GROUP_NAMES[group]} {count}" for group, count in counts) or "-",
        format_column("readout_sharpness", is_relative_to_edge=True),
        format_column("embed_sharpness", is_relative_to_edge=True),
        format_column("logit_grad_error", is_relative_to_edge=False),
    ]


def find_mitigation_records(
    results: Results, model: str, mitigation: str, begins: str = "grokked"
) -> list[TrialRecord]:
    return find_records(results, f"cures/{model}-", f"/{mitigation}-{begins}")


def build_attribution_table(paper: Results) -> Table:
    small = paper.small
    groups = {
        name: find_mitigation_records(small, model, CONTROL, "start")
        for model, name in MODEL_NAMES.items()
    }
    for name, records in stability_edge.group_by_setting(small).items():
        if get_first_levels(records) and not stability_edge.is_ratio_in_range(records):
            groups[name.replace("small:", "Depth 1,")] = records
    for mitigation in ("freeze-readout", "rate-cut"):
        groups[f"Depth 1, {mitigation}"] = find_mitigation_records(small, "depth1", mitigation)
    for model, name in MODEL_NAMES.items():
        groups[f"{name}, at paper size"] = find_mitigation_records(paper, model, CONTROL)
    rows = [Row(name, format_attribution_cells(records)) for name, records in groups.items()]
    header = ["Model", "Runs that collapse", "Responsible group", "Readout's sharpness / edge"]
    header += ["Embeddings' sharpness / edge", "The gradient's rounding error"]
    note = (
        "First collapses, at small size unless the row says otherwise: the controls, the settings"
        " outside the predicted range, and the two mitigations that restrict the readout. A fork"
        " counts its first collapse after forking, and the last two controls are forks. The"
        " responsible group is the one whose part of the failing update, applied alone, gives the"
        " highest loss. The other columns are measured 20 steps earlier."
    )
    return Table(header, rows, note)


def build_embedding_norm_table(paper: Results) -> Table:
    def compute_cells(label: str) -> list[str]:
        log = index_by_step(paper.get_run(label)["log"])
        norms = {step: row["embed_weight_norm"] for step, row in log.items()}
        collapse_steps = paper.get_outcome(label).collapse_steps
        previous_steps = [max(step for step in norms if step < end) for end in collapse_steps]
        return [
            "; ".join(map(format_integer, collapse_steps)) or "none",
            format_number(norms[0]),
            "; ".join(format_number(norms[step], ".2f") for step in previous_steps) or "-",
            format_number(min(norms.values()), ".2f"),
        ]

    rows = [
        build_row(f"`{paper.names[label]}`", partial(compute_cells, label), [None] * 4)
        for label in paper.find_labels("rms*")
    ]
    header = ["Run", "Collapses", "Initial norm", "Norm before each collapse", "Lowest norm"]
    note = "At paper size, at the last evaluation before each collapse. This is a correlation."
    return Table(header, rows, note)


# -------------------------------------------------------------------------------------- mitigations


def format_mitigation_cell(records: Sequence[TrialRecord], from_start: bool) -> str:
    """Return one line for each measure of the seeds in `records`."""
    if not records:
        return "not run"
    grokked = filter_grokked(records)
    lines = []
    if grokked:
        failed_count = sum(map(has_failed, grokked))
        lines.append(f"**collapse: {stats.format_proportion(failed_count, len(grokked))}**")
        if immediate_count := sum(map(has_immediate_collapse, grokked)):
            lines.append(f"immediately: {immediate_count}")
        survivors = [record for record in grokked if not has_failed(record)]
        if low_count := sum(record["final_test_acc"] < SOLVED_ACCURACY for record in survivors):
            lines.append(f"others ending below 95%: {low_count}")
        unsolved_count = sum(record["summary"]["below_95"] for record in grokked)
        lines.append(f"evaluations below 95%: {unsolved_count}")
    if from_start or len(grokked) < len(records):
        lines.append(f"grok: {stats.format_proportion(len(grokked), len(records))}")
    if not grokked:
        # A diverged run's accuracy is NaN, and counts as 0.
        accuracies = [max(0, record["final_test_acc"]) for record in records]
        lines.append(f"median final accuracy: {median(accuracies):.0%}")
    elif from_start:
        sample = []
        for record in records:
            grok_step = record["summary"]["grok_step"]
            sample.append(stats.Observation(grok_step or record["last_step"], bool(grok_step)))
        lines.append(f"median grok step: {stats.format_median(stats.estimate_median(sample))}")
    return "<br>".join(lines)


def format_mitigation_name(mitigation: str) -> str:
    return "control" if mitigation == CONTROL else mitigation


def format_model_header(size: str) -> list[str]:
    models = trials.MODELS[size]
    return ["Mitigation", *(f"{MODEL_NAMES[key]}, to {models[key]['steps']:,}" for key in models)]


def build_mitigation_table(small: Results, begins: str, note: str = "") -> Table:
    rows = []
    for mitigation in trials.MITIGATIONS:
        columns = [find_mitigation_records(small, key, mitigation, begins) for key in MODEL_NAMES]
        cells = [format_mitigation_cell(records, begins == "start") for records in columns]
        rows.append(Row(format_mitigation_name(mitigation), cells))
    return Table(format_model_header("small"), rows, note)


def build_mitigation_key() -> Table:
    descriptions = {
        "orthogonal": "each gradient's component along the weight is removed",
        "rate-cut": "the readout's learning rate is reduced to keep its sharpness below"
        f" {stability_edge.LIMIT_FRACTION} of the edge",
    }
    rows = []
    for mitigation, changes in trials.MITIGATIONS.items():
        if mitigation in descriptions:
            link = f"[{descriptions[mitigation]}](../paper/studies/mitigations.py)"
            rows.append(Row(mitigation, [link]))
        elif changes:
            rows.append(Row(mitigation, [f"`{format_assignments(changes)[0]}`"]))
    return Table(["Mitigation", "As an arm of `branch.py`, or what it does"], rows)


def rank_mitigations(small: Results) -> list[str]:
    """Sort by the number of forks that fail, and then by their evaluations below 95%."""

    def count_failures(mitigation: str) -> tuple[int, int]:
        records = find_records(small, "cures/", f"/{mitigation}-grokked")
        unsolved_count = sum(record["summary"]["below_95"] for record in records)
        return sum(map(has_failed, records)), unsolved_count

    return sorted(trials.MITIGATIONS, key=count_failures)


def format_confirmation_cell(records: Sequence[TrialRecord]) -> str:
    """Describe the one seed in `records`."""
    if not filter_grokked(records):
        return "no grokking" if records else "not run"
    summary = records[0]["summary"]
    lines = []
    if summary["collapses"]:
        steps = "; ".join(format_integer(collapse["step"]) for collapse in summary["collapses"])
        lines.append(f"**collapses** at {steps}")
    if summary["diverged_step"]:
        lines.append(f"**diverges** at {summary['diverged_step']:,}")
    lines = lines or ["no collapse"]
    lines.append(f"evaluations below 95%: {summary['below_95']}")
    lines.append(f"lowest: {format_number(summary['min_test_acc'], '.1%')}")
    return "<br>".join(lines)


def build_confirmation_table(paper: Results) -> Table:
    rows = []
    for mitigation in (CONTROL, *trials.BEST_MITIGATIONS):
        columns = [find_mitigation_records(paper, model, mitigation) for model in MODEL_NAMES]
        cells = [format_confirmation_cell(records) for records in columns]
        rows.append(Row(format_mitigation_name(mitigation), cells))
    note = (
        "The three mitigations with the fewest collapses among the small forks, on seed 0, from"
        " 2,000 steps after grokking. A column's runs are bit-identical until then, and count from"
        " there. The control at depth 1 is that of the `edge` group, which counts from grokking."
    )
    return Table(format_model_header("paper"), rows, note)


def build_follow_up_table(small: Results) -> Table:
    controls = find_records(small, f"follow-ups/{CONTROL}/")
    control_steps = [step for step in map(get_first_collapse_step, controls) if step]
    rows = []
    for name, changes in trials.FOLLOW_UPS.items():
        records = find_records(small, f"follow-ups/{name}/")
        config = train.configure(preset="small", **changes)
        cells = [
            format_mitigation_cell(records, from_start=True),
            format_first_collapses(records),
            format_median_range(map(config.get_lr_multiplier, control_steps), ".2f"),
        ]
        rows.append(Row(f"`{name}`" if changes else "control", cells))
    note = (
        "Depth 1 at small size, five seeds, from step 0 to 7,500. The last column is the learning"
        " rate, as a share of its peak, at the steps where the control's seeds first collapse."
    )
    return Table(["Setting", "Outcome", "First collapses", "Learning rate there"], rows, note)
