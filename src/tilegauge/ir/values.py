"""Types as users and compiled modules spell them, and random values of a type."""

import re
from collections.abc import Sequence

import numpy as np

from tilegauge.core.cases import Array
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.units import format_bytes
from tilegauge.ir.types import DTYPES, DType, Shape, TensorType


def parse_type(text: str) -> tuple[Shape, DType] | None:
    """Reads `tensor<2x?xf32>`, `2x4xf32` or `f32`. An open size is None."""
    found = re.fullmatch(r"((?:(?:\d+|\?)x)*)s?(\w+)", text.removeprefix("tensor<").removesuffix(">"))
    dtype = found and DTYPES.get("i64" if found[2] == "index" else found[2])
    if not found or not dtype:
        return None
    return tuple(None if size == "?" else int(size) for size in found[1].split("x")[:-1]), dtype


def declared_types(declaration: str) -> tuple[tuple[str, ...], tuple[str, ...]] | tuple[None, None]:
    """The arguments' and results' types in a function's `iree.abi.declaration`, if it has one."""
    if not (found := re.search(r"func @.*?\((.*)\) -> \((.*)\)", declaration)):
        return None, None
    arguments, results = (tuple(re.findall(r"%\S+: ([^\s,<]+(?:<[^ ]*>)?)", part)) for part in found.groups())
    return arguments, results


def declared_names(declaration: str) -> tuple[str, ...]:
    """The arguments' names in such a declaration."""
    return tuple(re.findall(r"%(\S+): ", declaration.partition(") -> (")[0]))


def random_arrays(types: Sequence[TensorType], seed: int) -> tuple[Array, ...]:
    rng = np.random.default_rng(seed)
    return tuple(random_array(type, rng) for type in types)


def random_array(type: TensorType, rng: np.random.Generator) -> Array:
    if 8 * type.size_bytes > usable_memory_bytes():
        raise TilegaugeError(f"an input of {format_bytes(type.size_bytes)} is too large for this machine's memory")
    if type.dtype.is_float:
        return np.asarray(2 * rng.random(type.shape, np.float32) - 1).astype(type.dtype.numpy)
    # An integer may be an index, and IREE checks none: 0 and 1 are in range of any table worth indexing.
    return np.asarray(rng.integers(0, 2, type.shape, np.int8)).astype(type.dtype.numpy)
