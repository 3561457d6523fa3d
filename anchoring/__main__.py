"""The grammar handover: align "red" with one axis of a small transformer, then remove that axis.

python -m anchoring ask red mix blue                        answer with and without the axis
python -m anchoring train --condition handover --seed 0     train and score one run
python -m anchoring report                                  write the verdicts, tables and figures
python -m anchoring benchmark                               time the training step
"""

if __name__ == "__main__":  # the OpenMP options take effect only before PyTorch is imported
    from grok_collapse.cli import configure_process

    configure_process()

import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path

import torch

from grok_collapse import cli, runtime
from grok_collapse.cli import UsageError

from . import ask, report, run_directory, training
from .grammar import OPS
from .schemas import RunScores

COLUMN_LEGEND = """\
eem      expected exact match: P(the model's sample = a true sample), on held-out pairs
ceiling  the eem of a perfectly calibrated model
kept     the fraction of eem left without the axis, on lines where the answer depends on red
deficit  the eem lost without the axis, on lines with no red operand"""

PLACEMENT_TEMPLATE = """\
m_line     {m_line:z6.3f}  alignment of lines labelled "red" with the axis, minus that of all lines
grading_r2 {grading_r2:z6.3f}  squared correlation of a colour's alignment and its similarity to red
contrast   {contrast:z6.3f}  how far the anchor's gradient moves to a red second operand"""


def print_scores(scores: RunScores) -> None:
    columns = {
        "eem": scores["eem"],
        "ceiling": scores["ceiling"],
        "kept": scores["kept"],
        "deficit": scores["deficit"],
    }
    print(f"\n{'op':>10}", *(f"{name:>8}" for name in columns))
    for op in OPS:
        print(f"{op:>10}", *(f"{column[op]:z8.3f}" for column in columns.values()))
    print(f"\n{COLUMN_LEGEND}\n")
    print(PLACEMENT_TEMPLATE.format_map(scores))


def run_ask(args: Namespace) -> None:
    ask.print_answers(" ".join(args.line), args.weights)


def run_train(args: Namespace) -> None:
    flags = {name: getattr(args, name) for name in training.SETTING_RANGES}
    overrides = {name: value for name, value in flags.items() if value is not None}
    config = training.build_config(args.condition, **overrides)
    directory = args.out or Path("runs", "anchoring", training.get_run_name(config))
    print_scores(run_directory.train_and_score(config, directory, args.resume))
    print(f"\nAll the scores are in {directory / run_directory.SCORES_NAME}")


def run_report(args: Namespace) -> None:
    results_directory = args.results or Path("results/anchoring")
    default_output = "runs/figures/anchoring" if args.results else "figures/anchoring"
    output_directory = args.out or Path(default_output)
    if not results_directory.is_dir():
        raise UsageError(f"--results {results_directory} is not a directory")
    runs = report.load_results(results_directory)
    if not runs:
        raise UsageError(
            f"--results {results_directory} contains no NAME/score.json: "
            "expected the parent of the run directories"
        )
    report.validate_output_directory(output_directory)
    report.write_report(runs, output_directory)
    report.print_verdicts(runs)
    print(f"The tables and figures are in {output_directory / report.REPORT_NAME}")


def run_benchmark(args: Namespace) -> None:
    """Print the median duration of 30 training steps, on one thread."""
    torch.set_num_threads(1)
    state = training.build_state(training.build_config("handover"))
    durations = []
    for _ in range(30):
        start_time = time.perf_counter()
        training.train_step(state)
        durations.append(time.perf_counter() - start_time)
    print(f"{runtime.get_cpu_name()}, torch {torch.__version__}, one thread")
    print(f"{1000 * statistics.median(durations):.0f} ms per step")


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    parser.set_defaults(threads=None)
    commands = parser.add_subparsers(required=True, metavar="ask|train|report|benchmark")

    command = commands.add_parser("ask", description=ask.__doc__)
    command.set_defaults(run_command=run_ask)
    command.add_argument("line", nargs="+", help="a colour, an op and a colour")
    command.add_argument(
        "--weights",
        type=cli.parse_path,
        default=ask.DEFAULT_WEIGHTS,
        metavar="RUN",
        help="a run directory, or its weights.pt or checkpoint.pt (default: the included model)",
    )

    description = "Train one run and score it. The same command resumes an interrupted run."
    command = commands.add_parser("train", description=description)
    command.set_defaults(run_command=run_train)
    command.add_argument(
        "--condition",
        type=cli.normalize_name,
        default="handover",
        metavar="|".join(training.CONDITIONS),
        help="the experimental condition (default: handover)",
    )
    for flag, help_text in {
        "--seed": "seed of the initial weights, the batches and the labels (default: 0)",
        "--epochs": "epochs, each a quarter of a pass (default: 50; handover-narrow: 82)",
        "--lines": "lines in the corpus (default: 300000; handover-narrow: 183333)",
        "--layers": "transformer blocks (default: 4)",
    }.items():
        command.add_argument(flag, type=cli.parse_int, metavar="N", help=help_text)
    command.add_argument("--resume", action="store_true", help="resume even if the code changed")
    command.add_argument(
        "--threads", type=cli.parse_count, metavar="N", help="CPU threads (default: all)"
    )
    command.add_argument(
        "--out",
        type=cli.parse_path,
        metavar="DIR",
        help="the run directory (default: runs/anchoring/NAME)",
    )

    command = commands.add_parser("report", description=report.__doc__)
    command.set_defaults(run_command=run_report)
    command.add_argument(
        "--results",
        type=cli.parse_path,
        metavar="DIR",
        help="the parent of the run directories (default: results/anchoring)",
    )
    command.add_argument(
        "--out",
        type=cli.parse_path,
        metavar="DIR",
        help="the output directory (default: figures/anchoring; with --results, "
        "runs/figures/anchoring)",
    )

    command = commands.add_parser("benchmark", description=run_benchmark.__doc__)
    command.set_defaults(run_command=run_benchmark)
    return parser


def main() -> None:
    arguments = sys.argv[1:]
    if arguments:
        arguments[0] = cli.normalize_name(arguments[0])  # the command, in any letter case
    args = build_parser().parse_args(arguments)
    runtime.flush_subnormals()
    runtime.set_thread_count(args.threads)
    args.run_command(args)


if __name__ == "__main__":
    cli.run_main(main)
