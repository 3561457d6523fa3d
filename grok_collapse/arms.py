"""Parsing the arms of branch.py, such as `control` and `freeze=readout+lr=0.003`."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import cli
from .cli import UsageError
from .config import format_assignments, get_config_fields, get_value_type, parse_field, to_flag

if TYPE_CHECKING:
    from train import Config


def get_arm_settings(config: Config) -> list[str]:
    """Return the names of the settings that a fork may change."""
    return [name for name, field in get_config_fields(config).items() if field.metadata.get("arm")]


def parse_arm(arm: str, config: Config) -> dict[str, object]:
    """'Freeze=readout + lr=1e-3' -> {'freeze': ('readout',), 'lr': 0.001}."""
    changes: dict[str, object] = {}
    if cli.normalize_name(arm) == "control":
        return changes
    config_fields = get_config_fields(config)
    allowed = get_arm_settings(config)
    for assignment in re.split(r"(?<!\d[eE])\+", arm):  # the + of 1e+3 is no separator
        name, equals_sign, text = assignment.partition("=")
        name = cli.normalize_name(name).lstrip("-").replace("-", "_")
        if name in allowed and get_value_type(config_fields[name]) is bool and not equals_sign:
            text = "true"
        if name not in allowed or not text.strip():
            cause = "unknown"
            if name in config_fields and name not in allowed:
                cause = f"{to_flag(name)} cannot change mid-run"
            expected = ", ".join(map(to_flag, allowed))
            raise UsageError(f"{cause}; an arm is control, or NAME=VALUE for {expected}")
        if name in changes:
            raise UsageError(f"{to_flag(name)} is set twice")
        changes[name] = parse_field(config_fields[name], text)
    return changes


def get_directory_name(arm: str, config: Config) -> str:
    """Return the one canonical spelling of an arm."""
    return "+".join(sorted(format_assignments(parse_arm(arm, config)))) or "control"


def join_arm_words(words: Sequence[str]) -> list[str]:
    """Rejoin an arm that the shell split at its spaces, as in `freeze=token, position + lr=0.1`."""
    arms: list[str] = []
    for word in words:
        starts_arm = "=" in word or cli.normalize_name(word).strip(",") in ("control", "amsgrad")
        ending = arms[-1][-1:] if arms else ""
        if ending and ("+" in (ending, word[:1]) or (ending == "," and not starts_arm)):
            arms[-1] += f" {word}"
        else:
            arms.append(word)
    return [arm.rstrip(",") for arm in arms]


def select_close_ups(words: list[str] | None, config: Config, names: Sequence[str]) -> set[str]:
    """Return the directory names that --close-up selects. The flag alone selects all of `names`."""
    selected = {get_directory_name(arm, config) for arm in join_arm_words(words or [])}
    if missing := selected - set(names):
        raise UsageError(f"--close-up {min(missing)} is not among the --arms")
    return set(names) if words == [] else selected
