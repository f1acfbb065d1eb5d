"""tilegauge check"""

from __future__ import annotations

from tilegauge.cli.flags import Parser, add_toolchain_flags
from tilegauge.cli.model_flags import add_dim_flag


def main(argv: list[str]) -> int:
    parser = Parser(
        "check",
        "FOLDER [MODEL]",
        "Says whether what `tune` delivered still applies to a model and to this IREE. Exits 1 if it does not.",
    )
    parser.epilog = None
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a winner's folder, or the one that holds several")
    add("model", nargs="?", metavar="MODEL", help="the model as it is now (default: the folder's own source)")
    add_dim_flag(parser)
    add("--input", dest="inputs", action="append", metavar="VALUE", help="fixes an ONNX model's sizes, as --dim does")
    add("--timeout", metavar="TIME", help="the limit for one compile (default 10m)")
    add_toolchain_flags(parser)
    add("--format", choices=("text", "json", "csv", "markdown"), default="text", help="of standard output")
    options = vars(parser.parse(argv))
    if flags := options.pop("compile_flags"):
        parser.error(f"the folder's flags.txt has the compiler's flags, so {flags[0]} has no place here")
    format, options["dims"] = options.pop("format"), dict(options["dims"])

    from tilegauge.api.check import check
    from tilegauge.cli.output import exit_status, run_workflow, show

    result = run_workflow(lambda listener: check(on_progress=listener, **options))
    show(result, format)
    return exit_status(result)
