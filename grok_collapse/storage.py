"""Atomic writes, the directory lock, and the encoding of JSON files and checkpoints."""

import errno
import io
import json
import math
import os
import pickle
import re
import sys
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import torch

from .cli import UsageError

FORMAT = 5  # of every JSON file and checkpoint; docs/formats.md describes them


class CorruptFileError(UsageError):
    """A file is truncated, corrupt, or of another kind than expected."""


# -------------------------------------------------------------------------------------- directories


def make_directory(directory: Path) -> None:
    """Create `directory`, and fail now, before any work, if it is not writable."""
    probe = directory / f".probe.{os.getpid()}.tmp"  # on Windows, tempfile would retry for ever
    try:
        directory.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to the directory {directory}: {error.strerror}") from None


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock, which the system releases however the process ends."""
    make_directory(directory)
    path = directory / ".lock"
    with path.open("ab") as file:
        # The previous holder deletes the file, possibly between our opening and locking it.
        is_locked = try_lock(file) and path.exists()
        if not (is_locked and os.path.samestat(os.fstat(file.fileno()), path.stat())):
            raise UsageError(
                f"another command is writing to {directory}: wait, or choose another --out"
            )
        for temporary_path in directory.glob(".*.tmp"):  # left by a writer that was killed
            if re.fullmatch(r"\..+\.(pt|json|png|pdf|svg|txt)\.\d+\.tmp", temporary_path.name):
                temporary_path.unlink(missing_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file, which is harmless
                path.unlink()


def try_lock(file: BinaryIO) -> bool:
    """Return False if another process holds the lock. A file system without locks gives True."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


# ------------------------------------------------------------------------------------------ writing


def validate_replaceable(path: Path, marker: str) -> None:
    """Reject an existing `path` unless it contains `marker`, as every file of its kind does."""
    if path.exists() and not (path.is_file() and marker.encode() in path.read_bytes()):
        raise UsageError(f"{path} is another kind of file: move it, or choose another --out")


def write_bytes(path: Path, data: bytes) -> None:
    """Write to a temporary file and rename it, so that a kill never leaves a partial file."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary_path.write_bytes(data)
        for delay in (0.05, 0.2, 1):  # on Windows the rename fails while a reader has `path` open
            with suppress(PermissionError):
                return os.replace(temporary_path, path)
            time.sleep(delay)
        os.replace(temporary_path, path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def encode_json(value: object, indent: str = "") -> str:
    """Encode strict JSON, with null for a non-finite number and each list on one line."""
    if isinstance(value, dict) and value:
        inner = indent + " "
        lines = [f"{inner}{json.dumps(str(k))}: {encode_json(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(encode_json(item, indent) for item in value) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return json.dumps(value)


def add_format(content: Mapping[str, object]) -> dict[str, object]:
    """Return `content` with the current format number as its first key."""
    return {"format": FORMAT} | {key: value for key, value in content.items() if key != "format"}


def write_json(path: Path, content: Mapping[str, object]) -> None:
    write_bytes(path, (encode_json(add_format(content)) + "\n").encode())


def encode_checkpoint(content: Mapping[str, object]) -> bytes:
    """Serialize `content`, rejecting any object that `weights_only=True` would not load."""
    buffer = io.BytesIO()
    rule = "a checkpoint can hold only tensors and plain values"
    try:
        torch.save(add_format(content), buffer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(f"{rule}: {error}") from None
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):  # type: ignore
        raise UsageError(f"{rule}, not a {min(unsafe)}")
    return buffer.getvalue()


def write_checkpoint(path: Path, content: Mapping[str, object]) -> None:
    write_bytes(path, encode_checkpoint(content))


# ------------------------------------------------------------------------------------------ reading

# These decode a file and check its format number. schemas.py migrates and validates the content.


def load_json(path: Path) -> dict[str, object]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(f"{path} is corrupt: it is not JSON ({error})") from None
    return validate_format(content, path)


def load_checkpoint(path: Path) -> dict[str, object]:
    if path.is_dir():
        raise UsageError(f"{path} is a directory: name a checkpoint in it, such as step_001000.pt")
    if not path.is_file():
        raise UsageError(f"there is no checkpoint at {path}")
    buffer = io.BytesIO(path.read_bytes())
    try:
        if zipfile.ZipFile(buffer).testzip():  # torch.load does not verify the checksums
            raise zipfile.BadZipFile
        buffer.seek(0)
        content = torch.load(buffer, map_location="cpu", weights_only=True)
    except Exception:  # the exception's type depends on which bytes are corrupt
        raise CorruptFileError(f"{path} is corrupt, or is not a checkpoint") from None
    return validate_format(content, path)


def validate_format(content: object, path: Path) -> dict[str, object]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise CorruptFileError(f"{path} was not written by grok-collapse: it has no format number")
    if content["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {content['format']}, and this version reads up to {FORMAT}:"
            " it needs a newer grok-collapse"
        )
    return content
