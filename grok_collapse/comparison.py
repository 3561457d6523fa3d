"""Compare runs: tables, figures, medians with intervals, and a test against a baseline.

Give runs, or directories that contain runs. Runs that differ only in their seed form a group.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import cli, comparison_plots, comparison_tables, group_statistics, grouping, plots, storage

DEFAULT_OUTPUT_DIRECTORY = Path("runs", "compare")
TABLE_MARKERS = {  # a file -> text that it contains if a comparison wrote it
    "compare.md": comparison_tables.TITLE,
    "compare.csv": "evaluations_under_95",
    "groups.csv": "median_collapse_step",
}
FIGURE_CAPTIONS = {
    "survival": "The share of runs that have not yet collapsed",
    "medians": "The median steps of the first collapse and of grokking",
    "compare": "The runs' accuracy curves",
}


def compare(
    folders: Iterable[str | Path] | str | Path,
    out: str | Path,
    baseline: str | None = None,
    format: str = "png",
) -> list[dict[str, Any]]:
    """Write the comparison of the runs under `folders` to the directory `out`, print its summary,
    and return each run's settings and results. `baseline` names a group, as in "wd=0.1"."""
    plots.validate_format(format)
    if isinstance(folders, str | Path):
        folders = [folders]
    output_directory = cli.parse_path(out)
    groups = grouping.group_runs(grouping.load_runs(map(cli.parse_path, folders)))
    runs = [run for group in groups for run in group.runs]
    if baseline is None:
        baseline_group = grouping.find_default_baseline(groups)
    else:
        baseline_group = grouping.find_baseline(groups, baseline)
    summaries = group_statistics.summarize_groups(groups, baseline_group)

    figure_paths = {name: output_directory / f"{name}.{format}" for name in FIGURE_CAPTIONS}
    for name, marker in TABLE_MARKERS.items():
        storage.validate_replaceable(output_directory / name, marker)
    for path in figure_paths.values():
        plots.validate_replaceable(path)
    storage.make_directory(output_directory)

    prefix = "" if format == "pdf" else "!"  # Markdown cannot embed a PDF
    links = [f"{prefix}[{text}]({name}.{format})" for name, text in FIGURE_CAPTIONS.items()]
    group_rows = [
        comparison_tables.make_group_row(summary, baseline_group) for summary in summaries
    ]
    tables = {
        "compare.md": comparison_tables.format_page(summaries, baseline_group, links).encode(),
        "compare.csv": comparison_tables.encode_csv(comparison_tables.make_run_rows(runs)),
        "groups.csv": comparison_tables.encode_csv(group_rows),
    }
    for name, content in tables.items():
        storage.write_bytes(output_directory / name, content)
    with plots.report_draw_errors(figure_paths["survival"]) as path:
        comparison_plots.draw_survival(summaries, baseline_group, path)
    with plots.report_draw_errors(figure_paths["medians"]) as path:
        comparison_plots.draw_medians(summaries, path)
    with plots.report_draw_errors(figure_paths["compare"]) as path:
        comparison_plots.draw_accuracy(groups, path)

    print(comparison_tables.format_console_summary(summaries, baseline_group))
    print(f"Parentheses hold 95% intervals. Tables and figures: {output_directory / 'compare.md'}")
    return [
        {"run": str(run.directory), **run.settings, **comparison_tables.get_results(run.record)}
        for run in runs
    ]


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument(
        "folders", nargs="+", type=cli.parse_path, metavar="DIR", help="searched at any depth"
    )
    parser.add_argument(
        "--out",
        type=cli.parse_path,
        default=DEFAULT_OUTPUT_DIRECTORY,
        metavar="DIR",
        help="the output directory (%(default)s)",
    )
    parser.add_argument(
        "--baseline",
        metavar="GROUP",
        help="the group to test the others against, such as wd=0.1, or a run's directory"
        " (the control arm, or the default settings)",
    )
    parser.add_argument(
        "--format",
        type=cli.normalize_name,
        choices=plots.FORMATS,
        default="png",
        help="the figures' format (%(default)s)",
    )
    args = parser.parse_args()
    compare(args.folders, args.out, args.baseline, args.format)
