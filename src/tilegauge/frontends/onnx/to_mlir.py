"""Hands a prepared model to IREE's importer, and adds the loops and the functions that its nodes bring."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

from tilegauge.frontends.importer import FUNCTION
from tilegauge.frontends.onnx.editor import FUNCTION_NAME
from tilegauge.frontends.onnx.inference import FUNCTION_OP, formula_of
from tilegauge.frontends.onnx.serialization import data_of, without_weights
from tilegauge.ir.editing.loops import mark_recurrence

_ENDLESS = 2**63 - 1  # iterations


class _Constants(onnx_importer.ContextCache):  # type: ignore[misc]
    """Takes the large weights from where they are, so that they need no copy in protobuf."""

    def __init__(self, context: Any, weights: Mapping[str, onnx_ir.TensorProtocol]) -> None:
        super().__init__(context)
        self._weights = weights

    def tensor_proto_to_attr(self, proto: onnx.TensorProto) -> Any:
        if not proto.external_data:
            return super().tensor_proto_to_attr(proto)
        data, type = data_of(self._weights[proto.external_data[0].value]), self.tensor_proto_to_builtin_type(proto)
        return ir.DenseResourceElementsAttr.get_from_buffer(data, self._sanitize_name(proto.name), type, alignment=8)


def write_module(model: onnx_ir.Model, output: Path) -> None:
    """IREE's own import tool prints without locations, which are what carries the nodes' names."""
    model.graph.name = FUNCTION
    formulas = ((node.outputs[0].name, formula_of(node)) for node in model.graph.all_nodes())
    by_result = {name: formula for name, formula in formulas if formula}
    proto, weights = without_weights(model)
    info = onnx_importer.ModelInfo(proto)
    module = info.create_module(context=ir.Context())
    functions: dict[tuple[str, str], Any] = {}
    parsed: list[Any] = []  # the bindings lose an op once the module that it came from is gone

    def call(importer: Any, node: onnx.NodeProto) -> bool:
        if (formula := by_result.get(node.output[0])) is None:
            return False
        # A function that is not inlined takes no location from its call, so each such node has its own.
        key = formula.source, node.output[0] if formula.recurrence else ""
        if key not in functions:
            parsed.append(ir.Module.parse(formula.source.replace(f"@{FUNCTION_NAME}(", f"@function_{len(functions)}(")))
            for op in list(parsed[-1].body):
                module.body.append(op)
                functions[key] = op  # it comes last
        type = functions[key].attributes["function_type"].value
        arguments = []
        for name, own in zip(node.input, type.inputs, strict=True):
            value = importer._nv_map[name]
            arguments.append(
                _cast(_op("torch_c.to_builtin_tensor", [value], _builtin(value.type, own.element_type)), own)
            )
        callee = ir.FlatSymbolRefAttr.get(functions[key].attributes["sym_name"].value)
        result = _op("util.call", arguments, type.results[0], callee=callee)
        if formula.recurrence:
            mark_recurrence(formula.recurrence, functions[key], result.owner.operation)
        declared = importer._cc.type_proto_to_type(importer._gi.find_type_proto_for_name(node.output[0]))
        result = _cast(result, _builtin(declared, result.type.element_type))
        importer._nv_map[node.output[0]] = _op("torch_c.from_builtin_tensor", [result], declared)
        return True

    # The importer of a subgraph is always of this very class, so a subclass would not do.
    setattr(onnx_importer.NodeImporter, f"_handle_node_{FUNCTION_OP}", call)
    onnx_importer.NodeImporter._handle_node_Loop = _import_loop
    constants = _Constants(module.context, weights)
    onnx_importer.NodeImporter.define_function(info.main_graph, module.operation, constants).import_all()
    with output.open("wb") as stream:
        module.operation.write_bytecode(stream)


def _import_loop(importer: Any, node: onnx.NodeProto) -> bool:
    """Takes a loop that has no output for each iteration. One without a condition runs as often as its count says.

    IREE's own lowering takes no call of a function in the body, and heeds the count or the condition but never both.
    The iteration's number is carried too, since a loop with a condition has none of its own in torch's dialect.
    """
    (body,) = (attribute.g for attribute in node.attribute)
    count, condition, *starts = (importer._nv_map[name] if name else None for name in node.input)
    if len(body.output) != 1 + len(starts):
        return False
    integer = ir.Type.parse("!torch.int")
    limit = _op("torch.aten.item", [count], integer) if count else _integer(_ENDLESS)

    def goes_on(flag: Any, number: Any) -> Any:
        boolean = ir.Type.parse("!torch.bool")
        if not condition:
            return _op("torch.constant.bool", [], boolean, value=ir.BoolAttr.get(True))
        is_set = _op("torch.aten.Bool.int", [_op("torch.aten.item", [flag], integer)], boolean)
        return _op("torch.aten.__and__.bool", [is_set, _op("torch.aten.lt.int", [number, limit], boolean)], boolean)

    types = [importer._cc.type_proto_to_type(value.type) for value in body.input[2:]]
    operands = [limit, goes_on(condition, _integer(0)), _integer(0), *map(_refined, starts, types)]
    loop = ir.Operation.create("torch.prim.Loop", [integer, *types], operands, regions=1)
    importer.import_regions(node.attribute, loop)
    block = loop.regions[0].blocks[0]
    unused, number = list(block.arguments)[:2]  # they come as tensors of the number and of the condition
    with ir.InsertionPoint.at_block_begin(block):
        number.replace_all_uses_with(_filled(_integer(1), number.type, "i1"))
        number.set_type(integer)
        unused.replace_all_uses_with(_filled(number, unused.type, "i64"))
        unused.set_type(integer)
    terminator = block.operations[len(block.operations) - 1]
    with ir.InsertionPoint(terminator):
        flag, *ends = terminator.operands
        following = _op("torch.aten.add.int", [number, _integer(1)], integer)
        operands = [goes_on(flag, following), following, *map(_refined, ends, types)]
        ir.Operation.create("torch.prim.Loop.condition", [], operands)
    terminator.erase()
    for name, result in zip(node.output, list(loop.results)[1:], strict=False):
        if name:
            declared = importer._cc.type_proto_to_type(importer._gi.find_type_proto_for_name(name))
            importer._nv_map[name] = _refined(result, declared)
    return True


def _integer(value: int) -> Any:
    attribute = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return _op("torch.constant.int", [], ir.Type.parse("!torch.int"), value=attribute)


def _filled(number: Any, type: Any, element: str) -> Any:
    """Returns a tensor of one element."""
    scalar = _op("torch_c.to_i64", [number], ir.Type.parse("i64"))
    scalar = scalar if element == "i64" else _op("arith.trunci", [scalar], ir.Type.parse(element))
    return _op("torch_c.from_builtin_tensor", [_op("tensor.from_elements", [scalar], _builtin(type, element))], type)


def _refined(value: Any, type: Any) -> Any:
    return value if value.type == type else _op("torch.tensor_static_info_cast", [value], type)


def _builtin(torch_type: Any, element: object) -> Any:
    """Returns a tensor type with the sizes of one of torch's, which may be more fixed than a function's."""
    sizes = str(torch_type).partition("[")[2].partition("]")[0].split(",")
    return ir.Type.parse(f"tensor<{'x'.join([*filter(None, sizes), str(element)])}>")


def _cast(value: Any, type: Any) -> Any:
    return value if value.type == type else _op("tensor.cast", [value], type)


def _op(name: str, operands: list[Any], result: Any, **attributes: Any) -> Any:
    return ir.Operation.create(name, [result], operands, attributes).result
