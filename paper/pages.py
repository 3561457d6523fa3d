"""tables.md, claims.md and claims.json."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from grok_collapse import identity, stats
from grok_collapse.markdown import format_table

from . import artifacts, plan
from .artifacts import Artifact, TableArtifact
from .claims.catalog import Claim, Source
from .claims.evaluation import Evaluation
from .claims.verdicts import RESULT_COLUMN, Count, Finding, Real, SeedCount, Value, Values, Verdict
from .formatting import Row, Table, format_integer, render_tables
from .results import Results, describe_horizons

SMALL_PRESET_WARNING = """\
**The small preset is a teaching aid, not the paper.** It has p = 41, width 48 and AdamW time
constants a quarter as long, so one of its steps stands for four. AdamW groks first here, unlike in
the paper. What differs here, or does not appear, says nothing about the paper's own size.
The paper-size verdicts are on a separate page."""
CONTROL_KEY = """\
A *memorization control* scores the task family without the training pairs, and each value names
its kind. The *authors' control* keeps the mirror (b, a) of each training pair, so it can be too
high for a model that has not generalized. The *leak-free* control excludes the mirrors too."""
TABLE_KEY = """\
A cell reads: ours *(published)*. Accuracies and shares are percentages. "Lowest" is over the
evaluations after grokking, and most collapses occur between evaluations. Published values are the
authors', from the paper, its revision and their logs
([Na00s/muon-grokking](https://github.com/Na00s/muon-grokking))."""


def render_page(results: Results, title: str, *paragraphs: str) -> str:
    versions = identity.describe_versions([run["code"] for run in results.list_runs()])
    parts = [
        f"# {title} at {results.size} size",
        f"Made by `python make_figures.py` from the runs' JSON. {versions}",
    ]
    if results.size == "small":
        parts.append(SMALL_PRESET_WARNING)
    return "\n\n".join([*parts, *paragraphs]) + "\n"


# ------------------------------------------------------------------------------------------- tables


def describe_command(artifact: Artifact, size: str) -> str:
    jobs = artifacts.list_required_jobs(artifact, size)
    if not jobs:
        return "It needs no run."
    command = f'python -m paper.experiments {size} --only "{artifact.name}"'
    return f"`{command}`: about {plan.estimate_core_hours(jobs):.2g} core-hours of training."


def render_tables_page(results: Results, figure_format: str = "png") -> str:
    parts = [
        TABLE_KEY,
        CONTROL_KEY,
        'After a table\'s command, `python make_figures.py --results runs --only "table 5"`, with'
        " that table's name, shows your values. Costs are estimates for the CPU of docs/speed.md."
        " A command has our horizons, and `--full` gives it the paper's."
        " A share of seeds is followed by its 95% Wilson interval.",
    ]
    for table in artifacts.TABLES:
        parts += [f"## {table.title}", describe_command(table, results.size)]
        parts.append(render_tables(table.build(results)))
    figure_rows = [
        [
            f"[{figure.title}]({figure.file_stem}.{figure_format})",
            describe_command(figure, results.size),
        ]
        for figure in artifacts.FIGURES
    ]
    parts += ["## Figures", format_table(["Figure", "Command"], figure_rows)]
    return render_page(results, "Tables", *parts)


def build_with_shipped(artifact: TableArtifact, results: Results, shipped: Results) -> list[Table]:
    """Build the artifact's tables, with the row of the shipped results under each row."""
    tables = []
    for table, shipped_table in zip(artifact.build(results), artifact.build(shipped), strict=True):
        rows = []
        for row, shipped_row in zip(table.rows, shipped_table.rows, strict=True):
            rows += [row, Row("shipped", shipped_row.measured)]
        tables.append(replace(table, rows=rows))
    return tables


# ------------------------------------------------------------------------------------------- claims

VERDICT_MEANINGS = {
    Verdict.REPRODUCED: "It holds, at the claim's own horizon and number of runs.",
    Verdict.HOLDS_ON_LESS: "It holds on our runs, which are shorter or fewer.",
    Verdict.DIFFERS: "It fails its rule.",
    Verdict.UNRESOLVED: "Our runs cannot decide. Its command would, if the measured event occurs.",
    Verdict.NOT_RUN: "A run that it needs is missing.",
}
CASE_RESULTS = {Verdict.REPRODUCED: "holds", Verdict.DIFFERS: "**fails**"}
SOURCE_TITLES = {
    Source.PAPER: "The paper",
    Source.REVISION: "The authors' revision",
    Source.OURS: "Our own test",
}
POST_HOC_KEY = """\
† The rule was written or changed after our result was known, so the verdict is weaker evidence. For
the others, exploratory runs had shown only the outline of seed 0. The verdict `holds on less` was
also added afterwards. The close-up's rules were set after seed 0, and before the other seeds."""
CLAIM_KEY = """\
A claim's number links to its rule, its values by run, and its command. A slash separates the values
of the runs. A share of seeds is followed by its 95% Wilson interval, and a median step by its
Kaplan-Meier interval. Forks and checkpoints of one run are not independent, and a sweep's
configurations are not a sample, so their counts have no interval."""
CASES_RULE = """\
**One rule serves every claim with several seeds or forks: it must hold in each that has been run.**
One failure makes it `differs`. Without a failure, a case that cannot decide makes it `unresolved`,
and fewer cases than the authors' are not enough for `reproduced`. The claims are stated without
exceptions, and this rule has no threshold to tune. It is strict, since each added seed is another
chance to fail, so read a verdict with its count: "k of n" is over the cases that hold or fail, and
shows whether a failure is the exception or the norm. A claim that is itself a statistic of the
seeds, such as a median or "mostly", is one case.

The authors' close-up is of one collapse, the second of their M0 run. Ours are of the first and the
second, on five seeds. Both count towards a verdict, and each has its own "k of n": the second
is the one to compare with theirs."""


def format_value(value: Value) -> str:
    match value:
        case Count(_, 0):
            return "none decided"
        case SeedCount(matching, total):
            return stats.format_proportion(matching, total)
        case Count(matching, total):
            return f"{matching} of {total}"
        case Real(number, format_spec):
            return f"{number:{format_spec}}"
        case stats.Median():
            return stats.format_median(value)
        case Verdict():
            return CASE_RESULTS.get(value, value.value)
        case str():
            return value
        case _:
            return format_integer(value)


def format_values(values: Values) -> list[str]:
    return [f"{name}: {format_value(value)}" for name, value in values.items()]


def format_row_name(name: str) -> str:
    """Shorten a label of plan.py, such as "seeds/muon 3", whose group the claim implies."""
    name = re.sub(r"^(seeds/muon |rms-seeds/|hot-adamw/)", "seed ", name)
    name = name.replace("M0, ", "").replace("M0", "seed 0")
    return name.rpartition("/")[2]


def list_columns(rows: Iterable[Values]) -> list[str]:
    """Return the names of the values that any row has, with the result last."""
    columns = dict.fromkeys(name for values in rows for name in values)
    return sorted(columns, key=lambda name: name == RESULT_COLUMN)


def format_finding_table(finding: Finding) -> str:
    columns = list_columns(finding.rows.values())
    rows = [
        [format_row_name(name), *(format_value(values.get(column, "-")) for column in columns)]
        for name, values in finding.rows.items()
    ]
    return format_table(["Run", *columns], rows)


def format_summary(finding: Finding) -> list[str]:
    lines = format_values(finding.values)
    if finding.missing_labels:
        lines.append(f"Not run: {', '.join(map(format_row_name, finding.missing_labels))}")
    return lines


def format_finding_cell(finding: Finding) -> str:
    """Return one line for each value, and for each column of a table of at most five cases."""
    lines = format_summary(finding)
    cases = [values for values in finding.rows.values() if RESULT_COLUMN in values]
    if 0 < len(cases) <= 5:
        for name in list_columns(cases):
            if name != RESULT_COLUMN:
                cells = [format_value(case.get(name, "-")) for case in cases]
                lines.append(f"{name}: {' / '.join(cells)}")
    return "<br>".join(lines) or "-"


def format_finding_text(finding: Finding) -> str:
    """Return the values and then the rows, one to a line."""
    lines = format_summary(finding)
    for name, values in finding.rows.items():
        lines.append(f"{format_row_name(name)} | {' | '.join(format_values(values))}")
    return "\n".join(lines).replace("**", "") or finding.verdict.value


def describe_evidence(results: Results, evaluation: Evaluation) -> str:
    """Return text such as "3 runs, to 10,000", with what the claim requires if that is more."""
    claim = evaluation.claim
    text = "-"
    if count := len(evaluation.evidence):
        text = f"{count} {'run' if count == 1 else 'runs'}"
        text += f", to {describe_horizons(evaluation.evidence)}"
    requirements = []
    if claim.run_count:
        requirements.append(f"{claim.run_count} runs")
    if claim.horizon:
        requirements.append(f"{results.scale_steps(claim.horizon):,} steps")
    if requirements and evaluation.finding.verdict in (Verdict.HOLDS_ON_LESS, Verdict.UNRESOLVED):
        text += f" (it requires {' and '.join(requirements)})"
    return text


def get_criterion(claim: Claim) -> str:
    return " ".join((inspect.getdoc(claim.rule) or "").split())


def format_claim_command(results: Results, claim: Claim) -> str:
    """Return the command that trains the runs that decide `claim`."""
    names = [results.names.get(experiment, experiment) for experiment in claim.experiments]
    flags = ["--full"] if claim.horizon or claim.requires_full else []
    return " ".join(["python -m paper.experiments", results.size, *flags, "--only", *names])


def serialize_evaluation(results: Results, evaluation: Evaluation) -> dict[str, object]:
    """Return an item of claims.json."""
    claim = evaluation.claim
    return {
        "id": claim.id,
        "number": claim.number,
        "claim": claim.text,
        "published": claim.published,
        "ours": format_finding_text(evaluation.finding),
        "verdict": evaluation.finding.verdict.value,
        "rule": get_criterion(claim),
        "command": format_claim_command(results, claim),
        "source": claim.source.value,
        "basis": describe_evidence(results, evaluation),
        "case_of": claim.case_of,
        "late": claim.is_post_hoc,
    }


def select_counted(evaluations: Sequence[Evaluation], source: Source) -> list[Evaluation]:
    """Return the claims of one source. A claim that is a case of another is not counted again."""
    return [
        evaluation
        for evaluation in evaluations
        if evaluation.claim.source is source and not evaluation.claim.case_of
    ]


def format_verdict_counts(evaluations: Sequence[Evaluation], source: Source) -> str:
    counts = Counter(counted.finding.verdict for counted in select_counted(evaluations, source))
    return ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict])


