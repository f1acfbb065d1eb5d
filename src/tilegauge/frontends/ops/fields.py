"""The one vocabulary of flags, CSV columns and JSON keys, and how its text is read."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields, replace
from typing import Any

from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.ops.attention import Attention
from tilegauge.frontends.ops.convolution import Conv1d, Conv2d, Conv3d
from tilegauge.frontends.ops.generated import Generated
from tilegauge.frontends.ops.matmul import Matmul
from tilegauge.frontends.ops.row_ops import LayerNorm, Softmax

OPS: dict[str, type[Generated]] = {op.op: op for op in (Matmul, Conv2d, Conv1d, Conv3d, Attention, Softmax, LayerNorm)}
FIELDS: dict[str, Field[Any]] = {}
for _op in OPS.values():
    FIELDS |= {spec.name: spec for spec in fields(_op) if spec.name not in FIELDS}
MAX_PROBLEMS = 100_000

_SPELLINGS = {
    **dict.fromkeys(("float32", "fp32", "float"), "f32"),
    **dict.fromkeys(("float16", "fp16", "half"), "f16"),
    **dict.fromkeys(("bfloat16", "bfp16"), "bf16"),
    **dict.fromkeys(("int8", "s8"), "i8"),
    **dict.fromkeys(("nwc", "ndhwc"), "nhwc"),
    **dict.fromkeys(("ncw", "ncdhw"), "nchw"),
    **dict.fromkeys(("uint8", "ui8"), "u8"),
    **dict.fromkeys(("int32", "s32"), "i32"),
}
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as East Asian keyboards type ASCII
_SWITCHES = {**dict.fromkeys(("true", "yes", "y", "t"), 1), **dict.fromkeys(("false", "no", "n", "f"), 0)}


def fields_of(op: str) -> list[str]:
    return [spec.name for spec in fields(OPS[op])]


def missing_fields(op: str, given: Mapping[str, Any]) -> list[str]:
    return [spec.name for spec in fields(OPS[op]) if spec.default is MISSING and spec.name not in given]


def parse_field(name: str, text: str) -> Any:
    """Reads one value of a field. Raises ValueError with the reason."""
    if name == "name":
        return text.strip().replace("\N{NO-BREAK SPACE}", " ")
    plain = text.translate(_FULL_WIDTH).strip().lower()
    word = "".join(plain.split())
    if FIELDS[name].metadata.get("text"):
        return _SPELLINGS.get(word, word)
    if FIELDS[name].metadata.get("high") == 1 and word in _SWITCHES:
        return _SWITCHES[word]
    if scientific := re.fullmatch(r"([1-9])[.,]?([0-9]*)e\+?([0-9]{1,2})", word):
        first, decimals, exponent = scientific[1], scientific[2], int(scientific[3])
        # A spreadsheet's 1.024E+03 has every digit. Its 1.02E+03 has lost one.
        if len(decimals.rstrip("0")) <= exponent <= len(decimals):
            return int(first + decimals[:exponent])
    # 1.000 could be one or a thousand, so only one or two zeros may follow a point.
    if whole := re.fullmatch(r"([-+]?[0-9]{1,18})(?:[.,]00?)?", plain):
        return int(whole[1])
    grouped = re.fullmatch(r"[0-9]{1,3}([.,'\s][0-9]{3})+", plain)
    raise ValueError(f"{text.strip()!r} is not a whole number{'; leave out the separators' if grouped else ''}")


def parse_sweep(name: str, text: str) -> list[Any]:
    """Reads values between commas, each of which may be `start:end`, `start:end:step` or `start:end:*factor`."""
    if name == "name":
        return [text]
    values: list[Any] = []
    for item in text.split(","):
        if ":" not in item or FIELDS[name].metadata.get("text"):
            values.append(parse_field(name, item))
            continue
        if not (found := re.fullmatch(r"(\d+):(\d+)(?::(\*?)(\d+))?", item.strip())):
            raise ValueError(f"{item!r} is no range; write start:end:step or start:end:*factor")
        start, end, step = int(found[1]), int(found[2]), int(found[4] or 1)
        if start >= end:
            raise ValueError(f"the range {item} is empty, since it leaves out its end")
        if step < 1 or (found[3] and (step < 2 or start < 1)):
            raise ValueError(f"the range {item} would never reach its end")
        series = (start * step**power for power in itertools.count()) if found[3] else itertools.count(start, step)
        values += itertools.islice(itertools.takewhile(end.__gt__, series), MAX_PROBLEMS + 1)
    return list(dict.fromkeys(values))


def cross(op: str, given: Mapping[str, Any], sweeps: Mapping[str, Sequence[Any]]) -> list[Generated]:
    """Returns a problem for each combination of the op's fields among `sweeps`, which override `given`."""
    own = {name: values for name, values in sweeps.items() if name in fields_of(op)}
    if math.prod(map(len, own.values())) > MAX_PROBLEMS:
        raise TilegaugeError(f"the sweep has more than {MAX_PROBLEMS:,} problems; split it")
    problems = [OPS[op](**{**given, **dict(zip(own, each, strict=True))}) for each in itertools.product(*own.values())]
    if len(problems) > 1 and ("name" in own or "name" in given):
        problems = [replace(problem, name=f"{problem.name}_{problem.own_name()}") for problem in problems]
    return problems
