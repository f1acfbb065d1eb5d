"""tilegauge dispatch-profiler"""

import argparse
from pathlib import Path

from tilegauge.api.options import BenchOptions
from tilegauge.cli.flags import add_toolchain_flags, options_of
from tilegauge.cli.parser import Parser
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.overwrite import check_replaceable
from tilegauge.core.settings import MAX_LAUNCHES, Settings, from_options
from tilegauge.core.units import printable
from tilegauge.frontends.ops.fields import parse_sweep

_STEPS = ("generate", "compile", "profile")
_MOST_REPETITIONS = 400


def _sizes(text: str) -> list[int]:
    try:
        sizes = parse_sweep("m", text) if text else []
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if min(sizes, default=1) < 1:
        raise argparse.ArgumentTypeError(f"{text} holds a number below 1")
    return sizes


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise argparse.ArgumentTypeError(f"write true or false, not {text!r}")
    return text.lower() in ("true", "1")


def _tags(text: str) -> dict[str, str]:
    pairs = [tag.partition(":") for tag in text.split(",") if tag]
    if not all(key and colon for key, colon, _ in pairs) or len({key for key, _, _ in pairs}) < len(pairs):
        raise argparse.ArgumentTypeError(f"write key:value,key:value with each key once, not {text!r}")
    return {key: value for key, _, value in pairs}


def _parser() -> Parser:
    description = "IREE's old dispatch_profiler, with its flags, names and files. Each step also does those before it."
    parser = Parser("dispatch-profiler", f"({' | '.join(_STEPS)})", description)
    parser.allow_abbrev = True  # its own README wrote --dispatch
    parser.add("step", choices=_STEPS, metavar="STEP", help=", ".join(_STEPS))
    on = {"action": "store_true"}

    add = parser.group("every step")
    add_toolchain_flags(add)
    add("--build-dir", type=Path, metavar="DIR", help="the same as --iree-bin-dir DIR/tools")
    add("--generated-dir", type=Path, default=Path(), metavar="DIR", help="where `generated` lies (default: here)")
    add("--operation-kind", "--op-kind", choices=("matmul", "conv2d", "all"), default="all", help="(default: all)")
    add("--dispatches", default="", metavar="PATTERNS", help="parts of names; commas between, * for anything")
    add("--mlir-dialect", choices=("linalg",), default="linalg", help="of the sources")
    add("--default-config", **on, help="add a dispatch whose tiles IREE chooses")
    for size in "mnk":
        add(f"--problem-{size}", type=_sizes, default=[], metavar="SIZES", help="more matmuls: a,b or start:end:step")
    add("--verbose", **on, help="also show commands, refused tiles, and registers and shared memory")
    add("--dry-run", **on, help="show the commands, and write and run nothing")

    add = parser.group("compiling")
    devices, help = ("cuda", "vulkan", "cpu", "rocm"), "cuda (the default), vulkan, cpu or rocm"
    add(
        "--iree-hal-target-backends",
        "--device",
        dest="device",
        choices=devices,
        default="cuda",
        metavar="NAME",
        help=help,
    )
    add("--iree-hal-cuda-llvm-target-arch", "--cuda-arch", dest="cuda_arch", default="sm_80", help="(default: sm_80)")
    add("--arch", metavar="NAME", help="the architecture, for any device (default: this machine's, but for cuda)")
    names = "--iree-hal-benchmark-dispatch-repeat-count", "--batch-size"
    help = "launches of a dispatch in one timed call (default: 100; fewer for large problems without a GPU)"
    add(*names, dest="batch_size", type=int, metavar="N", help=help)
    names = "--iree-flow-split-matmul-reduction", "--split-k-slices"
    help = "cut the reduction of every matmul without a batch into N slices"
    add(*names, dest="slices", type=_sizes, default=[], metavar="N", help=help)
    add("--no-triton", **on, help="on cuda, build the tiles with IREE's own code, which has no pipeline stages")
    help = "always so, where it can be"
    add("--iree-codegen-llvmgpu-use-mma-sync", "--use-mma-sync", dest="mma_sync", **on, help=help)
    add("--iree-codegen-llvmgpu-use-wmma", "--use-wmma", dest="wmma", **on, help="IREE no longer has it")
    help = "into a file beside the source"
    add("--mlir-print-ir-after-all", "--print-ir-after-all", dest="print_ir", **on, help=help)
    add("--num-cpu", "-j", type=int, default=-1, metavar="N", help="parallel compiles (default: one for each core)")
    add("--force-compile", **on, help="compile even what is in the cache")
    add("--timeout", default="10m", metavar="TIME", help="the limit for one compile or one call (default 10m)")

    add = parser.group("profile")
    add("--compile-only", **on, help="stop after compiling")
    switch = {"type": _switch, "default": True, "metavar": "true|false"}
    add("--verification-enabled", dest="verify", **switch, help="check the answers (default: true)")
    add("--verification-providers", choices=("numpy",), default="numpy", help="of the right answers")
    add("--profiling-enabled", "--benchmark", dest="benchmark", **switch, help="time the dispatches (default: true)")
    add("--benchmark-repetitions", type=int, default=5, metavar="N", help="timings, whose median is shown (default 5)")
    add("--output", default="", metavar="FILE", help="also write CSV")
    add("--append", **on, help="add to that file")
    add("--tags", type=_tags, default={}, metavar="KEY:VALUE,...", help="columns to put first in it")
    add("--save-cmds", **on, help="write the commands and their outcomes to a file beside each source")
    return parser