def render_tally(evaluations: Sequence[Evaluation]) -> str:
    def format_count(selected: list[Evaluation]) -> str:
        post_hoc_count = sum(evaluation.claim.is_post_hoc for evaluation in selected)
        return f"{len(selected)} ({post_hoc_count} †)" if selected else "0"

    rows = []
    for source, title in SOURCE_TITLES.items():
        counted = select_counted(evaluations, source)
        cells = [title, format_count(counted)]
        for verdict in Verdict:
            selected = [
                evaluation for evaluation in counted if evaluation.finding.verdict is verdict
            ]
            cells.append(format_count(selected))
        rows.append(cells)
    return format_table(["Source", "Claims", *(verdict.value for verdict in Verdict)], rows)


def format_verdict(evaluation: Evaluation, numbers: dict[str, int]) -> str:
    text = f"**{evaluation.finding.verdict.value}**"
    if evaluation.claim.is_post_hoc:
        text += " †"
    if evaluation.claim.caveat:
        text += f" [(caveat)](#{evaluation.claim.id})"
    if evaluation.claim.case_of:
        text += f" (counted in {numbers[evaluation.claim.case_of]})"
    return text


def render_claim(results: Results, evaluation: Evaluation, verdict: str) -> str:
    claim = evaluation.claim
    finding = evaluation.finding
    items = {
        "Verdict": verdict,
        "It holds if": get_criterion(claim),
        "Published": claim.published,
        "Ours": "; ".join(format_values(finding.values)) or "-",
        "Evidence": describe_evidence(results, evaluation),
        "Command": f"`{format_claim_command(results, claim)}`",
    }
    if claim.caveat:
        items["Caveat"] = claim.caveat
    for label in finding.missing_labels:
        command = f"python -m paper.experiments {results.size} --only {results.names[label]}"
        items[format_row_name(label).capitalize()] = f"not run: `{command}`"
    parts = [
        f'### <a id="{claim.id}"></a>{claim.number}. {claim.text}',
        "\n".join(f"- *{name}:* {text}" for name, text in items.items()),
    ]
    if finding.rows:
        parts.append(format_finding_table(finding))
    return "\n\n".join(parts)


