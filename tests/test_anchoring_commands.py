"""`python -m anchoring`: training and resuming, the report, `ask`, and invalid input."""

import json
import shutil
import signal
import zipfile
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

import anchoring.__main__
from anchoring import ask, model, report, run_directory, schemas, scoring, training
from anchoring.grammar import OPS
from grok_collapse import storage

from .helpers import ROOT, read_files, read_json

RESULTS_DIRECTORY = ROOT / "results/anchoring"
CONFIG = training.Config("handover-tied", seed=0, epochs=3, lines=4000, layers=1)  # six steps
TRAIN_FLAGS = "train --condition Handover_Tied --epochs 3 --lines 4e3 --layers 1"


@pytest.fixture
def run_anchoring(run_command):
    return partial(run_command, anchoring.__main__)


def write_scores(path, scores):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(scores))


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("é runs") / "one run"
    run_directory.train_and_score(CONFIG, directory)
    return directory


@pytest.fixture(scope="module")
def interrupted_run_template(tmp_path_factory):
    """The same run as `finished_run`, stopped by SIGINT during its third step."""
    directory = tmp_path_factory.mktemp("interrupted")
    train_step = training.train_step

    def train_step_with_signal(state):
        # The fingerprint of step 0 also reaches step 2, before the first checkpoint exists.
        if state.step == 2 and (directory / "checkpoint.pt").exists():
            signal.raise_signal(signal.SIGINT)
        return train_step(state)

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(training, "train_step", train_step_with_signal)
        run_directory.train_and_score(CONFIG, directory)
    return directory


@pytest.fixture
def interrupted_run(interrupted_run_template, tmp_path):
    return shutil.copytree(interrupted_run_template, tmp_path / "run")


@pytest.fixture
def stubbed_scoring(finished_run, monkeypatch):
    """Replaces the final scoring, which takes most of a short run's time."""
    scores = schemas.read_scores(finished_run / "score.json")
    model_scores = {key: scores[key] for key in schemas.ModelScores.__annotations__}
    monkeypatch.setattr(scoring, "score_model", lambda *_: model_scores)


@pytest.fixture(scope="module")
def included_results():
    return report.load_results(RESULTS_DIRECTORY)


def replace_activation(monkeypatch):
    """Simulate an edit of model.py, both its text and its effect."""
    edited = run_directory.SOURCE["model.py"].replace("F.gelu(", "F.tanh(")
    monkeypatch.setitem(run_directory.SOURCE, "model.py", edited)
    monkeypatch.setattr(F, "gelu", torch.tanh)


# ------------------------------------------------------------------------------------------- train


def test_run_reduces_loss_and_writes_strict_json(finished_run):
    scores = read_json(finished_run / "score.json")
    assert scores["format"] == storage.FORMAT
    assert [scores[key] for key in ("condition", "seed", "steps")] == ["handover-tied", 0, 6]
    assert list(scores["eem"]) == list(scores["kept"]) == list(OPS)
    assert scores["eem"]["lighten"] == approx(1 / 256, rel=0.3)  # still at chance
    assert scores["log"]["step"] == [0, 6]
    initial_loss, final_loss = scores["log"]["validation_loss"]
    assert final_loss < initial_loss - 0.05
    assert scores["embedding_component"] == scores["readout_component"]


@pytest.mark.usefixtures("stubbed_scoring")
def test_interrupted_run_resumes_bit_for_bit_after_comment_edit(
    finished_run, interrupted_run, monkeypatch
):
    assert schemas.read_checkpoint(interrupted_run / "checkpoint.pt")["step"] == 3
    commented = run_directory.SOURCE["model.py"] + "# a comment"
    monkeypatch.setitem(run_directory.SOURCE, "model.py", commented)
    run_directory.train_and_score(CONFIG, interrupted_run)
    resumed = schemas.read_checkpoint(interrupted_run / "checkpoint.pt")
    expected = schemas.read_checkpoint(finished_run / "checkpoint.pt")
    torch.testing.assert_close(resumed["model"], expected["model"], rtol=0, atol=0)
    assert resumed["log"] == expected["log"]
    assert resumed["code"] == expected["code"]
    assert resumed["code_changed_at"] == []


