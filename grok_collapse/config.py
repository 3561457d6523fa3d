"""Validation of train.Config from its fields' metadata, and the run names made from it."""

import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, asdict, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args
from urllib.parse import quote

import numpy as np

from . import cli, metrics, runtime
from .cli import UsageError

if TYPE_CHECKING:
    from train import Config

GROUP_RATES = ("embed_lr", "embed_wd", "readout_lr", "readout_wd")
ADAM_SETTINGS = ("beta1", "beta2", "eps", "amsgrad")
OPTIMIZER_SETTINGS = ("lr", "wd", "momentum", "ns_steps", *GROUP_RATES, *ADAM_SETTINGS)
INTERVAL_SETTINGS = ("eval_every", "checkpoint_every")
FREEZE_SETTINGS = ("freeze", "freeze_at", "freeze_delay")
MEMORY_SETTINGS = ("p", "d_model", "depth", "train_frac", "dtype", "forward", "loss")
RESUMABLE_SETTINGS = ("steps", "checkpoint_every", "device")  # these may change within one run
REGISTRY_NAMES = {"opt": "OPTIMIZERS", "op": "OPERATIONS", "loss": "LOSSES"}
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}

# ------------------------------------------------------------------------------------------- fields


def setting(default: Any, description: str, **metadata: object) -> Any:
    """Declare a field of train.Config. `metadata` may give:

    small     the default under --preset small
    choices   the allowed values: a space-separated string, or a function that returns them
    within    the minimum and the maximum; without it, a number must not be negative
    below     an exclusive maximum
    arm       True if a fork may change the setting
    """
    return field(default=default, metadata={"description": description, **metadata})


def get_config_fields(config: Config | type[Config]) -> dict[str, Field]:
    return {config_field.name: config_field for config_field in fields(config)}


def get_choices(config_field: Field) -> Collection[str]:
    """Look the choices up at each call, so that a newly added registry entry is among them."""
    choices = config_field.metadata.get("choices", "")
    return choices() if callable(choices) else choices.split()


def get_registry_entry(config: Config, name: str) -> Callable[..., Any]:
    """Return the function that the setting `opt`, `op` or `loss` selects."""
    registry = get_config_fields(config)[name].metadata["choices"]()
    return registry[getattr(config, name)]


def get_value_type(config_field: Field) -> type:
    """Return the type of a field's values: `float | None` gives float."""
    if not isinstance(config_field.default, tuple):
        for value_type in (bool, int, float, str):
            if value_type in (config_field.type, *get_args(config_field.type)):
                return value_type
    return type(config_field.default)


def to_flag(name: str) -> str:
    """'embed_lr' -> 'embed-lr'."""
    return name.replace("_", "-")


# ------------------------------------------------------------------------------------ single values


