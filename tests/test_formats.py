"""Files of earlier formats, which those releases wrote, and files that are corrupt."""

import dataclasses
import json
import zipfile
from pathlib import Path

import pytest
import torch

import branch
import fourier
import grok_collapse
import train
from grok_collapse import (
    comparison,
    schemas,
)
from tests.helpers import (
    GELU_EDIT,
    ROOT,
    TINY_FLAGS,
    are_weights_equal,
    import_edited_train,
    read_files,
    read_json,
    skip_curves,
    start_tiny,
    train_to_end,
    write_run,
)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_files_of_earlier_releases_open_resume_fork_and_draw(run_command, number):
    zipfile.ZipFile(
        ROOT / f"tests/archives/format{number}.zip"
    ).extractall()  # written by those releases
    old = read_json("run/run.json")
    saved = torch.load("run/step_000010.pt")
    state = train.load("run/step_000010.pt")
    assert old["format"] == saved["format"] == number
    assert all(torch.equal(w, saved["model"][k]) for k, w in state.model.state_dict().items())
    momentum = state.optimizers[0].state[state.model.blocks[0].qkv.weight]["momentum"]
    assert torch.equal(momentum, saved["optimizers"][0][0]["momentum"])
    gelu = import_edited_train(Path.cwd(), *GELU_EDIT)
    run_command(gelu, f"{TINY_FLAGS} --out run", error="other code")
    run_command(train, f"{TINY_FLAGS} --beta1 0.5 --out run", error="--beta1 is 0.9, requested 0.5")
    resume = "--resume" if number >= 3 else ""  # these record their code, which has since changed
    assert "resuming at step 10" in run_command(
        train, f"{TINY_FLAGS} --steps 20 --out run {resume}"
    )
    log = read_json("run/run.json")["log"]
    assert all(log[name][:3] == column for name, column in old["log"].items())
    assert log["test_loss"][-1] == pytest.approx(
        train.evaluate(train_to_end(start_tiny(steps=20)))["test_loss"], 1e-3
    )
    printed = run_command(
        branch, f"run/step_000010.pt --steps 10 --arms control --out forks {resume}"
    )
    assert "resuming at step 15" in printed and "not drawn" not in printed
    forked = read_json("forks/control/run.json")["log"]
    assert forked["test_loss"][-1] == pytest.approx(log["test_loss"][-1], rel=1e-3)
    assert "not drawn" not in run_command(fourier, "run --all")
    assert read_json("run/fourier.json")["checkpoints"][0]["test_acc"] == old["log"]["test_acc"][-1]


@skip_curves
def test_format_2_runs_that_were_changed_by_hand_open_whole(run_command):
    zipfile.ZipFile(ROOT / "tests/archives/format2.zip").extractall()
    grok_collapse.compare(".", "compared")
    assert len(Path("compared/groups.csv").read_text().splitlines()) == 1 + 6
    for name in ("own_task", "own_options", "own_optimizers"):
        state = train.load(f"{name}/step_000010.pt")
        logged = read_json(f"{name}/run.json")["log"]["test_loss"][-1]
        assert train.evaluate(state)["test_loss"] == pytest.approx(logged, 1e-5)
        state.model.config = dataclasses.replace(state.config, steps=15)
        if name == "own_optimizers":
            with pytest.raises(ValueError, match="can only be analysed"):
                train.step(state)
        else:
            arm = train_to_end(branch.fork(state, 5))
            assert "custom" in train.run(state, name)["config"].values()
            assert are_weights_equal(train.load(f"{name}/step_000015.pt"), arm)
    grid = train.load("own_task/step_000015.pt").grid
    assert torch.equal(grid.answers, (grid.a * grid.b + 1) % 7)
    for step in (10, 13):  # on and off the log's grid
        with pytest.raises(ValueError, match="other code"):
            train.load(f"gelu/step_0000{step}.pt")
    gelu = import_edited_train(Path.cwd(), *GELU_EDIT)
    assert "resuming at step 13" in run_command(gelu, f"{TINY_FLAGS} --steps 15 --out gelu")


@skip_curves
def test_a_finished_run_of_an_earlier_release_is_reported_and_left_unchanged(run_command):
    zipfile.ZipFile(ROOT / "tests/archives/format4.zip").extractall()
    files = read_files("run")
    printed = run_command(train, f"{TINY_FLAGS} --steps 10 --out run")
    assert "finished at step 10" in printed and "before grokking: not recorded" in printed
    state = start_tiny(steps=10)
    train.run(state, "run")
    assert are_weights_equal(state, train.load("run/step_000010.pt")) and read_files("run") == files
    flags = "run/step_000010.pt --steps 5 --arms control --close-up --out forks"
    assert "finished at step 15" in run_command(branch, flags)
    assert read_json("forks/control/close_up.json")["format"] == 4


@skip_curves
def test_buffers_that_format_4_stored_after_the_forward_pass_advance_only_once(run_command):
    zipfile.ZipFile(ROOT / "tests/archives/format4.zip").extractall()
    script = import_edited_train(
        Path.cwd(), "self.norm = make_norm(config)", "self.norm = nn.BatchNorm1d(d)"
    )
    run_command(script, f"{TINY_FLAGS} --steps 20 --out batch_norm --resume")
    assert script.load("batch_norm/step_000020.pt").model.norm.num_batches_tracked == 21


@pytest.mark.parametrize(
    "section, key, value, message",
    [
        ("config", "steps", ..., "run.json is corrupt: config.steps is missing, expected int"),
        ("summary", "grok_step", "soon", "summary.grok_step has type str, expected int or null"),
        ("summary", "collapses", [{}], "summary.collapses[0].step is missing"),
        ("log", "test_acc", [0.5, "x"], "log.test_acc[1] has type str"),
        ("log", "test_acc", [0.5], "log.test_acc must list 2 values"),
    ],
)
def test_a_corrupt_record_gets_one_line_with_its_key(run_command, section, key, value, message):
    write_run("o", start_tiny(steps=5))
    run = read_json("o/run.json")
    run[section][key] = value
    if value is ...:
        del run[section][key]
    Path("o/run.json").write_text(json.dumps(run))
    run_command(comparison, "o --out compared", error=message)


def test_a_bug_is_not_reported_as_a_corrupt_file(run_command, monkeypatch):
    write_run("o", start_tiny(steps=5))
    monkeypatch.setattr(schemas, "migrate_fork", lambda content: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        run_command(comparison, "o --out compared")
