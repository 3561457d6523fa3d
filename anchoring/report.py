"""Judge H1 to H5 and the adoption from the runs' score.json, and write the tables and figures."""

from pathlib import Path

from grok_collapse import identity, plots, storage
from grok_collapse.cli import UsageError
from grok_collapse.markdown import format_table

from . import gates, published, schemas, tables
from .figures import FIGURES
from .gates import HYPOTHESES, Runs, Study
from .run_directory import SCORES_NAME, restore_config
from .schemas import RunScores
from .training import CONDITIONS, Config, build_config

REPORT_NAME = "report.md"

# ----------------------------------------------------------------------------------------- loading


def load_results(directory: Path) -> Runs:
    """Read every NAME/score.json in `directory`, which need not exist."""
    runs = []
    paths: dict[Config, Path] = {}
    for path in sorted(directory.glob(f"*/{SCORES_NAME}")):
        run = schemas.read_scores(path)
        config = restore_config(run, path)
        if not run.get("edited"):
            if config in paths:
                raise UsageError(
                    f"{path} and {paths[config]} have the same settings and seed, "
                    "so one run would count twice: remove one of them"
                )
            paths[config] = path
        runs.append(run)
    return runs


def uses_published_recipe(run: RunScores) -> bool:
    """Whether `run` counts toward the verdicts. Only format 2 marks a modified model as `edited`;
    for later formats, the report states the number of code versions."""
    config = build_config(run["condition"])
    expected = (config.epochs, config.lines, config.layers, config.step_count)
    actual = (run["epochs"], run["lines"], run["layers"], run["steps"])
    return actual == expected and not run.get("edited")


def group_by_condition(runs: Runs) -> Study:
    study: Study = {condition: [] for condition in CONDITIONS}
    for run in filter(uses_published_recipe, runs):
        study[run["condition"]].append(run)
    return study


# --------------------------------------------------------------------------------------- report.md


def has_missing_seeds(study: Study, *conditions: str) -> bool:
    return any(len(study[name]) < published.SEED_COUNTS[name] for name in conditions)


def format_seed_counts(study: Study) -> str:
    counts = [
        f"{name} {len(runs)} of {published.SEED_COUNTS[name]}" for name, runs in study.items()
    ]
    return f"Seeds run, of the published number: {', '.join(counts)}."


def format_summary(runs: Runs, study: Study) -> list[str]:
    """The paragraphs before the first section."""
    notes = [format_seed_counts(study)]
    if has_missing_seeds(study, *CONDITIONS):
        notes.append("The other seeds are not run.")
    if edited_count := sum(run.get("edited", False) for run in runs):
        notes.append(f"Runs of an edited model, excluded from this page: {edited_count}.")
    notes.append(
        f"A metric is unresolved if a condition that it uses has fewer than {gates.MIN_SEED_COUNT} "
        "seeds."
    )
    paragraphs = [
        "# The grammar handover",
        "Made by `python -m anchoring report` from the runs' scores. Values in *(parentheses)* are "
        "published in [Ex 2.2.9](https://github.com/z0u/sca2). Numbers are means over seeds unless "
        "stated, and docs/anchoring.md defines the metrics.",
        " ".join(notes),
        identity.describe_versions([run["code"] for run in runs]),
        format_table(["Hypothesis", "Measured", "Published"], tables.collect_verdicts(study)),
    ]
    if causes := gates.find_failure_causes(study):
        paragraphs.append(format_table(["Gate not passed", "Attributed to"], causes.items()))
    return paragraphs


def format_hypotheses(study: Study) -> list[str]:
    """The paragraphs of one section for each hypothesis."""
    paragraphs = []
    for name, criteria in gates.judge_hypotheses(study).items():
        paragraphs += [f"## {name}. {HYPOTHESES[name]}", tables.format_criteria(criteria)]
        if name == "H2":
            paragraphs.append("A related prediction, which does not affect the verdict:")
            paragraphs.append(tables.format_criteria(gates.judge_containment(study["handover"])))
        if name == "H5" and has_missing_seeds(study, "handover", "handover-slot"):
            paragraphs.append(
                "These rules assume 20 seeds of each condition, and are easier to pass with fewer."
            )
        if name in FIGURES:
            file_name, _ = FIGURES[name]
            paragraphs.append(f"![{HYPOTHESES[name]}]({file_name})")
    return paragraphs


