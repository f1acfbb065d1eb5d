"""tilegauge reduce"""

from functools import partial
from pathlib import Path

from tilegauge.api.options import ReduceOptions
from tilegauge.cli import flags
from tilegauge.cli.main import EXIT_FINDING, EXIT_INTERRUPTED
from tilegauge.cli.parser import Parser


def main(argv: list[str]) -> int:
    purpose = (
        "Cuts a failed compile, a crash, a wrong answer or a regression down to a small reproducer that needs only "
        "IREE. Exits 1 if nothing fails."
    )
    parser = Parser("reduce", "MODEL", purpose)
    add = parser.add
    add("model", metavar="MODEL", help=flags.MODELS)
    add("-o", "--output", type=Path, default=Path("reduced"), metavar="DIR", help="(default: reduced)")
    add("--budget", default="5m", metavar="TIME", help="then the smallest so far is written (default 5m)")
    add("--format", choices=("text", "json", "markdown"), default="text", help="of standard output")
    add = parser.group("two sides", "B is held to A, as in `compare`.")
    flags.add_side_flags(add)
    add("--threshold", default="5%", metavar="N%", help="how much slower is a regression (default 5%%)")
    add = parser.group("the call")
    flags.add_function_flags(add)
    flags.add_size_flags(add)
    add("--parameters", action="append", metavar="[SCOPE=]FILE", help="a file of weights that the module reads")
    add = parser.group("the machine")
    flags.add_target_flags(add, "cpu|vulkan|cuda|rocm|torq")
    add("--python", metavar="COMMAND", help="the interpreter that runs modules: Torq's, or 'ssh board python3'")
    add("--timeout", metavar="TIME", help="a compile or a call that takes longer is a hang (default 10m)")
    flags.add_toolchain_flags(add)
    args = parser.parse(argv)

    from tilegauge.api.reduce import reduce
    from tilegauge.cli.output import run_workflow, show_all

    options = {"output": args.output, "budget": args.budget, "threshold": args.threshold}
    result = run_workflow(
        partial(reduce, args.model, **options, **flags.options_of(args, ReduceOptions)), resumes=False
    )
    show_all([("", result)], args.format)
    if result.interrupted:
        return EXIT_INTERRUPTED
    return 0 if "fault" in result.results[0] else EXIT_FINDING
