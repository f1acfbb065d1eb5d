"""The user's cases: each is one call's inputs by name, in an .npz file or a mapping."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from tilegauge.core.cases import Array
from tilegauge.core.errors import TilegaugeError, suggestion
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.units import format_bytes
from tilegauge.frontends.values import as_input

CaseSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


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
        with open(path, "rb") as stream, NpzFile(stream, allow_pickle=False) as archive:
            assert archive.zip
            size_bytes = sum(member.file_size for member in archive.zip.infolist())
            if size_bytes > usable_memory_bytes() // 2:
                raise TilegaugeError(f"{path} holds {format_bytes(size_bytes)}, too much for this machine's memory")
            return dict(archive)
    except OSError as error:
        raise TilegaugeError(f"cannot read {path}: {error.strerror or error}") from error
    except (BadZipFile, ValueError, EOFError, MemoryError, RuntimeError, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise TilegaugeError(
                f"{path} holds pickled objects, which are not loaded; save arrays of numbers"
            ) from error
        raise TilegaugeError(f"{path} is not an .npz file, or is cut short; write it with numpy.savez") from error
