"""The output directory of branch.py: a run directory for each arm, and the table of them all."""

import math
from pathlib import Path

from . import identity, outcomes, plots, run_directory, runtime, schemas, storage
from .cli import UsageError
from .run_directory import Progress
from .schemas import ArmRow, BranchTable, Checkpoint, CloseUp, Fork, LogRow, RunRecord

CLOSE_UP_STEPS_AFTER = 300  # a close-up ends this many steps after its collapse
FORK_MARGINS = {"paper": 300, "small": 75}  # the fewest steps between a fork and the collapse


def find_fork_checkpoint(directory: Path, collapse_number: int = 1) -> Path:
    """Return the run's last periodic checkpoint that is safely before that collapse."""
    if not (directory / "run.json").is_file():
        raise UsageError(f"{directory} has no run.json: it is not a run's directory")
    run = schemas.read_run(directory / "run.json")
    collapses = run["summary"]["collapses"]
    if len(collapses) < collapse_number:
        raise UsageError(
            f"{directory} has no collapse number {collapse_number} ({len(collapses)} since"
            " grokking): train it further, or name a checkpoint"
        )
    collapse_step = collapses[collapse_number - 1]["step"]
    latest_step = collapse_step - FORK_MARGINS[run["config"]["preset"]]
    paths = run_directory.list_checkpoints(directory)
    earliest_step = 0
    if collapse_number > 1:  # a fork counts its own collapses, so it must start after the last
        earliest_step = collapses[collapse_number - 2]["recovered_step"] or collapse_step
    steps = [step for step in paths if earliest_step <= step <= latest_step]
    if not steps:
        raise UsageError(
            f"{directory} collapses at step {collapse_step}, and has no checkpoint between steps"
            f" {earliest_step} and {latest_step}"
        )
    periodic_steps = [step for step in steps if step % run["config"]["checkpoint_every"] == 0]
    return paths[max(periodic_steps or steps)]


# --------------------------------------------------------------------------------------- validation


def read_arm_runs(output_directory: Path) -> dict[str, RunRecord]:
    paths = sorted(output_directory.glob("*/run.json"))
    return {path.parent.name: run for path in paths if (run := schemas.read_run_if_valid(path))}


def read_table(output_directory: Path, fork: Fork) -> BranchTable:
    """Return the table of the arms in `output_directory`, which must all start from `fork`."""
    if (output_directory / "run.json").exists():
        raise UsageError(f"{output_directory} is a run's own directory: choose another --out")
    table: BranchTable = {"fork": fork, "arms": {}}
    if (output_directory / "branch.json").exists():
        table = schemas.read_branch_table(output_directory / "branch.json")
    else:
        plots.validate_replaceable(output_directory / "arms.png")
    runs = read_arm_runs(output_directory)
    for origin in [table["fork"], *(run["fork"] for run in runs.values() if run["fork"])]:
        if not run_directory.are_forks_equal(origin, fork):
            raise UsageError(
                f"{output_directory} holds forks of another state,"
                f" {run_directory.describe_origin(origin)}: choose another --out"
            )
    arms = {arm: row for arm, row in table["arms"].items() if row["folder"] in runs}
    return {"fork": fork, "arms": arms}


def validate_arm(
    directory: Path, progress: Progress, current: Checkpoint, has_close_up: bool, resume: bool
) -> None:
    """Reject now what would later stop this arm, or mix two versions of the code in one table."""
    code = current["history"]["code"]
    for name, run in read_arm_runs(directory.parent).items():
        difference = identity.find_source_difference(run["code"], code)
        if difference and not (resume or progress.record_of_other_code):
            raise UsageError(
                f"arm {name!r} in {directory.parent} is of other code ({difference}):"
                " choose another --out, or give --resume"
            )
    needs_replay = has_close_up and not has_current_close_up(directory, current["config"]["steps"])
    stored = progress.checkpoint["history"] if progress.checkpoint else progress.run
    if needs_replay and stored:
        difference = progress.code_difference or runtime.find_environment_difference(stored["env"])
        if difference or stored["code"] != code:
            raise UsageError(
                f"a close-up cannot replay arm {directory.name!r} exactly"
                f" ({difference or 'its code changed in mid-run'}): choose another --out"
            )


# ---------------------------------------------------------------------------------------- close-ups


