"""A run's directory: its files, resuming, signals, and what it rejects."""

import copy
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import branch
import fourier
import grok_collapse
import make_figures
import train
from grok_collapse import (
    arms,
    run_directory,
    storage,
)
from tests.helpers import (
    GELU_EDIT,
    ROOT,
    TINY_FLAGS,
    are_weights_equal,
    assert_same_run,
    import_edited_train,
    read_json,
    skip_curves,
    start_tiny,
    train_to_end,
)


@skip_curves
@pytest.mark.parametrize(
    "flags",
    ["--warmup 15 --decay-steps 30", "--batch-size 9 --clip 0.1", "--momentum 0.5 --ns-steps 3"],
)
def test_the_follow_up_settings_resume_and_fork_to_the_same_bits(run_command, flags):
    run_command(train, f"{TINY_FLAGS} {flags} --steps 20 --out whole")
    for steps in (13, 20):
        run_command(train, f"{TINY_FLAGS} {flags} --steps {steps}")
    (directory,) = Path("runs/paper").iterdir()
    assert_same_run("whole", directory)
    whole = train.load("whole/step_000020.pt")
    arm = flags.replace(" --", "+").replace(" ", "=")
    assert all(item in directory.name for item in arm[2:].split("+"))
    assert are_weights_equal(
        train_to_end(branch.fork(train.load("whole/step_000010.pt"), 10)), whole
    )
    assert are_weights_equal(
        train_to_end(branch.fork(start_tiny(), 20, **arms.parse_arm(arm, whole.config))), whole
    )
    assert not are_weights_equal(whole, train_to_end(start_tiny(steps=20)))


def test_the_callers_autocast_applies_and_its_random_state_is_left_alone(tmp_path):
    before = torch.get_rng_state()
    dtypes = set()
    state = start_tiny(steps=60, batch_size=25, d_model=32)
    state.model.readout.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    with torch.autocast("cpu"):
        train_to_end(state)
    assert dtypes == {torch.bfloat16} and state.train_acc > 0.9
    train.run(branch.fork(start_tiny(), 2), tmp_path)
    assert torch.equal(before, torch.get_rng_state())


def test_a_run_writes_the_files_and_the_figure_that_the_docs_say(run_command):
    printed = run_command(train, f"{TINY_FLAGS} --steps 23 --freeze Token, readout --freeze-at 1e1")
    (directory,) = Path("runs/paper").iterdir()
    names = [
        "curves.png",
        "run.json",
        "source",
        "step_000010.pt",
        "step_000020.pt",
        "step_000023.pt",
    ]
    assert sorted(path.name for path in directory.iterdir()) == names
    run = read_json(directory / "run.json")
    assert run["log"]["step"] == [0, 5, 10, 15, 20, 23] and "frozen at step 10" in printed
    assert run["log"]["readout_step_norm"][3:] == [0, 0, 0] and run["summary"]["below_95"] == 0
    assert (ROOT / "train.py").read_text() in [
        p.read_text() for p in (directory / "source").iterdir()
    ]
    saved = torch.load(directory / names[-1], weights_only=True)
    textbook = start_tiny(forward="textbook")
    textbook.model.load_state_dict(saved["model"])
    assert train.evaluate(textbook)["test_loss"] == pytest.approx(run["log"]["test_loss"][-1], 1e-5)
    manual = (ROOT / "docs/formats.md").read_text()
    columns = [
        re.sub("^(hidden|embed|readout)(?=_.*norm)", "GROUP", column) for column in run["log"]
    ]
    assert not [
        key for key in [*run, *run["summary"], *saved, *columns] if f"`{key}`" not in manual
    ]


