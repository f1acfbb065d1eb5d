"""tilegauge report"""

from tilegauge.cli.parser import Parser
from tilegauge.cli.result_flags import Outputs, add_output_flag


def main(argv: list[str]) -> int:
    parser = Parser("report", "RESULT...", "Shows saved results or captures: as one page, or as text, CSV or Markdown.")
    parser.epilog = None
    add = parser.add
    help = "a .json result, a folder that tune wrote, or an .ireeprof capture"
    add("sources", nargs="+", metavar="RESULT", help=help)
    add("--format", choices=("text", "json", "csv", "markdown"), help="of standard output (default: text, without -o)")
    add_output_flag(add, "write a .html page, or a .md, .csv or .json file")
    args = parser.parse_own(argv)
    outputs = Outputs.of(args, args.sources)

    from tilegauge.api.comparing.saved import open_saved
    from tilegauge.cli.output import note, save, show_all

    results = [(source, open_saved(source).tagged(outputs.tags)) for source in args.sources]
    save(results, outputs)
    if args.format or not outputs.paths:
        show_all(results, args.format or "text")
    if outputs.paths:
        note(f"Wrote {', '.join(map(str, outputs.paths))}")
    return 0
