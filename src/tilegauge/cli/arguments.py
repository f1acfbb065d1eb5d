"""The flags of the verbs that take problems, and the problems and options that they name."""

import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tilegauge.api.options import FunctionOptions
from tilegauge.cli.flags import add_common_flags, add_function_flags, options_of
from tilegauge.cli.parser import Add, Parser
from tilegauge.core.errors import TilegaugeError, suggestion
from tilegauge.core.settings import from_options
from tilegauge.frontends.ops.fields import FIELDS, OPS, cross, fields_of, missing_fields, parse_sweep

if TYPE_CHECKING:
    from tilegauge.frontends.problems import Problem

OPERANDS = "(OP | FILE...)"


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_problem_flags(parser: Parser, files: str, targets: str = "cpu|vulkan|cuda|rocm") -> None:
    """`files` says which the verb takes, beside lists."""
    parser.add("sources", nargs="*", metavar="OP | FILE", help=f"{', '.join(OPS)}; a .csv list of problems; or {files}")
    _add_running_flags(parser.group("running"), targets)
    add_function_flags(parser.group("your own MLIR"))
    sweeps = "Each takes a value, a list (a,b) or a range (start:end:step or start:end:*factor, end left out)."
    groups: dict[str, Add] = {}
    for name, spec in FIELDS.items():
        owners = [op for op in OPS if name in fields_of(op)]
        title = "any op" if len(owners) == len(OPS) else ", ".join(owners)
        if title not in groups:
            groups[title] = parser.group(
                title, None if groups else f"{sweeps} Beside a .csv file they override its columns."
            )
        add = groups[title]
        switch = {"nargs": "?", "const": "1"} if spec.metadata.get("high") == 1 else {}
        add(flag_of(name), metavar="TEXT" if spec.metadata.get("text") else "N", help=spec.metadata["help"], **switch)


def _add_running_flags(add: Add, targets: str) -> None:
    add_common_flags(add, targets, peer="BLAS, ONNX Runtime, cuBLAS or cuDNN on the same work", timeout="120s")
    help = "only problems whose name contains one of these; commas between, * for anything"
    add("--filter", metavar="PATTERNS", help=help)
    add("--compile-jobs", type=int, metavar="N", help="parallel compiles (default: one for each core)")
    help = "of each kernel in a timed call (default: up to 100 on a GPU)"
    add("--launches", type=int, metavar="N", help=help)
    add("--cluster", metavar="ADDRESS", help="a Dask scheduler whose workers compile and measure, or `local`")
    add("--insecure-cluster", action="store_true", help="take a cluster without TLS, although it is not on loopback")
    add("--precision", metavar="f32|bf16", help="bf16 lets our rewrites round the operands of products (default f32)")
    add("--no-triton", action="store_true", help="on cuda, try only IREE's own code")
    add("--cold", action="store_true", help="time with the operands out of the caches")
    add("--fresh", action="store_true", help="do not carry on from an earlier run's trials")


def field_flags(args: Namespace) -> dict[str, str]:
    """Returns the text of each field of an op that was given as a flag."""
    return {name: text for name in FIELDS if (text := getattr(args, name)) is not None}


def problems_of(parser: Parser, args: Namespace) -> "list[Problem]":
    from tilegauge.frontends.formats import is_source
    from tilegauge.frontends.mlir_file import Mlir
    from tilegauge.frontends.problems import read_file

    if not args.sources:
        parser.error(f"give an op ({', '.join(OPS)}) or a file")
    sweeps = {}
    for name, text in field_flags(args).items():
        try:
            sweeps[name] = parse_sweep(name, text)
        except ValueError as error:
            raise TilegaugeError(f"{flag_of(name)}: {error}") from None
    for_files = {name: value for name, value in options_of(args, FunctionOptions).items() if value is not None}

    problems: list[Problem] = []
    for source in args.sources:
        if source in OPS:
            if missing := missing_fields(source, sweeps):
                raise TilegaugeError(f"{source} needs {', '.join(map(flag_of, missing))}")
            problems += cross(source, {}, sweeps)
        elif not os.path.exists(source):
            raise TilegaugeError(f"{source} is neither a file nor an op{suggestion(source, list(OPS))}")
        elif is_source(Path(source)):
            problems.append(from_options(Mlir, {**for_files, "path": source, "name": args.name}))
        else:
            problems += read_file(Path(source), sweeps)

    ops = {problem.op for problem in problems}
    used = {"name", *(name for op in ops if op in OPS for name in fields_of(op))}
    if unused := [name for name in sweeps if name not in used]:
        raise TilegaugeError(f"{flag_of(unused[0])} is no field of {' or '.join(sorted(ops))}")
    if for_files and Mlir.op not in ops:
        raise TilegaugeError("--function, --input, --expected-output, --rtol and --atol are for a .mlir file")
    return problems
