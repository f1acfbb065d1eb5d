"""tilegauge check"""

from functools import partial

from tilegauge.api.options import CheckOptions
from tilegauge.cli.flags import MODELS, add_format_flag, add_size_flags, add_toolchain_flags, options_of
from tilegauge.cli.parser import Parser


def main(argv: list[str]) -> int:
    purpose = "Says whether a delivered folder still applies to a model and to this IREE, and is right. Exits 1 if not."
    parser = Parser("check", "FOLDER [MODEL]", purpose)
    parser.epilog = None
    add = parser.add
    add("folder", metavar="FOLDER", help="a winner's folder, or the one that holds several")
    add(
        "model", nargs="?", metavar="MODEL", help=f"the model as it is now: {MODELS} (default: the folder's own source)"
    )
    add("--run", action="store_true", help="fail if this machine cannot run it")
    add_size_flags(add)
    add("--input", dest="inputs", action="append", metavar="VALUE", help="fixes a model's open sizes, as --dim does")
    add("--timeout", metavar="TIME", help="the limit for one compile or one call (default 10m)")
    add_toolchain_flags(add)
    add_format_flag(add)
    args = parser.parse(argv)
    if args.compile_flags:
        parser.error(f"the folder's flags.txt has the compiler's flags, so {args.compile_flags[0]} has no place here")

    from tilegauge.api.check import check
    from tilegauge.cli.output import exit_status, run_workflow, show_all

    result = run_workflow(partial(check, args.folder, args.model, run=args.run, **options_of(args, CheckOptions)))
    show_all([("", result)], args.format)
    return exit_status(result)
