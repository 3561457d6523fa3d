"""The figures of one run and of forks, and how every figure is saved."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest

from grok_collapse import plots
from grok_collapse.cli import UsageError
from tests.synthetic_runs import make_collapse, make_record


@pytest.fixture
def figures(monkeypatch):
    """Collect figures in place of saving them."""
    collected = []
    monkeypatch.setattr(plots, "save_figure", lambda figure, path: collected.append(figure))
    return collected


def get_points(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def test_arms_draw_only_measured_values(figures):
    run = make_record(collapse_step=150, steps=300)
    run["log"]["test_acc"] = [0.6, 0.5, 0.7, 0.96]
    plots.draw_arms({"control": run}, Path("arms.png"))
    (ax,) = figures[0].axes
    assert get_points(ax) == {
        "train": [[0, 100], [100, 100], [200, 100], [300, 100]],
        "test (unseen pairs)": [[0, 60], [100, 50], [200, 70], [300, 96]],
        "collapse (its minimum)": [[150, 20]],
    }
    (span,) = ax.patches
    assert (span.get_x(), span.get_width()) == (150, 20)


@pytest.mark.parametrize(
    ("early_collapses", "expected"),
    [
        ([make_collapse(50)], {"collapse before grokking": [[50, 20]]}),
        ([], {}),
        (None, {"before grokking: not recorded": []}),
    ],
)
def test_curves_and_arms_show_early_collapses(figures, early_collapses, expected):
    run = make_record(summary={"early_collapses": early_collapses})
    plots.draw_curves(run, "", Path("curves.png"))
    plots.draw_arms({"control": run}, Path("arms.png"))
    assert len(figures) == 2
    for figure in figures:
        points = get_points(figure.axes[0])
        assert {label: points[label] for label in points if "grokking" in label} == expected


def test_close_up_joins_parent_log_to_replay(figures):
    columns = {name: [0.5] * 100 for name in plots.DIAGNOSTIC_LABELS}
    close_up = {
        "fork_step": 100,
        "collapse_step": 150,
        "steps": {"step": list(range(100, 200)), **columns},
        "swap": dict.fromkeys(plots.SWAP_LABELS, 0.25),
    }
    parent_rows = [{"step": step, "train_acc": 1.0} for step in (0, 75, 100)]
    plots.draw_close_up(close_up, 0.9, parent_rows, Path("close_up.png"))
    axes = figures[0].axes
    assert axes[3].lines[0].get_xydata()[:2].tolist() == [[75, 100], [100, 50]]
    assert axes[7].lines[0].get_xdata().tolist() == list(range(110, 191))
    assert [bar.get_width() for bar in axes[8].patches] == [25] * 6


def test_power_maps_keep_first_and_last_of_many(figures):
    plots.draw_power_maps([(str(n), np.full((5, 5), 0.04)) for n in range(20)], Path("maps.png"))
    titles = [ax.get_title() for ax in figures[0].axes if ax.images]
    assert (len(titles), titles[0], titles[-1]) == (8, "0", "19")


def test_figures_ignore_callers_matplotlib_settings(tmp_path):
    plots.draw_curves(make_record(), "", tmp_path / "default.png")
    with matplotlib.rc_context({"text.usetex": True, "savefig.dpi": 10, "font.size": 40}):
        plots.draw_curves(make_record(), "", tmp_path / "custom.png")
    assert (tmp_path / "default.png").read_bytes() == (tmp_path / "custom.png").read_bytes()


@pytest.mark.parametrize(
    ("format", "header"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")]
)
def test_saved_figure_is_reproducible_and_replaceable(tmp_path, format, header):
    paths = [tmp_path / f"{name}.{format}" for name in ("first", "second")]
    for path in paths:
        figure, _ = plots.create_figure(1, 1, (1, 1))
        plots.save_figure(figure, path)
        plots.validate_replaceable(path)
    assert paths[0].read_bytes().startswith(header)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    figure.savefig(paths[0])  # as a user's own script would
    with pytest.raises(UsageError, match="another kind of file"):
        plots.validate_replaceable(paths[0])


def test_unknown_suffix_is_rejected(tmp_path):
    figure, _ = plots.create_figure(1, 1, (1, 1))
    with pytest.raises(UsageError, match="'jpg', expected one of png, pdf, svg"):
        plots.save_figure(figure, tmp_path / "figure.jpg")


@pytest.mark.parametrize(("error", "has_traceback"), [(OSError, False), (TypeError, True)])
def test_draw_error_is_reported_and_not_raised(capsys, error, has_traceback):
    with plots.report_draw_errors(Path("curves.png")):
        raise error("two\nlines")
    output = capsys.readouterr()
    assert output.out == "note: curves.png was not drawn (two lines)\n"
    assert ("Traceback" in output.err) == has_traceback
