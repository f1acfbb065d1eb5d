"""tilegauge compare"""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence

from tilegauge.api.options import NOT_IN_ALTERNATION, CompareOptions, SideOptions
from tilegauge.cli.arguments import OPERANDS, add_problem_flags, bench_options, field_flags, flag_of, problems_of
from tilegauge.cli.flags import split_runtime_flags
from tilegauge.cli.main import EXIT_FINDING, EXIT_INTERRUPTED
from tilegauge.cli.model_flags import add_feed_back_flag, add_model_flags, function_options, model_options
from tilegauge.cli.parser import Parser
from tilegauge.cli.result_flags import Outputs, add_output_flag
from tilegauge.frontends.ops.fields import OPS

_USAGE = """tilegauge compare A.json B.json [flags]            saved results, folders of tune, or captures
       tilegauge compare A.vmfb B.vmfb [flags]            two models, in alternation
       tilegauge compare WORK --flags-b=FLAGS [flags]     an op, a .csv list or a model, built in two ways
       tilegauge compare WORK --iree-b=DIR [flags]"""
_GIVE = "give two results, captures or models; or an op, a .csv list or a model with --flags-b or --iree-b"


def _parser() -> Parser:
    description = "Says what got faster or slower from A to B. Exits 1 on a regression."
    parser = Parser("compare", OPERANDS, description, hidden=(*NOT_IN_ALTERNATION, "cluster", "fresh", "sources"))
    parser.usage = _USAGE
    add = parser.group("compare")
    add("--threshold", default="5%", metavar="N%", help="how much slower or larger is a regression (default 5%%)")
    add("--noise", metavar="N%", help="saved runs: a time's standard deviation from run to run (default: estimated)")
    add("--budget", metavar="TIME", help="alternation: the most time to spend on timing one row (default 10s)")
    for letter in "ab":
        side = letter.upper()
        add(f"--flags-{letter}", metavar="'FLAG...'", help=f"compiler flags for {side} alone")
        add(f"--iree-{letter}", metavar="DIR", help=f"{side}'s IREE: a virtual environment or a build folder")
        add(f"--python-{letter}", metavar="COMMAND", help=f"the interpreter whose runtime runs {side}")
    add_output_flag(add)
    add_problem_flags(parser)
    add = parser.group("models")
    add_model_flags(add)
    add_feed_back_flag(add)
    add("-d", "--iree-device", dest="device", metavar="DRIVER", help="default: from the module")
    add("--runtime-flags", nargs="*", default=[], metavar="FLAG", help="all that follows goes to both runtimes")
    return parser


def _joined(argv: Sequence[str]) -> Iterator[str]:
    """Joins --flags-a and --flags-b to their values, which look like flags and would be taken for some."""
    words = iter(argv)
    for word in words:
        yield f"{word}={next(words, '')}" if word in ("--flags-a", "--flags-b") else word


def _side_options(args: Namespace) -> SideOptions:
    return {
        "flags_a": args.flags_a,
        "flags_b": args.flags_b,
        "iree_a": args.iree_a,
        "iree_b": args.iree_b,
        "python_a": args.python_a,
        "python_b": args.python_b,
    }


def main(argv: list[str]) -> int:
    argv, runtime_flags = split_runtime_flags(argv)
    parser = _parser()
    args = parser.parse(list(_joined(argv)))

    from tilegauge.api.compare import compare, is_model
    from tilegauge.cli.output import run_workflow, save_and_show

    sources, sides = args.sources, _side_options(args)
    options: CompareOptions = {**sides, **bench_options(args), **model_options(args)}
    options |= {"device": args.device, "feed_back": args.feed_back}
    options["runtime_flags"] = [*args.runtime_flags, *runtime_flags]
    sides_differ = any(value is not None for value in sides.values())
    has_list = any(source in OPS or source.lower().endswith(".csv") for source in sources)
    if sides_differ and (has_list or len(sources) > 2):
        a, b = problems_of(parser, args), None
        options["filter"] = args.filter
    elif len(sources) == 2 or (len(sources) == 1 and (is_model(sources[0]) or not sides_differ)):
        stray = next(iter(field_flags(args)), None if args.filter is None else "filter")
        if stray:
            parser.error(f"{flag_of(stray)} is for an op or a .csv list, with --flags-b or --iree-b")
        a, b = sources[0], sources[1] if len(sources) == 2 else None
        options.update(function_options(args))
    else:
        parser.error(_GIVE)
    outputs = Outputs.of(args, [source for source in sources if os.path.exists(source)])

    result = run_workflow(
        lambda listener: compare(
            a, b, threshold=args.threshold, noise=args.noise, budget=args.budget, on_progress=listener, **options
        ),
        resumes=False,
    )
    save_and_show(result, outputs, args.format)
    if result.interrupted:
        return EXIT_INTERRUPTED
    broken = result.settings["method"] == "alternation" and result.failed
    return EXIT_FINDING if result.regressions or broken else 0
