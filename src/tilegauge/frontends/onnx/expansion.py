"""An expansion writes an op in terms of others. It lists what it honours, and a node that has more is declined."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from tilegauge.frontends.onnx.nodes import Declined, has_used_output

if TYPE_CHECKING:
    from tilegauge.frontends.onnx.editor import Editor

Operand: TypeAlias = ir.Value | np.ndarray[Any, Any] | np.generic  # a value, or a new constant
# What stands for each output of a node, or None to leave the node as it is.
Outputs: TypeAlias = Sequence[Operand | None] | None

_NOT_HONOURED, _ANY_MORE = "-", "..."


@dataclass(frozen=True)
class Expansion:
    """The lists hold names between spaces. Inputs and outputs go by position, with `-` for one that is not honoured.

    `write` is called once the ranks of the node's inputs are known. It may raise `Declined`, or else `Unknown`,
    which leaves the node.
    """

    write: Callable[[Editor, ir.Node], Outputs]
    inputs: str  # it ends in `...` where any number may follow
    attributes: str = ""
    outputs: str = "Y"
    # For attributes that are not honoured, the values that ask for nothing. ONNX's schemas have its own.
    defaults: Mapping[str, float | str] = field(default_factory=dict)
    is_optional: bool = False  # IREE may have a node that `write` has left

    def check(self, node: ir.Node) -> None:
        """Raises `Declined` for an attribute, an input or a used output that is not honoured."""
        for name, attribute in node.attributes.items():
            if name not in self.attributes.split() and not self._is_default(node, attribute):
                raise Declined(f"has the attribute {name}, which is not supported")
        for at, value in enumerate(node.inputs):
            if value and not _is_listed(self.inputs, at):
                raise Declined(f"has input {at}, {value.name}, which is not supported")
        for at, value in enumerate(node.outputs):
            if not _is_listed(self.outputs, at) and has_used_output(node, at):
                raise Declined(f"has output {at}, {value.name}, which is not supported")

    def _is_default(self, node: ir.Node, attribute: ir.Attr) -> bool:
        default: object = self.defaults.get(attribute.name)
        if default is None and onnx.defs.has(node.op_type, node.domain):
            stated = onnx.defs.get_schema(node.op_type, node.domain).attributes.get(attribute.name)
            if stated and stated.default_value.type:
                default = ir.serde.deserialize_attribute(stated.default_value).value
        return default is not None and bool(np.all(np.asarray(attribute.value, object) == default))


def _is_listed(names: str, position: int) -> bool:
    listed = names.split()
    return listed[position] != _NOT_HONOURED if position < len(listed) else listed[-1] == _ANY_MORE
