"""tilegauge compare"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from tilegauge.api.compare import NOT_IN_ALTERNATION, SIDE_OPTIONS, compare, is_model
from tilegauge.cli.arguments import kernel_parser, parse
from tilegauge.cli.flags import Parser, split_runtime_flags
from tilegauge.cli.main import EXIT_FINDING, EXIT_INTERRUPTED
from tilegauge.cli.model_flags import add_feed_back_flag, add_model_flags
from tilegauge.cli.result_flags import Outputs, add_output_flag
from tilegauge.core.settings import FUNCTION_OPTIONS, Settings
from tilegauge.frontends.ops.fields import FIELDS, OPS

_USAGE = """tilegauge compare A.json B.json [flags]            saved results, folders of tune, or captures
       tilegauge compare A.vmfb B.vmfb [flags]            two models, in alternation
       tilegauge compare WORK --flags-b=FLAGS [flags]     an op, a .csv list or a model, built in two ways
       tilegauge compare WORK --iree-b=DIR [flags]"""


def _parser() -> Parser:
    parser = kernel_parser("compare", "Says what got faster or slower from A to B. Exits 1 on a regression.")
    parser.usage, parser.conflict_handler = _USAGE, "resolve"
    for action in parser._actions:
        if action.dest in (*NOT_IN_ALTERNATION, "cluster", "fresh", "sources"):
            action.help = argparse.SUPPRESS
    own = parser.add_argument_group("compare")
    add = own.add_argument
    add("--threshold", default="5%", metavar="N%", help="how much slower or larger is a regression (default 5%%)")
    add("--noise", metavar="N%", help="saved runs: a time's standard deviation from run to run (default: estimated)")
    add("--budget", metavar="TIME", help="alternation: the most time to spend on timing one row (default 10s)")
    for letter in "ab":
        side = letter.upper()
        add(f"--flags-{letter}", metavar="'FLAG...'", help=f"compiler flags for {side} alone")
        add(f"--iree-{letter}", metavar="DIR", help=f"{side}'s IREE: a virtual environment or a build folder")
        add(f"--python-{letter}", metavar="COMMAND", help=f"the interpreter whose runtime runs {side}")
    add_output_flag(own)
    models = parser.add_argument_group("models")
    add_model_flags(models)
    add_feed_back_flag(models)
    models.add_argument("-d", "--iree-device", dest="device", metavar="DRIVER", help="default: from the module")
    models.add_argument("--python", metavar="COMMAND", help="the interpreter that runs both sides, such as Torq's")
    models.add_argument("--runtime-flags", nargs="*", metavar="FLAG", help="all that follows goes to both runtimes")
    parser._action_groups.sort(key=lambda group: group is not own)
    return parser


def _joined(argv: Sequence[str]) -> Iterator[str]:
    """The value of --flags-b looks like a flag, and would be taken for one."""
    words = iter(argv)
    for word in words:
        yield f"{word}={next(words, '')}" if word in ("--flags-a", "--flags-b") else word


def main(argv: list[str]) -> int:
    argv, runtime_flags = split_runtime_flags(argv)
    parser, argv = _parser(), list(_joined(argv))
    args = parser.parse(argv)
    sources, sided = args.sources, any(getattr(args, name) is not None for name in SIDE_OPTIONS)
    lists = [source for source in sources if source in OPS or source.lower().endswith(".csv")]
    options: dict[str, Any] = {name: getattr(args, name) for name in (*SIDE_OPTIONS, "python", "device")}
    options |= {"dims": dict(args.dims), "parameters": args.parameters, "feed_back": args.feed_back}
    options["runtime_flags"] = [*(args.runtime_flags or ()), *runtime_flags]
    a: Any
    if sided and sources and (lists or len(sources) > 2):
        _, problems, running = parse(parser, argv)
        a, b, options = problems, None, options | running
    elif len(sources) == 2 or (len(sources) == 1 and (is_model(sources[0]) or not sided)):
        if stray := [name for name in (*FIELDS, "filter") if getattr(args, name) is not None]:
            parser.error(f"--{stray[0].replace('_', '-')} is for an op or a .csv list, with --flags-b or --iree-b")
        a, b = (*sources, None)[:2]
        names = (*FUNCTION_OPTIONS, *(setting.name for setting in fields(Settings)))
        options |= {name: getattr(args, name) for name in names if name in args}
    else:
        parser.error(
            "give two results, captures or models; or an op, a .csv list or a model with --flags-b or --iree-b"
        )
    outputs = Outputs.of(args, [source for source in sources if os.path.exists(source)])
    options |= {name: getattr(args, name) for name in ("threshold", "noise", "budget")}

    from tilegauge.cli.output import run_workflow, save_and_show

    result = run_workflow(lambda listener: compare(a, b, on_progress=listener, **options), resumes=False)
    save_and_show(result, outputs, args.format)
    broken = result.settings["method"] == "alternation" and result.failed
    return EXIT_INTERRUPTED if result.interrupted else EXIT_FINDING if result.regressions or broken else 0
