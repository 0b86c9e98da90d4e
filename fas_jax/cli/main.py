"""The entry point: read the command line, set JAX up, run, and report bad input in one line."""

import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from fas_jax.cli.commands import COMMANDS
from fas_jax.cli.flags import FLAGS, as_flagfile, parse
from fas_jax.errors import InputError

HELP = {"--help", "-h", "-help", "help"}


def _help(name: str | None) -> str:
    if name is None:
        lines = [f"  {name:<13}{command.summary}" for name, command in COMMANDS.items()]
        return "\n".join(
            [
                "usage: fas-jax COMMAND [--flag=value ...]",
                "",
                *lines,
                "",
                "fas-jax COMMAND --help lists its flags.",
            ]
        )
    texts = {flag: FLAGS[flag][1] for flag in COMMANDS[name].flags} | {"flagfile": "a file of flags, one to a line"}
    lines = [
        textwrap.fill(text, 100, initial_indent=f"  --{flag:<18}", subsequent_indent=" " * 22)
        for flag, text in texts.items()
    ]
    return "\n".join([f"fas-jax {name}: {COMMANDS[name].summary}", "", *lines])


def _start_jax(given: dict[str, Any]) -> None:
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("fas_jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    hosts = [given.pop(name, None) for name in ("coordinator", "processes", "process")]
    if hosts != [None] * 3:
        if None in hosts or not 0 <= hosts[2] < hosts[1]:
            raise InputError("several hosts need --coordinator, --processes, and a --process from 0 to one less")
        # Unless it is told where, the coordinator listens on every interface.
        jax.distributed.initialize(*hosts, coordinator_bind_address=hosts[0])


def _run(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["help"]
    if name in HELP or (name in COMMANDS and HELP.intersection(rest)):
        print(_help(name if name in COMMANDS else None))
        return
    if name not in COMMANDS:
        raise InputError(f"unknown command '{name}'; choose from {', '.join(COMMANDS)}")
    command = COMMANDS[name]
    given = parse(command.flags, rest)
    for flag in command.required:
        if flag not in given:
            raise InputError(f"{name} needs --{flag}")
    _start_jax(given)
    from fas_jax.io.output import atomic
    from fas_jax.parallel import is_leader

    sys.path.append(os.getcwd())  # for --estimators=my_module:make
    text = command.run(dict(given))
    if not is_leader():
        return
    if "output" in given:
        if command.output_is_folder and given["output"] != given.get("model"):
            with atomic(Path(given["output"]) / "flags.cfg") as scratch:
                scratch.write_text(as_flagfile(given), encoding="utf-8")
        text += f"\nwrote {given['output']}"
    print(text)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `fas-jax` with these arguments, by default the program's own, and return its exit status."""
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except InputError as error:
        print(f"fas-jax: {error}", file=sys.stderr)
        return 2
    except (OSError, MemoryError) as error:
        print(f"fas-jax: {error or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(
            "fas-jax: interrupted; a sweep or training with --output resumes from the same command",
            file=sys.stderr,
        )
        return 130
    return 0
