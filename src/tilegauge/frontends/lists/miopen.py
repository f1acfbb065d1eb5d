"""Reads MIOpenDriver's convolution commands, as typed or as MIOpen logs them."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from tilegauge.frontends.lists.unsupported import BACKWARD, Unsupported

_COMMAND = re.compile(r"(?:^|\s)conv(fp16|bfp16|int8|\w*)\s+(-.*)")
_OTHER_COMMAND = re.compile(r"(?!\s*#)(.*MIOpenDriver)?\s*\w+\s+-")
_DTYPES = {"": "f32", "fp16": "f16", "bfp16": "bf16", "int8": "i8"}
# Each field's short flag, long flag and default there.
_FLAGS = {
    "batch": ("n", "batchsize", 100),
    "in_c": ("c", "in_channels", 3),
    "in_h": ("H", "in_h", 32),
    "in_w": ("W", "in_w", 32),
    "out_c": ("k", "out_channels", 32),
    "kernel_h": ("y", "fil_h", 3),
    "kernel_w": ("x", "fil_w", 3),
    "pad_h": ("p", "pad_h", 0),
    "pad_w": ("q", "pad_w", 0),
    "stride_h": ("u", "conv_stride_h", 1),
    "stride_w": ("v", "conv_stride_w", 1),
    "dilation_h": ("l", "dilation_h", 1),
    "dilation_w": ("j", "dilation_w", 1),
    "groups": ("g", "group_count", 1),
}
_DEPTH_FLAGS = {
    "in_d": ("!", "in_d", 32),
    "kernel_d": ("@", "fil_d", 3),
    "pad_d": ("$", "pad_d", 0),
    "stride_d": ("#", "conv_stride_d", 1),
    "dilation_d": ("^", "dilation_d", 1),
}
_LONG_FLAGS = {"in_layout", "spatial_dim", *(long for _, long, _ in (_FLAGS | _DEPTH_FLAGS).values())}
_OUTPUT_PADS = {"h": "Y", "w": "X", "d": "%"}


def is_command(line: str) -> bool:
    return not line.lstrip().startswith("#") and bool(_COMMAND.search(line))


def read_line(line: str) -> Iterator[dict[str, Any] | Unsupported]:
    """Yields the fields of a forward convolution, if the line has one."""
    if not is_command(line) or not (found := _COMMAND.search(line.partition(" #")[0])):
        if _OTHER_COMMAND.match(line):
            yield Unsupported("it is no convolution")
        return
    given = dict(re.findall(r"(?:^|\s)--?([A-Za-z_]\w*|[!@$#^%])[\s=]+(\S+)", found[2]))
    for flag in given.keys() - _LONG_FLAGS:
        if meant := difflib.get_close_matches(flag, _LONG_FLAGS, n=1, cutoff=0.85):
            raise ValueError(f"there is no --{flag}; did you mean --{meant[0]}?")

    def value(short: str, long: str, default: object) -> str:
        return str(given.get(short, given.get(long, default)))

    if value("F", "forw", 0) not in ("0", "1", "3", "5", "7"):  # a mask of directions; 0 is all of them
        yield BACKWARD
    elif found[1] not in _DTYPES:
        yield Unsupported(f"conv{found[1]} has a type that is not supported")
    elif value("z", "pad_mode", "default") != "default":
        yield Unsupported("--pad_mode is not supported; give the padding with -p and -q")
    else:
        is_3d = value("_", "spatial_dim", 2) == "3"
        fields = {
            "op": "conv3d" if is_3d else "conv2d",
            "dtype": _DTYPES[found[1]],
            "layout": value("I", "in_layout", "nchw"),
        }
        if value("b", "bias", 0) != "0":
            fields["epilogue"] = "bias"
        if value("m", "mode", "conv") == "trans":
            pads = {
                f"output_pad_{axis}": value(short, f"trans_output_pad_{axis}", 0)
                for axis, short in _OUTPUT_PADS.items()
            }
            fields |= {"transposed": "1", **pads}
        yield fields | {name: value(*flag) for name, flag in (_FLAGS | _DEPTH_FLAGS if is_3d else _FLAGS).items()}
