"""Run the experiments of plan.py, at either size.

    python -m paper.experiments paper --only "table 5"  only what one table or figure needs
    python -m paper.experiments paper --only seeds      one group, or one run by its name
    python -m paper.experiments small --jobs 2          all of them, into runs/small
    python -m paper.experiments paper --device cuda     with the training runs on a GPU
    python -m paper.experiments paper --list            print them, one independent chain to a line
    python -m paper.experiments paper --full            to the paper's own horizons, not ours
    python -m paper.experiments small --collect         copy the JSON from runs/ into results/

Runs resume, so repeating a command trains only the remaining steps, and repeats the analyses.
"""

if __name__ == "__main__":  # OpenMP reads its settings when PyTorch is imported
    from grok_collapse.cli import configure_process

    configure_process()

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import train
from grok_collapse import cli, console, process_pool, runtime, schemas, storage
from grok_collapse.cli import UsageError

from . import artifacts, loading, plan
from .plan import Job
from .studies.trials import list_trial_jobs

type Chains = dict[str, list[Job]]  # jobs that run in sequence, by the name of their first run

THREAD_FLAGS = ("--threads", "1")  # the thread count changes the rounding


def select_jobs(
    size: str, names: Sequence[str] = (), full: bool = False, device: str = "cpu"
) -> list[Job]:
    """Return the jobs for the groups, runs, tables and figures in `names`, or else every job."""
    experiments = plan.list_experiments(size, full, device)
    trial_jobs = list_trial_jobs(size)
    jobs = plan.list_jobs(experiments.values())
    if not names:
        return plan.select_jobs(jobs, [job.outputs[0] for job in jobs]) + [*trial_jobs.values()]

    jobs_by_label = {label: experiment.jobs for label, experiment in experiments.items()}
    jobs_by_label |= {label: [job] for label, job in trial_jobs.items()}
    files: set[str] = set()
    selected_trial_jobs: dict[Job, None] = {}  # an ordered set
    for name in artifacts.join_names(names):
        matches = [
            job
            for label, labelled_jobs in jobs_by_label.items()
            for job in labelled_jobs
            if name.strip(" ,").lower() in (label.partition("/")[0], job.name)
        ]
        if matches:
            files.update(job.outputs[0] for job in matches if job.config)
            selected_trial_jobs |= dict.fromkeys(job for job in matches if not job.config)
        elif artifact := artifacts.find_artifact(name):
            files |= artifacts.list_input_files(artifact, size)
        else:
            groups = dict.fromkeys(label.partition("/")[0] for label in jobs_by_label)
            raise UsageError(
                f"--only is {name!r}, expected a run's name or a group ({', '.join(groups)});"
                f" or {artifacts.ARTIFACT_NAMES}"
            )
    return plan.select_jobs(jobs, files) + list(selected_trial_jobs)


def group_into_chains(jobs: Sequence[Job]) -> Chains:
    """Put jobs that read one another's files into one chain, so that chains are independent."""
    chains: Chains = {}
    for job in jobs:
        dependencies = [
            name
            for name, chain in chains.items()
            if any(file in earlier.outputs for earlier in chain for file in job.inputs)
        ]
        merged = [*chains.pop(name) for name in dependencies]
        chains[dependencies[0] if dependencies else job.name] = [*merged, job]
    # In a printed chain, the first of these jobs fails if the run has no collapse: put them last.
    for chain in chains.values():
        chain.sort(key=lambda job: job.collapse_number if job.collapsed_run else 0)
    return chains


def format_chain(chain: Sequence[Job]) -> str:
    return " && ".join(shlex.join(["python", *job.arguments, *THREAD_FLAGS]) for job in chain)


# ------------------------------------------------------------------------------------------ running


