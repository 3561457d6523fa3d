"""Sweeps: several values of a setting, run as worker processes."""

import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import branch
import train
from grok_collapse import run_directory, storage
from tests.helpers import ROOT, TINY_FLAGS, are_weights_equal, read_json, skip_curves

PROGRAM = f"""
import os
import sys

sys.path.insert(0, {str(ROOT)!r})
from grok_collapse import command_line, train

train.OPERATIONS["squares"] = lambda a, b: a * a + b * b
if "GROK_COLLAPSE_WORKER" in os.environ:
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
command_line(train)
"""


def test_list_prints_an_independent_command_for_each_combination(run_command):
    flags = f"{TINY_FLAGS} --list --wd 0.1, 0.2 --seed 0 1 1 --amsgrad --freeze token readout --tag"
    commands = [shlex.split(line) for line in run_command(train, flags, "a b").splitlines()]
    assert len(commands) == 4 and not list(Path().iterdir())
    assert commands[1][:2] == ["python", train.__file__]
    run_command(train, "", *commands[1][2:], "--steps", 0)
    (directory,) = Path("runs/paper").iterdir()
    assert directory.name.endswith("wd=0.2_amsgrad=true_freeze=token,readout_tag=a%20b_seed0")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--d-model 8 10", "must be a multiple of the 4 heads, not 10"),
        ("--opt muon adamw --momentum 0.5", "--momentum has no effect"),
        ("--steps 5 10", "two runs would share"),
        (
            f"--seed {' '.join(map(str, range(101)))} --p {' '.join(map(str, range(9, 109)))}",
            "limit",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_every_run_is_validated_before_any_starts(run_command, flags, message):
    run_command(train, f"{TINY_FLAGS} {flags}", error=message)


@skip_curves
@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_sweep_of_a_users_entry_saves_resumes_and_outlives_a_failed_run(run_command):
    Path("program.py").write_text(PROGRAM)
    flags = f"{TINY_FLAGS} --op squares --eval-every 50 --checkpoint-every 1000"
    command = [
        sys.executable,
        "program.py",
        *flags.split(),
        "--jobs",
        "2",
        "--out",
        "sweep",
        "--seed",
    ]
    with subprocess.Popen(
        [*command, "0", "1", "--steps", "1e8"], stdout=subprocess.DEVNULL
    ) as process:
        while len(list(Path("sweep").glob("*/run.json"))) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)  # to the parent alone, which asks its workers to stop
        assert process.wait() == 130
    directories = sorted(Path("sweep").glob("*_seed?"))
    last_steps = [max(run_directory.list_checkpoints(directory)) for directory in directories]
    assert last_steps == [read_json(d / "run.json")["log"]["step"][-1] for d in directories]

    steps = max(last_steps) + 5
    with storage.lock_directory(directories[0]):  # so seed 0 fails
        result = subprocess.run(
            [*command, "0", "1", "--steps", str(steps)], capture_output=True, text=True
        )
    assert result.returncode == 2 and "1 failed" in result.stderr
    assert "another command is writing" in result.stdout and Path("sweep/groups.csv").exists()
    train.OPERATIONS["squares"] = lambda a, b: a * a + b * b
    run_command(train, f"{flags} --seed 1 --steps {steps} --out alone")
    assert read_json("alone/run.json")["log"] == read_json(directories[1] / "run.json")["log"]
    paths = [run_directory.get_checkpoint_path(d, steps) for d in (Path("alone"), directories[1])]
    assert are_weights_equal(*map(train.load, paths))


@skip_curves
def test_branch_gives_several_runs_the_same_arms_in_one_group_each(run_command):
    for seed in (0, 1):
        run_command(train, f"{TINY_FLAGS} --seed {seed} --steps 20 --out seed{seed}")
    sources = "seed0/step_000010.pt seed1/step_000020.pt"
    run_command(branch, f"{sources} --arms control banana", error="unknown")
    run_command(branch, f"{sources} --steps 3 --out o --arms control freeze=readout")
    assert len(Path("o/groups.csv").read_text().splitlines()) == 1 + 2
    tables = [read_json(path) for path in sorted(Path("o").glob("*/branch.json"))]
    assert [[row["last_step"] for row in table["arms"].values()] for table in tables] == [
        [13, 13],
        [23, 23],
    ]
