"""The flags that `bench` and `tune` share, and their way to problems and options."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilegauge.cli.flags import Parser, add_common_flags, add_function_flags
from tilegauge.core.errors import TilegaugeError, suggestion
from tilegauge.core.settings import FUNCTION_OPTIONS
from tilegauge.frontends.ops.fields import FIELDS, OPS, cross, fields_of, missing_fields, parse_sweep

if TYPE_CHECKING:
    from tilegauge.frontends.problems import Problem


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def kernel_parser(verb: str, description: str) -> Parser:
    parser = Parser(verb, f"({' | '.join(OPS)} | FILE...)", description)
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

    add_function_flags(parser.add_argument_group("your own MLIR"))
    group = parser.add_argument_group("running")
    targets = "cpu|vulkan|cuda|rocm" + "|torq" * (verb == "bench")
    add_common_flags(group, targets=targets, peer="NumPy's BLAS or ONNX Runtime on the same work", timeout="120s")
    add = group.add_argument
    add(
        "--filter",
        metavar="PATTERNS",
        help="only problems whose name contains one of these; commas between, * for anything",
    )
    add("--compile-jobs", type=int, metavar="N", help="parallel compiles (default: one for each core)")
    add("--python", metavar="COMMAND", help="the interpreter that runs modules: Torq's, or 'ssh board python3'")
    add(
        "--launches", type=int, metavar="N", help="of each kernel in a timed call (default: up to 100 on cuda and rocm)"
    )
    add("--cluster", metavar="ADDRESS", help="a Dask scheduler whose workers compile and measure, or `local`")
    add("--cold", action="store_true", help="time with the operands out of the caches")
    add("--fresh", action="store_true", help="do not carry on from an earlier run's trials")
    return parser


def parse(parser: Parser, argv: Sequence[str]) -> tuple[argparse.Namespace, list[Problem], dict[str, Any]]:
    """The arguments, the problems that they name, and the options for the workflow."""
    args = parser.parse(argv)
    if not args.sources:
        parser.error(f"give an op ({', '.join(OPS)}) or a file")
    names = ["filter", "target", "arch", "threads", "compile_jobs", "peer", "cold", "timeout", "fresh", "cache_dir"]
    names += ["python", "iree_bin_dir", "launches", "cluster"]
    return args, _problems(args), {"compile_flags": args.compile_flags, **{name: getattr(args, name) for name in names}}


def _problems(args: argparse.Namespace) -> list[Problem]:
    from tilegauge.frontends.mlir_file import Mlir
    from tilegauge.frontends.problems import read_file

    sweeps = {}
    for name in FIELDS:
        if (text := getattr(args, name)) is not None:
            try:
                sweeps[name] = parse_sweep(name, text)
            except ValueError as error:
                raise TilegaugeError(f"{_flag(name)}: {error}") from None
    file_options = {name: getattr(args, name) for name in FUNCTION_OPTIONS if getattr(args, name) is not None}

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
            raise TilegaugeError(f"{source} is neither a file nor an op{suggestion(source, list(OPS))}")

    ops = {problem.op for problem in problems}
    if unused := [
        name for name in sweeps if name != "name" and not any(name in fields_of(op) for op in ops & set(OPS))
    ]:
        raise TilegaugeError(f"{_flag(unused[0])} is no field of {' or '.join(sorted(ops))}")
    if file_options and Mlir.op not in ops:
        raise TilegaugeError("--function, --input, --expected-output, --rtol and --atol are for a .mlir file")
    return problems
