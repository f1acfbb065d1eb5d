"""The flags that mean the same on every verb."""

from __future__ import annotations

import argparse
import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tilegauge.core.errors import TilegaugeError

_COMPILER_FLAGS = ("--iree-", "--mlir-", "--torq-")
FUNCTION_OPTIONS = ("function", "inputs", "expected_outputs", "rtol", "atol")


def suggestion(word: str, choices: Sequence[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, choices, n=1))


class Parser(argparse.ArgumentParser):
    def __init__(self, verb: str, operands: str, description: str) -> None:
        super().__init__(
            prog=f"tilegauge {verb}",
            usage=f"tilegauge {verb} {operands} [flags]",
            description=description,
            epilog="Other --iree-, --mlir- and --torq- flags go to the compiler; write them as --flag=value.",
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise TilegaugeError(f"{message} (see `{self.prog} --help`)")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """What is meant for the compiler comes back as `compile_flags`."""
        own = self._option_string_actions
        compile_flags = [
            word for word in argv if word.startswith(_COMPILER_FLAGS) and word.partition("=")[0] not in own
        ]
        args, unknown = self.parse_known_intermixed_args([word for word in argv if word not in compile_flags])
        if unknown:
            flag = unknown[0].partition("=")[0]
            self.error(
                f"unknown flag {flag}{suggestion(flag, list(own))}" if flag.startswith("-") else f"unexpected {flag}"
            )
        args.compile_flags = compile_flags
        return args


def add_function_flags(group: Any) -> None:
    add = group.add_argument
    add("--function", metavar="NAME", help="the function to call (default: main, or the only one)")
    add(
        "--input",
        dest="inputs",
        action="append",
        metavar="VALUE",
        help="@x.npy, 2x4xf32=1 or 4xbf16=@x.bin, for each argument (default: made up)",
    )
    add(
        "--expected-output",
        "--expected_output",
        dest="expected_outputs",
        action="append",
        metavar="VALUE",
        help="likewise, for each result",
    )
    add("--rtol", type=float, metavar="X", help="relative tolerance (default: follows from the types)")
    add("--atol", type=float, metavar="X", help="absolute tolerance")


def add_common_flags(group: Any, targets: str, peer: str, timeout: str) -> None:
    add = group.add_argument
    add("--target", metavar=targets, help="what to compile for")
    add("--arch", metavar="CPU", help="an LLVM CPU name, such as znver4 (default: this machine's)")
    add("-j", "--threads", type=int, metavar="N", help="runtime threads (default: one for each core)")
    add("--peer", action="store_true", help=f"also time {peer}")
    add("--timeout", metavar="TIME", help=f"the limit for one compile or one call (default {timeout})")
    add(
        "--cache-dir",
        metavar="DIR",
        help="for binaries and trials (default: $TILEGAUGE_CACHE_DIR, or the user's cache folder)",
    )
    add("--format", choices=("text", "json", "csv"), default="text", help="of standard output")


def add_output_flag(group: Any) -> None:
    group.add_argument(
        "-o", "--output", type=Path, action="append", default=[], metavar="FILE", help="also write a .json or .csv file"
    )


def check_outputs(results: Sequence[Path], sources: Sequence[str], also: Sequence[Path] = ()) -> None:
    """Finds out now, and not after an hour's work, that a file cannot be written."""
    for path in results:
        if path.suffix.lower() not in (".json", ".csv"):
            raise TilegaugeError(f"-o takes a file that ends in .json or .csv, not {path}")
    for path in (*results, *also):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise TilegaugeError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
        if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
            raise TilegaugeError(f"writing {path} would overwrite what is being measured")
