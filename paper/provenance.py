"""The generated part of results/README.md: which code and CPU made each shipped run."""

from pathlib import Path
from typing import cast

from grok_collapse import storage
from grok_collapse.markdown import format_table
from grok_collapse.schemas import RunRecord, TrialRecord

from .results import Results
from .studies import trials

HEADING = "## The code and CPU of each run"  # the text before it is not generated
VERSIONS = {  # a file's format number -> the code that writes it
    1: "0.1.0",
    2: "0.2.0",
    3: "between 0.2.0 and 0.3.0",
    4: "0.3.0",
    5: "0.4.0",
}
HEADER = ["Format (version)", "CPU", "PyTorch", "Matmul", "Threads", "Runs"]


def describe_origin(record: RunRecord | TrialRecord) -> tuple[str, ...]:
    """Return the cells under HEADER, except the last."""
    env = record["env"]
    format_number = record["format"]
    return (
        f"{format_number} ({VERSIONS[format_number]})",
        f"{env['cpu']}, {env['cpu_capability']}",
        env["torch"],
        env["matmul"],
        str(env["threads"]),
    )


def format_run_names(files: list[str]) -> str:
    """List the runs' directories. Trials are too many to list, so they are counted."""
    run_files = [file for file in files if not file.startswith(f"{trials.DIRECTORY}/")]
    lines = [f"`{file.removesuffix('/run.json')}`" for file in run_files]
    if trial_count := len(files) - len(run_files):
        lines.append(f"trials in `{trials.DIRECTORY}/`: {trial_count}")
    return "<br>".join(lines)


def render_origin_table(results: Results) -> str:
    files_by_origin: dict[tuple[str, ...], list[str]] = {}
    for file, record in sorted(results.files.items()):
        if "env" in record:
            origin = describe_origin(cast(RunRecord | TrialRecord, record))
            files_by_origin.setdefault(origin, []).append(file)
    rows = [[*origin, format_run_names(files)] for origin, files in sorted(files_by_origin.items())]
    return format_table(HEADER, rows)


def render_section(paper: Results) -> str:
    parts = [
        HEADING,
        "Made by `python make_figures.py` from each file's `format` and `env`, which describe the"
        " last process that wrote it.",
    ]
    for results in (paper, paper.small):
        parts += [f"### {results.size}/", render_origin_table(results)]
    return "\n\n".join(parts) + "\n"


def update_page(paper: Results, path: Path) -> None:
    """Replace the page from HEADING on. A page without that heading is left unchanged."""
    if path.exists():
        text, heading, _ = path.read_text(encoding="utf-8").partition(HEADING)
        if heading:
            storage.write_bytes(path, (text + render_section(paper)).encode())
