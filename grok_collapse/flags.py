"""The command line of train.py: a flag for each field of train.Config, and a few others."""

import argparse
import itertools
import math
from collections.abc import Callable
from dataclasses import Field
from typing import TYPE_CHECKING, Any

from . import cli
from .cli import UsageError
from .config import (
    ADAM_SETTINGS,
    FREEZE_SETTINGS,
    GROUP_RATES,
    INTERVAL_SETTINGS,
    format_value,
    get_choices,
    get_config_fields,
    get_value_type,
    parse_field,
    to_flag,
)

if TYPE_CHECKING:
    from train import Config

HELP_GROUPS = {
    "run": ("preset", "seed", "steps", *INTERVAL_SETTINGS, "tag", "device"),
    "task": ("p", "op", "train_frac"),
    "model": ("d_model", "depth", "norm", "dtype", "forward"),
    "loss": ("loss", "label_smoothing"),
    "optimizers": ("opt", "lr", "wd", "momentum", "ns_steps", *GROUP_RATES, *ADAM_SETTINGS),
    "schedule, minibatches and clipping": ("warmup", "decay_steps", "batch_size", "clip"),
    "freeze": FREEZE_SETTINGS,
}
METAVARS: dict[type, str] = {int: "N", float: "X", bool: "true|false"}
UNUSED_BY_BENCHMARK = (
    "out",
    "resume",
    "list",
    "steps",
    *INTERVAL_SETTINGS,
    "forward",
    "freeze_delay",
)
MAX_RUN_COUNT = 10_000
EPILOG = """Defaults are in parentheses. Two defaults read "paper / small".
Several values, as in --wd 0.05 0.1 --seed 0 1 2, run every combination: see docs/sweeps.md."""


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Shows `--lr X` in place of `--lr X [X ...]`: the epilog says once that values may repeat."""

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        return str(action.metavar)


class TrainParser(cli.Parser):
    def __init__(self, description: str | None, configure: Callable[..., Config]) -> None:
        super().__init__(description, usage="%(prog)s [options]", epilog=EPILOG)
        self.formatter_class = HelpFormatter
        self.configure = configure
        self.config_fields = get_config_fields(configure())

        remaining = dict(self.config_fields)
        for title, names in HELP_GROUPS.items():
            group = self.add_argument_group(title)
            for name in filter(remaining.__contains__, names):
                add_setting(group, remaining.pop(name))
        group = self.add_argument_group("other settings")
        for config_field in remaining.values():
            add_setting(group, config_field)

        add = self.add_argument_group("execution").add_argument
        add("--out", type=cli.parse_path, metavar="DIR", help="output directory (runs/PRESET/NAME)")
        add("--resume", action="store_true", help="continue a run even though the code has changed")
        add("--threads", type=cli.parse_count, metavar="N", help="per run (1 if small, else all)")
        add("--jobs", type=cli.parse_count, metavar="N", help="runs at a time (one per core)")
        add("--list", action="store_true", help="print each run's command, and run nothing")
        add("--benchmark", action="store_true", help="time the fast and the textbook step")

    def format_help(self, formatter: argparse.HelpFormatter | None = None) -> str:
        for action in self._actions:  # the defaults are computed only when they are shown
            if config_field := self.config_fields.get(action.dest):
                description = config_field.metadata.get("description", "")
                text = f"{description} ({self.describe_defaults(config_field)})"
                action.help = text.replace("%", "%%")
        return super().format_help(formatter)

    def describe_defaults(self, config_field: Field) -> str:
        """List the defaults by optimizer and preset, as in '0.03; adamw 0.001 / 0.004'."""
        name = config_field.name
        if name in ("opt", "preset"):
            return str(config_field.default)

        def describe_presets(**opt: str) -> str:
            configs = [self.configure(preset=preset, **opt) for preset in ("paper", "small")]
            return " / ".join(dict.fromkeys(format_value(getattr(c, name)) for c in configs))

        parts = [describe_presets()]
        for opt in get_choices(self.config_fields["opt"]):
            if describe_presets(opt=opt) != parts[0] and name not in GROUP_RATES:
                parts.append(f"{opt} {describe_presets(opt=opt)}")
        return "; ".join(parts)


def add_setting(group: argparse._ArgumentGroup, config_field: Field) -> None:
    """A repeated flag replaces its earlier values, except for a tuple, which it extends."""
    flag = f"--{to_flag(config_field.name)}"
    value_type = get_value_type(config_field)
    choices = get_choices(config_field)
    if value_type is tuple:
        group.add_argument(flag, nargs="+", action=cli.ExtendAction, metavar=",".join(choices))
    else:
        metavar = "|".join(choices) or METAVARS.get(value_type, "TEXT")
        group.add_argument(flag, nargs="*" if value_type is bool else "+", metavar=metavar)


def parse_values(config_field: Field, texts: list[str]) -> list[object]:
    """Return the distinct values of one flag."""
    if get_value_type(config_field) is tuple:
        texts = [",".join(texts)]
    elif len(texts) > 1:  # `--wd 0.1, 0.2` is `--wd 0.1 0.2`
        texts = [text.removesuffix(",") for text in texts]
    return list(dict.fromkeys(parse_field(config_field, text) for text in texts or ["true"]))


def parse_flags(
    description: str | None, configure: Callable[..., Config]
) -> tuple[list[dict[str, Any]], argparse.Namespace]:
    """Return the keyword arguments of `configure` for each requested run, and all the flags."""
    parser = TrainParser(description, configure)
    args = parser.parse_args()
    values = {
        name: parse_values(config_field, getattr(args, name))
        for name, config_field in parser.config_fields.items()
        if getattr(args, name) is not None
    }
    run_count = math.prod(map(len, values.values()))
    if run_count > MAX_RUN_COUNT:
        raise UsageError(f"the sweep has {run_count:,} runs, and the limit is {MAX_RUN_COUNT:,}")
    for name in UNUSED_BY_BENCHMARK:
        if args.benchmark and getattr(args, name):
            raise UsageError(f"--{to_flag(name)} has no effect with --benchmark")
    combinations = itertools.product(*values.values())
    return [dict(zip(values, combination, strict=True)) for combination in combinations], args
