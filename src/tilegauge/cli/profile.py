"""tilegauge profile"""

import argparse
from pathlib import Path

from tilegauge.api.options import ProfileOptions
from tilegauge.cli.flags import add_common_flags, common_options, split_runtime_flags
from tilegauge.cli.model_flags import (
    add_feed_back_flag,
    add_function_flags,
    add_model_flags,
    function_options,
    model_options,
)
from tilegauge.cli.parser import Parser
from tilegauge.cli.result_flags import Outputs, add_output_flag, check_outputs


def _parser() -> Parser:
    parser = Parser("profile", "MODEL", "Times a model, watches its memory, and says which kernels take its time.")
    parser.add("model", metavar="MODEL", help="a .vmfb, .mlir, .mlirbc or .onnx file")
    add = parser.group("the model")
    add_function_flags(add)
    add_model_flags(add)
    add_feed_back_flag(add)
    add = parser.group("running")
    help = "local-task, local-sync, vulkan, cuda, hip or torq (default: from the module)"
    add("-d", "--iree-device", dest="device", metavar="DRIVER", help=help)
    add("-r", "--repeat", type=int, metavar="N", help="calls to time (default: until the time is steady)")
    add("--no-warmup", dest="warmup", action="store_false", help="count the first call too")
    help = "keep inputs and outputs on the device, and their copies out of the time (default: yes)"
    add("--device-io", action=argparse.BooleanOptionalAction, default=True, help=help)
    help = "the allocator of Torq's buffers (default dmabuf); other devices ignore it"
    add("--tda", choices=("cpu", "dmabuf"), help=help)
    add_common_flags(add, targets="cpu|vulkan|cuda|rocm|torq", peer="ONNX Runtime, and check against it", timeout="10m")
    add("--capture", type=Path, metavar="FILE", help="keep the capture, for `tilegauge inspect`; on Torq, its trace")
    add_output_flag(add)
    help = "all that follows goes to the runtime, in order"
    add("--runtime-flags", nargs=argparse.REMAINDER, default=[], metavar="FLAG", help=help)
    return parser


def main(argv: list[str]) -> int:
    argv, runtime_flags = split_runtime_flags(argv)
    args = _parser().parse(argv)
    outputs = Outputs.of(args, [args.model])
    check_outputs([], [args.model], also=[args.capture] if args.capture else [])
    options: ProfileOptions = {
        **common_options(args),
        **model_options(args),
        **function_options(args),
        "device": args.device,
        "repeat": args.repeat,
        "warmup": args.warmup,
        "device_io": args.device_io,
        "feed_back": args.feed_back,
        "tda": args.tda,
        "runtime_flags": [*args.runtime_flags, *runtime_flags],
        "capture": args.capture,
    }

    from tilegauge.api.profile import profile
    from tilegauge.cli.output import exit_status, run_workflow, save_and_show

    result = run_workflow(lambda listener: profile(args.model, on_progress=listener, **options))
    save_and_show(result, outputs, args.format)
    return exit_status(result)
