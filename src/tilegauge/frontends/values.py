"""The user's inputs and expected outputs.

A value is spelled as IREE's tools take it: `@x.npy`, `2x4xf32=1`, `4xbf16=@x.bin`, `i32=3`. A case is one call's inputs
by name, in an .npz file or a mapping. A folder stands for all its .npz files.
"""

import math
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from tilegauge.core.cases import Array
from tilegauge.core.errors import TilegaugeError, explained, suggestion
from tilegauge.core.files import read_whole
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.units import format_bytes
from tilegauge.frontends.onnx.importer import require_onnx
from tilegauge.ir.sizes import fixed
from tilegauge.ir.types import DTYPES, IO_TYPES, DType, TensorType, parse_type
from tilegauge.runtime.worker.runtime import as_array

CaseSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


def parse_value(text: str, declared: DType | None = None) -> Array:
    """`declared` gives a type to a bare number, and to the untyped items that NumPy saves for bf16."""
    if text.startswith("@"):
        path = Path(text[1:])
        return _load_pb(path) if path.suffix.lower() == ".pb" else _load_npy(path, declared)
    spelling, equals, content = text.partition("=")
    parsed = parse_type(spelling.strip())
    if parsed is None and declared and not equals:
        parsed, content = ((), declared), text
    if parsed is None or None in parsed[0]:
        raise TilegaugeError(f"cannot read the value {text!r}; write @file.npy, 2x4xf32=1 or 4xbf16=@file.bin")
    type = TensorType(tuple(size or 0 for size in parsed[0]), parsed[1])
    size_bytes = fixed(type.size_bytes)
    if size_bytes > usable_memory_bytes():
        raise TilegaugeError(f"the value {spelling} is too large for this machine's memory")
    if content.startswith("@"):
        data = read_whole(Path(content[1:]), limit_bytes=2 * size_bytes + (1 << 20))
        needed = math.ceil(fixed(type.elements) * type.dtype.bits / 8) if type.dtype.bits == 4 else size_bytes
        if len(data) not in (needed, size_bytes):
            raise TilegaugeError(f"{content[1:]} holds {len(data)} bytes, and {spelling} needs {needed}")
        array: Array = as_array({"dtype": type.dtype.numpy_name, "shape": type.shape, "data": data}, type.dtype.numpy)
        return array
    try:
        words = re.findall(r"[^\s,\[\]]+", content) or ["0"]
        number = complex if type.dtype.is_complex else float if type.dtype.is_float else int
        numbers = np.array(list(map(number, words)), type.dtype.numpy)
        return np.full(type.shape, numbers[0]) if numbers.size == 1 else numbers.reshape(type.shape)
    except (ValueError, OverflowError) as error:
        raise TilegaugeError(f"{text!r} needs one {type.dtype} value, or {type.elements} of them") from error


def _load_npy(path: Path, declared: DType | None) -> Array:
    try:
        with explained(f"cannot read {path}"):
            array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, BadZipFile, TokenError, SyntaxError) as error:
        hint = f"give an .npz with --case, and a raw file with its type, as 4xf32=@{path}"
        raise TilegaugeError(f"{path} is not a .npy file, or is cut short; {hint}") from error
    if not isinstance(array, np.ndarray):
        raise TilegaugeError(f"{path} does not hold one array of numbers")
    if array.nbytes > usable_memory_bytes() // 2:
        raise TilegaugeError(f"{path} holds {format_bytes(array.nbytes)}, too much for this machine's memory")
    return as_input(array, str(path), declared)


def _load_pb(path: Path) -> Array:
    """Reads a TensorProto, as in ONNX's own test data."""
    require_onnx()
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(read_whole(path, usable_memory_bytes() // 2))
        if tensor.external_data:
            raise ValueError
        return as_input(onnx.numpy_helper.to_array(tensor), str(path))
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise TilegaugeError(f"{path} does not hold one whole ONNX tensor") from error


def as_input(array: Array, label: str, declared: DType | None = None) -> Array:
    """A copy in this machine's byte order. NumPy saves bf16 as untyped items of two bytes."""
    if array.dtype.kind == "V" and array.dtype.itemsize == 2 and declared in (None, DTYPES["bf16"]):
        return np.array(array, order="C").view(DTYPES["bf16"].numpy)
    if any(dtype.numpy_name == array.dtype.name for dtype in IO_TYPES.values()):
        return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    raise TilegaugeError(f"{label} does not hold one array of numbers")


@dataclass(frozen=True)
class NamedInputs:
    label: str  # the file's path, or the case's number
    arrays: Mapping[str, Array]

    def in_order(self, names: Sequence[str]) -> list[Array]:
        """`names` are the inputs' own. NumPy's arr_0, arr_1 and so on stand for them by position."""
        positional = positional_names(len(names))
        if self.arrays and self.arrays.keys() <= set(positional) - set(names):
            names = positional
        known = f"the inputs are: {', '.join(names) or 'none'}"
        missing = [name for name in names if name not in self.arrays]
        for name in self.arrays:
            if name not in names:
                raise TilegaugeError(f"{self.label}: there is no input {name!r}; {known}{suggestion(name, missing)}")
        if missing:
            raise TilegaugeError(f"{self.label} lacks the input {missing[0]!r}; {known}")
        return [self.arrays[name] for name in names]


def positional_names(count: int) -> list[str]:
    return [f"arr_{number}" for number in range(count)]


def each_case(sources: Sequence[CaseSource]) -> list[CaseSource]:
    """Returns the sources, with each folder's .npz files in its place, in the order of their names."""
    cases: list[CaseSource] = []
    for source in sources:
        if not (isinstance(source, str | os.PathLike) and os.path.isdir(source)):
            cases.append(source)
            continue
        with explained(f"cannot read {os.fspath(source)}"):
            files = [path for path in Path(source).iterdir() if path.suffix.lower() == ".npz" and not path.is_dir()]
        files = [path for path in files if not path.name.startswith("._")]  # what macOS adds to a copy
        if not files:
            raise TilegaugeError(f"the folder {os.fspath(source)} holds no .npz file; write each case with numpy.savez")
        cases += sorted(files)
    return cases


def read_cases(sources: Sequence[CaseSource]) -> list[NamedInputs]:
    cases = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            label, values = f"case {number}", source
        elif isinstance(source, str | os.PathLike):
            label, values = os.fspath(source), _load_npz(os.fspath(source))
        else:
            raise TilegaugeError(f"a case is an .npz file or a mapping of names to arrays, not {type(source).__name__}")
        arrays = {str(name): as_input(np.asarray(value), f"{label}: {name}") for name, value in values.items()}
        cases.append(NamedInputs(label, arrays))
    return cases


def _load_npz(path: str) -> Mapping[str, Any]:
    try:
        with (
            explained(f"cannot read {path}"),
            open(path, "rb") as stream,
            NpzFile(stream, allow_pickle=False) as archive,
        ):
            assert archive.zip
            size_bytes = sum(member.file_size for member in archive.zip.infolist())
            if size_bytes > usable_memory_bytes() // 2:
                raise TilegaugeError(f"{path} holds {format_bytes(size_bytes)}, too much for this machine's memory")
            return dict(archive)
    except (BadZipFile, ValueError, EOFError, MemoryError, RuntimeError, TokenError, SyntaxError, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise TilegaugeError(f"{path} holds pickled objects, which are not loaded; save plain arrays") from error
        raise TilegaugeError(f"{path} is not an .npz file, or is cut short; write it with numpy.savez") from error
