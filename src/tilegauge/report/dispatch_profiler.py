"""A dispatch's result as the old dispatch_profiler showed it: a block on the console, and a line of CSV."""

import codecs
import csv
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole, write_whole
from tilegauge.records.result import FAILED
from tilegauge.records.schema import OldToolRow
from tilegauge.report.csv_file import cell_text

_PROVIDER = "IREE Codegen"
_KINDS = {"matmul": "Matmul", "batch_matmul": "BatchMatmul", "matmul_splitk": "SplitkMatmul", "conv2d": "Conv2d"}
COLUMNS = (
    *("Provider", "op_kind", "Operation", "bytes", "flops", "batch_count", "m", "n", "k", "lhs", "rhs", "result"),
    *("split_k_mode", "split_k_slices", "Tile config", "Core class", "Instruction class"),
    *("Verification", "Runtime(ms)", "GFLOPs"),
)
_LABEL_WIDTH = 14


def _verification(row: OldToolRow) -> str:
    return "FAILED" if row["status"] in FAILED else "SUCCESS" if row["status"] == "ok" else "Not verified"


def _figures(row: OldToolRow) -> tuple[str, str] | None:
    """Returns the milliseconds and the GFLOP/s as text, if the row was timed."""
    if not (time_ns := row["median_ns"]):
        return None
    return f"{time_ns / 1e6:.6f}".rstrip("0").removesuffix("."), f"{row['flops'] / time_ns:.2f}"


def block_text(row: OldToolRow) -> str:
    arguments = " ".join(f"--{name}={value}" for name, value in row["arguments"].items())
    runtime, gflops = _figures(row) or ("Not profiled",) * 2
    fields = {
        "Dispatch": row["name"],
        "Provider": _PROVIDER,
        "OpKind": f"OperationKind.{_KINDS[row['kind']]}",
        "Operation": row["operation"],
        "Configuration": row["config"],
        "Arguments": f"\n{'':{_LABEL_WIDTH + 2}}".join(textwrap.wrap(arguments, 80, break_on_hyphens=False)),
        "Verification": _verification(row),
        "Runtime(ms)": runtime,
        "GFLOPs": gflops,
    }
    return "\n".join(["-" * 64, *(f"{label:<{_LABEL_WIDTH}}: {value}" for label, value in fields.items())])


def _line(cells: Sequence[object]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(map(cell_text, cells))
    return text.getvalue().encode(errors="backslashreplace")


class CsvReport:
    """Each row is in the file as soon as it is known. Until the first one, an old file is left as it was."""

    def __init__(self, path: Path, tags: Mapping[str, str], append: bool) -> None:
        self._path, self._tags, self._fresh = path, tags, not append
        if clash := [key for key in tags if key in COLUMNS]:
            raise TilegaugeError(f"--tags: {clash[0]} is a column already; choose another key")
        self._header = _line([*tags, *COLUMNS])
        content = read_whole(path) if append and path.is_file() else b""
        plain = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        if content.strip() and not plain.startswith(self._header.replace(b"\r\n", b"\n")):
            raise TilegaugeError(
                f"cannot append to {path}: its columns differ; give the same --tags keys, or a new file"
            )
        self._fresh |= not content.strip()
        self._gap = b"" if self._fresh or content.endswith(b"\n") else b"\r\n"

    def add(self, row: OldToolRow) -> None:
        classes = [name or "N/A" for name in (row["tile"], row["core"], row["instruction"])]
        if row["tile"] == "default":
            classes = ["Default"] * 3
        cells = [*self._tags.values(), _PROVIDER, row["kind"], row["operation"], row["bytes"], row["flops"]]
        cells += [*row["arguments"].values(), *classes, _verification(row), *(_figures(row) or ("", "Not run"))]
        if self._fresh:
            write_whole(self._path, self._header)
        try:
            with self._path.open("ab") as stream:
                stream.write(self._gap + _line(cells))
        except OSError as error:
            raise TilegaugeError(f"cannot write {self._path}: {error.strerror}") from error
        self._fresh, self._gap = False, b""
