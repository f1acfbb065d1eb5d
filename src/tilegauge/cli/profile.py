"""tilegauge profile"""

from __future__ import annotations

import argparse
from pathlib import Path

from tilegauge.cli.flags import Parser, add_common_flags, add_function_flags, split_runtime_flags
from tilegauge.cli.model_flags import add_feed_back_flag, add_model_flags
from tilegauge.cli.result_flags import Outputs, add_output_flag, check_outputs

_NOT_OPTIONS = ("model", "format", "output", "tags", "append")


def _parser() -> Parser:
    parser = Parser("profile", "MODEL", "Times a model, watches its memory, and says which kernels take its time.")
    parser.add_argument("model", metavar="MODEL", help="a .vmfb, .mlir, .mlirbc or .onnx file")
    group = parser.add_argument_group("the model")
    add_function_flags(group)
    add_model_flags(group)
    add_feed_back_flag(group)
    group = parser.add_argument_group("running")
    add = group.add_argument
    add(
        "-d",
        "--iree-device",
        dest="device",
        metavar="DRIVER",
        help="local-task, local-sync, vulkan, cuda, hip or torq (default: from the module)",
    )
    add("--python", metavar="COMMAND", help="the interpreter that runs the module: Torq's, or 'ssh board python3'")
    add("-r", "--repeat", type=int, metavar="N", help="calls to time (default: until the time is steady)")
    add("--no-warmup", dest="warmup", action="store_false", help="count the first call too")
    add(
        "--device-io",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep inputs and outputs on the device, and their copies out of the time (default: yes)",
    )
    add(
        "--tda",
        choices=("cpu", "dmabuf"),
        help="the allocator of Torq's buffers (default dmabuf); other devices ignore it",
    )
    add_common_flags(
        group, targets="cpu|vulkan|cuda|rocm|torq", peer="ONNX Runtime, and check against it", timeout="10m"
    )
    add("--capture", type=Path, metavar="FILE", help="keep the capture, for `tilegauge inspect`; on Torq, its trace")
    add_output_flag(group)
    add(
        "--runtime-flags",
        nargs=argparse.REMAINDER,
        metavar="FLAG",
        help="all that follows goes to the runtime, in order",
    )
    return parser


def main(argv: list[str]) -> int:
    argv, runtime_flags = split_runtime_flags(argv)
    args = _parser().parse(argv)
    model, format, outputs = args.model, args.format, Outputs.of(args, [args.model])
    options = {name: value for name, value in vars(args).items() if name not in _NOT_OPTIONS}
    options |= {"dims": dict(options["dims"]), "runtime_flags": [*(options["runtime_flags"] or ()), *runtime_flags]}
    check_outputs([], [model], also=[options["capture"]] if options["capture"] else [])

    from tilegauge.api.profile import profile
    from tilegauge.cli.output import exit_status, run_workflow, save_and_show

    result = run_workflow(lambda listener: profile(model, on_progress=listener, **options))
    save_and_show(result, outputs, format)
    return exit_status(result)
