"""tilegauge build"""

import shlex
from functools import partial
from pathlib import Path

from tilegauge.api.options import BuildOptions
from tilegauge.cli.flags import (
    MODELS,
    add_format_flag,
    add_function_flags,
    add_max_error_flag,
    add_model_flags,
    add_toolchain_flags,
    options_of,
)
from tilegauge.cli.notes import note
from tilegauge.cli.parser import Parser


def main(argv: list[str]) -> int:
    purpose = "Writes a folder like that of `tune`, for this machine or another, and checks it. It times nothing."
    parser = Parser("build", "(MODEL | FOLDER [MODEL])", purpose)
    add = parser.add
    add("source", metavar="MODEL | FOLDER", help=f"{MODELS}, or a tuned folder")
    add("model", nargs="?", metavar="MODEL", help="after a folder: the same network with new weights")
    add("-o", "--output", type=Path, default=Path("built"), metavar="DIR", help="(default: built)")
    add("--arch", metavar="NAME", help="such as cortex-a76, x86-64-v3 or sm_90 (default: this machine's)")
    add("--target", metavar="cpu|vulkan|cuda|rocm", help="what to compile for (default: the folder's, or cpu)")
    add("-j", "--threads", type=int, metavar="N", help="that it will run on (default: the folder's, or this machine's)")
    add_model_flags(add)
    add_max_error_flag(add)
    add_function_flags(add)
    add("--precision", metavar="f32|bf16", help="bf16 lets our rewrites round the operands of products (default f32)")
    add("--no-triton", action="store_true", help="on cuda, use only IREE's own code")
    add("--timeout", metavar="TIME", help="the limit for one compile or one call (default 10m)")
    add_toolchain_flags(add)
    add_format_flag(add)
    args = parser.parse(argv)

    from tilegauge.api.build import build
    from tilegauge.cli.output import exit_status, run_workflow, show_all

    result = run_workflow(partial(build, args.source, args.model, output=args.output, **options_of(args, BuildOptions)))
    show_all([("", result)], args.format)
    for row in result.results:
        if "folder" not in row:
            continue
        folder = shlex.quote(str(args.output / row["folder"]))
        if row["status"] == "compiled":
            note(f"Wrote {folder}, unchecked. To check its answers where it runs:", f"tilegauge check {folder} --run")
        else:
            note(f"Wrote {folder}.")
    return exit_status(result)
