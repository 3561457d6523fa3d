"""why.md: the verdicts on the predictions of stability_edge.py, and the studies' tables."""

from collections import Counter
from collections.abc import Sequence

from grok_collapse import stats

from ..formatting import Row, Table, format_median_range, format_number, render_tables
from ..plan import SEEDS
from ..results import Results
from . import stability_edge, tables
from .collapse_timing import AlarmResult


def format_verdict(checks: Sequence[bool], is_complete: bool) -> str:
    """A prediction holds if it has at least one check, and all of them pass."""
    if not checks:
        return "unresolved" if is_complete else "not run"
    verdict = "holds" if all(checks) else "fails"
    return verdict if is_complete else f"{verdict}, on the runs so far"


def build_prediction_table(paper: Results) -> Table:
    groups = stability_edge.group_by_setting(paper.small, paper)
    is_complete = all(
        len(records) >= (1 if "shipped" in name else len(SEEDS)) for name, records in groups.items()
    )

    checks = [
        stability_edge.is_ratio_in_range(records)
        for records in groups.values()
        if stability_edge.get_first_levels(records)
    ]
    measured = f"in {sum(checks)} of the {len(checks)} settings that collapse"
    prediction = "The level is between a third of the edge and three times the edge"
    rows = [Row(prediction, [measured, format_verdict(checks, is_complete)])]

    beta1_groups = [records for name, records in groups.items() if name.startswith("small: beta1")]
    slope = stability_edge.fit_slope(beta1_groups)
    low, high = stability_edge.SLOPE_RANGE
    checks = [] if slope is None else [low <= slope <= high]
    verdict = format_verdict(checks, all(len(records) == len(SEEDS) for records in beta1_groups))
    prediction = f"It follows the edge as beta1 changes, with a log-log slope of {low} to {high}"
    rows.append(Row(prediction, [f"slope: {format_number(slope)}", verdict]))

    counts = Counter(alarm.result for alarm in tables.evaluate_sharpness_alarms(paper))
    checks = [True] * counts[AlarmResult.WARNED] + [False] * counts[AlarmResult.MISSED]
    results = (AlarmResult.WARNED, AlarmResult.MISSED, AlarmResult.FALSE_ALARM)
    measured = "<br>".join(f"{result.value.lower()}: {counts[result]}" for result in results)
    fraction = stability_edge.ALARM_FRACTION
    prediction = f"An alarm at {fraction:.0%} of the edge precedes the first collapse"
    rows.append(Row(prediction, [measured, format_verdict(checks, is_complete)]))

    records = tables.find_mitigation_records(paper.small, "depth1", "rate-cut")
    records = tables.filter_grokked(records)
    checks = [not record["levels"] for record in records]
    peak_errors = [record["highs"]["logit_grad_error"][-1][1] for record in records]
    measured = tables.format_mitigation_cell(records, from_start=False)
    measured += f"<br>peak gradient error: {format_median_range(peak_errors)}"
    prediction = (
        "With the readout's learning rate reduced near the edge, no seed collapses, although the"
        " gradient keeps its rounding error"
    )
    rows.append(Row(prediction, [measured, format_verdict(checks, len(records) == len(SEEDS))]))

    note = "[Their rules](../paper/studies/stability_edge.py) were fixed before the runs."
    return Table(["Prediction", "Ours", "Verdict"], rows, note)


def render_page(paper: Results, figure_format: str = "png") -> str:
    small = paper.small
    ranking = ", ".join(map(tables.format_mitigation_name, tables.rank_mitigations(small)))
    mitigation_note = (
        "A cell gives the seeds that collapse or diverge, and their total of evaluations below 95%."
        f' "Immediately" is within {max(stability_edge.LEVEL_WINDOW)} steps of the fork, or of'
        " grokking. A fork counts from its first step, and the control from grokking. Ranked by"
        f" those two measures in turn, best first: {ranking}."
    )
    levels = tables.build_level_table(paper)
    levels.note = f"![The level against the edge](figure_edge.{figure_format})\n\n{levels.note}"
    sections = {
        "The predictions": [build_prediction_table(paper)],
        "The level and the edge": [levels],
        "Two alarms": [tables.build_alarm_comparison(paper)],
        "Which group's update causes the collapse": [tables.build_attribution_table(paper)],
        "The embeddings' norm under RMS normalization": [tables.build_embedding_norm_table(paper)],
        "The mitigations": [tables.build_mitigation_key()],
        "Mitigations, from 500 steps after grokking": [
            tables.build_mitigation_table(small, "grokked", mitigation_note)
        ],
        "Mitigations, from step 0": [tables.build_mitigation_table(small, "start")],
        "The best three at paper size": [tables.build_confirmation_table(paper)],
        "Schedules, clipping and minibatches": [tables.build_follow_up_table(small)],
        "Collapse timing at small size": tables.build_timing_table(small),
    }
    parts = [
        "# Our own findings",
        "Made by `python make_figures.py` from the runs' JSON. These are not the paper's claims,"
        " and are not counted with them. [why.md](../docs/why.md) explains them.",
        f"A share of seeds is followed by its {1 - stats.ALPHA:.0%} Wilson interval. A median grok"
        " step is the Kaplan-Meier estimate with its interval, so it includes the seeds that did"
        " not grok.",
    ]
    parts += [f"## {title}\n\n{render_tables(section)}" for title, section in sections.items()]
    return "\n\n".join(parts) + "\n"
