"""Several runs from one command: each is a worker process, and a comparison follows."""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from . import cli, comparison, console, process_pool, runtime, schemas
from .cli import UsageError
from .config import format_value, to_flag

if TYPE_CHECKING:
    from train import Config

WORKER_STARTUP_SECONDS = 4  # for the estimate: importing PyTorch, and drawing the figure


class PlannedRun(NamedTuple):
    overrides: Mapping[str, object]  # the settings that the command line gave
    config: Config
    name: str


def format_flags(settings: Mapping[str, object]) -> list[str]:
    """{'embed_wd': 0.0, 'resume': True} -> ['--embed-wd', '0', '--resume']."""
    arguments = []
    for name, value in settings.items():
        flag = f"--{to_flag(name)}"
        if value is True:
            arguments.append(flag)
        elif value is not None:
            text = value if isinstance(value, str) else format_value(value)
            arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return arguments


def get_program() -> list[str]:
    """Return Python's arguments that start this program again, with its registry entries."""
    if sys.argv[0].startswith("grok-collapse "):  # as __main__.py sets it
        return ["-m", "grok_collapse", sys.argv[0].split()[1]]
    if spec := getattr(sys.modules["__main__"], "__spec__", None):
        if spec.origin == sys.argv[0]:  # python -m MODULE
            return ["-m", spec.name]
    if not Path(sys.argv[0]).is_file():
        raise UsageError(f"a sweep's workers need a script to run, and {sys.argv[0]!r} is no file")
    return [sys.argv[0]]


def get_job_count(args: argparse.Namespace, run_count: int) -> int:
    return min(run_count, args.jobs or max(1, cli.get_core_count() // (args.threads or 1)))


def run_and_compare(
    commands: Mapping[Path, Sequence[str]], args: argparse.Namespace, uses_gpu: bool = False
) -> None:
    """Run each command, which writes to the directory that is its key, and compare the results."""
    output_directory = args.out or comparison.DEFAULT_OUTPUT_DIRECTORY
    log_directory = output_directory / "logs"
    tasks = {
        directory: process_pool.Task(directory.name, iter([command]))
        for directory, command in commands.items()
    }
    job_count = get_job_count(args, len(tasks))
    failed = process_pool.run_tasks(list(tasks.values()), job_count, log_directory, uses_gpu)
    if completed := [directory for directory, task in tasks.items() if task not in failed]:
        comparison.compare(completed, output_directory)
    process_pool.report_failures(failed, log_directory)


# ------------------------------------------------------------------------------- sweeps of train.py


def assign_directories(runs: Sequence[PlannedRun], out: Path | None) -> dict[Path, PlannedRun]:
    has_several_presets = len({run.config.preset for run in runs}) > 1
    directories: dict[Path, PlannedRun] = {}
    for run in runs:
        directory = Path(out or "runs", run.config.preset, run.name)
        if out and not has_several_presets:
            directory = out / run.name if len(runs) > 1 else out
        if directories.setdefault(directory, run) is not run:
            raise UsageError(
                f"two runs would share {directory}: --steps and --checkpoint-every are not part of"
                " a run's name, so give one value of each (a longer run contains the shorter one)"
            )
    return directories


def estimate_seconds(
    runs: Mapping[Path, PlannedRun], start_loop: Callable[[Config], Iterator[object]]
) -> list[float]:
    """Estimate each run's remaining time. Starting each configuration also validates it."""
    seconds_per_step: dict[Config, float] = {}
    estimates = []
    for directory, run in runs.items():
        config = replace(run.config, seed=0)
        if config not in seconds_per_step:
            try:
                times = console.time_steps(start_loop(config), 6, config.device)
            except UsageError as error:
                raise UsageError(f"{run.name}: {error}") from None
            seconds_per_step[config] = median(times)
        stored = schemas.read_run_if_valid(directory / "run.json")
        step_count = max(0, config.steps - (stored["log"]["step"][-1] if stored else 0))
        estimates.append(WORKER_STARTUP_SECONDS + step_count * seconds_per_step[config])
    return estimates


def run_sweep(
    planned_runs: Sequence[PlannedRun],
    args: argparse.Namespace,
    start_loop: Callable[[Config], Iterator[object]],
) -> None:
    """Run or list train.py's command for each run."""
    program = get_program()
    runs = assign_directories(planned_runs, args.out)
    runtime.set_thread_count(args.threads or 1)
    estimates = estimate_seconds(runs, start_loop)
    options = {"threads": args.threads or 1, "resume": args.resume or None}
    commands = {
        directory: [*program, *format_flags({**run.overrides, **options, "out": directory})]
        for directory, run in runs.items()
    }
    if args.list:
        for command in commands.values():
            print(shlex.join(["python", *command]))
        return
    seconds = max(*estimates, sum(estimates) / get_job_count(args, len(runs)))
    print(f"{len(runs)} runs, estimated to take {console.format_duration(seconds)}")
    run_and_compare(commands, args, any(run.config.device != "cpu" for run in planned_runs))
