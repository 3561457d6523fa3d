"""The comparison: which runs form a group, what is said of each group, and the files."""

import csv
from pathlib import Path

import pytest

import branch
import grok_collapse
import train
from grok_collapse import comparison, comparison_plots, identity, plots
from grok_collapse.cli import UsageError
from tests.helpers import (
    GELU_EDIT,
    ROOT,
    TINY,
    TINY_FLAGS,
    import_edited_train,
    read_json,
    skip_curves,
    start_tiny,
    train_to_end,
    write_run,
)
from tests.synthetic_runs import make_collapse, make_record, write_record

DRAW_FUNCTIONS = {
    name: getattr(comparison_plots, name)
    for name in ("draw_survival", "draw_medians", "draw_accuracy")
}


@pytest.fixture(autouse=True)
def skip_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in DRAW_FUNCTIONS:
        monkeypatch.setattr(comparison_plots, name, lambda *_: None)


@pytest.fixture
def enable_figures(skip_figures, monkeypatch):
    for name, function in DRAW_FUNCTIONS.items():
        monkeypatch.setattr(comparison_plots, name, function)


@pytest.fixture
def figures(enable_figures, monkeypatch):
    """Collect the figures by name, in place of saving them."""
    collected = {}
    monkeypatch.setattr(plots, "save_figure", lambda fig, path: collected.update({path.stem: fig}))
    return collected


def write_seeds(name, collapse_steps, first_seed=0, **options):
    for seed, step in enumerate(collapse_steps, first_seed):
        write_record(f"runs/{name}_seed{seed}", make_record(step, seed=seed, **options))


def read_csv(name):
    return list(csv.DictReader(Path("out", name).read_text("utf-8-sig").splitlines()))


def read_page():
    return Path("out/compare.md").read_text()


def compare_groups(**options):
    """Compare the directory `runs`, and return groups.csv's rows by label."""
    comparison.compare("runs", "out", **options)
    return {row["group"]: row for row in read_csv("groups.csv")}


def get_group_sizes():
    return {label: int(row["runs"]) for label, row in compare_groups().items()}


def get_baseline(**options):
    groups = compare_groups(**options)
    (label,) = [label for label, row in groups.items() if row["is_baseline"] == "true"]
    return label


# ------------------------------------------------------------------------------------- finding runs


def test_paths_and_tags_keep_their_spelling():
    write_record("runs/LayerNorm_v1.0", make_record(tag="GELU"))
    write_record("runs/Other", make_record(tag="gelu"))
    assert list(compare_groups()) == ["tag=GELU", "tag=gelu"]
    assert [(Path(row["run"]).name, row["tag"]) for row in read_csv("compare.csv")] == [
        ("LayerNorm_v1.0", "GELU"),
        ("Other", "gelu"),
    ]
    assert r"LayerNorm\_v1.0 | GELU |" in read_page()


def test_symbolic_links_are_followed_once():
    write_record("runs/a", make_record(seed=0))
    write_record("elsewhere/b", make_record(seed=1))
    try:
        for name, target in (("linked", "elsewhere/b"), ("same", "runs/a"), ("cycle", "runs")):
            Path("runs", name).symlink_to(Path(target).resolve(), target_is_directory=True)
    except OSError:
        pytest.skip("this account cannot create symbolic links")
    rows = comparison.compare(["runs", "runs/a/run.json"], "out")
    assert [Path(row["run"]).name for row in rows] == ["a", "linked"]


def test_shipped_format_1_run_is_read():
    directory = ROOT / "results/paper/muon_seed0"
    (row,) = grok_collapse.compare(directory, "out")
    keys = ("horizon", "grok_step", "collapses", "evaluations_under_95", "early_collapses")
    assert [row[key] for key in keys] == [100_000, 5400, 6, 289, None]
    collapses = read_json(directory / "run.json")["summary"]["collapses"]
    assert row["lowest_test_acc"] == min(collapse["min_test_acc"] for collapse in collapses)


