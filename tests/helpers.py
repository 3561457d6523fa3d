"""Functions and constants that several test files share."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch

import train
from grok_collapse import run_directory, storage

ROOT = Path(__file__).parent.parent
TINY = dict(p=7, d_model=8, train_frac=0.6, eval_every=5, checkpoint_every=10)
TINY_FLAGS = "--p 7 --d-model 8 --train-frac 0.6 --eval-every 5 --checkpoint-every 10"
GELU_EDIT = "F.relu(", "F.gelu("

skip_curves = pytest.mark.usefixtures("without_curves")


def start_tiny(**settings):
    return train.start(train.configure(**TINY | settings))


def train_to_end(state, script=train):
    for _ in script.loop(state):
        pass
    return state


def are_weights_equal(first, second):
    pairs = zip(first.model.parameters(), second.model.parameters(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def read_json(path):
    """Read strict JSON: NaN or Infinity fails the test."""
    return json.loads(Path(path).read_text(), parse_constant=lambda name: pytest.fail(name))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def draw_normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def assert_same_run(first_directory, second_directory, script=train):
    directories = [Path(first_directory), Path(second_directory)]
    runs = [read_json(directory / "run.json") for directory in directories]
    for run in runs:
        del run["summary"]["ms_per_step"]
    assert runs[0] == runs[1]
    last_step = runs[0]["log"]["step"][-1]
    paths = [run_directory.get_checkpoint_path(directory, last_step) for directory in directories]
    assert are_weights_equal(*map(script.load, paths))


def import_edited_train(directory, *replacements):
    """Import a copy of train.py in which each of old, new, old, new, ... is replaced once."""
    source = (ROOT / "train.py").read_text()
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    path = Path(directory, "edited.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("edited", path)
    sys.modules["edited"] = module = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))  # a cached .pyc could be of another edit
    return module


def write_run(directory, state, **summary):
    """Train `state` and write only its run.json, with some of the summary replaced."""
    run = train.record(train_to_end(state))
    storage.make_directory(Path(directory))
    storage.write_json(Path(directory, "run.json"), run | {"summary": run["summary"] | summary})
