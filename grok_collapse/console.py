"""What train.py prints: the progress table, the events, the summary and the benchmark."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import torch

from . import outcomes, runtime
from .cli import UsageError
from .config import override_config
from .schemas import Collapse, Events, LogRow, RunRecord

if TYPE_CHECKING:
    from train import Config

COLUMN_FORMATS = {"train_loss": ".3e", "train_acc": ".2%", "test_loss": ".3e", "test_acc": ".2%"}


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def describe_events(events: Events) -> list[str]:
    """Return a line for each event, in the order of their steps."""
    templates = [
        (
            events["memorized_step"],
            "memorized at step {}: training accuracy stays at 99.9% or more",
        ),
        (events["grok_step"], "grokked at step {}: test accuracy stays at 95% or more"),
        (events["freeze_step"], "frozen at step {}"),
        (events["diverged_step"], "diverged at step {}: the loss is not finite"),
    ]
    for collapse in outcomes.list_all_collapses(events):
        onset = "collapsed at step {}: both accuracies are below 90%"
        if collapse not in events["collapses"]:
            onset = "early collapse at step {}: both accuracies are below 90%, grokking unconfirmed"
        minima = "train {min_train_acc:.1%}, test {min_test_acc:.1%}".format(**collapse)
        templates.append((collapse["step"], onset))
        templates.append((collapse["recovered_step"], "recovered at step {}, from " + minima))
    return [text.format(step) for step, text in sorted(t for t in templates if t[0] is not None)]


class ProgressTable:
    """Prints about ten rows of a short run, or every 20th evaluation of a long one, and a row for
    each collapse. The log has every evaluation."""

    def __init__(self, config: Config, step: int, events: Events) -> None:
        self.first_step = step
        self.last_step = config.steps
        evaluation_count = (config.steps - step) // config.eval_every
        self.row_interval = config.eval_every * min(20, max(1, evaluation_count // 10))
        self.start_time = time.monotonic()
        self.events = copy.deepcopy(events)

        if config.freeze and events["freeze_step"] is None:
            if config.freeze_at is None and config.freeze_delay < 4 * config.eval_every:
                print("note: the freeze waits until grokking is confirmed, four evaluations later")
            elif (config.freeze_at or 0) > config.steps:
                print(f"note: --freeze-at {config.freeze_at} is past --steps {config.steps}")
        if 0 < config.decay_steps < config.steps:
            print(f"note: every learning rate is 0 from step {config.decay_steps}")
        titles = [f"{name.replace('_', ' '):>11}" for name in (*COLUMN_FORMATS, "time left")]
        print(f"{'step':>8}", *titles)

    def is_row_due(self, step: int, collapses: Sequence[Collapse]) -> bool:
        is_collapse = bool(collapses) and collapses[-1]["step"] == step
        return is_collapse or step == self.first_step or step % self.row_interval == 0

    def print_new_events(self, events: Events) -> None:
        if events != self.events:
            printed = describe_events(self.events)
            for line in describe_events(events):
                if line not in printed:
                    print(f"  * {line}")
            self.events = copy.deepcopy(events)

    def print_row(self, row: LogRow) -> None:
        time_left = ""
        if row["step"] > self.first_step:
            seconds_per_step = (time.monotonic() - self.start_time) / (
                row["step"] - self.first_step
            )
            time_left = format_duration(seconds_per_step * (self.last_step - row["step"]))
        cells = [f"{row.get(name):11{spec}}" for name, spec in COLUMN_FORMATS.items()]
        print(f"{row['step']:8}", *cells, f"{time_left:>11}")


def print_summary(run: RunRecord, directory: Path) -> None:
    summary = run["summary"]
    lines = describe_events(summary)
    if summary["grok_step"] is None:
        lines.append(f"did not grok by step {run['log']['step'][-1]}")
    if summary["early_collapses"] is None:
        lines.append("collapses before grokking: not recorded")
    if run.get("forward") == "textbook":
        lines.append("the forward pass computed every position of every example")
    if summary["min_test_acc"] is not None:
        lines.append(
            f"{summary['below_95']} evaluations below 95% test accuracy since grokking;"
            f" the lowest evaluation is {summary['min_test_acc']:.1%}"
        )
    print("\nSummary:", *lines, sep="\n  ")
    print(f"The log is {directory / 'run.json'}, and the figure {directory / 'curves.png'}")


# ---------------------------------------------------------------------------------------- benchmark


def time_steps(loop: Iterator[object], step_count: int, device: str) -> list[float]:
    """Advance a training loop, and return the seconds that each step took."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    times = [time.perf_counter()]
    for _ in itertools.islice(loop, step_count):
        synchronize()
        times.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(times)]


def print_benchmark(config: Config, start_loop: Callable[[Config], Iterator[object]]) -> None:
    """Time the two forward passes in turns, so that a busy machine slows both equally."""
    loops = {
        name: start_loop(override_config(config, forward=name)) for name in ("textbook", "fast")
    }
    step_count = 2 if config.device == "cpu" else 50
    seconds: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(8):
        for name, loop in loops.items():
            seconds[name] += time_steps(loop, 2 + step_count, config.device)[2:]  # 2 to warm up
    if not all(seconds.values()):
        raise UsageError("the run diverged before any step could be timed")
    textbook = 1000 * median(seconds["textbook"])
    fast = 1000 * median(seconds["fast"])
    env = runtime.get_environment(config.device)
    print(f"depth {config.depth}:", ", ".join(f"{key} {value}" for key, value in env.items()))
    print(f"textbook {textbook:.2f} ms a step, fast {fast:.2f} ms, ratio {textbook / fast:.2f}x")
