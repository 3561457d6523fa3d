"""The tables, figures and pages, and make_figures.py."""

import copy
import re
import shutil
from pathlib import Path

import pytest

import make_figures
from grok_collapse import plots, storage
from grok_collapse.cli import UsageError
from paper import artifacts, figures, loading, pages, provenance
from paper.claims.catalog import Source
from paper.claims.evaluation import evaluate_claims
from paper.claims.verdicts import Verdict
from paper.formatting import Table, render_table
from paper.results import MissingResultError, Results
from paper.studies import report, trials
from paper.studies.tables import rank_mitigations
from paper.tables import checkpoints, forks, frozen_pairs, runs
from tests.helpers import ROOT, read_json, start_tiny, write_run
from tests.synthetic_study import load_shipped_results, make_short_run


def select_shipped(*files):
    shipped = load_shipped_results()
    selected = {file: shipped.files[file] for file in files if file in shipped.files}
    return Results("paper", selected, shipped.small)


# ------------------------------------------------------------------------------------------- tables


@pytest.mark.parametrize("table", artifacts.TABLES, ids=lambda table: table.name)
def test_registered_inputs_are_enough_to_build_the_table(table):
    jobs = artifacts.list_required_jobs(table, "paper")
    results = select_shipped(*[*job.outputs for job in jobs])
    assert table.build(results) == table.build(load_shipped_results())


def test_run_is_compared_at_the_longest_shared_horizon():
    def get_cells(label):
        line = render_table(Table([], [runs.build_run_row(results, label)])).splitlines()[-1]
        return line.strip("| ").split(" | ")[1:]

    results = Results("paper", {"muon_seed0/run.json": make_short_run(40_000, 5400, 35_000)})
    cells = get_cells("seeds/muon 0")
    assert cells[0] == "30,000 *(30,000)*" and cells[3:5] == ["0 *(8)*", "99.00 *(81.55)*"]
    assert cells[2].startswith("none until 35,000 *(")  # an event after that horizon is shown
    assert get_cells("seeds/muon 1")[1] == "not run *(5,300)*"
    assert get_cells("muon-sweep/0.003, 0.1")[2] == "not run *(32,200)*"
    run = results.files["muon_lr=0.003_seed0/run.json"] = make_short_run(30_000)
    assert get_cells("muon-sweep/0.003, 0.1")[2] == "none *(none until 32,200)*"
    run["summary"]["grok_step"] = None
    assert [cell[0] for cell in get_cells("muon-sweep/0.003, 0.1")[2:]] == ["-"] * 4


def test_each_control_score_is_labelled_as_its_control():
    files = ("run.json", "fourier.json")
    results = select_shipped(*(f"adamw_seed{seed}/{file}" for seed in (0, 1) for file in files))
    results.files = copy.deepcopy(results.files)
    for entry in results.get_entries("seeds/adamw 1"):
        entry.update(control="unseen", leak_free=0.25)
    (table,) = checkpoints.build_families(results)
    expected = "authors' control: 100.00 [100.00, 100.00]; leak-free: 25.00 [25.00, 25.00]"
    assert table.rows[0].measured[-1] == expected


def test_depth_4_pair_is_compared_at_equal_numbers_of_evaluations():
    rows = frozen_pairs.build_accuracy_table(load_shipped_results()).rows
    assert [row.published[0] for row in rows] == [row.measured[0] for row in rows]


def test_arm_is_found_however_it_was_typed():
    files = ("branch.json", "control/close_up.json")
    results = select_shipped(*(f"muon_seed0_collapse/{file}" for file in files))
    results.files = copy.deepcopy(results.files)
    expected = forks.build_arm_table(results, "_collapse", "")
    rows = results.get_branch_table("seeds/muon 0", "_collapse")["arms"]
    rows["Freeze=Readout"] = rows.pop("freeze=readout")
    assert forks.build_arm_table(results, "_collapse", "") == expected
    assert expected.rows[5].measured[0] == "2,000"


# ------------------------------------------------------------------------------------------ figures


def get_texts(ax):
    return [text.get_text() for text in ax.texts]


