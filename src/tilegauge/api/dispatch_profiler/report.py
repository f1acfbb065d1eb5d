"""A dispatch's result as the old dispatch_profiler showed it: a block on the console, and a line of CSV."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

from tilegauge.api.dispatch_profiler.catalog import Dispatch
from tilegauge.core.errors import TilegaugeError
from tilegauge.ir.sizes import fixed
from tilegauge.records.result import FAILED
from tilegauge.records.schema import Outcome
from tilegauge.report.csv_file import cell_text, editing, read_sheet

_KINDS = {"matmul": "Matmul", "batch_matmul": "BatchMatmul", "matmul_splitk": "SplitkMatmul", "conv2d": "Conv2d"}
COLUMNS = (
    *("Provider", "op_kind", "Operation", "bytes", "flops", "batch_count", "m", "n", "k", "lhs", "rhs", "result"),
    *("split_k_mode", "split_k_slices", "Tile config", "Core class", "Instruction class"),
    *("Verification", "Runtime(ms)", "GFLOPs"),
)
_LABEL_WIDTH = 14


def _verification(row: Outcome) -> str:
    return "FAILED" if row["status"] in FAILED else "SUCCESS" if row["status"] == "ok" else "Not verified"


def _figures(dispatch: Dispatch, row: Outcome) -> tuple[str, str] | None:
    """Returns the milliseconds and the GFLOP/s as text, if the row was timed."""
    if not (time_ns := row["median_ns"]):
        return None
    flops = fixed(dispatch.operation.problem.loops().flops)
    return f"{time_ns / 1e6:.6f}".rstrip("0").removesuffix("."), f"{flops / time_ns:.2f}"


def block_text(dispatch: Dispatch, row: Outcome) -> str:
    operation = dispatch.operation
    arguments = " ".join(f"--{name}={value}" for name, value in operation.arguments().items())
    runtime, gflops = _figures(dispatch, row) or ("Not profiled",) * 2
    fields = {
        "Dispatch": dispatch.name,
        "Provider": dispatch.provider,
        "OpKind": f"OperationKind.{_KINDS[operation.kind]}",
        "Operation": operation.name,
        "Configuration": dispatch.configuration,
        "Arguments": f"\n{'':{_LABEL_WIDTH + 2}}".join(textwrap.wrap(arguments, 80, break_on_hyphens=False)),
        "Verification": _verification(row),
        "Runtime(ms)": runtime,
        "GFLOPs": gflops,
    }
    return "\n".join(["-" * 64, *(f"{label:<{_LABEL_WIDTH}}: {value}" for label, value in fields.items())])


class CsvReport:
    """Each row is in the file as soon as it is known. Until the first one, an old file is left as it was."""

    def __init__(self, path: Path, tags: Mapping[str, str], append: bool) -> None:
        if clash := [key for key in tags if key in COLUMNS]:
            raise TilegaugeError(f"--tags: {clash[0]} is a column already; choose another key")
        self._path, self._tags, self._append = path, tags, append
        if append and read_sheet(path).header not in ([], [*map(cell_text, tags), *COLUMNS]):
            raise TilegaugeError(f"cannot append to {path}: its columns differ; give the same --tags keys")

    def add(self, dispatch: Dispatch, row: Outcome) -> None:
        operation, program = dispatch.operation, dispatch.operation.scenario.program
        classes = [name or "N/A" for name in (dispatch.tile, dispatch.core, dispatch.instruction)]
        if dispatch.tile == "default":
            classes = ["Default"] * 3
        cells = [dispatch.provider, operation.kind, operation.name, program.size_bytes, program.flops]
        cells += [*operation.arguments().values(), *classes, _verification(row)]
        cells += _figures(dispatch, row) or ("", "Not run")
        with editing(self._path, self._append) as sheet:
            sheet.line_end = sheet.line_end if sheet.header else "\r\n"
            sheet.add([dict(zip(COLUMNS, cells, strict=True))], self._tags)
        self._append = True
