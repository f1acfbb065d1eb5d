"""The flags that `bench` and `tune` share, and their way to problems and options."""

from __future__ import annotations

import argparse
import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tilegauge.core.errors import TilegaugeError
from tilegauge.ops.fields import FIELDS, OPS, cross, fields_of, missing_fields, parse_sweep

if TYPE_CHECKING:
    from tilegauge.workflows.problems import Problem

_COMPILER_FLAGS = ("--iree-", "--mlir-")
_FILE_OPTIONS = ("function", "inputs", "expected_outputs", "rtol", "atol")


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _suggestion(word: str, choices: Sequence[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, choices, n=1))


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TilegaugeError(f"{message} (see `{self.prog} --help`)")


def kernel_parser(verb: str, description: str) -> Parser:
    parser = Parser(
        prog=f"tilegauge {verb}",
        usage=f"tilegauge {verb} ({' | '.join(OPS)} | FILE...) [flags]",
        description=description,
        epilog="Flags that start with --iree- or --mlir- go to the compiler; write them as --flag=value.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "sources", nargs="*", metavar="OP | FILE", help="an op, a .csv list of problems, or a .mlir file"
    )
    sweeps = "Each takes a value, a list (a,b) or a range (start:end:step or start:end:*factor, end left out)."
    groups = {op: parser.add_argument_group(op) for op in OPS}
    shared = parser.add_argument_group("both ops", f"{sweeps} Beside a .csv file they override its columns.")
    for name, spec in FIELDS.items():
        owners = [op for op in OPS if name in fields_of(op)]
        group = shared if owners[1:] else groups[owners[0]]
        switch: dict[str, Any] = {"nargs": "?", "const": "1"} if spec.metadata.get("high") == 1 else {}
        group.add_argument(
            _flag(name), metavar="TEXT" if spec.metadata.get("text") else "N", help=spec.metadata["help"], **switch
        )

    add = parser.add_argument_group("your own MLIR").add_argument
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
        help="likewise, for each result (default: the default build's)",
    )
    add("--rtol", type=float, metavar="X", help="relative tolerance (default: from the types and the sums' lengths)")
    add("--atol", type=float, metavar="X", help="absolute tolerance")

    add = parser.add_argument_group("running").add_argument
    add(
        "--filter",
        metavar="PATTERNS",
        help="only problems whose name contains one of these; commas between, * for anything",
    )
    add("--target", metavar="cpu", help="what to compile for")
    add("--arch", metavar="CPU", help="an LLVM CPU name, such as znver4 (default: this machine's)")
    add("-j", "--threads", type=int, metavar="N", help="runtime threads (default: one for each core)")
    add("--compile-jobs", type=int, metavar="N", help="parallel compiles (default: one for each core)")
    add("--peer", action="store_true", help="also time NumPy's BLAS or ONNX Runtime on the same work")
    add("--cold", action="store_true", help="time with the operands out of the caches")
    add("--timeout", metavar="TIME", help="the limit for one compile or one call (default 120s)")
    add("--fresh", action="store_true", help="do not carry on from an earlier run's trials")
    add(
        "--cache-dir",
        metavar="DIR",
        help="for binaries and trials (default: $TILEGAUGE_CACHE_DIR, or the user's cache folder)",
    )
    add("--format", choices=("text", "json", "csv"), default="text", help="of standard output")
    return parser


def parse(parser: Parser, argv: Sequence[str]) -> tuple[argparse.Namespace, list[Problem], dict[str, Any]]:
    """The arguments, the problems that they name, and the options for the workflow."""
    compile_flags = [word for word in argv if word.startswith(_COMPILER_FLAGS)]
    args, unknown = parser.parse_known_intermixed_args([word for word in argv if word not in compile_flags])
    if unknown:
        flag = unknown[0].partition("=")[0]
        parser.error(f"unknown flag {flag}{_suggestion(flag, list(parser._option_string_actions))}")
    if not args.sources:
        parser.error(f"give an op ({', '.join(OPS)}) or a file")
    names = ("filter", "target", "arch", "threads", "compile_jobs", "peer", "cold", "timeout", "fresh", "cache_dir")
    return args, _problems(args), {"compile_flags": compile_flags, **{name: getattr(args, name) for name in names}}


def _problems(args: argparse.Namespace) -> list[Problem]:
    from tilegauge.ops.mlir_file import Mlir
    from tilegauge.workflows.problems import read_file

    sweeps = {}
    for name in FIELDS:
        if (text := getattr(args, name)) is not None:
            try:
                sweeps[name] = parse_sweep(name, text)
            except ValueError as error:
                raise TilegaugeError(f"{_flag(name)}: {error}") from None
    file_options = {name: getattr(args, name) for name in _FILE_OPTIONS if getattr(args, name) is not None}

    problems: list[Problem] = []
    for source in args.sources:
        if source in OPS:
            if missing := missing_fields(source, sweeps):
                raise TilegaugeError(f"{source} needs {', '.join(map(_flag, missing))}")
            problems += cross(source, {}, sweeps)
        elif os.path.exists(source):
            for problem in read_file(Path(source), sweeps):
                own = isinstance(problem, Mlir)
                problems.append(Mlir(source, name=args.name or "", **file_options) if own else problem)
        else:
            raise TilegaugeError(f"{source} is neither a file nor an op{_suggestion(source, list(OPS))}")

    ops = {problem.op for problem in problems}
    if unused := [
        name for name in sweeps if name != "name" and not any(name in fields_of(op) for op in ops & set(OPS))
    ]:
        raise TilegaugeError(f"{_flag(unused[0])} is no field of {' or '.join(sorted(ops))}")
    if file_options and Mlir.op not in ops:
        raise TilegaugeError("--function, --input, --expected-output, --rtol and --atol are for a .mlir file")
    return problems
