"""Reads the matmul and convolution lines of oneDNN's benchdnn."""

import re
import string
from collections.abc import Iterator
from typing import Any

from tilegauge.frontends.lists.unsupported import BACKWARD, Unsupported

Fields = dict[str, Any]

_NAME = r'(?:_?n(?:"(?P<quoted>[^"]*)"|(?P<bare>\S+)))?'
_MATMUL = re.compile(rf"(?P<a>\d+(?:x\d+)+):(?P<b>\d+(?:x\d+)+)(?::\d+(?:x\d+)+)?{_NAME}", re.IGNORECASE)
_KEY = r"(g|mb|[io]c|[iokspd][dhw])(-?\d+)"
_CONV = re.compile(rf"(?P<keys>(?:_?{_KEY}){{3,}}){_NAME}", re.IGNORECASE)
_WORD = re.compile(r'(?:[^\s"#]|"[^"]*")+|#.*')
# These change how benchdnn runs, and not what it computes.
_HARMLESS = ("matmul", "mode", "engine", "skip-impl", "alg", "dtag", "max-ms-per-prb", "fix-times-per-prb")


def words(line: str) -> list[str]:
    return [word for word in _WORD.findall(line) if not word.startswith("#")]


def is_problem(word: str) -> bool:
    return bool(_MATMUL.fullmatch(word) or _CONV.fullmatch(word))


class Reader:
    """An option holds for the problems that follow it, on later lines too. Faults are ValueErrors."""

    def __init__(self) -> None:
        self._options: dict[str, str] = {}
        self._unknown: dict[str, str] = {}  # the options in force that would change the work
        self._is_transposed = False

    def __call__(self, line: str) -> Iterator[Fields | Unsupported]:
        for word in words(line):
            if word.startswith("--"):
                self._set(*word[2:].lower().partition("=")[::2])
            elif found := _MATMUL.fullmatch(word) or _CONV.fullmatch(word):
                is_forward = self._options.get("dir", "fwd").startswith("fwd")
                yield self._problem(found) if is_forward else BACKWARD
            elif not word.endswith("benchdnn"):
                raise ValueError(f"{word[:60]!r} is neither a benchdnn matmul nor a convolution")

    def _problem(self, found: re.Match[str]) -> Fields | Unsupported:
        name = found["quoted"] or found["bare"]
        try:
            if self._unknown:
                raise NotImplementedError(f"--{'='.join(min(self._unknown.items()))} has no counterpart here")
            fields = self._matmul(found) if found.re is _MATMUL else self._conv(found["keys"].lower())
            return fields | self._types() | ({"name": name} if name else {})
        except NotImplementedError as lack:
            return Unsupported(f"{name}: {lack}" if name else str(lack))

    def _set(self, name: str, value: str) -> None:
        self._unknown.pop(name, None)
        if name == "reset":
            self._options.clear()
            self._unknown.clear()
        elif name in ("dt", "mb", "dir", "stag", "wtag") and "," not in value:
            self._options[name] = value
        elif name in ("conv", "deconv"):
            self._is_transposed = name == "deconv"
        elif name == "batch":
            raise ValueError(f"--batch names another file; give {value} itself")
        elif name not in _HARMLESS and value:
            self._unknown[name] = value

    def _types(self) -> Fields:
        types = self._options.get("dt", "f32").split(":")
        if len(set(types[:2])) > 1 and not set(types[:2]) <= {"u8", "s8"}:
            raise NotImplementedError(f"both operands must have one type, not {':'.join(types[:2])}")
        fields = {"dtype": types[0].replace("u8", "s8")}
        if types[2:] and types[0] not in ("u8", "s8"):
            fields["result_dtype"] = types[2]
        return fields | ({"epilogue": "bias"} if self._options.get("dir") == "fwd_b" else {})

    def _matmul(self, found: re.Match[str]) -> Fields:
        (*left, m, k), (*right, depth, n) = (map(int, found[side].lower().split("x")) for side in "ab")
        if k != depth or len(left) != len(right):
            raise ValueError(f"{found['a']} and {found['b']} cannot be multiplied")
        batch = 1
        # An operand that is broadcast makes one larger matmul of what would be several.
        for ours, theirs in zip(left, right, strict=True):
            if ours != theirs and 1 not in (ours, theirs):
                raise ValueError(f"the batch sizes of {found['a']} and {found['b']} do not broadcast")
            batch, m, n = (batch * ours, m, n) if ours == theirs else (batch, m * ours, n * theirs)
        trans_a, trans_b = (_is_transposed(self._options.get(name, "any"), len(left) + 2) for name in ("stag", "wtag"))
        return {"op": "matmul", "batch": batch, "m": m, "n": n, "k": k, "trans_a": trans_a, "trans_b": trans_b}

    def _conv(self, keys: str) -> Fields:
        given = {key: int(value) for key, value in re.findall(_KEY, keys)}
        if missing := [key for key in ("ic", "oc") if key not in given]:
            raise ValueError(f"a convolution needs {' and '.join(missing)}")
        depth, height, width = ({key[0]: value for key, value in given.items() if key[1:] == axis} for axis in "dhw")
        # A missing width copies the height, and that the depth. With only a width, it is one-dimensional.
        axes = {"h": height or ({} if width else depth) or {"i": 1, "k": 1}, "w": width or height or depth}
        if any(depth.get(key, 1) > 1 for key in "iok"):
            axes["d"] = depth
        fields: Fields = {
            "op": f"conv{len(axes)}d",
            "in_c": given["ic"],
            "out_c": given["oc"],
            "groups": given.get("g", 1),
        }
        if self._is_transposed:
            fields["transposed"] = 1
        fields["batch"] = int(self._options.get("mb", 0)) or given.get("mb", 2)
        fields["layout"] = "nchw" if self._options.get("stag") in ("abx", "abcd", "abcde", "nchw", "ncdhw") else "nhwc"
        for axis, sizes in axes.items():
            window = _window(sizes, axis, self._is_transposed)
            fields |= {f"{name}_{axis}": size for name, size in window.items()}
        return fields


