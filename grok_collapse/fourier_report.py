"""The report of fourier.py: selecting its checkpoints, merging it into a file, and printing it."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import cast

from . import cli, plots, run_directory, schemas, storage
from .cli import UsageError
from .config import find_setting_difference
from .schemas import FourierEntry, ModelComparison, RunRecord, Scores, StoredConfig
from .serialization import CodeMismatchError

# ---------------------------------------------------------------------------- selecting checkpoints


def select_steps(run: RunRecord, saved_steps: list[int]) -> list[int]:
    """The paper's rule: every 25th checkpoint (5th without Newton-Schulz), the last, and the first
    at or after each of the `event_steps`."""
    config = run["config"]
    interval = config["checkpoint_every"] * (5 if config["opt"] == "muon-no-ns" else 25)
    grok_step = run["summary"]["grok_step"]
    rows = zip(run["log"]["step"], run["log"]["test_acc"], strict=True)
    accuracy = {step: test_acc for step, test_acc in rows if test_acc}
    grokked_steps = [step for step in accuracy if grok_step is not None and step >= grok_step]
    event_steps = [
        grok_step,
        run["summary"]["freeze_step"],
        next((step for step in accuracy if accuracy[step] >= 0.99), None),
        next((step for step in grokked_steps if accuracy[step] < 0.9), None),
        max(accuracy, key=lambda step: accuracy[step], default=None),
        min(grokked_steps, key=lambda step: accuracy[step], default=None),
    ]
    selected = {step for step in saved_steps if step % interval == 0} | {saved_steps[-1]}
    for event_step in event_steps:
        if event_step is not None:
            selected.add(
                next((step for step in saved_steps if step >= event_step), saved_steps[-1])
            )
    return sorted(selected)


def select_checkpoints(
    source: Path, select_all: bool, load_config: Callable[[Path], StoredConfig]
) -> dict[Path, StoredConfig]:
    """Return the checkpoints to analyse, with their configs: `source` itself, or a run's.

    A run that was resumed after a code change has checkpoints for which `load_config` raises
    CodeMismatchError. They are skipped, and the selection is repeated among the others.
    """
    if not source.is_dir():
        return {source: load_config(source)}
    paths = run_directory.list_checkpoints(source)
    if not paths:
        raise UsageError(f"{source} has no checkpoints, expected a directory that train.py wrote")
    run = schemas.read_run(source / "run.json")
    candidates = [step for step in paths if step != run["summary"]["diverged_step"]] or list(paths)

    configs: dict[int, StoredConfig] = {}
    skipped_steps = []
    while True:
        steps = candidates if select_all else select_steps(run, candidates)
        step = next((step for step in steps if step not in configs), None)
        if step is None:
            break
        try:
            configs[step] = load_config(paths[step])
        except CodeMismatchError:
            candidates.remove(step)
            skipped_steps.append(step)
            if not candidates:
                raise
    if skipped_steps:
        names = ", ".join(paths[step].name for step in sorted(skipped_steps))
        print(f"{source}: skipping the checkpoints that other code wrote: {names}")
    return {paths[step]: configs[step] for step in steps}


# ------------------------------------------------------------------------------------- output files

TRAINING_FILE_STEMS = ("run", "curves", "branch", "arms", "close_up")


def get_report_path(out: str | None, checkpoint_path: Path) -> Path:
    """Resolve the value of --out, which may name a file or a directory."""
    if out is None:
        return checkpoint_path.with_name("fourier.json")
    path = cli.parse_path(out)
    if path.is_dir() or out.endswith(("/", os.sep)):
        return path / "fourier.json"
    if path.suffix.lower() in (".pt", ".png") or path.stem.lower() in TRAINING_FILE_STEMS:
        raise UsageError(f"--out {path} names another kind of file, expected one like fourier.json")
    return path


def get_circuit_path(report_path: Path) -> Path:
    if report_path.stem == "fourier":
        return report_path.with_name("circuit.png")
    return report_path.with_name(f"{report_path.stem}_circuit.png")


def find_config_difference(stored: StoredConfig, current: StoredConfig) -> str | None:
    """Describe a setting that differs, ignoring any that Config has gained since `stored`."""
    return find_setting_difference({**current, **stored}, current)


def read_entries(path: Path, config: StoredConfig, seed: int) -> list[FourierEntry]:
    """Return the entries at `path`, if any. Reject a report of another run or another seed."""
    if not path.exists():
        return []
    try:
        report = schemas.read_fourier_report(path)
    except storage.CorruptFileError as error:
        raise UsageError(
            f"{path} is another kind of file ({error}): move it, or choose another --out"
        ) from None
    if report["seed"] != seed:
        raise UsageError(
            f"{path} was made with --seed {report['seed']}, not {seed}: choose another --out"
        )
    entries = report["checkpoints"]
    differences = [find_config_difference(entry["config"], config) for entry in entries]
    if differences and all(differences):  # one command can put several runs into a report
        raise UsageError(
            f"{path} is the report of another run ({differences[0]}): choose another --out"
        )
    return entries


def validate_output(path: Path, config: StoredConfig, seed: int) -> None:
    """Check that the report at `path` can be extended, and that its figures can be replaced."""
    if not read_entries(path, config, seed):  # the power map of a format 1 report has no signature
        plots.validate_replaceable(path.with_suffix(".png"))
    plots.validate_replaceable(get_circuit_path(path))


# ------------------------------------------------------------------------------------------ merging


def is_same_value(stored: float, current: float) -> bool:
    """Whether two measurements differ by no more than another CPU's rounding."""
    if math.isnan(stored) and math.isnan(current):
        return True
    return math.isclose(stored, current, rel_tol=1e-4, abs_tol=1e-6)