def format_details(runs: Runs, study: Study) -> list[str]:
    """The paragraphs of the sections that no verdict depends on."""
    handover = study["handover"]
    controls = [run for run in runs if run["condition"] == "control" and not run.get("edited")]
    return [
        "## The control against the ceiling",
        f"A control passes if its `eem` is within {gates.CEILING_GATE} of the ceiling on the eight "
        "unordered ops. Each cell gives the gap of every op that misses, or of the worst op if "
        "none does.",
        tables.format_control_sweep(controls),
        "## Expected exact match on held-out pairs",
        "Published: handover-narrow minus the control is between -0.010 and +0.002.",
        tables.format_exact_match(study),
        "## All conditions",
        "Placement is measured on mix. The published `kl` and `p_mode` average over more lines "
        "than these, so they are not directly comparable. The authors' six-op reference, not run "
        "here, has m_line 0.392, alpha_bar 0.08, retention 0.99 and a mix deficit of 0.040.",
        tables.format_conditions(study),
        "## Handover: fraction kept, by operator",
        "The hue lines are the removal lines of the authors' later experiments. Published: the "
        "shaped operator keeps 0.04 to 0.43.",
        tables.format_kept_fractions(handover),
        "## Handover: deficit on non-red lines",
        "Published: under the projection, no op has a deficit above 0.004, or loses more than "
        "0.01 on red answers.",
        tables.format_deficits(handover),
        "## Handover: the ordered ops, by operand",
        tables.format_ordered_ops(handover),
        "## Handover: answer shift on removal lines",
        "Distances in the unit RGB cube. The true shift is that of the correct answer when the red "
        "operand's R is set to 0. The other columns are the model's `answer_move` under each "
        "operator.",
        tables.format_answer_shifts(handover),
        "## Handover: placement on mix and hsvmix",
        tables.format_hsvmix_placement(handover),
        "## The ops: probe lines and relevance",
        "These values do not depend on a model. The first five columns count probe lines. The last "
        "four are the fractions of all ordered pairs on which that many other ops give the same "
        "answer.",
        tables.format_op_statistics(),
    ]


def format_report(runs: Runs) -> str:
    study = group_by_condition(runs)
    paragraphs = format_summary(runs, study) + format_hypotheses(study)
    return "\n\n".join(paragraphs + format_details(runs, study)) + "\n"


# ----------------------------------------------------------------------------------------- writing


def validate_output_directory(directory: Path) -> None:
    """Reject `directory` if the report would overwrite a file that it did not create."""
    figure_names = [file_name for file_name, _ in FIGURES.values()]
    plots.validate_report_directory(directory, [REPORT_NAME], figure_names)


@plots.use_default_style()
def write_report(results: Runs, output_directory: Path) -> None:
    storage.make_directory(output_directory)
    storage.write_bytes(output_directory / REPORT_NAME, format_report(results).encode())
    study = group_by_condition(results)
    for name, (file_name, plot_figure) in FIGURES.items():
        figure = plot_figure(study)
        figure.suptitle(f"{name}. {HYPOTHESES[name]}")
        plots.save_figure(figure, output_directory / file_name)


def print_verdicts(runs: Runs) -> None:
    study = group_by_condition(runs)
    print(format_seed_counts(study))
    if excluded_count := sum(not uses_published_recipe(run) for run in runs):
        print(
            "Runs excluded from the verdicts (other --epochs, --lines or --layers, or an edited "
            f"model): {excluded_count}"
        )
    rows = [("", "measured", "published"), *tables.collect_verdicts(study)]
    label_width = max(len(label) for label, _, _ in rows)
    for label, measured, published_verdict in rows:
        print(f"{label:<{label_width}}  {measured:<11}  {published_verdict}")