def _check(args: argparse.Namespace) -> None:
    for flag, value, most in (
        ("--batch-size", args.batch_size, MAX_LAUNCHES),
        ("--benchmark-repetitions", args.benchmark_repetitions, _MOST_REPETITIONS),
    ):
        if value is not None and not 1 <= value <= most:
            raise TilegaugeError(f"{flag} must be between 1 and {most}, not {value}")
    if args.output:
        from tilegauge.report.csv_file import CSV_FILE

        check_replaceable(Path(args.output), CSV_FILE, adds=args.append)


def _settings(args: argparse.Namespace) -> Settings:
    options: BenchOptions = {**options_of(args, BenchOptions), "target": args.device}
    options["arch"] = args.arch or (args.cuda_arch if args.device == "cuda" else None)
    options["compile_jobs"] = args.num_cpu if args.num_cpu > 0 else None
    if args.build_dir and not args.iree_bin_dir:
        options["iree_bin_dir"] = args.build_dir / "tools"
    return Settings.of(options)


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    _check(args)

    from tilegauge.api.dispatch_profiler.catalog import Selection
    from tilegauge.api.dispatch_profiler.report import CsvReport, block_text
    from tilegauge.api.dispatch_profiler.steps import Options, Steps
    from tilegauge.cli.main import EXIT_FINDING
    from tilegauge.cli.notes import note
    from tilegauge.records.result import FAILED
    from tilegauge.tuning.session import open_session

    def log(level: str, text: str) -> None:
        if level == "warning":
            note(f"warning: {text}")
        elif level == "step" or args.verbose:
            print(printable(text), flush=True)

    if args.wmma:
        log("warning", "IREE no longer has wmma; --use-wmma has no effect, and tensor cores are used through mma.sync")
    if args.mma_sync:
        log("warning", "IREE no longer has a flag for mma.sync; it is used wherever the types and the card allow")
    patterns = [pattern.strip() for pattern in args.dispatches.split(",") if pattern.strip()]
    sizes = args.problem_m, args.problem_n, args.problem_k
    selection = Selection(args.operation_kind, patterns, args.default_config, *sizes, args.slices)
    measures = args.step == "profile" and not args.compile_only and (args.verify or args.benchmark)
    runs = measures and not args.dry_run
    options = from_options(Options, {**vars(args), "runs": runs})
    report = CsvReport(Path(args.output), args.tags, args.append) if args.output and runs else None
    if args.output and not runs:
        log("warning", f"nothing is run, so {args.output} is not written")

    with open_session(_settings(args), runs) as session:
        steps = Steps(session, selection, options, log, generates=args.step == "generate")
        if args.step == "generate":
            steps.generate()
            return 0
        steps.compile()
        for dispatch, row in steps.profile() if measures else ():
            if report:
                report.add(dispatch, row)
            print(block_text(dispatch, row), flush=True)
            if row["status"] in FAILED - {"compile_failed"}:
                log("warning", f"{dispatch.name}: {row['status']}: {row['reason']}")
    if report:
        log("step", f"Wrote {args.output}")
    return EXIT_FINDING if steps.failed else 0
