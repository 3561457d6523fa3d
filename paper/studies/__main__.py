"""Run the trials behind docs/why.md, into runs/SIZE/why. A finished trial is not run again.

python -m paper.studies small edge/beta1=0.5       the trials whose names have this prefix
python -m paper.experiments small --only edge      a whole group, on every core
"""

if __name__ == "__main__":  # OpenMP reads its settings when PyTorch is imported
    from grok_collapse.cli import configure_process

    configure_process()

from pathlib import Path

from grok_collapse import cli, runtime, storage
from grok_collapse.cli import UsageError

from ..plan import STEP_SCALE
from . import measurement, mitigations, trials


def main() -> None:
    parser = cli.Parser(__doc__, prog="python -m paper.studies")
    parser.add_argument("size", type=cli.normalize_name, choices=list(STEP_SCALE))
    parser.add_argument("prefixes", nargs="+", type=str.lower, metavar="PREFIX")
    parser.add_argument("--threads", type=cli.parse_count, default=1, metavar="N", help="(1)")
    args = parser.parse_args()
    runtime.flush_subnormals()
    runtime.set_thread_count(args.threads)
    mitigations.register_optimizers()

    listed = trials.list_trials(args.size)
    for prefix in args.prefixes:
        if not any(name.startswith(prefix) for name in listed):
            raise UsageError(f"no trial has the prefix {prefix!r}: one name is {min(listed)}")
    storage.make_directory(Path("runs", args.size, trials.DIRECTORY))
    for name, trial in listed.items():
        if not name.startswith(tuple(args.prefixes)):
            continue
        path = Path("runs", args.size, trial.file)
        if path.exists():
            print(f"{name}: already finished; delete {path} to run it again")
            continue
        record = measurement.run_trial(trial)
        storage.write_json(path, record)
        summary = record["summary"]
        collapse_steps = [collapse["step"] for collapse in summary["collapses"]]
        print(f"{name}: grokked at {summary['grok_step']}, collapses at {collapse_steps}")


if __name__ == "__main__":
    cli.run_main(main)
