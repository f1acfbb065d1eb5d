"""tilegauge bisect"""

from functools import partial
from pathlib import Path

from tilegauge.api.options import NOT_IN_ALTERNATION, BisectOptions, FunctionOptions
from tilegauge.cli.arguments import add_problem_flags, field_flags, flag_of, problems_of
from tilegauge.cli.flags import MODELS, add_build_threshold_flags, add_model_flags, note_installs, options_of
from tilegauge.cli.main import EXIT_FINDING, EXIT_INTERRUPTED
from tilegauge.cli.parser import Parser
from tilegauge.frontends.ops.fields import OPS

_USAGE = """tilegauge bisect WORK --iree OLDEST ... --iree NEWEST [flags]
       tilegauge bisect WORK --iree-FLAG... [flags]"""
_UNUSED = (*NOT_IN_ALTERNATION, "cluster", "insecure_cluster", "fresh", "filter")


def main(argv: list[str]) -> int:
    purpose = (
        "Finds the first IREE, or the fewest of the compiler flags, at which a program's speed, its answer or its "
        "compile changes. Exits 1 if nothing does."
    )
    parser = Parser("bisect", "WORK", purpose, hidden=_UNUSED, repeated=["--iree"])
    parser.usage = _USAGE
    add = parser.group("bisect")
    add("--flags-b", metavar="'FLAG...'", help="the flags to choose among, if other --iree- flags are for every build")
    add("--only", choices=("speed", "answer", "compile"), metavar="WHAT", help="look only at speed, answer or compile")
    add("--threshold", default="10%", metavar="N%", help="how much faster or slower is a change (default 10%%)")
    add("--budget", default="5s", metavar="TIME", help="the most time for timing one pair, at first (default 5s)")
    add_build_threshold_flags(add, "the compile has also changed")
    add("-o", "--output", type=Path, metavar="DIR", help="write a reproducer, and a report to file")
    add_problem_flags(parser, f"{MODELS}; or, to try runtimes alone, a .vmfb file or a tuned folder")
    add_model_flags(parser.group("models"))
    args = parser.parse(argv)

    from tilegauge.api.bisect import bisect
    from tilegauge.cli.output import run_workflow, show_all

    if unused := [name for name in _UNUSED if getattr(args, name)]:
        parser.error(f"bisect takes no {flag_of(unused[0])}")
    if len(args.sources) != 1:
        parser.error("give one model or one op")
    (work,) = args.sources
    if work in OPS or work.lower().endswith(".csv"):
        work, *others = problems_of(parser, args)
        if others:
            parser.error(f"give one problem, not {1 + len(others)}")
        for name in FunctionOptions.__annotations__:
            delattr(args, name)  # the problem carries these now
    elif stray := next(iter(field_flags(args)), None):
        parser.error(f"{flag_of(stray)} is for an op")
    note_installs(args, args.iree or ())
    own = {name: getattr(args, name) for name in ("flags_b", "only", "threshold", "budget", "output")}
    workflow = partial(bisect, work, iree=args.iree or (), **own, **options_of(args, BisectOptions))
    result = run_workflow(workflow, resumes=False)
    show_all([("", result)], args.format)
    if result.interrupted:
        return EXIT_INTERRUPTED
    return 0 if result.summary.get("first_change") else EXIT_FINDING