def can_merge(stored: FourierEntry, new: FourierEntry) -> bool:
    """An entry has one control and one --against checkpoint. Any other needs a second entry."""
    if stored["control"] != new["control"]:
        return False
    if "against" not in stored or "against" not in new:
        return True
    is_same_step = stored["against"]["step"] == new["against"]["step"]
    return is_same_step and is_same_value(
        stored["against"]["readout_cosine"], new["against"]["readout_cosine"]
    )


def merge_records(stored: Mapping[str, object], new: Mapping[str, object]) -> dict[str, object]:
    """A recursive `stored | new`, so that a stage that only `stored` has is kept."""
    merged = dict(stored)
    for key, value in new.items():
        stored_value = stored.get(key)
        if isinstance(stored_value, dict) and isinstance(value, dict):
            value = merge_records(stored_value, value)
        merged[key] = value
    return merged


def merge_entry(entries: list[FourierEntry], new: FourierEntry, path: Path) -> None:
    """Merge `new` into the entry of the same checkpoint, or append it."""
    indices = [
        index
        for index, stored in enumerate(entries)
        if stored["step"] == new["step"]
        and not find_config_difference(stored["config"], new["config"])
    ]
    # Runs with equal settings can differ in their code or their fork. The spectrum reveals that.
    stored_values = [entries[index]["effective_pairs"] for index in indices]
    is_same_model = [is_same_value(value, new["effective_pairs"]) for value in stored_values]
    if indices and not any(is_same_model):
        raise UsageError(
            f"{path} is the report of another run (effective_pairs at step {new['step']}: stored"
            f" {stored_values[0]:.6g}, measured {new['effective_pairs']:.6g}): choose another --out"
        )
    for index in compress(indices, is_same_model):
        if can_merge(entries[index], new):
            entries[index] = cast(FourierEntry, merge_records(entries[index], new))
            return
    entries.append(new)


def update_report(path: Path, new_entries: list[FourierEntry], seed: int) -> None:
    """Write `new_entries` to the report at `path`, keeping every result that it already has."""
    entries = read_entries(path, new_entries[0]["config"], seed)
    if entries:
        for entry in new_entries:
            merge_entry(entries, entry, path)
        entries.sort(key=lambda entry: entry["step"])
    else:
        entries = new_entries
    report: schemas.FourierReport = {"seed": seed, "checkpoints": entries}
    storage.write_json(path, report)


# ----------------------------------------------------------------------------------------- printing

LABEL_DESCRIPTIONS = {
    "healthy": "the model solves the task",
    "masked": "the task family solves the task, but the whole model does not",
    "failed": "neither the model nor its task family solves the task",
}
LEAK_DESCRIPTION = (
    "the task family passes only with training answers averaged in, so no circuit is shown"
)


