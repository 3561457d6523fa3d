"""Which code made a run: digests of its source text, and fingerprints of what its step computes.

The text catches an edit that takes effect late in a run. The fingerprint catches a change that no
text shows, such as autocast, a patched constant or an argument of `functools.partial`.
"""

import ast
import functools
import hashlib
import inspect
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import Tensor

from . import runtime, storage
from .config import format_path_component
from .schemas import UNRECORDED, CodeVersions, Fingerprint
from .serialization import hash_tensors

type Source = dict[str, str]  # the name of a file, class or registry entry -> its text

FINGERPRINT_STEP_COUNT = 3
LOSS_TOLERANCE = 5e-6  # other threads or vector instructions move the first losses by 2e-7

# ------------------------------------------------------------------------------------- source text


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class SourceNormalizer(ast.NodeTransformer):
    """Removes what cannot affect training. Parsing has already removed comments and layout."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node  # a docstring

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST | None:
        return None if ast.unparse(node).startswith("METRICS") else node  # they add only columns

    visit_AnnAssign = visit_Assign

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if (
            ast.unparse(node) == "from grok_collapse import muon"
        ):  # as the installed train.py has it
            return ast.Import(node.names)
        return node


@functools.lru_cache(16)
def hash_source(text: str) -> str:
    with suppress(SyntaxError):  # the lines that hold a lambda need not be a whole statement
        text = ast.unparse(SourceNormalizer().visit(ast.parse(textwrap.dedent(text))))
    return hash_text(text)


def read_source(path: str | Path) -> str:
    return Path(path).read_text("utf-8-sig")


@functools.cache  # the file may be edited while its program runs
def get_definition_text(definition: Any) -> str:
    """Return the source of a user's function or class, or "" if it is PyTorch's or has none."""
    with suppress(OSError, TypeError):
        if not definition.__module__.startswith("torch."):
            return inspect.getsource(definition)
    return ""


def collect_source(files: Source, definitions: Mapping[str, Any]) -> Source:
    """Return `files`, and the text of each function or class in `definitions` outside them."""
    source = dict(files)
    for name, definition in definitions.items():
        if isinstance(definition, FunctionType | type):
            text = get_definition_text(definition)  # type: ignore[arg-type]
            if not any(text in file_text for file_text in files.values()):
                source[name] = text
    return source


def add_versions(source: Source, earlier: CodeVersions) -> CodeVersions:
    """Return the code versions of a run that continues under `source`."""
    versions = dict(earlier)
    for name, text in source.items():
        if versions.get(name, [None])[-1] != hash_source(text):
            versions[name] = [*versions.get(name, []), hash_source(text)]
    return versions


def is_unrecorded(code: CodeVersions) -> bool:
    """Return whether the run's latest steps were stored in format 1 or 2, which have no digests."""
    return any(versions[-1] == UNRECORDED for versions in code.values())


def find_source_difference(stored: CodeVersions, current: CodeVersions) -> str | None:
    for name in current:
        if name in stored and stored[name][-1] not in (UNRECORDED, current[name][-1]):
            return f"{name} has changed"
    return None


def write_source(source: Source, directory: Path) -> None:
    storage.make_directory(directory / "source")
    for name, text in source.items():
        stem = format_path_component(name.removesuffix(".py").replace("=", "-"))
        storage.write_bytes(directory / "source" / f"{stem}_{hash_source(text)}.txt", text.encode())


def describe_versions(codes: Sequence[CodeVersions]) -> str:
    """State how many versions of the code made some runs, given the `code` of each."""
    versions = set()
    unrecorded_count = 0
    for code in codes:
        scripts = [digests for name, digests in code.items() if name.endswith(".py")]
        if not scripts or UNRECORDED in scripts[0]:
            unrecorded_count += 1
        else:  # a run that resumed under changed code has two: its first and its last
            versions |= {tuple(digests[index] for digests in scripts) for index in (0, -1)}
    return (
        f"Recorded versions of the code behind these runs: {len(versions)}. Runs that began in"
        f" formats 1 and 2, which do not record their code: {unrecorded_count} of {len(codes)}."
    )


# ------------------------------------------------------------------------------------ fingerprints


def hash_environment() -> str:
    return hash_text(str(runtime.get_environment()))


def make_fingerprint(losses: Sequence[float], weights: Iterable[Tensor]) -> Fingerprint:
    """Summarize some steps on the CPU by their losses and the weights that they ended with."""
    return {"losses": [*losses], "weights_sha256": hash_tensors(weights), "env": hash_environment()}


def are_losses_close(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(
        math.isclose(a, b, rel_tol=LOSS_TOLERANCE, abs_tol=LOSS_TOLERANCE)
        or not (math.isfinite(a) or math.isfinite(b))
        for a, b in zip(first, second, strict=True)
    )


def are_fingerprints_equal(first: Fingerprint, second: Fingerprint) -> bool:
    """Within one environment the step is bit-reproducible. Across two, the losses must be close."""
    if first["env"] == second["env"]:
        return first["weights_sha256"] == second["weights_sha256"]
    return are_losses_close(first["losses"], second["losses"])


def find_fingerprint_difference(
    stored: Fingerprint | None, current: Fingerprint | None
) -> str | None:
    if stored is None or current is None or are_fingerprints_equal(stored, current):
        return None
    return (
        f"the training step computes other weights: after {FINGERPRINT_STEP_COUNT} steps their hash"
        f" is {current['weights_sha256'][:8]}, stored {stored['weights_sha256'][:8]}"
    )