@skip_curves
@pytest.mark.parametrize("corruption", ["none", "cut", "flipped", "all", "log"])
@pytest.mark.parametrize("opt", ["stable-muon --freeze-at 14", "adamw"])
def test_an_extended_run_is_the_uninterrupted_run(run_command, corruption, opt):
    flags = f"{TINY_FLAGS} --opt {opt}"
    run_command(train, f"{flags} --steps 40 --out whole")
    run_command(train, f"{flags} --steps 23 --out", "in pièces")
    directory = Path("in pièces")
    newest = directory / "step_000023.pt"
    data = bytearray(newest.read_bytes())
    if corruption == "flipped":
        data[data.index(train.load(newest).model.readout.weight.detach().numpy().tobytes())] ^= 1
        newest.write_bytes(data)
    cut = {"cut": [newest], "all": directory.glob("*.pt"), "log": [directory / "run.json"]}
    for path in cut.get(corruption, ()):
        path.write_bytes(path.read_bytes()[:500])
    printed = run_command(train, f"{flags} --steps 40 --out", directory)
    assert f"at step { ({'cut': 20, 'flipped': 20, 'all': 0}.get(corruption, 23)) }\n" in printed
    assert_same_run("whole", directory)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_run_survives_ctrl_c_and_kill(run_command):
    flags = f"{TINY_FLAGS} --steps 200 --eval-every 50 --checkpoint-every 25 --threads 1 --out"
    for stop, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        argv = [sys.executable, ROOT / "train.py", *flags.split(), "stopped"]
        saved = len(run_directory.list_checkpoints(Path("stopped")))
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            while (
                len(run_directory.list_checkpoints(Path("stopped"))) == saved
                and process.poll() is None
            ):
                time.sleep(0.005)
            process.send_signal(stop)
            assert b"Traceback" not in process.stderr.read() and process.wait() == code
    assert "resuming" in run_command(train, flags, "stopped")
    run_command(train, flags, "whole")
    assert_same_run("whole", "stopped")


@skip_curves
def test_another_runs_directory_is_rejected_untouched(run_command):
    flags = f"{TINY_FLAGS} --steps 10 --out o"
    run_command(train, flags)
    log = Path("o/run.json").read_bytes()
    run_command(train, flags)
    assert Path("o/run.json").read_bytes() == log
    assert "resuming at step 10" in run_command(train, flags + " --checkpoint-every 3")
    run_command(train, flags + " --lr 0.01", error="--lr is 0.03, requested 0.01")
    run_command(train, flags + " --steps 5", error="already at step 10")
    Path("o/run.json").unlink()
    run_command(train, flags + " --seed 1", error="--seed is 0, requested 1")
    torch.save({"format": 99}, "o/step_000020.pt")
    run_command(train, flags, error="newer")
    Path("foreign").mkdir()
    Path("foreign/run.json").write_text("{}")
    run_command(train, flags + " --out foreign", error="not written by grok-collapse")
    run_command(train, flags + " --out foreign/run.json/below", error="cannot write")


def test_a_non_finite_loss_is_a_result(run_command):
    for _ in range(2):
        assert "diverged" in run_command(train, f"{TINY_FLAGS} --opt muon-no-ns --lr 1e6 --out o")
    run = read_json("o/run.json")
    assert run["summary"]["diverged_step"] == run["log"]["step"][-1] < 20
    assert run["log"]["train_loss"][-1] is None
    run_command(fourier, "o", error="diverged")
    run_command(branch, "", *Path("o").glob("*.pt"), error="diverged")


def test_a_directory_has_one_writer_which_deletes_stale_temporary_files(run_command):
    flags = f"{TINY_FLAGS} --steps 5 --out o"
    with storage.lock_directory(Path("o")):
        run_command(train, flags, error="another command is writing")
    for name in (".step_000010.pt.123.tmp", ".mine.tmp"):
        Path("o", name).touch()
    run_command(train, flags)
    assert [path.name for path in Path("o").glob(".*")] == [".mine.tmp"]


@skip_curves
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "pipe"])
@pytest.mark.parametrize("at", [7, 20])
def test_a_signal_or_a_closed_pipe_saves_first_and_then_stops(stop, at, tmp_path, monkeypatch):
    if stop != "pipe" and signal.getsignal(getattr(signal, stop, 2)) is signal.SIG_IGN:
        pytest.skip("whoever started the tests has this signal ignored")
    state = start_tiny(steps=20)
    save = storage.write_checkpoint

    def send_signal():
        if state.step == at and stop != "pipe":
            signal.raise_signal(getattr(signal, stop, signal.SIGINT))

    def write(text):
        if state.step >= at and stop == "pipe":
            raise BrokenPipeError

    monkeypatch.setattr(
        train, "freeze_weights", lambda _: send_signal()
    )  # in the middle of an update
    monkeypatch.setattr(storage, "write_checkpoint", lambda *a, **k: (send_signal(), save(*a, **k)))
    monkeypatch.setattr(sys, "stdout", type("Pipe", (), {"write": staticmethod(write)})())
    with pytest.raises(BrokenPipeError if stop == "pipe" else KeyboardInterrupt):
        train.run(state, tmp_path)
    assert (
        at <= state.step <= at + 4
        and read_json(tmp_path / "run.json")["log"]["step"][-1] == state.step
    )
    assert are_weights_equal(
        train.load(run_directory.get_checkpoint_path(tmp_path, state.step)), state
    )