def _is_transposed(tag: str, rank: int) -> int:
    """A tag lists a matrix's axes, a for the first, from the outermost in memory. An x stands for those not named."""
    axes = string.ascii_lowercase[:rank]
    order = axes if tag == "any" else tag.replace("x", "".join(axis for axis in axes if axis not in tag))
    if order not in (axes, axes[:-2] + axes[-1] + axes[-2]):
        raise NotImplementedError(f"the layout {tag} is not supported for {rank} axes")
    return int(order != axes)


def _window(sizes: dict[str, int], axis: str, is_transposed: bool) -> dict[str, int]:
    if not {"i", "k"} <= sizes.keys() or sizes.get("s", 1) < 1:
        raise ValueError(f"a convolution needs i{axis} and k{axis}, and a stride of 1 or more")
    size, stride, dilation = sizes["i"], sizes.get("s", 1), sizes.get("d", 0) + 1  # benchdnn counts the gaps
    span, pad = (sizes["k"] - 1) * dilation + 1, sizes.get("p", 0)
    if is_transposed:
        whole = (size - 1) * stride + span
        outputs = sizes.get("o", whole - 2 * pad)
        pad = max(0, -((outputs - whole) // 2))
        extra = outputs - whole + 2 * pad
        if extra >= stride:
            raise NotImplementedError(f"a transposed convolution with uneven padding along {axis} is not supported")
        return {
            "in": size,
            "kernel": sizes["k"],
            "stride": stride,
            "pad": pad,
            "dilation": dilation,
            "output_pad": extra,
        }
    if "o" in sizes:
        reach = (sizes["o"] - 1) * stride + span
        # Ours pads both sides alike. Where benchdnn does not, the output keeps its size, and so the work does.
        fitting = (p for p in (pad, max(0, -((size - reach) // 2))) if 0 <= size + 2 * p - reach < stride)
        if (found := next(fitting, None)) is None:
            pad = sizes.get("p", max(0, (reach - size) // 2))
            size = reach - 2 * pad
        else:
            pad = found
    return {"in": size, "kernel": sizes["k"], "stride": stride, "pad": pad, "dilation": dilation}
