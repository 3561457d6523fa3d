"""The circuit figure and the animation."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image

import fourier
import train
from grok_collapse import animation, circuit, runtime, storage
from tests.helpers import ROOT, draw_normal, read_json, skip_curves, start_tiny, train_to_end


def test_planted_wave_projects_to_a_circle_and_noise_does_not():
    labels = np.arange(1300) % 13
    angles = 2 * np.pi * 5 * labels / 13
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    noise = draw_normal(1300, 6).numpy()
    x = circle @ np.linalg.qr(noise[:6, :2])[0].T + 7

    projection = circuit.fit_projection(x, labels, 13, slice(650), slice(650, None))
    assert projection.frequency == 5
    assert projection.share == pytest.approx(1)
    assert projection.points == pytest.approx(circle[650:])
    assert np.sin(2 * np.pi * projection.phases) == pytest.approx(circle[650:, 1])

    projection = circuit.fit_projection(noise, labels, 13, slice(650), slice(650, None))
    expected_x = np.cos(projection.frequency * angles[650:] / 5)
    assert projection.share < 0.02
    assert abs(np.corrcoef(projection.points[:, 0], expected_x)[0, 1]) < 0.15


def test_collected_activations_are_the_models():
    state = train_to_end(start_tiny(steps=30))
    activations = circuit.collect_activations(state)
    row = train.evaluate(state)
    assert (activations.outcomes == 1).sum() / 29 == row["train_acc"]
    assert (activations.outcomes == 2).sum() / 20 == row["test_acc"]
    neurons = fourier.read_stage(state, "block0.mlp_act")
    assert activations.neurons[3] == pytest.approx(neurons[..., 2, 3])

    x = fourier.read_stage(state, "input")[2, 5]
    q, k, _ = state.model.blocks[0].qkv(x).detach().split(8, 1)
    expected = (k[:, 2:4] @ q[2, 2:4] / math.sqrt(2)).softmax(0)[0]  # head 1, from "=" to a
    assert activations.attention[1, 2, 5] == pytest.approx(expected.item(), abs=1e-6)


def test_animation_replays_the_steps_of_the_collapse(
    collapsed_run, run_command, tmp_path, monkeypatch
):
    monkeypatch.setattr(animation, "COLLAPSE_OFFSETS", (-30, -1, 0, 1))
    shutil.copytree(collapsed_run, tmp_path / "run")
    run_command(fourier, "run --film")
    frames = animation.read_frames(Path("run/story.npz"))
    collapse_step = read_json("run/run.json")["summary"]["collapses"][0]["step"]
    steps = frames["step"].tolist()
    assert steps == sorted(steps)
    assert {0, collapse_step - 1, collapse_step + 1} <= set(steps)
    train_acc = dict(zip(steps, (frames["grid"] == 1).sum((1, 2)) / 840, strict=True))
    assert train_acc[collapse_step] < 0.9 < train_acc[collapse_step - 30]
    with Image.open("run/story.gif") as image:
        assert image.n_frames == len(steps)


def test_shipped_animation_is_small_and_redraws_from_its_frames(tmp_path):
    assert (ROOT / "figures/story.gif").stat().st_size < 3e6
    frames = animation.read_frames(ROOT / "results/story.npz")
    frames |= {key: frames[key][:2] for key in ("step", "grid")}
    animation.draw_animation(frames, tmp_path / "story.gif")
    with Image.open(tmp_path / "story.gif") as image:
        assert image.n_frames == 2
        assert image.info["comment"].decode() == animation.SIGNATURE


def test_corrupt_frames_are_reported_with_their_key(tmp_path):
    path = tmp_path / "story.npz"
    frames = animation.read_frames(ROOT / "results/story.npz")
    animation.write_frames(frames | {"events": np.zeros(2)}, path)
    with pytest.raises(storage.CorruptFileError, match=r"events has shape \(2,\), expected \(3,\)"):
        animation.read_frames(path)
    del frames["grid"]
    animation.write_frames(frames, path)
    with pytest.raises(storage.CorruptFileError, match="grid is missing"):
        animation.read_frames(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(storage.CorruptFileError, match="not an .npz file"):
        animation.read_frames(path)


@skip_curves
def test_animation_is_rejected_if_the_replay_differs_from_the_log(run_command):
    state = start_tiny(steps=20, d_model=32)
    for _ in range(9):
        train.step(state, -F.cross_entropy(state.model(state.train_set), state.train_set.answers))
    train.run(state, "run")
    run_command(fourier, "run --film", error="does not replay")


@skip_curves
def test_animation_is_rejected_above_the_memory_limit(run_command, monkeypatch):
    train.run(start_tiny(steps=10), "run")
    monkeypatch.setattr(runtime, "MEMORY_LIMIT", 1e6)
    run_command(fourier, "run --film", error="too large")
