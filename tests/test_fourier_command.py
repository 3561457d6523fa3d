"""fourier.py as a command: selecting checkpoints, merging reports, and rejecting bad input."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fourier
import train
from grok_collapse import circuit, fourier_report, plots, schemas
from tests.helpers import GELU_EDIT, TINY_FLAGS, import_edited_train, read_json, start_tiny

REPORT = Path("a/fourier.json")


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    train.run(start_tiny(steps=30), directory)
    return directory


@pytest.fixture
def run_a(trained_directory, tmp_path):
    """The run `a`, with checkpoints at steps 10, 20 and 30."""
    shutil.copytree(trained_directory, tmp_path / "a")


@pytest.fixture
def without_figures(monkeypatch):
    for module, name in (
        (plots, "draw_curves"),
        (plots, "draw_power_maps"),
        (circuit, "draw_circuit"),
    ):
        monkeypatch.setattr(module, name, lambda *_: None)


def read_entries():
    return read_json(REPORT)["checkpoints"]


def test_checkpoints_are_selected_by_the_papers_rule():
    test_acc = {0: 0.1, 15: 0.96, 32: 0.99, 55: 1.0, 71: 0.85, 95: 0.2, 300: 0.97}
    run = {
        "config": {"opt": "muon", "checkpoint_every": 10},
        "summary": {"grok_step": 15, "freeze_step": 120},
        "log": {"step": list(test_acc), "test_acc": list(test_acc.values())},
    }
    steps = fourier_report.select_steps(run, list(range(10, 301, 10)))
    assert steps == [20, 40, 60, 80, 100, 120, 250, 300]


def test_report_agrees_with_the_training_log(run_command, without_curves):
    train.run(start_tiny(steps=30, depth=2), "a")
    run_command(fourier, "a --all --refit --against a/step_000010.pt --stages Input, final")
    entries = schemas.read_fourier_report(REPORT)["checkpoints"]
    first, _, last = entries
    log = read_json("a/run.json")["log"]
    assert [entry["step"] for entry in entries] == [10, 20, 30]
    assert {entry["control"] for entry in read_entries()} == {"unseen"}
    assert Path("a/fourier.png").exists()
    assert Path("a/circuit.png").exists()
    assert last["test_acc"] == log["test_acc"][-1]
    assert sum(family["share"] for family in first["families"].values()) == pytest.approx(1)
    assert first["against"]["readout_cosine"] == pytest.approx(1)
    assert first["stages"]["final"]["leak_free"] == first["leak_free"]
    losses = last["against"]["losses_on_the_way"]
    assert losses["0"] == pytest.approx(log["train_loss"][2], rel=1e-4)
    assert losses["1"] == pytest.approx(log["train_loss"][6], rel=1e-4)


def test_smallest_modulus_is_analysed(run_command, without_curves):
    train.run(start_tiny(steps=1, p=3), "a")
    assert "not drawn" not in run_command(fourier, "a")
    assert read_entries()[0]["inside"]["top_five"] == [1]


def test_bad_input_is_rejected_before_anything_is_written(run_command, run_a, without_figures):
    train.run(start_tiny(steps=1, p=8), "even")
    train.run(start_tiny(steps=1, p=3), "three")
    torch.save({"weights": torch.zeros(1)}, "foreign.pt")
    Path("notes.md").write_text("notes")
    for flags, error in {
        "a missing.pt": "no checkpoint at missing.pt",
        "a even": "p is 8, expected an odd modulus",
        "a a/run.json": "not a checkpoint",
        "a foreign.pt": "not written by grok-collapse",
        "a --against three/step_000001.pt": "p is 7, but 3",
        "a --stages block2.mlp_act": "no stage 'block2.mlp_act'",
        "a --out a/run.json": "another kind of file",
        "a --out notes.md": "another kind of file",
        "a --film --all": "--all has no effect with --film",
        "--lookup-table --stages": "--stages has no effect with --lookup-table",
        "a --lookup-table": "reads no run",
        ".": "no checkpoints",
        "": "name a run",
    }.items():
        run_command(fourier, flags, error=error)


@pytest.mark.parametrize("stage", ["blocks.0.mlp_act", "block1.mlp_act"])
def test_unknown_stage_error_lists_the_stages(stage):
    with pytest.raises(ValueError, match="block0.mlp_act"):
        fourier.finish(start_tiny(), stage, torch.zeros(7, 7, 3, 32))


def test_interface_errors_give_the_actual_and_expected_values():
    final = torch.zeros(5, 5, 2)
    readout = torch.zeros(5, 2)
    held_out = torch.eye(5).bool()
    with pytest.raises(ValueError, match=r"\(25, 2\).*expected \(p, p, d\)"):
        fourier.Interface(final.flatten(0, 1), readout, held_out, "add")
    with pytest.raises(ValueError, match="torch.float32, expected torch.bool"):
        fourier.Interface(final, readout, held_out.float(), "add")
    with pytest.raises(ValueError, match="op is 'mul', expected 'add' or 'sub'"):
        fourier.Interface(final, readout, held_out, "mul")


def test_new_analysis_is_merged_into_the_report(run_command, run_a, without_figures):
    run_command(fourier, "a/step_000030.pt --refit --stages input --against a/step_000010.pt")
    (original,) = read_entries()
    run_command(fourier, "a/step_000020.pt a/step_000030.pt")
    assert [entry["step"] for entry in read_entries()] == [20, 30]
    assert read_entries()[1] == original

    run_command(fourier, "a/step_000030.pt --stages final --against a/step_000010.pt")
    _, merged = read_entries()
    assert merged["refit"] == original["refit"]
    assert merged["stages"]["input"] == original["stages"]["input"]
    assert list(merged["stages"]) == ["input", "final"]
    assert list(merged["against"]["patch_into_this"]) == ["input", "final"]


def test_each_against_checkpoint_keeps_its_own_entry(run_command, run_a, without_figures):
    for step in (10, 20, 10):
        run_command(fourier, f"a/step_000030.pt --against a/step_0000{step}.pt")
    assert [entry["against"]["step"] for entry in read_entries()] == [10, 20]


def test_entry_with_the_authors_control_is_kept_separate(run_command, run_a, without_figures):
    run_command(fourier, "a/step_000030.pt --stages final")
    (old_entry,) = read_entries()
    del old_entry["control"]
    old_entry["leak_free"] = 0.123
    REPORT.write_text(json.dumps({"format": 3, "seed": 0, "checkpoints": [old_entry]}))
    for _ in range(2):
        run_command(fourier, "a/step_000030.pt")
    kept, added = read_entries()
    assert kept == old_entry | {"control": "authors"}
    assert added["control"] == "unseen"
    assert "stages" not in added


def test_compact_report_of_an_extended_run_is_merged(run_command, run_a, without_figures):
    run_command(fourier, "a/step_000030.pt")
    REPORT.write_text(json.dumps(read_json(REPORT), separators=(",", ":"), sort_keys=True))
    train.run(start_tiny(steps=40), "a")
    run_command(fourier, "a/step_000040.pt")
    assert [entry["step"] for entry in read_entries()] == [30, 40]


def test_report_of_another_run_or_seed_is_rejected(run_command, run_a, without_figures):
    run_command(fourier, "a/step_000010.pt")
    run_command(fourier, "a --seed 1", error="--seed 0, not 1")
    train.run(start_tiny(steps=20, seed=1), "b")
    run_command(fourier, "b --out a", error="--seed is 0, requested 1")

    state = start_tiny(steps=10)  # the settings of `a`, with other weights
    with torch.no_grad():
        state.model.token.weight.neg_()
    train.run(state, "c")
    run_command(fourier, "c --out a", error="effective_pairs at step 10")


def test_report_of_several_runs_is_extended(run_command, run_a, without_figures):
    train.run(start_tiny(steps=10, seed=1), "b")
    run_command(fourier, "a/step_000010.pt b --out a")
    run_command(fourier, "b --out a --refit")
    entries = read_entries()
    assert [entry["config"]["seed"] for entry in entries] == [0, 1]
    assert ["refit" in entry for entry in entries] == [False, True]


def test_checkpoints_of_other_code_are_skipped(run_command, run_a, without_figures, monkeypatch):
    gelu_train = import_edited_train(Path.cwd(), *GELU_EDIT)
    run_command(gelu_train, f"{TINY_FLAGS} --steps 40 --out a --resume")

    output = run_command(fourier, "a --out relu/")
    assert "other code wrote: step_000040.pt" in output
    assert read_json("relu/fourier.json")["checkpoints"][-1]["step"] == 30
    run_command(fourier, "a/step_000040.pt", error="step_000040.pt")

    monkeypatch.setattr(fourier, "train", gelu_train)
    output = run_command(fourier, "a --all")
    assert "other code wrote: step_000010.pt, step_000020.pt, step_000030.pt" in output
    assert [entry["step"] for entry in read_entries()] == [40]
    Path("a/step_000040.pt").unlink()
    run_command(fourier, "a --all", error="step_000030.pt")


def test_lookup_table_prints_the_published_scores(run_command):
    lines = run_command(fourier, "--lookup-table").splitlines()
    assert lines[1].endswith(" 0.88%")
    assert lines[2].endswith(" 100.00%")