def test_bad_input_is_rejected_before_any_file_is_written():
    write_seeds("muon", [None])
    for folders, options, message in (
        ([], {}, "folders is empty"),
        ("missing", {}, "no run in missing"),
        ("runs", {"format": "jpg"}, "'jpg', expected one of png"),
        ("runs", {"baseline": "wd=7"}, "'wd=7' matches 0 groups.*'opt=muon'"),
    ):
        with pytest.raises(UsageError, match=message):
            comparison.compare(folders, "out", **options)
    record = make_record()
    del record["config"]["steps"]
    write_record("runs/corrupt", record)
    with pytest.raises(UsageError, match="corrupt.run.json is corrupt: config.steps is missing"):
        comparison.compare("runs", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["compare.md", "compare.csv", "groups.csv", "survival.png"])
def test_file_of_another_kind_is_not_replaced(name):
    write_seeds("muon", [None])
    Path("out").mkdir()
    Path("out", name).write_text("my notes")
    with pytest.raises(UsageError, match="another kind of file"):
        comparison.compare("runs", "out")
    assert [path.read_text() for path in Path("out").iterdir()] == ["my notes"]


# ----------------------------------------------------------------------------------------- grouping


def test_forks_at_different_steps_form_one_group_for_each_arm():
    for seed, fork_step in enumerate((200, 500, 300)):
        options = dict(seed=seed, fork_step=fork_step, steps=fork_step + 400)
        write_record(f"runs/{seed}/control", make_record(fork_step + 50 + seed, **options))
        frozen = make_record(freeze=["readout"], freeze_at=fork_step, **options)
        write_record(f"runs/{seed}/freeze=readout", frozen)
    control, frozen = compare_groups().values()
    assert (control["runs"], frozen["runs"]) == ("3", "3")
    assert (control["median_collapse_step"], control["is_baseline"]) == ("51", "true")
    assert frozen["test_effect"] == "earlier in 0, later in 3"
    assert "| before the fork |" in read_page()
    assert "not reached by step 400" in read_page()
    assert [row["forked_at"] for row in read_csv("compare.csv")] == ["200", "500", "300"] * 2


def test_one_parent_forked_at_two_steps_forms_two_groups():
    write_seeds("early", [None, None], fork_step=200)
    write_seeds("late", [None, None], fork_step=500)
    assert get_group_sizes() == {"forked-at=200": 2, "forked-at=500": 2}


def test_device_separates_only_repeats_of_one_seed():
    write_seeds("cpu", [None, None])
    write_seeds("cuda", [None], first_seed=2, device="cuda")
    assert get_group_sizes() == {"opt=muon": 3}
    write_seeds("cuda", [None], device="cuda")
    assert get_group_sizes() == {"device=cpu": 2, "device=cuda": 2}


def test_source_difference_separates_runs_unless_tag_names_it():
    edited = {"code": {"train.py": ["bbbbbbbb"]}}
    write_record("runs/a", make_record(seed=0))
    write_record("runs/tagged", make_record(seed=1, tag="gelu") | edited)
    assert get_group_sizes() == {"default": 1, "tag=gelu": 1}
    write_record("runs/b", make_record(seed=1) | edited)
    assert get_group_sizes() == {"code=aaaaaaaa": 1, "code=bbbbbbbb": 1, "tag=gelu": 1}


def write_fingerprinted(seed, weights_hash, env="cpu1", loss=2.0, **settings):
    fingerprint = {"losses": [loss], "weights_sha256": weights_hash, "env": env}
    record = make_record(seed=seed, **settings) | {"fingerprint": fingerprint}
    write_record(f"runs/{seed}", record)


def test_fingerprints_separate_only_runs_with_equal_settings():
    write_fingerprinted(0, "aa")
    write_fingerprinted(1, "bb", env="cpu2", loss=2.0000001)  # another CPU's rounding
    write_record("runs/unknown", make_record(seed=2))
    write_fingerprinted(3, "cc", loss=3.0, wd=0.2)
    assert get_group_sizes() == {"wd=0.1": 3, "wd=0.2": 1}
    write_fingerprinted(4, "dd")  # the losses agree with both, but the hash differs on one CPU
    assert get_group_sizes() == {
        "wd=0.1": 1,
        "wd=0.1, code=aa": 2,
        "wd=0.1, code=dd": 1,
        "wd=0.2": 1,
    }


