"""The whole result at small size: grokking, a collapse, and both mitigations."""

import shutil
from pathlib import Path

import branch
import fourier
import train
from grok_collapse import (
    console,
    fork_directory,
)
from grok_collapse.plots import draw_close_up
from tests.helpers import (
    read_json,
    skip_curves,
    start_tiny,
    train_to_end,
)


@skip_curves
def test_muon_groks_and_collapses_and_the_freeze_or_the_accurate_loss_prevents_it(
    collapsed_run, run_command
):
    summary = read_json(collapsed_run / "run.json")["summary"]
    collapse = summary["collapses"][0]
    assert (
        summary["memorized_step"]
        < summary["grok_step"]
        < collapse["step"]
        < collapse["recovered_step"]
    )
    steps = collapse["step"] - train.load(fork_directory.find_fork_checkpoint(collapsed_run)).step
    assert 75 <= steps < 75 + 50
    arm_texts = "control freeze=token,position,readout loss=accurate"
    run_command(
        branch,
        f"--steps {steps + 10} --out o --close-up control --arms {arm_texts} --",
        collapsed_run,
    )
    rows = read_json("o/branch.json")["arms"]
    assert [row["first_collapse"] for row in rows.values()] == [collapse["step"], None, None]

    close = read_json("o/control/close_up.json")
    draw_close_up(close, 0.9, [], Path("close_up.png"))
    assert close["window"][1] < collapse["step"] and collapse["step"] in close["spectra"]["step"]
    accuracies = close["steps"]["train_acc"]
    assert train.evaluate(train.load("o/control/lowest.pt"))["train_acc"] == min(accuracies)
    run_command(fourier, "o/control/after_fall.pt --against o/control/before_fall.pt")
    entry = read_json("o/control/fourier.json")["checkpoints"][0]
    assert (entry["against"]["step"], entry["step"]) == (collapse["step"] - 1, collapse["step"])
    assert entry["against"]["swap"]["W1_h1"] < 0.9 and entry["against"]["swap"] == close["swap"]


def test_the_quick_start_prints_under_30_lines_with_the_collapse(collapsed_run, run_command):
    collapse = read_json(collapsed_run / "run.json")["summary"]["collapses"][0]["step"]
    Path("o").mkdir()
    shutil.copy(fork_directory.find_fork_checkpoint(collapsed_run), "o")
    lines = run_command(
        train, f"--preset small --beta2 0.99 --steps {collapse + 5} --out o"
    ).splitlines()
    (row,) = [line.split() for line in lines if line.split()[:1] == [str(collapse)]]
    assert float(row[2][:-1]) < 90 and len(lines) < 30


def test_the_summary_shows_a_collapse_before_grokking(capsys):
    collapse = {"step": 3, "min_train_acc": 0.5, "min_test_acc": 0.25, "recovered_step": 4}
    run = train.record(train_to_end(start_tiny(steps=5)))
    run["summary"]["early_collapses"] = [collapse]
    console.print_summary(run, Path("o"))
    assert capsys.readouterr().out.splitlines()[2:5] == [
        "  early collapse at step 3: both accuracies are below 90%, grokking unconfirmed",
        "  recovered at step 4, from train 50.0%, test 25.0%",
        "  did not grok by step 5",
    ]