@pytest.mark.parametrize(
    "opt, note", [("muon", "Stable Muon: not run"), ("stable-muon", "Muon: not run")]
)
def test_incomplete_pair_is_drawn_with_its_axis_labels(opt, note):
    drawn_ax, empty_ax, *_ = figures.draw_figure_3(select_shipped(f"{opt}_seed0/run.json")).axes
    assert drawn_ax.lines and drawn_ax.get_xticklabels() and get_texts(drawn_ax) == [note]
    assert not empty_ax.get_xticklabels() and get_texts(empty_ax) == ["not run"]
    with figures.annotate_missing(drawn_ax):
        raise MissingResultError
    assert drawn_ax.get_xticklabels() and get_texts(drawn_ax)[-1] == "the rest: not run"


@pytest.mark.parametrize("depths", [[2], [2, 4]])
def test_stages_are_drawn_for_the_deepest_run(depths):
    results = select_shipped(*(f"muon_depth={depth}_seed0/fourier.json" for depth in depths))
    ax = figures.draw_depth(results).axes[0]
    assert ax.get_title("left").startswith(f"Depth-{depths[-1]} Muon")
    assert len(ax.lines[0].get_xdata()) == 5 * depths[-1] + 2  # with the input and the final state


def test_figure_5_plots_each_checkpoint_under_its_own_control():
    results = select_shipped("muon_seed0/fourier.json", "adamw_wd=1_seed0/trajectory.json")
    *_, authors_ax, leak_free_ax = figures.draw_figure_5(results).axes
    assert authors_ax.get_title().startswith("Authors' control")
    assert authors_ax.get_legend_handles_labels()[1] == ["Muon"]
    assert leak_free_ax.get_legend_handles_labels()[1] == ["AdamW"]


# -------------------------------------------------------------------------------------- the command


def test_one_table_is_shown_with_the_published_and_shipped_values(run_command, monkeypatch):
    shipped = load_shipped_results()
    load_results = loading.load_results
    monkeypatch.setattr(
        loading, "load_results", lambda root: shipped if root.is_absolute() else load_results(root)
    )
    run = read_json(ROOT / "results/paper/muon_wd=0.3_seed0/run.json")
    shipped_grok_step = run["summary"]["grok_step"]
    run["summary"]["grok_step"] = 12_300
    storage.make_directory(Path("runs/paper/mine"))
    storage.write_json(Path("runs/paper/mine/run.json"), run)
    lines = run_command(make_figures, "--results runs --only Table 5").splitlines()
    (index,) = [index for index, line in enumerate(lines) if "| 12,300 *(7,200)* |" in line]
    assert lines[index + 1].startswith(f"| shipped | 30,000 | {shipped_grok_step:,} |")
    assert Path("runs/figures/table_5.md").exists() and not Path("figures").exists()
    run_command(make_figures, "--results runs --only table 18", error="table 1 to 17")

    run_command(make_figures, "--results runs --only headline --format PDF")
    assert Path("runs/figures/headline.pdf").read_bytes().startswith(b"%PDF")


def test_compare_receives_the_baseline_and_the_format(run_command, monkeypatch):
    calls = []
    monkeypatch.setattr(make_figures.comparison, "compare", lambda *args: calls.append(args))
    run_command(make_figures, "--compare a --compare b --baseline wd=0.1 --format svg")
    assert calls == [([Path("a"), Path("b")], Path("runs/compare"), "wd=0.1", "svg")]
    run_command(make_figures, "--baseline wd=0.1", error="without --compare")
    run_command(make_figures, "--compare a --only headline", error="no effect with --compare")


