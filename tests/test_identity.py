"""Which code made a run: changes that no source text shows, and text that changes nothing."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import grok_collapse
import train
from grok_collapse import identity, verification
from tests.helpers import (
    GELU_EDIT,
    ROOT,
    TINY,
    TINY_FLAGS,
    import_edited_train,
    read_files,
    read_json,
    skip_curves,
    start_tiny,
)


def compute_z_loss(logits, answers, weight):
    return F.cross_entropy(logits, answers) + weight * logits.logsumexp(-1).square().mean()


def apply_change(name, stack, monkeypatch):
    """Change the training as a user's program can, without an edit of train.py."""
    losses = {
        "z-loss": functools.partial(compute_z_loss, weight=1e-4),
        "label smoothing": functools.partial(F.cross_entropy, label_smoothing=0.01),
        "accurate loss": train.LOSSES["accurate"],
        "float64 loss": lambda logits, answers: F.cross_entropy(logits.double(), answers),
    }
    if name == "autocast":
        stack.enter_context(torch.autocast("cpu"))
    elif name == "heads":
        monkeypatch.setattr(train, "HEADS", 2)
    else:
        train.LOSSES["stock"] = losses[name]


def compute_fingerprint():
    return verification.compute_fingerprint(train.configure(**TINY), None, train.run_trial)


LARGE_CHANGES = ["autocast", "z-loss", "label smoothing", "heads"]


@skip_curves
@pytest.mark.parametrize("change", [*LARGE_CHANGES, "accurate loss", "float64 loss"])
def test_a_changed_step_neither_resumes_nor_pools_as_a_seed(change, tmp_path, monkeypatch):
    train.run(start_tiny(steps=10), tmp_path / "a")
    with contextlib.ExitStack() as stack:
        apply_change(change, stack, monkeypatch)
        with pytest.raises(ValueError, match="computes other weights"):
            train.run(start_tiny(steps=15), tmp_path / "a")
        train.run(start_tiny(steps=10, seed=1), tmp_path / "b")
        assert len({row["code"] for row in grok_collapse.compare(tmp_path, tmp_path)}) == 2
        run = train.run(start_tiny(steps=15), tmp_path / "a", resume=True)
        assert run["custom"] == {"code_changed_at": [10]}
        assert train.run(start_tiny(steps=20), tmp_path / "a")["custom"] == run["custom"]


@pytest.mark.parametrize("change", LARGE_CHANGES)
def test_a_changed_step_is_found_across_environments_by_its_losses(change, monkeypatch):
    stored = compute_fingerprint() | {"env": "another machine", "weights_sha256": "other bits"}
    assert identity.are_fingerprints_equal(stored, compute_fingerprint())
    with contextlib.ExitStack() as stack:
        apply_change(change, stack, monkeypatch)
        assert not identity.are_fingerprints_equal(stored, compute_fingerprint())


@skip_curves
def test_other_threads_and_vector_instructions_are_no_change_of_code(run_command):
    flags = "--preset small --p 23 --out o --steps"
    env = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    command = [sys.executable, ROOT / "train.py", *flags.split(), "5", "--threads", "2"]
    subprocess.run(command, env=env, check=True, capture_output=True)
    printed = run_command(train, f"{flags} 10 --threads 1")
    assert "resuming at step 5" in printed and "rounding may differ" in printed
    assert read_json("o/run.json")["custom"] == {}


@skip_curves
def test_a_change_that_acts_late_is_found_by_the_checkpoints_own_fingerprint(tmp_path, monkeypatch):
    train.run(start_tiny(steps=10), tmp_path)
    monkeypatch.setattr(train.Config, "get_lr_multiplier", lambda _, step: 1 if step < 8 else 0.5)
    with pytest.raises(ValueError, match="computes other weights"):
        train.run(start_tiny(steps=15), tmp_path)


@skip_curves
def test_a_finished_run_under_other_code_is_reported_and_not_loaded_into_it(run_command):
    run_command(train, f"{TINY_FLAGS} --steps 10 --out o")
    files = read_files("o")
    for edit in (GELU_EDIT, ("nn.Identity()", "nn.LayerNorm(config.d_model)")):
        script = import_edited_train(Path.cwd(), *edit)
        printed = run_command(script, f"{TINY_FLAGS} --steps 10 --out o")
        assert "finished at step 10 under other code (train.py has changed)" in printed
        state = script.start(script.configure(**TINY, steps=10))
        assert script.run(state, "o")["log"]["step"][-1] == 10 and state.step == 0
    assert read_files("o") == files


def test_the_source_digest_covers_imports_and_ignores_what_cannot_affect_training(tmp_path):
    text = (ROOT / "train.py").read_text()
    (tmp_path / "train.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    equivalents = [
        identity.read_source(tmp_path / "train.py"),
        text.replace('"stock"', "'stock'"),
        text.replace("import muon\n", "from grok_collapse import muon\n"),  # as it is installed
        text + "METRICS['steps'] = lambda state: state.step\n",
    ]
    assert set(map(identity.hash_source, equivalents)) == {identity.hash_source(text)}
    changed = text.replace("import muon\n", "import my_muon as muon\n")
    assert identity.hash_source(changed) != identity.hash_source(text)
