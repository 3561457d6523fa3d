"""Argument parsing, error reporting and deferred signal handling."""

import argparse
import errno
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn, TextIO

# Signals after which a run saves a checkpoint and stops. Cluster schedulers send the last three
# before they end a job. Each platform has only some of them.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK", "SIGXCPU", "SIGUSR1", "SIGUSR2")
WORKER_VARIABLE = "GROK_COLLAPSE_WORKER"  # set in the environment of a process pool's workers


class UsageError(ValueError, argparse.ArgumentTypeError):
    """Invalid input. The command prints the message as one line, with no traceback."""


# ---------------------------------------------------------------------------------------- arguments


class ExtendAction(argparse.Action):
    """Makes `--arms a --arms b` equal `--arms a b`. Unlike "extend", it discards the default."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        previous = getattr(namespace, self.dest)
        if previous is not self.default:
            values = [*previous, *values]
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that raises UsageError, and extends a repeated list option."""

    def __init__(self, description: str | None, **options: Any) -> None:
        super().__init__(
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        if options.get("nargs") in ("+", "*"):
            options.setdefault("action", ExtendAction)
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def normalize_name(text: str) -> str:
    """' Stable_Muon' -> 'stable-muon'."""
    return text.strip().lower().replace("_", "-")


def parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        hint = " (write it without a comma)" if "," in text else ""
        raise UsageError(f"{text!r} is not a number{hint}") from None


def parse_int(text: str) -> int:
    """'20000', '20_000' or '2e4' -> 20000."""
    value = parse_float(text)
    if not value.is_integer():
        raise UsageError(f"{text!r} is not an integer")
    return int(value)


def parse_non_negative_int(text: str) -> int:
    value = parse_int(text)
    if value < 0:
        raise UsageError(f"{text!r} is negative")
    return value


def parse_count(text: str) -> int:
    """Parse a small positive count, such as of threads or processes."""
    value = parse_int(text)
    if not 1 <= value <= 1024:
        raise UsageError(f"{text!r} is not between 1 and 1024")
    return value


def parse_path(path: str | Path) -> Path:
    """Expand a leading ~ as a shell would."""
    if not str(path).strip():
        raise UsageError("the path is empty")
    return Path(os.path.expanduser(path))


# ------------------------------------------------------------------------------------ the process


def get_core_count() -> int:
    """Count the cores that this process may use, which under Slurm are not all the machine's."""
    return os.process_cpu_count() or 1


def configure_process() -> None:
    """Set the options that must precede `import torch`. Only a command's entry point calls it."""
    # OpenMP threads that spin while idle are many times slower once another program takes a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # fewer page faults in large models
    gc.disable()  # importing PyTorch allocates a million objects, and no garbage

    def exit_immediately(*_: object) -> None:  # KeyboardInterrupt would abort an import midway
        print("interrupted", file=sys.stderr, flush=True)
        os._exit(130)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, exit_immediately)


def run_main(main: Callable[[], None]) -> None:
    """Call a script's `main`, and report a UsageError or OSError as one line and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # `| tee log` shows each line, in any encoding
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    if not gc.isenabled():
        gc.freeze()  # later collections skip the objects of the imported libraries
        gc.enable()
    if os.environ.get(WORKER_VARIABLE):
        threading.Thread(target=wait_for_stop_request, daemon=True).start()
    try:
        if callable(signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # the imports are complete
        main()
    except UsageError as error:
        exit_with_message(2, f"error: {error}")
    except OSError as error:
        broken_pipe = errno.EINVAL if sys.platform == "win32" else errno.EPIPE
        if error.errno == broken_pipe and not error.filename:
            exit_with_message(141, "")  # as after `| head`
        exit_with_message(2, f"error: {error}")
    except KeyboardInterrupt:
        exit_with_message(130, "interrupted: the same command resumes any unfinished training")


def wait_for_stop_request() -> None:
    """A pool asks a worker to stop by closing its standard input, which works on every platform."""
    os.read(0, 1)
    signal.raise_signal(signal.SIGTERM)


def exit_with_message(status: int, message: str) -> NoReturn:
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"{message}\n" if message else "")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:  # the pipe is closed, and the interpreter's final flush must not fail too
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


# ---------------------------------------------------------------------------------------- signals


class DeferredErrorStream:
    """Wraps a stream so that a failed write is appended to `errors`, and not raised."""

    def __init__(self, stream: TextIO, errors: list[BaseException]) -> None:
        self.stream = stream
        self.errors = errors

    def write(self, text: str) -> int:
        try:
            return self.stream.write(text)
        except OSError as error:
            self.errors.append(error)
            return 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def defer_interrupts() -> Iterator[list[BaseException]]:
    """Collect STOP_SIGNALS and failed writes to stdout in a list, so that the caller can finish
    its update and save. The first entry is raised when the block ends."""
    interrupts: list[BaseException] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other receives signals
            for number in [getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)]:
                handler = signal.getsignal(number)
                if handler not in (signal.SIG_IGN, None):  # `nohup` ignores SIGHUP on purpose
                    signal.signal(number, lambda *_: interrupts.insert(0, KeyboardInterrupt()))
                    stack.callback(signal.signal, number, handler)
            stdout = DeferredErrorStream(sys.stdout, interrupts)
            stack.enter_context(redirect_stdout(stdout))  # type: ignore[type-var]
        yield interrupts
    if interrupts:
        raise interrupts[0]