def match_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return the choice that `value` names, ignoring letter case and _ for -."""
    matches = [choice for choice in choices if choice == value]
    if not matches:
        normalized = cli.normalize_name(str(value))
        matches = [choice for choice in choices if cli.normalize_name(choice) == normalized]
    if len(matches) != 1:
        raise UsageError(f"--{to_flag(name)} must be one of {', '.join(choices)}, not {value!r}")
    return matches[0]


def match_choices(name: str, value: Iterable[str] | None, choices: Collection[str]) -> tuple:
    """'Readout, token' -> ('token', 'readout'), and 'none' -> ()."""
    text = value if isinstance(value, str) else ",".join(value or ["none"])
    names = set(text.lower().replace(",", " ").split())
    if names != {"none"} and not (names and names <= set(choices)):
        expected = ", ".join(choices)
        raise UsageError(f"--{to_flag(name)} takes any of {expected}, or none; not {text!r}")
    return tuple(choice for choice in choices if choice in names)


def validate_field(config_field: Field, value: object) -> object:
    """Return `value` in the form that a Config holds."""
    name = config_field.name
    value_type = get_value_type(config_field)
    if isinstance(value, np.generic):  # a stored file holds only Python numbers
        value = value.item()
    if choices := get_choices(config_field):
        if value_type is tuple:
            return match_choices(name, value, choices)  # type: ignore[arg-type]
        return match_choice(name, value, choices)
    if value_type is bool:
        return BOOLEANS[match_choice(name, str(value), BOOLEANS)]
    if value_type is str:
        return str(value).strip()
    if value_type not in (int, float) or (value is None and config_field.default is None):
        return value

    if not isinstance(value, numbers.Real):
        raise UsageError(f"--{to_flag(name)} must be a number, not {value!r}")
    minimum, maximum = config_field.metadata.get(
        "within", (0, 10**9 if value_type is int else 1e30)
    )
    if "below" in config_field.metadata:
        maximum = config_field.metadata["below"] - 1e-9
    if config_field.metadata and not minimum <= value <= maximum:
        raise UsageError(f"--{to_flag(name)} must be between {minimum} and {maximum}, not {value}")
    if value_type is int and not isinstance(value, int):
        raise UsageError(f"--{to_flag(name)} must be an integer, not {value}")
    return float(value) if value_type is float else value  # Adam rejects a beta1 of int 0


def parse_field(config_field: Field, text: str) -> object:
    """Convert and validate a value from the command line."""
    parsers: dict[type, Callable[[str], object]] = {int: cli.parse_int, float: cli.parse_float}
    try:
        value = parsers.get(get_value_type(config_field), str)(text)
    except UsageError as error:
        raise UsageError(f"--{to_flag(config_field.name)}: {error}") from None
    return validate_field(config_field, value)


# ------------------------------------------------------------------------------------ whole configs


def make_preset_config(config_type: type[Config], opt: str, preset: str) -> Config:
    config_fields = get_config_fields(config_type)
    values: dict[str, Any] = {
        "opt": validate_field(config_fields["opt"], opt),
        "preset": validate_field(config_fields["preset"], preset),
    }
    for name, config_field in config_fields.items():
        if values["preset"] == "small" and "small" in config_field.metadata:
            values[name] = config_field.metadata["small"]
    return config_type(**values)


def override_config(config: Config, **overrides: object) -> Config:
    """Return `config` with `overrides`, rejecting invalid values and those without effect."""
    config_fields = get_config_fields(config)
    if unknown := overrides.keys() - config_fields.keys():
        raise TypeError(f"there is no setting {min(unknown)!r}")
    values: dict[str, Any] = asdict(config) | overrides
    values = {name: validate_field(config_fields[name], value) for name, value in values.items()}
    if values["opt"] == "adamw":  # --lr and --wd set every parameter group
        for name in overrides.keys() & {"lr", "wd"}:
            values[f"embed_{name}"] = values[f"readout_{name}"] = values[name]
    config = replace(config, **values)
    validate_combination(config)
    validate_overrides(config, overrides)
    if overrides.keys() & {*MEMORY_SETTINGS, "label_smoothing"}:
        runtime.validate_memory(runtime.estimate_training_bytes(config), "training")
    return config


def validate_combination(config: Config) -> None:
    if not 0 < config.train_size < replace(config, train_frac=1).train_size:
        raise UsageError(
            f"--train-frac {config.train_frac} leaves the training or the test set empty"
        )
    if config.batch_size > config.train_size:
        raise UsageError(
            f"--batch-size {config.batch_size} exceeds the {config.train_size} training pairs"
        )
    if 0 < config.decay_steps <= config.warmup:
        raise UsageError(f"--decay-steps {config.decay_steps} must exceed --warmup {config.warmup}")
    if config.op == "div" and any(config.p % n == 0 for n in range(2, config.p)):
        raise UsageError(f"--op div needs a prime modulus, not --p {config.p}")
    if config.device == "mps" and config.dtype == "float64":
        raise UsageError("--device mps has no float64, so --dtype must be float32")
    loss_function = get_registry_entry(config, "loss")
    if config.label_smoothing and not metrics.is_cross_entropy(loss_function, config.p):
        raise UsageError(
            f"--label-smoothing needs softmax cross-entropy, which --loss {config.loss} is not"
        )


def validate_overrides(config: Config, names: Iterable[str]) -> None:
    """Reject a setting that the other settings disable."""
    for name in names:
        prefix = f"--{to_flag(name)} has no effect"
        if name in GROUP_RATES and config.opt == "adamw":
            raise UsageError(f"{prefix} under --opt adamw, where --lr and --wd set every group")
        if name == "ns_steps" and config.opt == "muon-no-ns":
            raise UsageError(f"{prefix} under --opt muon-no-ns, which has no iteration")
        if name in ("freeze_at", "freeze_delay") and not config.freeze:
            raise UsageError(f"{prefix} without --freeze or --opt stable-muon")
        if name == "freeze_delay" and config.freeze_at is not None:
            raise UsageError(f"{prefix} together with --freeze-at: give one of them")


def get_changed_settings(config: Config, baseline: Config) -> dict[str, object]:
    """Return the settings that differ from `baseline`, except those that only follow another."""
    derived = GROUP_RATES if config.opt == "adamw" else ()
    return {
        name: value
        for name, value in asdict(config).items()
        if value != getattr(baseline, name) and name not in derived
    }


def restore_config(config_type: type[Config], stored: Mapping[str, Any], path: Path) -> Config:
    """Return the settings of the checkpoint at `path`, with the CPU as the device."""
    config_fields = get_config_fields(config_type)
    if unknown := stored.keys() - config_fields.keys():
        raise UsageError(f"{path} has a setting {min(unknown)!r}, which train.Config lacks")
    for name, registry in REGISTRY_NAMES.items():
        if stored[name] not in get_choices(config_fields[name]):
            entry = f"train.{registry}[{stored[name]!r}]"
            raise UsageError(f"{path} needs {entry}: add that entry first")
    return override_config(config_type(**stored), device="cpu")


def add_default_settings(
    stored: Mapping[str, object], config: Config | type[Config]
) -> dict[str, object]:
    """Complete stored settings with the default of each field that Config has since gained."""
    config_fields = get_config_fields(config)
    return {name: config_field.default for name, config_field in config_fields.items()} | {**stored}


def find_setting_difference(
    stored: Mapping[str, object],
    requested: Mapping[str, object],
    ignored: Collection[str] = RESUMABLE_SETTINGS,
) -> str | None:
    """Describe the first setting that makes two runs different runs, or return None."""
    for name in {**requested, **stored}:
        stored_text = format_value(stored.get(name))
        requested_text = format_value(requested.get(name))
        if stored_text != requested_text and name not in ignored:
            return f"--{to_flag(name)} is {stored_text}, requested {requested_text}"
    return None


# -------------------------------------------------------------------------------------------- names


def format_value(value: object) -> str:
    """Format a setting as it would be typed: 1.0 -> '1', ('a', 'b') -> 'a,b'. Text is unchanged."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    if isinstance(value, numbers.Number | None):
        return str(value).lower().removesuffix(".0")
    return str(value) or "none"


def format_path_component(value: object) -> str:
    """Format a value with percent-encoding, since a tag or a registry key may be any text."""
    return "".join(c if c.isalnum() else quote(c, safe=",+") for c in format_value(value))


def format_assignments(settings: Mapping[str, object]) -> list[str]:
    """Return, for example, ['embed-wd=0', 'freeze=token,position'], for a directory's name."""
    return [f"{to_flag(name)}={format_path_component(value)}" for name, value in settings.items()]


def format_run_name(config: Config, defaults: Config) -> str:
    """The name omits --steps, so that a longer run finds the directory of the shorter one."""
    settings = get_changed_settings(config, defaults)
    for name in ("seed", "steps", "checkpoint_every"):
        settings.pop(name, None)
    parts = [format_path_component(config.opt), *format_assignments(settings), f"seed{config.seed}"]
    return "_".join(parts)
