"""The installed `grok-collapse` command."""

import importlib
import sys

import grok_collapse

from . import cli

COMMANDS = ("train", "fourier", "branch", "compare")


def main() -> None:
    command = sys.argv.pop(1).lower() if len(sys.argv) > 1 else ""
    if command not in COMMANDS:
        usage = f"usage: grok-collapse {'|'.join(COMMANDS)} [flags]; each command has --help"
        if command not in ("-h", "--help"):
            sys.exit(usage)
        print(usage)
        return
    sys.argv[0] = f"grok-collapse {command}"
    cli.configure_process()
    if command == "compare":
        cli.run_main(importlib.import_module("grok_collapse.comparison").main)
    else:
        cli.run_main(getattr(grok_collapse, command).main)


if __name__ == "__main__":
    main()