def print_table(
    title: str, rows: Mapping[str, Mapping[str, object]], columns: Sequence[str]
) -> None:
    """Print `columns` of each row as percentages."""
    widths = {column: max(len(column), 7) + 2 for column in columns}
    header = "".join(f"{column.replace('_', ' '):>{widths[column]}}" for column in columns)
    print(f"\n  {title:26}{header}")
    for name, row in rows.items():
        cells = "".join(f"{row[column]:{widths[column]}.2%}" for column in columns)
        print(f"  {name:26}{cells}")


def print_summary(path: Path, entry: FourierEntry) -> None:
    """Print the two lines that every analysed checkpoint gets."""
    print(f"{path}: {entry['label']} ({entry['leak_free_label']} under the leak-free control)")
    refit = f", refitted readout {entry['refit']:.2%}" if "refit" in entry else ""
    print(
        f"  held out: model {entry['test_acc']:.2%}, task family alone"
        f" {entry['alone_held_out']:.2%}, leak-free {entry['leak_free']:.2%}{refit};"
        f" {entry['effective_pairs']:.1f} effective pairs"
    )


def print_tables(entry: FourierEntry) -> None:
    description = LABEL_DESCRIPTIONS[entry["label"]]
    if entry["label"] != "failed" and entry["leak_free_label"] == "failed":
        description = LEAK_DESCRIPTION
    print(f"\nAt step {entry['step']}, {description}.")
    print("The accuracies below are on the full grid, except the leak-free ones and the swap.")
    print_table("family", entry["families"], ["share", "alone", "removed"])

    tests = entry["inside"]
    alone = f"{entry['alone']:.2%} (leak-free {entry['leak_free']:.2%})"
    print(f"""
  Inside the task family, which alone scores {alone}:
    frequencies relocated        {fmean(tests["relocate"]):8.2%}
    phases scrambled, per pair   {fmean(tests["scramble_pairs"]):8.2%}
    phases scrambled, per channel{fmean(tests["scramble_channels"]):8.2%}
    the five strongest alone     {tests["top_five_alone"]:8.2%}  frequencies {tests["top_five"]}
    pairs needed for 95%         {tests["pairs_needed"] or "none do":>8}""")

    margins = {part: f"{row['mean']:+.2f}" for part, row in entry["masking"]["margins"].items()}
    alpha = entry["masking"]["alpha_needed"]
    outcome = "never reaches 95%" if alpha is None else f"first reaches 95% at {alpha}"
    print(
        f"\n  The mean margin is {margins['full']}: {margins['task']} from the task family,"
        f" {margins['remainder']} from the remainder."
    )
    print(f"  With the family scaled by 0 to 6, the model {outcome}.")

    if "stages" in entry:
        print_table("edited stage", entry["stages"], list(next(iter(entry["stages"].values()))))
        blocks = {f"block{index}": row for index, row in enumerate(entry["direct_readout"])}
        print_table("direct readout after", blocks, ["accuracy", "alone", "leak_free"])
    if "against" in entry:
        print_comparison(entry["against"])


def print_comparison(comparison: ModelComparison) -> None:
    print(
        f"\nAgainst step {comparison['step']}: Jaccard index {comparison['jaccard']:.2f},"
        f" power cosine {comparison['power_cosine']:.4f},"
        f" readout cosine {comparison['readout_cosine']:.4f}"
    )
    rows = {
        "this state, other readout": comparison["this_state_other_readout"],
        "other state, this readout": comparison["other_state_this_readout"],
    }
    print_table("cross-readout", rows, ["accuracy", "alone", "leak_free"])
    swap = comparison["swap"]
    print_table("swap (0 other, 1 this)", {"held out": swap}, list(swap))
    for stage, patches in comparison["patch_into_this"].items():
        print_table(f"other's {stage}", patches, ["own_readout", "donor_readout"])


def print_lookup_table(scores: Scores) -> None:
    print(f"""A lookup table stores the training answers and has no circuit. On held-out pairs:
  unedited                          {scores["test_acc"]:8.2%}
  filtered to the addition family   {scores["alone_held_out"]:8.2%}
  under the leak-free control       {scores["leak_free"]:8.2%}
The filter averages over all pairs with the same answer, training pairs included.
So a high filtered score shows a circuit only if the leak-free score is high too.""")