def test_fingerprint_comparisons_grow_linearly(monkeypatch):
    calls = []
    monkeypatch.setattr(identity, "are_fingerprints_equal", lambda *pair: not calls.append(pair))
    for seed in range(40):
        write_fingerprinted(seed, "aa")
    assert get_group_sizes() == {"opt=muon": 40}
    assert len(calls) < 40


# --------------------------------------------------------------------------------------- statistics


def test_group_row_has_medians_and_intervals(capsys):
    write_seeds("muon", [300, 500, 700, 900, None])
    write_seeds("muon", [None], first_seed=5, grok_step=None)
    (row,) = compare_groups().values()
    assert [row[key] for key in ("runs", "grokked", "collapsed")] == ["6", "5", "4"]
    assert [row[f"median_collapse_step{end}"] for end in ("", "_lower", "_upper")] == [
        "700",
        "300",
        "",
    ]
    assert row["median_grok_step"] == "100"
    assert "| 4 of 5 (38% to 96%) | 700 (300 or later) |" in read_page()
    assert "4 of 5 (38% to 96%); median 700 (300 or later)" in capsys.readouterr().out


def test_run_stopped_early_does_not_read_as_stable(capsys):
    write_seeds("muon", [None] * 5, last_step=300)
    (row,) = compare_groups().values()
    assert (row["stopped_early"], row["collapse_unknown"]) == ("5", "5")
    assert read_csv("compare.csv")[0]["outcome"] == "stopped early, at step 300 of 1,000"
    for text in (read_page(), capsys.readouterr().out):
        assert "0 of 5, 5 unknown (0% to 100%); 5 stopped early" in text
        assert "not reached by step 300" in text
        assert "does not collapse" not in text


def test_early_collapses_are_shown_and_none_is_not_recorded(capsys):
    early = {"early_collapses": [make_collapse(50)]}
    write_seeds("a", [None], wd=0.1, grok_step=None, summary=early)
    write_seeds("b", [None], wd=0.2)
    write_seeds("c", [None], wd=0.3, summary={"early_collapses": None})
    groups = compare_groups().values()
    assert [row["collapsed_before_grokking"] for row in groups] == ["1", "0", ""]
    rows = read_csv("compare.csv")
    assert [row["early_collapses"] for row in rows] == ["1", "0", "not recorded"]
    assert "| no run grokked | - | 1 of 1 |" in read_page()
    output = capsys.readouterr().out
    assert "before grokking: 1 of 1" in output
    assert "before grokking: not recorded" in output


def test_matching_seeds_get_sign_test_with_holm_correction():
    write_seeds("muon", range(500, 508))
    write_seeds("muon_wd=0.2", range(300, 308), wd=0.2)
    write_seeds("muon_wd=0.05", [200, *[None] * 7], wd=0.05)
    groups = compare_groups()
    p_values = [groups[label][key] for label in groups for key in ("p_value", "holm_p_value")]
    assert p_values == [*map(str, (18 / 256, 18 / 256, "", "", 2 / 256, 4 / 256))]
    assert (
        "| wd=0.2 | earlier in 8, later in 0 (sign test, paired by seed; n = 8 ordered of 8 pairs);"
        " p = 0.00781, or 0.0156 with Holm's correction for 2 tests |"
    ) in read_page()


def test_five_pairs_get_no_p_value(capsys):
    write_seeds("muon", [500] * 5)
    write_seeds("muon_wd=0.2", [300] * 5, wd=0.2)
    row = compare_groups()["wd=0.2"]
    assert (row["test_effect"], row["p_value"]) == ("earlier in 5, later in 0", "")
    assert "p = " not in read_page() + capsys.readouterr().out


def test_other_seeds_get_log_rank_test_to_shortest_horizon():
    write_seeds("muon", [None] * 4, steps=600)
    write_seeds("muon_wd=0.2", [200, 300, 400, 500], first_seed=4, wd=0.2)
    write_seeds("muon_wd=0.3", [700, 800, 900, 950], first_seed=4, wd=0.3)
    groups = compare_groups()
    assert groups["wd=0.2"]["test"] == "permutation log-rank test, to step 600"
    assert float(groups["wd=0.2"]["p_value"]) == pytest.approx(2 / 70)  # 8 choose 4 = 70
    assert groups["wd=0.3"]["test_effect"] == "0 collapsed, 0.0 expected"
    assert groups["wd=0.3"]["p_value"] == ""