def render_claims_page(results: Results, evaluations: Sequence[Evaluation]) -> str:
    numbers = {evaluation.claim.id: evaluation.claim.number for evaluation in evaluations}
    meanings = [[verdict.value, meaning] for verdict, meaning in VERDICT_MEANINGS.items()]
    parts = ["## Tally", render_tally(evaluations), POST_HOC_KEY, "## How a claim is judged"]
    parts += [format_table(["Verdict", "Meaning"], meanings), CASES_RULE, CLAIM_KEY, CONTROL_KEY]
    for source, title in SOURCE_TITLES.items():
        rows = [
            [
                f"[{evaluation.claim.number}](#{evaluation.claim.id})",
                evaluation.claim.text,
                evaluation.claim.published,
                format_finding_cell(evaluation.finding),
                describe_evidence(results, evaluation),
                format_verdict(evaluation, numbers),
            ]
            for evaluation in evaluations
            if evaluation.claim.source is source
        ]
        parts += [f"## {title}", f"**{format_verdict_counts(evaluations, source)}.**"]
        parts.append(
            format_table(["No.", "Claim", "Published", "Ours", "Evidence", "Verdict"], rows)
        )
    parts += [
        "## Rules, values and commands",
        "Step counts in the rules are the paper's. A command trains the runs that would decide its"
        " claim. After it, run `python make_figures.py --results runs`.",
    ]
    for evaluation in evaluations:
        parts.append(render_claim(results, evaluation, format_verdict(evaluation, numbers)))
    return render_page(results, "Claims", *parts)
