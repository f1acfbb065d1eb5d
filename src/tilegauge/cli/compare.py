"""tilegauge compare"""

from functools import partial

from tilegauge.api.options import NOT_IN_ALTERNATION, CompareOptions, FunctionOptions, SideOptions
from tilegauge.cli import flags
from tilegauge.cli.arguments import OPERANDS, add_problem_flags, field_flags, flag_of, problems_of
from tilegauge.cli.main import EXIT_FINDING
from tilegauge.cli.notes import note
from tilegauge.cli.parser import Parser
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.ops.fields import OPS

_USAGE = """tilegauge compare A.json B.json [flags]         saved results or captures
       tilegauge compare A.vmfb B.vmfb [flags]         two models, timed now
       tilegauge compare WORK --flags-b=FLAGS [flags]  built in two ways
       tilegauge compare WORK --iree-b=IREE [flags]    built by two IREEs"""
_GIVE = "give two results, captures or models; or an op, a .csv list or a model with --flags-b or --iree-b"
_GIVE += f". A model is {flags.MODELS}, a .vmfb file or a tuned folder"
_EXIT_SKIP = 125  # `git bisect run` tries another commit


def main(argv: list[str]) -> int:
    description = "Says what got faster or slower from A to B. Exits 1 on a regression."
    hidden = (*NOT_IN_ALTERNATION, "cluster", "insecure_cluster", "fresh")
    parser = Parser("compare", OPERANDS, description, hidden=hidden)
    parser.usage = _USAGE
    add = parser.group("compare")
    add("--threshold", default="5%", metavar="N%", help="how much slower or larger is a regression (default 5%%)")
    add("--noise", metavar="N%", help="saved runs: a time's standard deviation from run to run (default: estimated)")
    add("--budget", metavar="TIME", help="alternation: the most time to spend on timing one row (default 10s)")
    flags.add_build_threshold_flags(add, "count it as a regression")
    add("--reproducer", metavar="DIR", help="alternation: write the smallest program that shows the worst regression")
    help = "for `git bisect run`: exit 1 only for a regression in WHAT (time, answers, build or any), 125 if in doubt"
    add("--git-bisect", choices=("time", "answers", "build", "any"), metavar="WHAT", help=help)
    flags.add_side_flags(add)
    flags.add_output_flag(add)
    add_problem_flags(parser, f"{flags.MODELS}; a .vmfb file; a tuned folder; a .json result; an .ireeprof capture")
    add = parser.group("models")
    flags.add_model_flags(add)
    add("-d", "--iree-device", dest="device", metavar="DRIVER", help="default: from the module")
    add("--runtime-flags", nargs="*", default=[], metavar="FLAG", help="all that follows goes to both runtimes")
    args = parser.parse(argv)

    from tilegauge.api.compare import compare, names_a_model
    from tilegauge.api.comparing.gates import is_bad
    from tilegauge.cli.output import ResultFiles, run_workflow

    if args.git_bisect == "build" and not (args.compile_threshold or args.size_threshold or args.dispatch_threshold):
        parser.error("--git-bisect build needs --compile-threshold, --size-threshold or --dispatch-threshold")
    sources = args.sources
    sides_differ = any(value is not None for value in flags.options_of(args, SideOptions).values())
    has_list = any(source in OPS or source.lower().endswith(".csv") for source in sources)
    if sides_differ and (has_list or len(sources) > 2):
        a, b = problems_of(parser, args), None
        for name in FunctionOptions.__annotations__:
            delattr(args, name)  # the problems carry these now
    elif len(sources) == 2 or (len(sources) == 1 and (names_a_model(sources[0]) or not sides_differ)):
        stray = next(iter(field_flags(args)), None if args.filter is None else "filter")
        if stray:
            parser.error(f"{flag_of(stray)} is for an op or a .csv list, with --flags-b or --iree-b")
        a, b = sources[0], sources[1] if len(sources) == 2 else None
    else:
        parser.error(_GIVE)
    outputs, options = ResultFiles(args, sources), flags.options_of(args, CompareOptions)
    own = ("threshold", "noise", "budget", "compile_threshold", "size_threshold", "dispatch_threshold", "reproducer")
    workflow = partial(compare, a, b, **{name: getattr(args, name) for name in own}, **options)
    if not args.git_bisect:
        return outputs.finish(run_workflow(workflow, resumes=False))
    try:
        result = run_workflow(workflow, resumes=False)
    except TilegaugeError as error:  # such as a commit whose build has no compiler, or whose runtime does not start
        note(f"tilegauge: {error}")
        return _EXIT_SKIP
    status = outputs.finish(result)
    if result.interrupted:
        return status
    is_at_fault = is_bad(result, args.git_bisect)
    if is_at_fault is None:
        note(f"tilegauge: this run cannot tell whether B has a regression in `{args.git_bisect}`")
        return _EXIT_SKIP
    return EXIT_FINDING if is_at_fault else 0
