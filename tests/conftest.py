"""Fixtures for the tests in this directory and for test_all.py."""

import dataclasses
import os
import sys

import pytest
import torch
from hypothesis import settings

import train
from grok_collapse import cli, plots

from .helpers import read_files

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # or a command would use every core


@pytest.fixture(autouse=True)
def restore_globals():
    """Restore the registries, the thread count, and the subnormals that a command may flush."""
    registries = train.OPERATIONS, train.LOSSES, train.OPTIMIZERS, train.METRICS
    snapshots = [dict(registry) for registry in registries]
    yield
    for registry, snapshot in zip(registries, snapshots, strict=True):
        registry.clear()
        registry.update(snapshot)
    torch.set_num_threads(1)
    torch.set_flush_denormal(False)


@pytest.fixture
def without_curves(monkeypatch):
    """Skip the figures of a run or a fork, which take longer than a tiny run."""
    for name in ("draw_curves", "draw_arms", "draw_close_up"):
        monkeypatch.setattr(plots, name, lambda *_: None)


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Run a script's command in an empty directory, and return what it printed. With `error`,
    expect one line on stderr that contains it, exit status 2, and no file changed."""
    monkeypatch.chdir(tmp_path)

    def run_script(script, flags="", *arguments, error=None):
        monkeypatch.setattr(sys, "argv", [script.__file__, *flags.split(), *map(str, arguments)])
        capsys.readouterr()
        if error is None:
            cli.run_main(script.main)
            return capsys.readouterr().out
        files = read_files(tmp_path)
        with pytest.raises(SystemExit) as exit_info:
            cli.run_main(script.main)
        message = capsys.readouterr().err
        assert exit_info.value.code == 2
        assert message.count("\n") == 1 and error in message
        assert read_files(tmp_path) == files

    return run_script


@pytest.fixture(scope="session")
def collapsed_run(tmp_path_factory):
    """The directory of a small run that has grokked, collapsed and recovered. Its low beta2 brings
    the collapse forward. Tests must not write into it."""
    directory = tmp_path_factory.mktemp("collapsed_run")
    config = train.configure(preset="small", beta2=0.99, checkpoint_every=50)
    for steps in range(2400, 4001, 200):  # the collapse's step depends on the CPU
        run = train.run(train.start(dataclasses.replace(config, steps=steps)), directory)
        collapses = run["summary"]["collapses"]
        if collapses and collapses[0]["recovered_step"]:
            break
    return directory


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send the tests that use `collapsed_run` to one worker process, which trains it once."""
    for item in items:
        if "collapsed_run" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("collapsed_run"))
