"""Forks, and the command line of branch.py."""

import copy
import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch

import branch
import train
from grok_collapse import (
    arms,
    fork_directory,
    run_directory,
)
from tests.helpers import (
    ROOT,
    TINY,
    TINY_FLAGS,
    are_weights_equal,
    assert_same_run,
    import_edited_train,
    read_files,
    read_json,
    skip_curves,
    start_tiny,
    train_to_end,
    write_run,
)


@skip_curves
def test_arms_are_matched_by_construction(run_command):
    run_command(train, f"{TINY_FLAGS} --steps 40 --opt stable-muon --freeze-at 25 --out parent")
    before = read_files("parent")
    flags = "parent/step_000020.pt --eval-every 2 --steps"
    arm_texts = ["lr=0.003+loss=accurate", "control", "freeze=hidden", "freeze=none"]
    run_command(branch, f"{flags} 20 --out one --arms", *arm_texts)
    run_command(branch, f"{flags} 7 --out two --arms", *reversed(arm_texts))
    run_command(branch, f"{flags} 20 --out two --arms", *reversed(arm_texts))
    assert read_files("parent") == before
    assert are_weights_equal(
        *map(train.load, ["parent/step_000040.pt", "one/control/step_000040.pt"])
    )
    rows = read_json("one/branch.json")["arms"]
    assert list(rows) == arm_texts and rows == read_json("two/branch.json")["arms"]
    runs = [read_json(f"one/{row['folder']}/run.json") for row in rows.values()]
    assert [run["summary"]["freeze_step"] for run in runs] == [25, 25, 20, None]
    assert len({run["log"]["test_loss"][0] for run in runs}) == 1
    assert len({run["log"]["test_loss"][-1] for run in runs}) == 4
    assert runs[0]["log"]["step"] == list(range(20, 41, 2))
    run_command(branch, "parent/step_000020.pt --eval-every 1 --steps 20 --arms control --out each")
    log = read_json("each/control/run.json")["log"]
    norms = list(map(math.hypot, log["embed_grad_norm"], log["readout_grad_norm"], strict=True))
    assert rows["control"]["max_non_hidden_grad_norm"] == pytest.approx(max(norms[1:]))
    for row in rows.values():
        assert_same_run(f"one/{row['folder']}", f"two/{row['folder']}")


def test_a_fork_shares_nothing_and_counts_its_own_collapses():
    parent = train_to_end(start_tiny(steps=10))
    parent.history.grok_step = 5
    parent.history.collapses = [{"step": 7, "recovered_step": 8}]
    untouched = copy.deepcopy(parent)
    arm = branch.fork(parent, 5)
    assert are_weights_equal(arm, parent) and (arm.history.grok_step, arm.history.collapses) == (
        5,
        [],
    )
    assert train_to_end(arm).history.collapses[0]["step"] == 10  # this model is still near chance
    for state in (parent, untouched):
        train.step(state)
    assert are_weights_equal(parent, untouched)


def test_arms_as_people_type_them():
    typed = "Control, freeze=Readout, token + LR=1e+0 embed_wd=0,".split()
    names = [arms.get_directory_name(arm, train.Config()) for arm in arms.join_arm_words(typed)]
    assert names == ["control", "freeze=token,readout+lr=1", "embed-wd=0"]
    assert arms.parse_arm("freeze=none+lr=2", train.Config()) == {"freeze": (), "lr": 2}
    assert branch.fork(start_tiny(opt="adamw"), 1, lr=0.5).config.readout_lr == 0.5


@skip_curves
def test_bad_forks_get_one_line_before_any_work(run_command):
    run_command(train, f"{TINY_FLAGS} --steps 20 --out parent")
    run_command(branch, "parent/step_000010.pt --steps 2 --arms control --out taken")
    run_command(branch, "parent", error="no collapse")
    replay = "parent/step_000010.pt --steps 2 --arms control --out taken --close-up --threads 2"
    run_command(branch, replay, error="cannot replay")
    torch.set_num_threads(1)
    run_command(branch, "parent/run.json", error="not a checkpoint")
    for flags, message in {
        "--arms control banana": "unknown",
        "--arms control p=11": "cannot change mid-run",
        "--arms control lr=fast": "not a number",
        "--arms control loss=huber": "must be one of",
        "--arms lr=0.1 LR=1e-1": "twice",
        "--arms freeze=token+freeze-at=3": "before the fork",
        "--arms decay-steps=5": "all 0 from step 5",
        "--arms warmup=5": "before the fork",
        "--arms tag=mine": "cannot change mid-run",
        "--arms control --close-up lr=1": "not among",
        "--eval-every 0": "must be between",
        "--out parent": "a run's own directory",
        "--out taken --arms lr=1": "another state",
    }.items():
        run_command(branch, f"parent/step_000020.pt --steps 2 {flags}", error=message)