def test_no_figure_stops_a_run_and_a_failed_save_names_its_file(run_command, monkeypatch):
    replace = os.replace
    full = []

    def replace_or_fail(source, target):
        if target.suffix == ".png":
            raise PermissionError(13, "a viewer has it open")
        if full and target.suffix != ".txt":
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    assert "curves.png was not drawn" in run_command(train, f"{TINY_FLAGS} --steps 5 --out o")
    assert train.load("o/step_000005.pt").step == 5
    full.append(True)
    run_command(train, f"{TINY_FLAGS} --steps 9 --out o", error="run.json: No space left")


def test_no_command_replaces_a_file_of_another_kind(run_command):
    run_command(train, f"{TINY_FLAGS} --steps 10 --out a")
    Path("mine").mkdir()
    for name in ("notes.md", "plot.png", "curves.png", "arms.png", "tables.md"):
        Path("mine", name).write_text("my own")
    shutil.copytree(ROOT / "results/anchoring/control_seed0", "results/anchoring/one")
    for script, flags in (
        (fourier, "a --out mine/notes.md"),
        (fourier, "a --out mine/plot.json"),
        (train, f"{TINY_FLAGS} --out mine"),
        (branch, "a/step_000010.pt --out mine"),
        (make_figures, "--out mine"),
    ):
        run_command(script, flags, error="another kind of file")
    for _ in range(2):
        run_command(fourier, "a --out new/")
    assert read_json("new/fourier.json")["checkpoints"][0]["step"] == 10


def test_repeated_flags_all_count_and_a_tilde_is_a_name(run_command):
    run_command(train, f"{TINY_FLAGS} --steps 10 --freeze token --freeze readout --out ~run1")
    assert read_json("~run1/run.json")["config"]["freeze"] == ["token", "readout"]
    run_command(branch, "~run1/step_000010.pt --steps 1 --arms control --arms lr=0.1 --out o")
    assert list(read_json("o/branch.json")["arms"]) == ["control", "lr=0.1"]


def test_functions_take_paths_as_people_type_them(run_command, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("home").resolve()))
    train.run(start_tiny(steps=1), "~/study")
    grok_collapse.draw_circuit({"": train.load("~/study/step_000001.pt")}, "~/study/circuit.png")
    grok_collapse.compare("~/study", "~/study")
    assert [path.name for path in Path().iterdir()] == ["home"]


@skip_curves
def test_a_long_log_is_not_in_every_checkpoint_and_still_resumes(run_command, monkeypatch):
    monkeypatch.setattr(run_directory, "MAX_CHECKPOINT_ROWS", 15)
    flags = f"{TINY_FLAGS} --eval-every 1 --steps"
    run_command(train, f"{flags} 40 --out whole")
    saved = [torch.load(path) for path in run_directory.list_checkpoints(Path("whole")).values()]
    assert [len(item["history"]["log"]) for item in saved] == [11, 1, 1, 41]
    assert len(train.load("whole/step_000030.pt").history.log) == 31
    for lost, step in ((["step_000040.pt"], 30), (["step_000040.pt", "run.json"], 10)):
        shutil.copytree("whole", f"o{step}", ignore=shutil.ignore_patterns(*lost))
        assert f"resuming at step {step}" in run_command(train, f"{flags} 40 --out o{step}")
        assert_same_run("whole", f"o{step}")


@skip_curves
def test_a_log_is_never_replaced_by_another_runs(run_command):
    flags = f"{TINY_FLAGS} --out o --steps"
    run_command(train, f"{flags} 35")
    gelu = import_edited_train(Path.cwd(), *GELU_EDIT)
    for pattern in ("step_00003*.pt", "*.pt"):
        for path in Path("o").glob(pattern):
            path.unlink()
        run_command(gelu, f"{flags} 40 --resume", error="would replace it with another run's")
    assert "starting at step 0" in run_command(train, f"{flags} 40")  # an exact replay may


def test_a_state_dict_is_a_copy_and_changes_nothing():
    state = train_to_end(start_tiny(steps=7))
    state.optimizers[0].param_groups[0]["lr"] = 0.5
    metadata = copy.deepcopy(state.metadata)
    checkpoint = state.state_dict()
    encoded = storage.encode_checkpoint(checkpoint)
    assert state.metadata == metadata and state.previous_weights
    restored = train.build_state(state.config)
    restored.load_state_dict(checkpoint)
    for _ in range(4):
        train.step(state)
        train.step(restored)
    assert are_weights_equal(state, restored) and state.history == restored.history
    assert storage.encode_checkpoint(checkpoint) == encoded
