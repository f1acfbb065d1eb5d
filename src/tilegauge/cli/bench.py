"""tilegauge bench"""

from __future__ import annotations

from tilegauge.cli.arguments import kernel_parser, parse
from tilegauge.cli.result_flags import Outputs, add_output_flag


def main(argv: list[str]) -> int:
    parser = kernel_parser("bench", "Compiles, verifies and times kernels. Exits 1 if one is wrong or fails.")
    group = parser.add_argument_group("bench")
    add = group.add_argument
    add("--configs", default="default", metavar="default|N", help="the compiler's choice, or N distinct configurations")
    add("--compile-only", action="store_true", help="stop after compiling")
    add("--dry-run", action="store_true", help="print the commands that would build and time each configuration")
    add_output_flag(group)
    args, problems, options = parse(parser, argv)
    options |= {
        "configs": int(args.configs) if args.configs.isdecimal() else args.configs,
        "compile_only": args.compile_only,
    }

    from tilegauge.api.bench import bench, commands
    from tilegauge.cli.output import exit_status, run_workflow, save_and_show

    if args.dry_run:
        for line in commands(problems, **options):
            print(line)
        return 0
    outputs = Outputs.of(args, args.sources)
    result = run_workflow(lambda listener: bench(problems, on_progress=listener, **options))
    save_and_show(result, outputs, args.format)
    return exit_status(result)
