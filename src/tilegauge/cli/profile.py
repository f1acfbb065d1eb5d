"""tilegauge profile"""

import argparse
from functools import partial
from pathlib import Path

from tilegauge.api.options import ProfileOptions
from tilegauge.cli import flags
from tilegauge.cli.parser import Parser

_COMMON = ("--case", "--dim", "--kernel", "--peer", "--threads", "--output", "--format")


def main(argv: list[str]) -> int:
    parser = Parser(
        "profile",
        "MODEL",
        "Times a model, watches its memory, and says which kernels are slow and why.",
        common=_COMMON,
    )
    parser.add("model", metavar="MODEL", help=f"{flags.MODELS}; a compiled .vmfb; or a tuned folder")
    add = parser.group("the model")
    flags.add_function_flags(add)
    flags.add_model_flags(add)
    add = parser.group("running")
    help = "local-task, local-sync, vulkan, cuda, hip or torq (default: from the module)"
    add("-d", "--iree-device", dest="device", metavar="DRIVER", help=help)
    add("-r", "--repeat", type=int, metavar="N", help="calls to time (default: until the time is steady)")
    add("--no-warmup", dest="warmup", action="store_false", help="count the first call too")
    help = "keep inputs and outputs on the device, and their copies out of the time (default: yes)"
    add("--device-io", action=argparse.BooleanOptionalAction, default=True, help=help)
    help = "the allocator of Torq's buffers (default dmabuf); other devices ignore it"
    add("--tda", choices=("cpu", "dmabuf"), help=help)
    flags.add_common_flags(
        add,
        "cpu|vulkan|cuda|rocm|torq",
        peer="the model's framework, against which the model is always checked",
        timeout="10m",
    )
    add("--capture", type=Path, metavar="FILE", help="keep the capture, for `tilegauge inspect`; on Torq, its trace")
    help = "go deep into the slowest kernel with such a name or node: its hot loop, tiles and timed remedies"
    add("--kernel", metavar="PATTERN", help=help)
    flags.add_output_flag(add)
    help = "all that follows goes to the runtime, in order"
    add("--runtime-flags", nargs=argparse.REMAINDER, default=[], metavar="FLAG", help=help)
    args = parser.parse(argv)

    from tilegauge.api.profile import profile
    from tilegauge.cli.output import ResultFiles, run_workflow

    outputs = ResultFiles(args, [args.model])
    return outputs.finish(run_workflow(partial(profile, args.model, **flags.options_of(args, ProfileOptions))))
