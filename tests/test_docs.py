"""The examples in docs/, run as they are written."""

import re
from pathlib import Path

import pandas

from tests.helpers import (
    ROOT,
    skip_curves,
)


def read_documented_example(number):
    page = (ROOT / "docs/extending.md").read_text()
    return re.findall(r"```python\n(.*?)```", page, re.S)[number]


@skip_curves
def test_the_documented_study_resumes_and_labels_its_table(run_command):
    for steps in (2, 4):  # as if it had been stopped
        code = re.sub(r"\bsteps=\d+", f"steps={steps}", read_documented_example(0))
        exec(code.replace("/fork", f"/fork{steps}"), {})
    page = Path("runs/mine/compare.md").read_text()
    for label in ("default", "decay-steps=6000", "batch-size=256"):
        assert f"| {label} | 3 | 4 | 0 of 3 |" in page


@skip_curves
def test_the_documented_metric_is_a_column_of_a_data_frame(run_command):
    exec(read_documented_example(3), names := {})
    frame = pandas.DataFrame(names["record"]["log"])
    assert frame["step"].tolist() == [0, 25, 50] and (frame["readout_max"] > 0).all()


def test_the_other_documented_examples_run_and_learn(run_command, capsys):
    exec(read_documented_example(1), names := {})
    assert max(row["train_acc"] for row in names["state"].history.log) > 0.95
    assert capsys.readouterr().out.endswith("custom\n")
    exec(read_documented_example(2), names := {})
    assert max(row["train_acc"] for row in names["state"].history.log) > 0.95
