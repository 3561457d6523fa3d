"""The list of experiments, the command that runs it, and the loading of its results."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import branch
import train
from grok_collapse import arms, run_directory, storage
from grok_collapse.cli import UsageError
from grok_collapse.config import format_value
from paper import experiments, loading, plan, published
from paper.studies import trials
from tests.helpers import ROOT, TINY, TINY_FLAGS, read_files, read_json, start_tiny, write_run
from tests.synthetic_study import load_shipped_results, simulate_plan

SHIPPED = ROOT / "results"

# ----------------------------------------------------------------------------------------- the plan


def parse_training_flags(arguments):
    """Return the settings in a job's flags, as train.configure takes them."""
    settings = {}
    for flag, text in zip(arguments[1::2], arguments[2::2], strict=True):
        name = flag.removeprefix("--").replace("-", "_")
        if text[0].isdigit():
            settings[name] = int(text) if text.isdigit() else float(text)
        else:
            settings[name] = text
    return settings


@pytest.mark.parametrize("size, full", [("small", False), ("paper", False), ("paper", True)])
def test_each_chain_writes_the_files_it_reads_and_no_two_jobs_share_an_output(size, full):
    outputs = []
    for chain in experiments.group_into_chains(experiments.select_jobs(size, full=full)).values():
        available = set()
        for job in (job for job in chain if job.config):
            assert set(job.inputs) <= available
            if job.arguments[0] == "train.py":
                config = train.configure(**parse_training_flags(job.arguments))
                assert job.outputs == (f"{train.run_name(config)}/run.json",)
            elif job.arguments[0] == "branch.py":
                args = branch.make_parser().parse_args(job.arguments[1:])
                directory = args.out / arms.get_directory_name(*args.arms, job.config)
                assert directory / "run.json" == Path("runs", size, job.outputs[0])
            available.update(job.outputs)
            outputs.append(job.outputs[0])
    assert len(outputs) == len(set(outputs))  # on a rerun, the shorter command would be rejected
    listed = plan.list_experiments(size)
    assert {f"{experiment.name}/run.json" for experiment in listed.values()} <= set(outputs)
    assert published.RUNS.keys() <= listed.keys()


def test_arm_names_describe_their_settings():
    for arm, settings in plan.ARMS.items():
        parsed = arms.parse_arm(arm, train.configure())
        assert {name: format_value(value) for name, value in parsed.items()} == {
            name: format_value(value) for name, value in settings.items()
        }


@pytest.mark.parametrize("names", [["table 5"], ["Table", "5"], ["TABLE_5"], ["muon-sweep"]])
def test_table_5_needs_nine_training_jobs(names):
    jobs = experiments.select_jobs("paper", names)
    assert {job.arguments[0] for job in jobs} == {"train.py"}
    expected = [(lr, wd) for lr in (0.003, 0.01, 0.03) for wd in (0.03, 0.1, 0.3)]
    assert sorted((job.config.lr, job.config.wd) for job in jobs) == expected


def test_plan_lists_every_shipped_result_at_its_horizon():
    listed = {**files for files in simulate_plan(False).values()}
    shipped = load_shipped_results()
    for results in (shipped, shipped.small):
        assert len(results.files) == len([*(SHIPPED / results.size).rglob("*.json")])
    for path, record in shipped.files.items():
        if not path.startswith("why/") and not path.endswith("branch.json"):
            assert path in listed
            # A collapse decides where these forks start, and where M0's further seeds may end.
            has_fixed_horizon = not re.search(
                r"_collapse/|_second/|readout-lr=0.001_seed[1-4]", path
            )
            if path.endswith("run.json") and has_fixed_horizon:
                assert record["config"]["steps"] == listed[path]["config"]["steps"], path


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_device_changes_only_the_training_jobs_and_no_directory(device):
    cpu_jobs = experiments.select_jobs("paper")
    for cpu_job, job in zip(cpu_jobs, experiments.select_jobs("paper", device=device), strict=True):
        assert job.outputs == cpu_job.outputs
        added = ("--device", device, "--out", f"runs/paper/{job.name}")
        if job.arguments[0] != "train.py" or (device == "mps" and "float64" in job.arguments):
            added = ()
        assert job.arguments == cpu_job.arguments + added


# ------------------------------------------------------------------------------------------ loading


@pytest.mark.parametrize(
    "source, destination, error",
    [
        ("small/muon_seed0/run.json", "muon_seed0/run.json", "--preset is small"),
        ("paper/muon_seed0/run.json", "muon_seed1/run.json", "--seed is 0"),
        ("paper/muon_seed1/fourier.json", "muon_seed0/fourier.json", "--seed is 1"),
        ("paper/muon_seed1_collapse/control/run.json", "muon_seed1/run.json", "--eval-every is 10"),
        ("paper/muon_seed1/run.json", "muon_seed1_collapse/control/run.json", "branch.json"),
        ("paper/muon_seed0/run.json", "muon_seed0_collapse/control/run.json", "not a fork"),
        (
            "paper/muon_seed1_slower/lr=0.003/run.json",
            "muon_seed1_early/loss=accurate/run.json",
            "--lr is 0.003|--loss is stock",
        ),
        (
            "paper/muon_seed2_collapse/control/close_up.json",
            "muon_seed1_collapse/control/close_up.json",
            "close_up.json is not from the run",
        ),
        (
            "paper/muon_seed2_collapse/branch.json",
            "muon_seed1_collapse/branch.json",
            "branch.json is not from the run",
        ),
    ],
)
def test_result_in_another_runs_directory_is_rejected(tmp_path, source, destination, error):
    shutil.copytree(SHIPPED / "paper/muon_seed1_collapse", tmp_path / "paper/muon_seed1_collapse")
    path = tmp_path / "paper" / destination
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(SHIPPED / source, path)
    with pytest.raises(UsageError, match=error):
        loading.load_results(tmp_path)


