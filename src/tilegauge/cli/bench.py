"""tilegauge bench"""

from __future__ import annotations

import os
from pathlib import Path

from tilegauge.cli.arguments import kernel_parser, parse
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import write_whole


def main(argv: list[str]) -> int:
    parser = kernel_parser("bench", "Compiles, verifies and times kernels. Exits 1 if one is wrong or fails.")
    add = parser.add_argument_group("bench").add_argument
    add("--configs", default="default", metavar="default|N", help="the compiler's choice, or N distinct configurations")
    add("--compile-only", action="store_true", help="stop after compiling")
    add("--dry-run", action="store_true", help="print the commands that would build and time each configuration")
    add(
        "-o", "--output", type=Path, action="append", default=[], metavar="FILE", help="also write a .json or .csv file"
    )
    args, problems, options = parse(parser, argv)
    options |= {
        "configs": int(args.configs) if args.configs.isdecimal() else args.configs,
        "compile_only": args.compile_only,
    }

    from tilegauge.cli.output import FILE_FORMATS, exit_status, run_workflow, show
    from tilegauge.workflows.bench import bench, commands

    if args.dry_run:
        for line in commands(problems, **options):
            print(line)
        return 0
    # Found out now, not after an hour's sweep.
    for path in args.output:
        if path.suffix[1:].lower() not in FILE_FORMATS:
            raise TilegaugeError(f"-o takes a file that ends in .json or .csv, not {path}")
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise TilegaugeError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
        if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in args.sources):
            raise TilegaugeError(f"-o would overwrite {path}, which lists the problems")
    result = run_workflow(lambda listener: bench(problems, on_progress=listener, **options))
    try:
        for path in args.output if result.results else ():
            write_whole(path, FILE_FORMATS[path.suffix[1:].lower()](result))
    finally:
        show(result, args.format)
    return exit_status(result)