def does_close_up_cover(close_up: CloseUp, last_step: int) -> bool:
    """Return whether `close_up` is the one that an arm ending at `last_step` would get."""
    expected_step = last_step
    if close_up["collapse_step"] is not None:
        expected_step = min(last_step, close_up["collapse_step"] + CLOSE_UP_STEPS_AFTER)
    steps = close_up["steps"].get("step") or [close_up["fork_step"]]
    return steps[-1] == expected_step


def has_current_close_up(directory: Path, last_step: int) -> bool:
    path = directory / "close_up.json"
    return path.exists() and does_close_up_cover(schemas.read_close_up(path), last_step)


def remove_stale_close_up(directory: Path, last_step: int) -> None:
    path = directory / "close_up.json"
    has_run = (directory / "run.json").exists()
    if path.exists() and not (has_run and has_current_close_up(directory, last_step)):
        path.unlink()
        path.with_suffix(".png").unlink(missing_ok=True)
        print(f"note: {path} no longer covers its arm, and is removed; --close-up makes it again")


def report_close_up(directory: Path, beta1: float, parent_rows: list[LogRow]) -> None:
    close_up = schemas.read_close_up(directory / "close_up.json")
    with plots.report_draw_errors(path := directory / "close_up.png"):
        plots.draw_close_up(close_up, beta1, parent_rows, path)
        print(f"  the figure is {path}")
    for group, fit in close_up["elasticities"].items():
        if fit:
            print(f"  {group} elasticity {fit['slope']:+.3f} (R^2 {fit['r2']:.2f})")


# ---------------------------------------------------------------------------------------- the table


def add_row(table: BranchTable, arm: str, run: RunRecord, directory: Path) -> ArmRow:
    """Add a finished arm's row of the paper's Table 8, and write branch.json."""
    summary = run["summary"]
    last_step = run["log"]["step"][-1]
    early_collapses = summary["early_collapses"] or []
    accuracies = schemas.get_column(run["log"], "test_acc").tolist()
    minima = [collapse["min_test_acc"] for collapse in outcomes.list_all_collapses(summary)]
    checkpoint = schemas.read_checkpoint(run_directory.get_checkpoint_path(directory, last_step))
    row: ArmRow = {
        "folder": directory.name,
        "last_step": last_step,
        "first_collapse": outcomes.get_first_collapse_step(run),
        "early_collapse": early_collapses[0]["step"] if early_collapses else None,
        "diverged_step": summary["diverged_step"],
        "grokked": summary["grok_step"] is not None,
        "min_test_acc": min(filter(math.isfinite, accuracies + minima), default=math.nan),
        "final_test_acc": accuracies[-1],
        "max_non_hidden_grad_norm": checkpoint["history"]["peak_grad_norm"],
    }
    rows = {
        text: other for text, other in table["arms"].items() if other["folder"] != directory.name
    }
    table["arms"] = rows | {arm: row}
    storage.write_json(directory.parent / "branch.json", table)
    return row


def describe_first_collapse(row: ArmRow) -> str:
    if row["first_collapse"] is not None:
        return str(row["first_collapse"])
    if row.get("early_collapse") is not None:
        return f"{row['early_collapse']}, ungrokked"
    if row["diverged_step"] is not None:
        return "diverged"
    if not row.get("grokked", True):
        return "not grokked"
    return "none" if row["final_test_acc"] >= outcomes.SOLVED_ACCURACY else "none; ends low"


def report_table(table: BranchTable, output_directory: Path) -> None:
    """Print the table, and draw arms.png."""
    runs = read_arm_runs(output_directory)
    with plots.report_draw_errors(path := output_directory / "arms.png"):
        plots.draw_arms({arm: runs[row["folder"]] for arm, row in table["arms"].items()}, path)
    width = max(map(len, ["arm", *table["arms"]]))
    print(
        f"\n{'arm':{width}}  to step    first collapse  min test  final test  max non-hidden grad"
    )
    for arm, row in table["arms"].items():
        print(
            f"{arm:{width}}{row['last_step']:9}{describe_first_collapse(row):>18}"
            f"{row['min_test_acc']:10.2%}{row['final_test_acc']:12.2%}"
            f"{row['max_non_hidden_grad_norm']:21.3g}"
        )
    print(f"\nThe table is in {output_directory / 'branch.json'}, and the figure in {path}")
