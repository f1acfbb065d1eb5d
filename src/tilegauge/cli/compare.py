"""tilegauge compare"""

from functools import partial

from tilegauge.api.options import NOT_IN_ALTERNATION, CompareOptions, FunctionOptions, SideOptions
from tilegauge.cli.arguments import OPERANDS, add_problem_flags, field_flags, flag_of, problems_of
from tilegauge.cli.flags import MODELS, add_model_flags, add_output_flag, options_of
from tilegauge.cli.parser import Parser
from tilegauge.frontends.ops.fields import OPS

_USAGE = """tilegauge compare A.json B.json [flags]         saved results or captures
       tilegauge compare A.vmfb B.vmfb [flags]         two models, in turns
       tilegauge compare WORK --flags-b=FLAGS [flags]  built in two ways
       tilegauge compare WORK --iree-b=DIR [flags]     built by two IREEs"""
_GIVE = "give two results, captures or models; or an op, a .csv list or a model with --flags-b or --iree-b"
_GIVE += f". A model is {MODELS}, a .vmfb file or a tuned folder"


def main(argv: list[str]) -> int:
    description = "Says what got faster or slower from A to B. Exits 1 on a regression."
    hidden = (*NOT_IN_ALTERNATION, "cluster", "insecure_cluster", "fresh")
    parser = Parser("compare", OPERANDS, description, hidden=hidden)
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
    add_problem_flags(parser, f"{MODELS}; a .vmfb file; a tuned folder; a .json result; an .ireeprof capture")
    add = parser.group("models")
    add_model_flags(add)
    add("-d", "--iree-device", dest="device", metavar="DRIVER", help="default: from the module")
    add("--runtime-flags", nargs="*", default=[], metavar="FLAG", help="all that follows goes to both runtimes")
    args = parser.parse(argv)

    from tilegauge.api.compare import compare, is_model
    from tilegauge.cli.output import Outputs, run_workflow

    sources = args.sources
    sides_differ = any(value is not None for value in options_of(args, SideOptions).values())
    has_list = any(source in OPS or source.lower().endswith(".csv") for source in sources)
    if sides_differ and (has_list or len(sources) > 2):
        a, b = problems_of(parser, args), None
        for name in FunctionOptions.__annotations__:
            delattr(args, name)  # the problems carry these now
    elif len(sources) == 2 or (len(sources) == 1 and (is_model(sources[0]) or not sides_differ)):
        stray = next(iter(field_flags(args)), None if args.filter is None else "filter")
        if stray:
            parser.error(f"{flag_of(stray)} is for an op or a .csv list, with --flags-b or --iree-b")
        a, b = sources[0], sources[1] if len(sources) == 2 else None
    else:
        parser.error(_GIVE)
    outputs, options = Outputs(args, sources), options_of(args, CompareOptions)
    workflow = partial(compare, a, b, threshold=args.threshold, noise=args.noise, budget=args.budget, **options)
    return outputs.finish(run_workflow(workflow, resumes=False))
