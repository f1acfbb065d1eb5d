"""The flags that say how a model file is to be read, called and checked."""

from argparse import ArgumentTypeError, Namespace

from tilegauge.api.options import FunctionOptions, ModelOptions
from tilegauge.cli.parser import Add


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise ArgumentTypeError(f"write NAME=N, not {text!r}")
    return name, int(size)


def _feed(text: str) -> tuple[str, str]:
    output, _, input = text.partition("=")
    if not output or not input:
        raise ArgumentTypeError(f"write OUTPUT=INPUT, such as 1=2, not {text!r}")
    return output, input


def add_function_flags(add: Add) -> None:
    add("--function", metavar="NAME", help="the function to call (default: main, or the only one)")
    help = "@x.npy, 2x4xf32=1 or 4xbf16=@x.bin, for each argument (default: random)"
    add("--input", dest="inputs", action="append", metavar="VALUE", help=help)
    help = "likewise, for each result"
    add("--expected-output", "--expected_output", dest="expected_outputs", action="append", metavar="VALUE", help=help)
    add("--rtol", type=float, metavar="X", help="relative tolerance (default: follows from the types)")
    add("--atol", type=float, metavar="X", help="absolute tolerance")


def add_size_flags(add: Add) -> None:
    help = "one call's inputs, by name; may be repeated"
    add("--case", dest="cases", action="append", metavar="FILE.npz", help=help)
    help = "fixes an open size of an ONNX model"
    add("--dim", dest="dims", type=_dim, action="append", default=[], metavar="NAME=N", help=help)


def add_model_flags(add: Add) -> None:
    add_size_flags(add)
    help = "an .irpa, .safetensors or .gguf file that the module reads"
    add("--parameters", action="append", metavar="[SCOPE=]FILE", help=help)


def add_feed_back_flag(add: Add) -> None:
    help = "keeps an output on the device as the next call's input; by position or ONNX name"
    add("--feed-back", type=_feed, action="append", metavar="OUTPUT=INPUT", help=help)


def function_options(args: Namespace) -> FunctionOptions:
    return {
        "function": args.function,
        "inputs": args.inputs,
        "expected_outputs": args.expected_outputs,
        "rtol": args.rtol,
        "atol": args.atol,
    }


def model_options(args: Namespace) -> ModelOptions:
    return {"cases": args.cases, "dims": dict(args.dims), "parameters": args.parameters}
