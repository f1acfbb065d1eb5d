"""The flags that say how a model file is to be read."""

from __future__ import annotations

import argparse
from typing import Any


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"write NAME=N, not {text!r}")
    return name, int(size)


def add_dim_flag(group: Any) -> None:
    help = "fixes an open size of an ONNX model"
    group.add_argument("--dim", dest="dims", type=_dim, action="append", default=[], metavar="NAME=N", help=help)


def add_model_flags(group: Any) -> None:
    add_dim_flag(group)
    help = "an .irpa, .safetensors or .gguf file that the module reads"
    group.add_argument("--parameters", action="append", metavar="[SCOPE=]FILE", help=help)


def _feed(text: str) -> tuple[str, str]:
    output, _, input = text.partition("=")
    if not output or not input:
        raise argparse.ArgumentTypeError(f"write OUTPUT=INPUT, such as 1=2, not {text!r}")
    return output, input


def add_feed_back_flag(group: Any) -> None:
    help = "keeps an output on the device as the next call's input; by position or ONNX name"
    group.add_argument("--feed-back", type=_feed, action="append", metavar="OUTPUT=INPUT", help=help)
