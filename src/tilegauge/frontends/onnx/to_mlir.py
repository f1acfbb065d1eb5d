"""Hands a prepared model to IREE's importer, and adds the functions that its nodes bring."""

from pathlib import Path
from typing import Any

from iree.compiler import ir
from iree.compiler.extras import onnx_importer

from tilegauge.frontends.importer import FUNCTION
from tilegauge.frontends.onnx.editor import FUNCTION_OP
from tilegauge.frontends.onnx.inference import attributes_of
from tilegauge.frontends.onnx.open_ops import FUNCTION_NAME


def write_module(model: Any, output: Path) -> None:
    """IREE's own import tool prints without locations, which are what carries the nodes' names."""
    model.graph.name = FUNCTION
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context=ir.Context())
    functions: dict[str, Any] = {}  # by their sources
    parsed: list[Any] = []  # the bindings lose an op once the module that it came from is gone

    def call(importer: Any, node: Any) -> bool:
        source = attributes_of(node)["source"]
        if source not in functions:
            parsed.append(ir.Module.parse(source.replace(f"@{FUNCTION_NAME}(", f"@function_{len(functions)}(")))
            for op in list(parsed[-1].body):
                module.body.append(op)
                functions[source] = op  # it comes last
        type = functions[source].attributes["function_type"].value
        inputs = zip(node.input, type.inputs, strict=True)
        arguments = [_op("torch_c.to_builtin_tensor", [importer._nv_map[name]], own) for name, own in inputs]
        callee = ir.FlatSymbolRefAttr.get(functions[source].attributes["sym_name"].value)
        result = _op("util.call", arguments, type.results[0], callee=callee)
        declared = importer._cc.type_proto_to_type(importer._gi.find_type_proto_for_name(node.output[0]))
        importer._nv_map[node.output[0]] = _op("torch_c.from_builtin_tensor", [result], declared)
        return True

    # The importer of a subgraph is always of this very class, so a subclass would not do.
    setattr(onnx_importer.NodeImporter, f"_handle_node_{FUNCTION_OP}", call)
    onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    with output.open("wb") as stream:
        module.operation.write_bytecode(stream)


def _op(name: str, operands: list[Any], result: Any, **attributes: Any) -> Any:
    return ir.Operation.create(name, [result], operands, attributes).result
