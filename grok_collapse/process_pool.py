"""Run commands as worker processes, a few at a time, and let them save before they stop."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import cli, storage
from .cli import UsageError
from .console import format_duration


@dataclass(eq=False)
class Task:
    """Commands that run one after another. The first that fails ends the task."""

    name: str
    commands: Iterator[Sequence[str]]  # Python's arguments; a generator can read earlier results
    process: subprocess.Popen | None = None


def start_next_command(task: Task, log_path: Path, uses_gpu: bool) -> bool:
    """Start the task's next command, or return False if it has none."""
    arguments = next(task.commands, None)
    if arguments is None:
        return False
    env = os.environ | {cli.WORKER_VARIABLE: "1"}
    if not uses_gpu:  # or Optimizer.step would initialize CUDA in every worker
        env["CUDA_VISIBLE_DEVICES"] = ""
    with log_path.open("ab") as log:
        task.process = subprocess.Popen(
            [sys.executable, *arguments], stdin=subprocess.PIPE, stdout=log, stderr=log, env=env
        )
    return True


def request_stop(task: Task) -> None:
    """See cli.wait_for_stop_request. On Windows, `terminate()` would leave no time to save."""
    if task.process and task.process.stdin:
        task.process.stdin.close()


def run_tasks(
    tasks: Sequence[Task], job_count: int, log_directory: Path, uses_gpu: bool = False
) -> list[Task]:
    """Run `job_count` tasks at a time, print a line as each ends, and return those that failed.
    After a stop signal, wait for the workers to save, and then raise KeyboardInterrupt."""
    if os.environ.get(cli.WORKER_VARIABLE):
        raise UsageError("a worker cannot start workers: the program must not replace its flags")
    storage.make_directory(log_directory)
    print(f"Running {job_count} at a time. The output of each is in {log_directory}")
    start_time = time.monotonic()
    pending = deque(tasks)
    running: list[Task] = []
    failed = []
    with cli.defer_interrupts() as interrupts:
        while (pending or running) and not interrupts:
            while pending and len(running) < job_count:
                running.append(pending.popleft())
            for task in list(running):
                status = task.process.poll() if task.process else 0
                if status is None or interrupts:
                    continue
                request_stop(task)  # its process has ended, and this closes the pipe
                log_path = log_directory / f"{task.name.replace('/', '_')}.log"
                if status == 0 and start_next_command(task, log_path, uses_gpu):
                    continue
                running.remove(task)
                outcome = "done"
                if status:
                    failed.append(task)
                    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                    outcome = f"FAILED with exit status {status} ({last_line})"
                count = f"[{len(tasks) - len(pending) - len(running)}/{len(tasks)}]"
                print(
                    count, format_duration(time.monotonic() - start_time), f"{task.name}: {outcome}"
                )
            time.sleep(0.02)

        for task in running:
            request_stop(task)
        for task in running:
            if task.process:
                task.process.wait()
    return failed


def report_failures(failed: Sequence[Task], log_directory: Path) -> None:
    if failed:
        names = " ".join(task.name for task in failed)
        raise UsageError(f"{len(failed)} failed (see {log_directory}): {names}")
