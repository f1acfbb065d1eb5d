"""tilegauge profile"""

import argparse
from functools import partial
from pathlib import Path

from tilegauge.api.options import ProfileOptions
from tilegauge.cli.flags import add_common_flags, add_feed_back_flag, add_function_flags, add_model_flags, options_of
from tilegauge.cli.parser import Parser
from tilegauge.cli.result_flags import Outputs, add_output_flag, check_writable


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
    args = _parser().parse(argv)
    outputs = Outputs.of(args, [args.model])
    if args.capture:
        check_writable(args.capture, [args.model])

    from tilegauge.api.profile import profile
    from tilegauge.cli.output import finish, run_workflow

    result = run_workflow(partial(profile, args.model, **options_of(args, ProfileOptions)))
    return finish(result, outputs, args.format)