def test_run_is_found_by_its_settings_in_any_directory_and_from_any_device(tmp_path):
    run = read_json(SHIPPED / "paper/muon_seed0/run.json")
    run["config"]["device"] = "cuda"
    storage.make_directory(tmp_path / "paper/first try")
    storage.write_json(tmp_path / "paper/first try/run.json", run)
    shutil.copytree(SHIPPED / "paper/muon_seed1", tmp_path / "paper/muon_seed0_old")
    shutil.copytree(SHIPPED / "paper/muon_seed0_collapse", tmp_path / "paper/muon_seed0_collapse")
    results = loading.load_results(tmp_path)
    assert results.get_run("seeds/muon 0")["summary"]["grok_step"] == 5400
    assert results.get_run("seeds/muon 1")["config"]["seed"] == 1
    assert "freeze=readout" in results.get_branch_table("seeds/muon 0", "_collapse")["arms"]


@pytest.mark.parametrize(
    "file, text, error",
    [
        ("unlisted/run.json", '{"format": 1, "con', "run.json is corrupt"),
        ("muon_seed0/run.json", '{"format": 99}', "run.json has format 99"),
        ("muon_seed0/fourier.json", '{"format": 1}', "fourier.json is corrupt"),
    ],
)
def test_corrupt_file_is_named(tmp_path, file, text, error):
    path = tmp_path / "paper" / file
    path.parent.mkdir(parents=True)
    path.write_text(text)
    with pytest.raises(UsageError, match=error):
        loading.load_results(tmp_path)


# -------------------------------------------------------------------------------------- the command


@pytest.fixture
def tiny_plan(monkeypatch):
    """Replace the plan with a tiny run that is forked at its collapse, and an invalid run."""
    listed = {}
    config = train.configure(preset="small", **TINY)
    for name, flags in {"good": "--steps 5", "bad": "--p 1"}.items():
        arguments = f"train.py --preset small {TINY_FLAGS} {flags} --out runs/small/{name}".split()
        job = plan.Job(name, tuple(arguments), (f"{name}/run.json",), config=config, steps=5)
        listed[f"group/{name}"] = plan.Experiment(name, config, [job])
    listed["group/good"].add_fork("_collapse", "control", None, 5, close_up=True)
    listed["group/good"].add_collapse_analyses()
    monkeypatch.setattr(plan, "list_experiments", lambda *_: listed)
    monkeypatch.setattr(trials, "list_trials", lambda size: {})


def test_command_names_a_failed_chain_and_skips_forks_without_a_collapse(
    run_command, tiny_plan, capsys
):
    run_command(experiments, "small --only nothing", error="a run's name or a group (group)")
    assert run_command(experiments, "Small --list --only GOOD").count("python train.py") == 1
    chains = experiments.group_into_chains(experiments.select_jobs("small"))
    with pytest.raises(UsageError, match="1 failed .*: bad$"):
        experiments.run_chains(chains, "small", job_count=2, device="cpu")
    assert capsys.readouterr().out.count("has no collapse") == 3
    assert Path("runs/small/good/run.json").exists() and not Path("results").exists()


def test_collect_never_replaces_a_different_file(run_command, tiny_plan):
    run_command(experiments, "small --collect", error="has no output")
    write_run("runs/small/good", start_tiny(preset="small", steps=9))
    for _ in range(2):  # an identical file is no conflict
        assert "copied 1" in run_command(experiments, "small --collect")
    assert list(read_files("results")) == [Path("results/small/good/run.json")]
    write_run("runs/small/good", start_tiny(preset="small", steps=5))
    run_command(experiments, "small --collect", error="results/small/good/run.json differs")
    assert read_json("results/small/good/run.json")["log"]["step"][-1] == 9
    shutil.rmtree("results/small/good")
    assert "copied 1" in run_command(experiments, "small --collect")


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_sigterm_saves_and_stops_the_workers(tmp_path):
    argv = [sys.executable, "-m", "paper.experiments", "small", "--only", "muon_wd=0.3_seed0"]
    directory = tmp_path / "runs/small/muon_wd=0.3_seed0"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(argv, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as process:
        while not (directory / "run.json").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130 and b"7,500 steps in all: about" in process.stdout.read()
    with storage.lock_directory(directory):
        last_step = read_json(directory / "run.json")["log"]["step"][-1]
        assert last_step < 7500 and max(run_directory.list_checkpoints(directory)) == last_step


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX pipes")
def test_closed_pipe_causes_no_message():
    argv = [sys.executable, "-m", "paper.experiments", "paper", "--list"]
    with subprocess.Popen(
        argv, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 141
