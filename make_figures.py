"""Draw every figure, fill every table and evaluate every claim, from the JSON results alone.

    python make_figures.py                                  from results/, into figures/
    python make_figures.py --results runs                   from your runs, into runs/figures
    python make_figures.py --results runs --only "table 5"  one table, beside the shipped one
    python make_figures.py --format pdf --out print         the figures as PDF or SVG
    python make_figures.py --compare runs/a runs/b          any runs, side by side

paper/artifacts.py lists the tables and figures, and paper/claims/catalog.py the claims.
The first command also updates the table of code versions and CPUs in results/README.md.
"""

if __name__ == "__main__":  # OpenMP reads its settings when PyTorch is imported
    from grok_collapse.cli import configure_process

    configure_process()

from collections.abc import Sequence
from pathlib import Path

import torch

import anchoring.report
from grok_collapse import cli, comparison, plots
from grok_collapse.cli import UsageError
from paper import artifacts, output


def write_anchoring_report(results_directory: Path, output_directory: Path) -> None:
    scores = anchoring.report.load_results(results_directory)
    anchoring.report.write_report(scores, output_directory)
    print(f"{output_directory}, from {len(scores)} files")


def write_everything(results_directory: Path, output_directory: Path, figure_format: str) -> None:
    # Validate every destination first, so that a rejected command writes nothing.
    output.validate_output_directory(output_directory, figure_format)
    anchoring.report.validate_output_directory(output_directory / "anchoring")
    try:
        output.write_all(results_directory, output_directory, figure_format)
    finally:  # a corrupt file in one study does not prevent the other's report
        write_anchoring_report(results_directory / "anchoring", output_directory / "anchoring")


def write_selected(
    names: Sequence[str], results_directory: Path, output_directory: Path, figure_format: str
) -> None:
    selected = []
    for name in artifacts.join_names(names):
        artifact = artifacts.find_artifact(name)
        if artifact is None:
            raise UsageError(f"--only is {name!r}, expected {artifacts.ARTIFACT_NAMES}")
        selected.append(artifact)
    output.write_artifacts(selected, results_directory, output_directory, figure_format)


def validate_results_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise UsageError(f"the results directory {directory} does not exist")
    if not any(any((directory / name).rglob("*.json")) for name in ("paper", "small", "anchoring")):
        raise UsageError(
            f"{directory} has no JSON file in paper/, small/ or anchoring/:"
            f" for other runs, use --compare {directory}"
        )


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    parser.add_argument(
        "--results",
        type=cli.parse_path,
        metavar="DIR",
        help="the directory that contains paper/, small/ and anchoring/ (results)",
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help='such as "table 5" or "figure 3"')
    parser.add_argument(
        "--compare",
        type=cli.parse_path,
        nargs="+",
        metavar="DIR",
        help="run directories, or directories that contain them",
    )
    parser.add_argument(
        "--baseline", metavar="GROUP", help="with --compare: the reference group, such as wd=0.1"
    )
    parser.add_argument(
        "--format",
        type=cli.normalize_name,
        choices=plots.FORMATS,
        default="png",
        help="of the paper's figures, or of the comparison's (png)",
    )
    parser.add_argument(
        "--out",
        type=cli.parse_path,
        metavar="DIR",
        help="(figures; with --compare, runs/compare; with another option, runs/figures)",
    )
    return parser


@plots.use_default_style()
def main() -> None:
    args = build_parser().parse_args()
    torch.set_num_threads(1)  # no tensor here is large enough for more
    if args.compare:
        if args.results or args.only:
            raise UsageError("--results and --only have no effect with --compare")
        output_directory = args.out or comparison.DEFAULT_OUTPUT_DIRECTORY
        comparison.compare(args.compare, output_directory, args.baseline, args.format)
        return
    if args.baseline is not None:
        raise UsageError("--baseline has no effect without --compare")

    results_directory = args.results or Path("results")
    validate_results_directory(results_directory)
    # Only the command without options replaces the shipped figures by default.
    has_options = args.results or args.only or args.format != "png"
    output_directory = args.out or Path("runs/figures" if has_options else "figures")
    if args.only:
        write_selected(args.only, results_directory, output_directory, args.format)
    else:
        write_everything(results_directory, output_directory, args.format)


if __name__ == "__main__":
    cli.run_main(main)