def test_the_demo_state_is_a_healthy_paper_size_run():
    state = train.load(branch.DEMO)
    assert branch.DEMO.stat().st_size < 3e6 and train.run_name(state.config) == "muon_seed0"
    parent = read_json(ROOT / "results/paper/muon_seed0/run.json")["summary"]
    assert state.history.grok_step == parent["grok_step"]
    assert 250 < parent["collapses"][0]["step"] - state.step < branch.DEMO_STEPS - 50
    train.step(state)
    assert state.train_acc == 1 and train.evaluate(state)["test_acc"] > 0.95


@pytest.mark.parametrize(
    "changes, is_ineffective",
    [
        ({"readout_lr": 0.5}, True),
        ({"beta2": 0.5}, True),
        ({"beta2": 0.5, "freeze": "readout"}, False),
        ({"readout_lr": 0.5, "freeze": "readout", "freeze_at": None}, False),  # after grokking
        ({"lr": 0, "wd": 0}, False),
    ],
)
def test_an_arm_that_reaches_only_frozen_weights_is_rejected(changes, is_ineffective):
    parent = train_to_end(start_tiny(steps=2, opt="stable-muon", freeze_at=1))
    if is_ineffective:
        with pytest.raises(ValueError, match="reaches no weight"):
            branch.fork(parent, 2, **changes)
    else:
        control = branch.fork(parent, 2, **{k: v for k, v in changes.items() if "freeze" in k})
        assert not are_weights_equal(
            train_to_end(branch.fork(parent, 2, **changes)), train_to_end(control)
        )


def test_a_new_optimizer_brings_its_defaults_and_keeps_the_moments_of_its_kind():
    parent = train_to_end(start_tiny(opt="adamw", lr=0.03, steps=3))
    arm = branch.fork(parent, 1, opt="muon")
    assert dataclasses.replace(arm.config, steps=3) == start_tiny(steps=3).config
    assert [group["lr"] for group in arm.optimizers[1].param_groups] == [1e-3, 2.5e-4]
    assert not arm.optimizers[0].state
    assert train_to_end(arm).optimizers[1].state[arm.model.readout.weight]["step"] == 4
    assert parent.optimizers[0].state[parent.model.readout.weight]["step"] == 3


@skip_curves
def test_a_table_of_forks_has_one_parent_and_no_stale_close_up(run_command):
    run_command(train, f"{TINY_FLAGS} --steps 10 --out a")
    run_command(train, f"{TINY_FLAGS} --steps 10 --freeze hidden --freeze-at 10 --out b")
    run_command(branch, "a/step_000010.pt --steps 1 --arms control --close-up --out o")
    run_command(branch, "b/step_000010.pt --arms control --out o", error="another state")
    run_command(branch, "a/step_000010.pt --steps 1 --arms control --out o")
    assert Path("o/control/close_up.json").exists()
    assert "removed" in run_command(branch, "a/step_000010.pt --steps 2 --arms control --out o")
    assert not Path("o/control/close_up.json").exists()
    table = read_json("o/branch.json")
    del table["arms"]["control"]["last_step"]
    Path("o/branch.json").write_text(json.dumps(table))
    run_command(
        branch,
        "a/step_000010.pt --steps 2 --arms lr=1 --out o",
        error="arms.control.last_step is missing, expected int",
    )


def test_an_arm_that_freezes_an_unused_readout_is_rejected(run_command, monkeypatch):
    edit = "return self.readout(final)", "return final @ self.token.weight[:-1].T"
    edited_train = import_edited_train(Path.cwd(), *edit)
    monkeypatch.setattr(branch, "train", edited_train)
    with pytest.raises(ValueError, match="--freeze has no effect"):
        branch.fork(edited_train.start(edited_train.configure(**TINY)), 1, freeze="readout")


def test_a_run_is_forked_between_the_previous_recovery_and_the_requested_collapse(run_command):
    minima = {"min_train_acc": 0.1, "min_test_acc": 0.1}
    collapses = [{"step": step, "recovered_step": step + 50} | minima for step in (900, 1500, 1800)]
    write_run("o", start_tiny(steps=0), collapses=collapses)
    for step in (500, 600, 700, 1200, 1201):
        run_directory.get_checkpoint_path(Path("o"), step).touch()
    names = [fork_directory.find_fork_checkpoint(Path("o"), number).name for number in (1, 2)]
    assert names == ["step_000600.pt", "step_001200.pt"]
    run_command(branch, "o --collapse 3", error="no checkpoint between steps 1550 and 1500")
    run_command(branch, "o --collapse 4", error="no collapse number 4 (3 since grokking)")