@pytest.mark.usefixtures("stubbed_scoring")
def test_unfinished_run_of_other_code_requires_resume_flag(
    interrupted_run, monkeypatch, run_anchoring
):
    replace_activation(monkeypatch)
    run_anchoring(TRAIN_FLAGS, "--out", interrupted_run, error="model.py has changed")
    run_anchoring(TRAIN_FLAGS, "--out", interrupted_run, "--resume")
    scores = schemas.read_scores(interrupted_run / "score.json")
    assert len(scores["code"]["model.py"]) == 2
    assert scores["code_changed_at"] == [3]


def test_fingerprint_detects_change_that_leaves_source_and_logits_equal(
    interrupted_run, monkeypatch, run_anchoring
):
    monkeypatch.setattr(training, "get_learning_rate", lambda *_: 1e-3)
    run_anchoring(TRAIN_FLAGS, "--out", interrupted_run, error="other code")


def test_weights_of_other_shapes_are_rejected(interrupted_run, monkeypatch, run_anchoring):
    monkeypatch.setattr(model, "MLP_WIDTH", 128)
    expected = "blocks.0.up has shape (128, 64), stored (256, 64)"
    run_anchoring(TRAIN_FLAGS, "--out", interrupted_run, "--resume", error=expected)
    run_anchoring("ask", "red mix blue", error=expected)


def test_finished_run_of_other_code_is_reported_and_unchanged(
    finished_run, monkeypatch, run_anchoring
):
    files_before = read_files(finished_run)
    replace_activation(monkeypatch)
    output = run_anchoring(TRAIN_FLAGS, "--out", finished_run)
    assert "finished at step 6 under other code (model.py has changed)" in output
    assert read_files(finished_run) == files_before
    for explanation in ("expected exact match", "minus that of all lines", "squared correlation"):
        assert explanation in output


def test_format_2_checkpoint_is_verified_by_its_log(finished_run, tmp_path, monkeypatch):
    with zipfile.ZipFile(ROOT / "tests/archives/format2.zip") as archive:
        archive.extract("anchoring_run/checkpoint.pt", tmp_path)
    checkpoint = run_directory.find_checkpoint(CONFIG, tmp_path / "anchoring_run")
    assert run_directory.find_code_difference(CONFIG, checkpoint) is None
    state = training.build_state(CONFIG)
    run_directory.restore_state(state, checkpoint)
    current_model, _ = run_directory.load_model(finished_run / "weights.pt")
    assert state.step == 6
    assert len(state.optimizer.state) == len([*current_model.parameters()])
    assert torch.allclose(state.model.embedding, current_model.embedding, atol=2e-3)
    replace_activation(monkeypatch)
    assert "validation_loss at step" in run_directory.find_code_difference(CONFIG, checkpoint)


def test_directory_of_another_run_is_unchanged(finished_run, run_anchoring):
    files_before = read_files(finished_run)
    run_anchoring(TRAIN_FLAGS, "--seed", 1, "--out", finished_run, error="another run")
    assert read_files(finished_run) == files_before


@pytest.mark.parametrize(
    "file_name, expected", [("score.json", "no checkpoint.pt"), ("checkpoint.pt", "corrupt")]
)
def test_directory_without_valid_checkpoint_is_rejected(
    file_name, expected, finished_run, tmp_path, run_anchoring
):
    (tmp_path / file_name).write_bytes((finished_run / file_name).read_bytes()[:500])
    run_anchoring(TRAIN_FLAGS, "--out", tmp_path, error=expected)