def test_groups_that_cannot_be_tested_say_why():
    write_seeds("muon", [500] * 3)
    write_seeds("fork", [300], fork_step=200)
    write_seeds("slow", [None], wd=0.0, grok_step=None)
    write_seeds("copy1", [300], wd=0.2)
    write_seeds("copy2", [300], wd=0.2)
    assert {row["test"] for row in compare_groups(baseline="muon_seed0").values()} == {""}
    for reason in ("only one of the two groups", "no run grokked", "a seed is repeated"):
        assert f"not tested: {reason}" in read_page()


def test_baseline_is_default_settings_or_named_group():
    for name, wd, lr in (("_wd=0.05", 0.05, 0.03), ("", 0.1, 0.03), ("_lr=0.01", 0.1, 0.01)):
        write_seeds(f"muon_p=11{name}", [None], wd=wd, lr=lr)
    assert get_baseline() == "lr=0.03, wd=0.1"
    assert get_baseline(baseline="wd=5e-2") == "lr=0.03, wd=0.05"
    assert get_baseline(baseline="wd=0.1,lr=0.01") == "lr=0.01, wd=0.1"
    assert get_baseline(baseline="runs/muon_p=11_wd=0.05_seed0") == "lr=0.03, wd=0.05"
    with pytest.raises(UsageError, match="matches 2 groups"):
        get_baseline(baseline="wd=0.1")


# ------------------------------------------------------------------------------------------ figures


def test_one_setting_is_drawn_on_numeric_axis_with_survival_curves(figures):
    write_seeds("muon", [300, 400, 500, 600, 700])
    write_seeds("muon_wd=0.4", [200, None, None, None, None], wd=0.4)
    compare_groups()
    ax = figures["medians"].axes[0]
    lines = [(line.get_marker(), line.get_xydata().tolist()) for line in ax.lines]
    assert ax.get_xlabel() == "wd"
    assert ("o", [[0.1, 500]]) in lines
    assert ("None", [[0.1, 300], [0.1, 700]]) in lines
    assert ("^", [[0.4, 1000]]) in lines
    baseline_line, line, censored = figures["survival"].axes[1].lines
    assert baseline_line.get_ydata() == pytest.approx([100, 80, 60, 40, 20, 0])
    assert line.get_xydata().tolist() == [[0, 100], [200, 80], [1000, 80]]
    assert censored.get_xydata().tolist() == [[1000, 80]]


def test_two_settings_are_drawn_as_heat_map(figures):
    cells = ((0.01, 0.1, 200), (0.01, 0.2, 300), (0.03, 0.1, 400), (0.03, 0.2, None))
    for lr, wd, step in cells:
        write_seeds(f"{lr}_{wd}", [step], lr=lr, wd=wd)
    compare_groups()
    ax = figures["medians"].axes[0]
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("lr", "wd")
    assert ax.images[0].get_array().tolist() == [[200, 300], [400, None]]
    assert ax.texts[-1].get_text() == "not reached\nby step 1,000"


def test_arms_of_swept_parents_are_drawn_as_heat_map(figures):
    for wd in (0.1, 0.2):
        for loss in ("stock", "accurate"):
            record = make_record(300, fork_step=200, wd=wd, loss=loss)
            record["fork"]["parent"] = f"muon_wd={wd}_seed0"
            write_record(f"runs/{wd}/{loss}", record)
    compare_groups()
    ax = figures["medians"].axes[0]
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("wd", "loss")


def test_command_takes_baseline_and_format(enable_figures, run_command):
    write_seeds("muon", [300], loss="stock")
    write_seeds("other", [None], loss="$a_{$")
    output = run_command(comparison, "runs --out out --baseline loss=$a_{$ --format PDF")
    assert "loss=$a_{$ (baseline)" in output
    paths = sorted(Path("out").glob("*.pdf"))
    assert [path.stem for path in paths] == ["compare", "medians", "survival"]
    assert all(path.read_bytes().startswith(b"%PDF") for path in paths)


# ------------------------------------------------------------------------------------- trained runs