@pytest.mark.parametrize("name", ["claims.md", "claims.json", "figure_1.png", "story.gif"])
def test_file_of_another_program_is_not_replaced(run_command, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("mine")
    run_command(make_figures, "--out mine --results", ROOT / "results", error=name)


def test_without_results_nothing_is_claimed_and_one_study_survives_the_other(
    run_command, monkeypatch
):
    monkeypatch.setattr(plots, "save_figure", lambda figure, path: path.touch())
    results_directory = Path("mes résultats")
    write_run(results_directory / "unlisted", start_tiny(steps=1))
    run_command(make_figures, "--out o --results", results_directory, error="use --compare")
    shutil.copytree(ROOT / "results/anchoring/control_seed0", results_directory / "anchoring/one")
    run_command(make_figures, "--format svg --results", results_directory)
    assert not Path("figures").exists()
    assert {claim["verdict"] for claim in read_json("runs/figures/claims.json")} == {"not run"}
    page = Path("runs/figures/tables.md").read_text()
    assert re.findall(r"^## Table (\d+)", page, re.M) == [str(n) for n in range(1, 18)]
    for number in range(1, 6):
        assert f"(figure_{number}.svg)" in page
        assert Path(f"runs/figures/figure_{number}.svg").exists()

    Path("results/paper/a").mkdir(parents=True)
    Path("results/paper/a/run.json").write_text("{")
    with pytest.raises(UsageError, match="run.json is corrupt"):
        make_figures.write_everything(Path("results"), Path("figures"), "png")
    assert Path("figures/anchoring/report.md").exists() and not Path("figures/claims.md").exists()
    (results_directory / "anchoring/one/score.json").write_text("{")
    with pytest.raises(UsageError, match="score.json is corrupt"):
        make_figures.write_everything(results_directory, Path("figures"), "png")
    assert Path("figures/claims.md").exists()


# ------------------------------------------------------------------------------- the shipped pages


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_shipped_pages_match_the_shipped_results():
    results = load_shipped_results()
    evaluations = evaluate_claims(results)
    claims = [pages.serialize_evaluation(results, evaluation) for evaluation in evaluations]
    assert read_json(ROOT / "figures/claims.json") == claims
    assert read_page("figures/claims.md") == pages.render_claims_page(results, evaluations)
    assert read_page("figures/tables.md") == pages.render_tables_page(results)
    assert read_page("figures/why.md") == report.render_page(results)
    assert read_page("results/README.md").endswith(provenance.render_section(results))
    assert set(rank_mitigations(results.small)[:3]) == set(trials.BEST_MITIGATIONS)


def test_provenance_replaces_only_its_own_section(tmp_path):
    results = select_shipped("muon_seed0/run.json")
    path = tmp_path / "README.md"
    path.write_text("mine")
    provenance.update_page(results, path)
    assert path.read_text() == "mine"
    path.write_text(f"mine\n{provenance.HEADING}\nstale")
    provenance.update_page(results, path)
    text = path.read_text(encoding="utf-8")
    assert text.startswith("mine\n") and "stale" not in text
    assert "| 1 (0.1.0) | AMD EPYC, AVX2 | 2.13.0+cpu | onednn | 1 | `muon_seed0` |" in text
    assert storage.FORMAT in provenance.VERSIONS


def find_numbers(text):
    return set(re.findall(r"\d+(?:[,.]\d+)*", text))


def test_readme_quotes_the_claims():
    readme = read_page("README.md")
    evaluations = evaluate_claims(load_shipped_results())
    for source, name in ((Source.PAPER, "the paper's"), (Source.REVISION, "the revision's")):
        counts = re.findall(r"\d+", pages.format_verdict_counts(evaluations, source))
        (sentence,) = re.findall(rf"Of {name} (.*?)\.\s", readme, re.S)
        assert re.findall(r"\d+", sentence) == [str(sum(map(int, counts))), *counts]
    counted = pages.select_counted(evaluations, Source.PAPER)
    post_hoc = [evaluation for evaluation in counted if evaluation.claim.is_post_hoc]
    reproduced_count = sum(item.finding.verdict is Verdict.REPRODUCED for item in post_hoc)
    (sentence,) = re.findall(r"We wrote or changed (.*?)\.\s", readme, re.S)
    assert re.findall(r"\d+", sentence) == [str(len(post_hoc)), str(reproduced_count)]

    claims = {claim["id"]: claim for claim in read_json(ROOT / "figures/claims.json")}
    rows = re.findall(r"^\| \[.*claims.md#(\w+)\) \| (.*) \| (.*) \| (.*) \|$", readme, re.M)
    assert len(rows) >= 8
    caveats = {evaluation.claim.id: evaluation.claim.caveat for evaluation in evaluations}
    for claim_id, published, measured, verdict in rows:
        claim = claims[claim_id]
        assert verdict == claim["verdict"]
        assert find_numbers(published) <= find_numbers(f"{claim['published']} {caveats[claim_id]}")
        assert find_numbers(measured) <= find_numbers(f"{claim['ours']} {claim['basis']}"), claim_id


def test_links_into_figures_and_paper_resolve():
    def list_anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.M)
        slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
        return [*slugs, *re.findall(r'<a id="(\w+)">', text)]

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("figures/*.md")]:
        for link in re.findall(r"\]\(([^):]+)\)", read_page(page)):
            file, _, anchor = link.partition("#")
            target = (page.parent / file).resolve() if file else page
            if target.relative_to(ROOT.resolve()).parts[0] in ("figures", "paper"):
                assert target.exists(), (page.name, link)
                assert not anchor or anchor in list_anchors(read_page(target)), (page.name, link)
