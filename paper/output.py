"""Write the pages and figures into a directory. Those of the small preset go into small/."""

from collections.abc import Sequence
from pathlib import Path

from grok_collapse import animation, plots, storage

from . import artifacts, loading, pages, provenance
from .artifacts import FigureArtifact, TableArtifact
from .claims.catalog import Source
from .claims.evaluation import evaluate_claims
from .formatting import render_tables
from .results import Results
from .studies import figures as study_figures
from .studies import report, trials

STUDY_FIGURES = {  # these show both sizes
    "figure_clock": study_figures.draw_collapse_timing,
    "figure_edge": study_figures.draw_stability_edge,
}


def get_size_directory(output_directory: Path, results: Results) -> Path:
    return output_directory / "small" if results.size == "small" else output_directory


def write_text(path: Path, text: str) -> None:
    storage.write_bytes(path, text.encode())


def validate_output_directory(output_directory: Path, figure_format: str) -> None:
    """Reject a directory in which `write_all` would replace a file that it did not write."""
    stems = [*(figure.file_stem for figure in artifacts.FIGURES), *STUDY_FIGURES]
    figure_names = [f"{stem}.{figure_format}" for stem in stems]
    page_names = ["claims.md", "tables.md", "why.md"]
    for directory in (output_directory, output_directory / "small"):
        plots.validate_report_directory(directory, page_names, figure_names)
        storage.validate_replaceable(directory / "claims.json", '"claim": ')
    storage.validate_replaceable(output_directory / "story.gif", animation.SIGNATURE)


def has_replication_runs(small: Results) -> bool:
    """Return whether there are small runs other than those that only why.md reads."""
    study_directories = {small.names[label] for label in small.find_labels("clock/*")}
    study_directories.add(trials.DIRECTORY)
    return any(file.partition("/")[0] not in study_directories for file in small.files)


def write_replication(results: Results, output_directory: Path, figure_format: str) -> None:
    """Write the tables, figures and claims of one size."""
    directory = get_size_directory(output_directory, results)
    storage.make_directory(directory)
    for figure in artifacts.FIGURES:
        plots.save_figure(figure.draw(results), directory / f"{figure.file_stem}.{figure_format}")
    write_text(directory / "tables.md", pages.render_tables_page(results, figure_format))
    evaluations = evaluate_claims(results)
    write_text(directory / "claims.md", pages.render_claims_page(results, evaluations))
    items = [pages.serialize_evaluation(results, evaluation) for evaluation in evaluations]
    write_text(directory / "claims.json", storage.encode_json(items) + "\n")
    counts = pages.format_verdict_counts(evaluations, Source.PAPER)
    print(f"{directory}, from {len(results.files)} files. The paper's claims: {counts}")


def write_all(results_directory: Path, output_directory: Path, figure_format: str) -> None:
    paper = loading.load_results(results_directory)
    frames_path = results_directory / "story.npz"
    frames = animation.read_frames(frames_path) if frames_path.exists() else None

    write_replication(paper, output_directory, figure_format)
    if has_replication_runs(paper.small):
        write_replication(paper.small, output_directory, figure_format)
    for stem, draw_figure in STUDY_FIGURES.items():
        plots.save_figure(draw_figure(paper), output_directory / f"{stem}.{figure_format}")
    write_text(output_directory / "why.md", report.render_page(paper, figure_format))
    if output_directory.resolve() == results_directory.resolve().with_name("figures"):
        provenance.update_page(paper, results_directory / "README.md")  # beside the shipped pages
    if frames:
        animation.draw_animation(frames, output_directory / "story.gif")


def write_figure(artifact: FigureArtifact, results: Results, path: Path) -> None:
    plots.validate_replaceable(path)
    plots.save_figure(artifact.draw(results), path)
    print(f"Yours is {path}, and the shipped one is figures/{artifact.file_stem}.png")


def write_table(
    artifact: TableArtifact, results: Results, shipped: Results | None, path: Path
) -> None:
    if shipped and results.size == shipped.size:
        text = render_tables(pages.build_with_shipped(artifact, results, shipped))
    else:
        text = render_tables(artifact.build(results))
    plots.validate_report_directory(path.parent, [path.name], [])
    keys = (pages.TABLE_KEY, pages.CONTROL_KEY)
    write_text(path, pages.render_page(results, artifact.title, *keys, text))
    print(f"{artifact.title}, at {results.size} size: yours *(published)*\n\n{text}\n")
    print(f"It is in {path}")


def write_artifacts(
    selected: Sequence[TableArtifact | FigureArtifact],
    results_directory: Path,
    output_directory: Path,
    figure_format: str,
) -> None:
    """Write each artifact to its own file, at each size that has one of its input files."""
    paper = loading.load_results(results_directory)
    shipped = None
    if results_directory.resolve() != loading.SHIPPED_DIRECTORY.resolve():
        shipped = loading.load_results(loading.SHIPPED_DIRECTORY)
    for artifact in selected:
        sizes = []
        for results in (paper, paper.small):
            jobs = artifacts.list_required_jobs(artifact, results.size)
            if any(job.outputs[0] in results.files for job in jobs):
                sizes.append(results)
        for results in sizes or [paper]:
            directory = get_size_directory(output_directory, results)
            storage.make_directory(directory)
            if isinstance(artifact, TableArtifact):
                write_table(artifact, results, shipped, directory / f"{artifact.file_stem}.md")
            else:
                write_figure(artifact, results, directory / f"{artifact.file_stem}.{figure_format}")