@pytest.mark.parametrize(
    "command, expected",
    [
        ("train --condition hand", "handover-slot"),
        ("train --epochs 0", "--epochs"),
        ("train --lines 300,000", "comma"),
        ("train --seed -1", "--seed"),
        ("train --layers 1.5", "integer"),
        ("unknown", "train"),
        ("", "train"),
        ("ask red plus blue", "value-hsv"),
        ("ask red mix blu", "'blu'"),
        ("ask 255,0,0 mix blue", "levels"),
        ("ask red mix blue --weights missing", "missing"),
        ("ask red mix 150", "'150'"),
        ("report --results missing", "missing"),
        ("report --results .", "contains no"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    command, expected, tmp_path, run_anchoring
):
    run_anchoring(command, error=expected)
    assert not list(tmp_path.iterdir())


# ------------------------------------------------------------------------------------------ report


def test_included_report_matches_included_scores(included_results):
    expected = (ROOT / "figures/anchoring/report.md").read_text()
    assert report.format_report(included_results) == expected


@pytest.mark.parametrize(
    "incomplete_condition, has_seed_note, has_h5_note",
    [(None, False, False), ("control", True, False), ("handover-slot", True, True)],
)
def test_report_notes_missing_seeds(
    incomplete_condition, has_seed_note, has_h5_note, included_results
):
    omitted = (incomplete_condition, 1)
    runs = [run for run in included_results if (run["condition"], run["seed"]) != omitted]
    text = report.format_report(runs)
    assert ("The other seeds are not run" in text) == has_seed_note
    assert ("easier to pass" in text) == has_h5_note


def test_edited_runs_are_excluded_and_are_not_duplicates(tmp_path):
    scores = read_json(RESULTS_DIRECTORY / "control_seed1/score.json")
    for name, overrides in (("a", {"edited": True}), ("b", {}), ("c", {"edited": True})):
        write_scores(tmp_path / name / "score.json", scores | overrides)
    runs = report.load_results(tmp_path)
    assert [report.uses_published_recipe(run) for run in runs] == [False, True, False]
    text = report.format_report(runs)
    assert text.count("seed 1 pass") == 1
    assert "control 1 of 5" in text
    assert "edited model, excluded from this page: 2." in text


def test_short_run_is_excluded_from_verdicts(finished_run, tmp_path, run_anchoring):
    runs = report.load_results(finished_run.parent)
    assert len(runs) == 1
    assert not any(report.group_by_condition(runs).values())
    run_anchoring("report", "--results", finished_run.parent, "--out", tmp_path)
    assert "| Decision | unresolved | not adopted |" in (tmp_path / "report.md").read_text()
    figure_names = {path.stem for path in tmp_path.glob("*.png")}
    assert figure_names == {"task", "placement", "removal", "syntax"}


@pytest.mark.parametrize(
    "overrides, expected",
    [
        ({}, "twice"),
        ({"format": 99}, "newer"),
        ({"kl": {}}, "kl.mix is missing"),
        ({"m_line": "high"}, "m_line has type str"),
        ({"alignment_by_colour": [0.5]}, "has 1 values, expected 216"),
        ({"condition": "other"}, "not 'other'"),
    ],
)
def test_invalid_or_duplicate_scores_are_named(
    overrides, expected, finished_run, tmp_path, run_anchoring
):
    scores = read_json(finished_run / "score.json")
    write_scores(tmp_path / "a/score.json", scores)
    write_scores(tmp_path / "b/score.json", scores | overrides)
    for text in (expected, str(tmp_path / "b")):
        run_anchoring("report --out figures --results", tmp_path, error=text)
    assert not (tmp_path / "figures").exists()


# --------------------------------------------------------------------------------------------- ask


@pytest.mark.parametrize(
    "text",
    [
        "red hue-hsv blue",
        " RED  Hue_HSV #00F =",
        "15,0,0 hue-hsv (0, 0, 15)",
        "ff0000 hue-hsv 0 0 15",
    ],
)
def test_equivalent_lines_parse_to_same_tokens(text):
    assert ask.parse_line(text).prompts.tolist() == [[181, 225, 6, 228]]


def test_included_model_without_axis_loses_only_red(run_anchoring):
    def get_top_answers(line):
        output = run_anchoring(f"ask {line}")
        return [row[16:].split()[0] for row in output.splitlines()[2:]]

    true_answer, clean_answer, edited_answer = get_top_answers("red lighten blue")
    assert true_answer == clean_answer == "magenta" != edited_answer
    assert get_top_answers("green lighten blue") == ["cyan"] * 3


def test_ask_rejects_weights_of_other_code(monkeypatch, run_anchoring):
    replace_activation(monkeypatch)
    run_anchoring("ask", "red mix blue", error="other code: logits differ")


def test_included_weights_give_included_scores():
    included_model, config = run_directory.load_model(ask.DEFAULT_WEIGHTS)
    expected = schemas.read_scores(RESULTS_DIRECTORY / training.get_run_name(config) / "score.json")
    assert scoring.score_task(included_model)["eem"] == approx(expected["eem"], abs=1e-5)
    kept = scoring.score_operators(included_model, "mix")["projection"]["kept"]
    assert kept == approx(expected["kept"]["mix"], abs=1e-5)
