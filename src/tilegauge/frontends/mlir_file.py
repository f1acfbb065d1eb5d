"""A function in the user's own file, and how to call it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.frontends.values import CaseSource, each_case
from tilegauge.records.schema import ProblemFields


@dataclass(frozen=True)
class Mlir:
    """A function in a .mlir or .mlirbc file, or for `tune` a model of another format.

    Values are arrays, or strings as IREE's tools take them. Each of `cases` gives one call's inputs by name, as an .npz
    file or a mapping, or is a folder of such files. Without those or `inputs`, inputs are random. Without
    `expected_outputs`, the answers come from the default build, and from the framework of an imported model. The other
    fields are the options of `profile`.
    """

    op: ClassVar[str] = "mlir"

    path: str | os.PathLike[str]
    function: str | None = None
    inputs: Sequence[Any] = ()
    expected_outputs: Sequence[Any] = ()
    rtol: float | None = None
    atol: float | None = None
    name: str = ""
    _: KW_ONLY
    cases: Sequence[CaseSource] = ()
    dims: Mapping[str, int | Sequence[int]] = field(default_factory=dict, hash=False)
    parameters: Sequence[str | os.PathLike[str]] = ()
    feed_back: Sequence[tuple[int | str, int | str]] = ()
    device_io: bool = True
    is_delivered: bool = False  # it is the module or the source in a tuned folder, whose manifest then applies
    in_bf16: bool = False  # it is checked with bounds that allow for products in bf16
    call_error: float = 0.0  # it has given up precision, so a call's outputs may be off by this share of their norm
    identity: str = ""  # what a tuned folder knows the model by, where its file is only a temporary export

    def __post_init__(self) -> None:
        if not os.path.isfile(self.path) or not os.access(self.path, os.R_OK):
            raise TilegaugeError(f"cannot read {os.fspath(self.path)}: no such file, or no permission")
        object.__setattr__(self, "name", self.name or self.source.stem)
        Tolerance(self.rtol, self.atol)
        if isinstance(self.cases, str | os.PathLike | Mapping):
            raise TilegaugeError("cases must be a list, with an .npz file or a mapping of arrays in each item")
        object.__setattr__(self, "cases", tuple(each_case(self.cases)))
        if self.cases and self.inputs:
            raise TilegaugeError("--case and --input both give the inputs; leave one out")
        if len(self.cases) > 1 and self.expected_outputs:
            raise TilegaugeError("--expected-output is the answer to one call; give one --case with it")

    @property
    def source(self) -> Path:
        return Path(self.path).absolute()

    def fields(self) -> ProblemFields:
        return {"op": self.op, "path": os.fspath(self.path), "function": self.function}
