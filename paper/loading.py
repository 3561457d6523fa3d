"""Read the files that the plan lists, and check that each has the settings that it should."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import train
from grok_collapse import config, schemas
from grok_collapse.cli import UsageError
from grok_collapse.outcomes import get_first_collapse_step
from grok_collapse.schemas import FourierEntry, RunRecord, TrialRecord

from . import plan
from .plan import Job, Settings
from .results import Record, Results
from .studies.trials import list_trials

SHIPPED_DIRECTORY = Path(__file__).parent.with_name("results")
IGNORED_IN_FORKS = (*config.RESUMABLE_SETTINGS, "eval_every", "freeze_at")


def find_difference(
    record: RunRecord | FourierEntry | TrialRecord, expected: Settings, ignored: tuple[str, ...]
) -> str | None:
    """Describe the first difference between `record` and a run with the `expected` settings."""
    customized = record.get("custom", {}).keys() - {"code_changed_at"}
    if customized:
        return f"it has the customization {min(customized)!r}"
    stored = config.add_default_settings(record["config"], train.Config)
    return config.find_setting_difference(stored, expected, ignored)


def validate_match(path: Path, difference: str | None) -> None:
    if difference:
        raise UsageError(f"{path} is not from the run that its path names ({difference}): move it")


def find_fork_difference(arm_path: Path, fork_step: int, collapse_step: int | None) -> str | None:
    """branch.json and close_up.json store no settings, so compare them with the arm's run.json."""
    if not arm_path.exists():
        return f"{arm_path} does not exist"
    arm = schemas.read_run(arm_path)
    expected = (arm["fork"] and arm["fork"]["step"], get_first_collapse_step(arm))
    if (fork_step, collapse_step) != expected:
        return f"fork and collapse at steps {(fork_step, collapse_step)}, expected {expected}"
    return None


def read_output(path: Path, job: Job) -> Record:
    """Read and validate the file at `path`, which `job` writes."""
    assert job.config
    expected = asdict(job.config) | (plan.ARMS[job.arm] if job.arm else {})
    ignored = IGNORED_IN_FORKS if job.arm else config.RESUMABLE_SETTINGS
    match path.name:
        case "run.json":
            run = schemas.read_run(path)
            validate_match(path, find_difference(run, expected, ignored))
            if bool(run["fork"]) != bool(job.arm):
                validate_match(path, "it is a fork" if run["fork"] else "it is not a fork")
            return run
        case "branch.json":
            table = schemas.read_branch_table(path)
            for row in table["arms"].values():
                arm_path = path.parent / row["folder"] / "run.json"
                steps = (table["fork"]["step"], row["first_collapse"])
                validate_match(path, find_fork_difference(arm_path, *steps))
            return table
        case "close_up.json":
            close_up = schemas.read_close_up(path)
            steps = (close_up["fork_step"], close_up["collapse_step"])
            validate_match(path, find_fork_difference(path.with_name("run.json"), *steps))
            return close_up
        case _:
            report = schemas.read_fourier_report(path)
            for entry in report["checkpoints"]:
                validate_match(path, find_difference(entry, expected, ignored))
            return report


def find_renamed_runs(directory: Path, configs: Mapping[str, train.Config]) -> dict[str, str]:
    """Return a listed run's name -> the name of another directory that has a run with its settings,
    as `train.py --out` or `--device` makes."""
    missing = {name: asdict(configs[name]) for name in configs if not (directory / name).exists()}
    renamed: dict[str, str] = {}
    for path in sorted(directory.glob("*/run.json")):
        if path.parent.name not in configs and not (run := schemas.read_run(path))["fork"]:
            for name, expected in missing.items():
                if not find_difference(run, expected, config.RESUMABLE_SETTINGS):
                    renamed.setdefault(name, path.parent.name)
    return renamed


def read_files(root: Path, size: str) -> dict[str, Record]:
    """Return the listed files that exist under root/size, by their paths in the plan."""
    directory = root / size
    experiments = plan.list_experiments(size).values()
    renamed = find_renamed_runs(directory, {run.name: run.config for run in experiments})
    jobs = {file: job for job in plan.list_jobs(experiments) for file in job.outputs}
    files: dict[str, Record] = {}
    for file, job in sorted(jobs.items()):
        path = directory / file
        if job.name in renamed and not path.exists():
            path = directory / file.replace(job.name, renamed[job.name], 1)
        if path.exists():
            files[file] = read_output(path, job)
    for trial in list_trials(size).values():
        path = directory / trial.file
        if trial.file not in files and path.exists():
            record = schemas.read_trial(path)
            expected = trial.resolve_settings()
            validate_match(path, find_difference(record, expected, IGNORED_IN_FORKS))
            files[trial.file] = record
    return files


def load_results(root: Path) -> Results:
    """Return the paper-size results under `root`. Their `small` attribute has the small ones."""
    small = Results("small", read_files(root, "small"))
    return Results("paper", read_files(root, "paper"), small)
