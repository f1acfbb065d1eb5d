"""tilegauge bench"""

from contextlib import ExitStack
from functools import partial

from tilegauge.api.options import BenchOptions
from tilegauge.cli.arguments import OPERANDS, add_problem_flags, problems_of
from tilegauge.cli.flags import add_output_flag, options_of
from tilegauge.cli.parser import Parser

_COMMON = ("--configs", "--config", "--output", "--peer", "--threads", "--target")


def main(argv: list[str]) -> int:
    parser = Parser(
        "bench", OPERANDS, "Compiles, verifies and times kernels. Exits 1 if one is wrong or fails.", common=_COMMON
    )
    add = parser.group("bench")
    add("--configs", default="default", metavar="default|N", help="the compiler's choice, or N distinct configurations")
    add("--config", action="append", metavar="TEXT", help="a configuration as results print it; may be repeated")
    add("--compile-only", action="store_true", help="stop after compiling")
    add("--causes", action="store_true", help="say why each kernel is slow; with --compile-only, from its assembly")
    add("--dry-run", action="store_true", help="print the commands that would build and time each configuration")
    add_output_flag(add)
    add_problem_flags(parser, "a .mlir or .mlirbc file", targets="cpu|vulkan|cuda|rocm|torq")
    args = parser.parse(argv)
    problems, options = problems_of(parser, args), options_of(args, BenchOptions)
    configs = int(args.configs) if args.configs.isdecimal() else args.configs

    from tilegauge.api.bench import commands, swept
    from tilegauge.cli.output import ResultFiles, run_workflow

    if args.dry_run:
        for line in commands(problems, configs, args.config, args.compile_only, args.filter, options):
            print(line)
        return 0
    outputs = ResultFiles(args, args.sources)
    sweep = partial(swept, problems, configs, args.config, args.compile_only, args.causes, args.filter, options)
    with ExitStack() as stack:
        return outputs.finish(run_workflow(lambda on_progress: stack.enter_context(sweep(on_progress))))
