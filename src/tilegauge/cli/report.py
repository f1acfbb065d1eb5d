"""tilegauge report"""

from tilegauge.cli.flags import add_output_flag
from tilegauge.cli.notes import note
from tilegauge.cli.parser import Parser


def main(argv: list[str]) -> int:
    parser = Parser("report", "RESULT...", "Shows saved results or captures: as one page, or as text, CSV or Markdown.")
    parser.epilog = None
    add = parser.add
    help = "a .json result, a folder that tune wrote, or an .ireeprof capture"
    add("sources", nargs="+", metavar="RESULT", help=help)
    add("--format", choices=("text", "json", "csv", "markdown"), help="of standard output (default: text, without -o)")
    add_output_flag(add, "write a .html page, or a .md, .csv or .json file")
    args = parser.parse_own(argv)

    from tilegauge.api.comparing.saved import open_saved
    from tilegauge.cli.output import ResultFiles, show_all

    outputs = ResultFiles(args, args.sources)
    results = [(source, open_saved(source).tagged(outputs.tags)) for source in args.sources]
    outputs.save(results)
    if args.format or not outputs.paths:
        show_all(results, args.format or "text")
    if outputs.paths:
        note(f"Wrote {', '.join(map(str, outputs.paths))}")
    return 0