def test_command_groups_seeds_and_shows_horizons(enable_figures, run_command):
    train.OPTIMIZERS["=a|$b_{$"] = train.OPTIMIZERS["muon"]
    for opt, seed, steps in (("muon", 0, 10), ("muon", 1, 10), ("=a|$b_{$", 0, 5)):
        config = train.configure(opt, **TINY, seed=seed, steps=steps)
        write_run(Path("sweep", train.run_name(config)), train.start(config))
    output = run_command(comparison, "sweep sweep --out out")
    assert "Horizons differ (5 to 10" in output
    assert "not drawn" not in output
    rows = read_csv("compare.csv")
    assert [(row["opt"], row["seed"], row["horizon"], row["collapses"]) for row in rows] == [
        ("'=a|$b_{$", "0", "5", ""),
        ("muon", "0", "10", ""),
        ("muon", "1", "10", ""),
    ]
    assert " ".join(rows[0]) == (
        "run opt seed horizon grok_step collapses first_collapse evaluations_under_95"
        " lowest_test_acc final_test_acc diverged_step outcome early_collapses"
    )
    assert "| opt=muon | 2 | 10 | 0 of 2 |" in read_page()
    assert r"| opt==a\|\$b\_{\$ | 1 | 5 |" in read_page()
    assert Path("out/compare.png").exists()
    run_command(comparison, "out", error="no run in out")
    Path("out/compare.md").write_text("my notes")
    run_command(comparison, "sweep --out out", error="another kind of file")


def test_forks_are_grouped_by_parent():
    for seed in (0, 1):
        write_run(f"runs/unforked{seed}", start_tiny(seed=seed, loss="accurate", steps=4))
        for lr in (0.03, 0.01):
            parent = train_to_end(start_tiny(seed=seed, lr=lr, steps=2))
            write_run(f"runs/fork{lr}_{seed}", branch.fork(parent, 2, loss="accurate", lr=0.03))
    assert list(get_group_sizes().values()) == [2, 2, 2]


@skip_curves
def test_frozen_forks_at_different_steps_form_one_group():
    for seed in range(3):
        parent = train_to_end(start_tiny(seed=seed, steps=1 + 2 * seed))
        train.run(branch.fork(parent, 2), f"runs/{seed}/control")
        train.run(branch.fork(parent, 2, freeze="readout"), f"runs/{seed}/freeze=readout")
    assert get_group_sizes() == {"default": 3, "freeze=readout, freeze-at=fork": 3}


@skip_curves
def test_patched_constant_is_not_pooled_as_seed(monkeypatch):
    for seed in (0, 1):
        train.run(start_tiny(seed=seed, steps=1), f"runs/{seed}")
    monkeypatch.setattr(train, "HEADS", 2)
    train.run(start_tiny(seed=2, steps=1), "runs/2")
    sizes = get_group_sizes()
    assert sorted(sizes.values()) == [1, 2]
    assert all(label.startswith("code=") for label in sizes)


@skip_curves
def test_tag_names_edit_and_stays_text(run_command):
    edited_train = import_edited_train(Path.cwd(), *GELU_EDIT)
    write_run("runs/relu", start_tiny(steps=0))
    run_command(edited_train, f"{TINY_FLAGS} --steps 0 --tag", " =GELU/../$1.0 ")
    (directory,) = Path("runs/paper").iterdir()
    assert "tag=%3DGELU%2F..%2F%241.0_" in directory.name
    assert list(compare_groups()) == ["default", "tag==GELU/../$1.0"]
    assert r"| tag==GELU/../\$1.0 |" in read_page()
    assert read_csv("compare.csv")[1]["tag"] == "'=GELU/../$1.0"


def test_run_that_diverged_or_ends_below_95_does_not_read_as_stable():
    write_run("runs/a", start_tiny(steps=5), grok_step=0)  # its accuracy is near chance
    write_run("runs/b", start_tiny(opt="muon-no-ns", lr=1e6, steps=50), grok_step=0)
    compare_groups()
    unsolved, diverged = [line for line in read_page().splitlines() if line.startswith("| opt")][:2]
    assert "0 of 1 (0% to 79%); 1 under 95% at the end" in unsolved
    assert "0 of 1, 1 unknown (0% to 100%); 1 diverged" in diverged
    assert "does not collapse" not in read_page()