def print_estimate(chains: Chains, size: str, job_count: int, device: str) -> None:
    """Estimate the time from a few steps of the preset's default run, measured now on the CPU."""
    jobs = [job for chain in chains.values() for job in chain if job.steps]
    if not jobs:
        return
    runtime.set_thread_count(1)
    config = train.configure(preset=size)
    times = console.time_steps(train.loop(train.start(config)), 15, "cpu")
    step_seconds = median(times) / plan.estimate_step_cost(config)
    hours = [plan.estimate_core_hours(chain, step_seconds) for chain in chains.values()]
    duration = console.format_duration(3600 * max(*hours, sum(hours) / job_count))
    print(
        f"{len(jobs)} training jobs, {sum(job.steps for job in jobs):,} steps in all: about"
        f" {duration} on this CPU, less any steps that are already done."
    )
    if device != "cpu":
        print(f"The runs from step 0 train on {device}. Forks, analyses and trials use the CPU.")


def generate_commands(chain: Sequence[Job], directory: Path) -> Iterator[list[str]]:
    """Yield each job's arguments. The pool asks for the next only after the previous has ended."""
    for job in chain:
        if job.collapsed_run:
            run = schemas.read_run_if_valid(directory / job.collapsed_run)
            if not run or len(run["summary"]["collapses"]) < job.collapse_number:
                reason = f"{job.collapsed_run} has no collapse number {job.collapse_number}"
                print(f"skipped {job.outputs[0]}: {reason}")
                continue
        program, *flags = job.arguments
        if program != "-m":  # the working directory need not be the repository
            program = str(Path(train.__file__).with_name(program))
        yield [program, *flags, *THREAD_FLAGS]


def run_chains(chains: Chains, size: str, job_count: int, device: str) -> None:
    directory = Path("runs", size)
    tasks = [
        process_pool.Task(name, generate_commands(chain, directory))
        for name, chain in chains.items()
    ]
    failed = process_pool.run_tasks(tasks, job_count, directory / "logs", device != "cpu")
    process_pool.report_failures(failed, directory / "logs")


def collect_results(jobs: Sequence[Job], size: str) -> None:
    """Copy the outputs of `jobs` from runs/ to results/, which must not have other versions."""
    source = Path("runs", size)
    destination = Path("results", size)
    files = {file for job in jobs for file in job.outputs if (source / file).exists()}
    if not files:
        raise UsageError(f"{source} has no output of the selected jobs")
    loading.read_files(Path("runs"), size)  # raises if a file is corrupt, or from another run
    contents = {destination / file: (source / file).read_bytes() for file in sorted(files)}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise UsageError(
                f"{path} differs from its version in {source}: to replace that run, first delete"
                f" it and its forks from {destination}"
            )
    for path, content in contents.items():
        storage.make_directory(path.parent)
        storage.write_bytes(path, content)
    print(f"copied {len(contents)} files from {source} to {destination}")


def main() -> None:
    parser = cli.Parser(__doc__, prog="python -m paper.experiments")
    parser.add_argument("size", type=cli.normalize_name, choices=list(plan.STEP_SCALE))
    parser.add_argument("--only", nargs="+", default=(), help="tables, figures, groups or runs")
    parser.add_argument("--full", action="store_true", help="to the paper's own horizons")
    parser.add_argument(
        "--device",
        type=cli.normalize_name,
        choices=["cpu", "cuda", "mps"],
        default="cpu",
        help="of the runs from step 0; forks, analyses and trials use the CPU (cpu)",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--jobs", type=cli.parse_count, metavar="N", help="chains at a time (one per core)")
    add("--list", action="store_true", help="print the chains and run nothing")
    add("--collect", action="store_true", help="copy their JSON files into results/")
    args = parser.parse_args()

    jobs = select_jobs(args.size, args.only, args.full, args.device)
    chains = group_into_chains(jobs)
    if args.list:
        for chain in chains.values():
            print(format_chain(chain))
    elif args.collect:
        collect_results(jobs, args.size)
    else:
        runtime.validate_device(args.device)
        job_count = args.jobs or cli.get_core_count()
        print_estimate(chains, args.size, job_count, args.device)
        run_chains(chains, args.size, job_count, args.device)


if __name__ == "__main__":
    cli.run_main(main)
