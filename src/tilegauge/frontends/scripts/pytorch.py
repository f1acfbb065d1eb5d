"""A program that `torch.export` saved, through the importer in IREE's own wheel."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter, GraphNodeImporter
from torch.utils import _pytree as pytree

from tilegauge.frontends.importer import FUNCTION, Node, Port, Sizes
from tilegauge.frontends.scripted import Description, op_location, serve
from tilegauge.frontends.scripts.pytorch_effects import as_builtin, carry_out, effects_of, freeze, may_have_effects
from tilegauge.frontends.scripts.pytorch_export import port_of, size_names
from tilegauge.frontends.scripts.pytorch_masks import narrow_masks
from tilegauge.frontends.scripts.pytorch_ops import fold_lacking, written_out
from tilegauge.frontends.scripts.pytorch_sizes import size_conditions
from tilegauge.frontends.scripts.size_conditions import assert_conditions
from tilegauge.frontends.unsupported import OpFault, UnsupportedOps
from tilegauge.runtime.worker.pt2 import ForeignOps, load_program

_FOREIGN = "is none of PyTorch's own ops on tensors, and no code of a model's file is run"
_WITHOUT_FOREIGN = "export the model with PyTorch's own ops in its place, or run it outside the model"


def load(path: Path) -> Any:
    try:
        return load_program(path)
    except ForeignOps as error:
        faults = (OpFault(layer, op.removeprefix("torch.ops."), _FOREIGN, _WITHOUT_FOREIGN) for layer, op in error.ops)
        raise UnsupportedOps(faults) from None


def _values(program: Any, names: Sequence[object]) -> list[Any]:
    """Returns the stand-ins for these inputs or outputs, which have a type and a shape."""
    nodes = {node.name: node.meta.get("val") for node in program.graph.nodes}
    if not all(isinstance(name, str) and isinstance(nodes.get(name), torch.Tensor) for name in names):
        raise ValueError("it takes or returns something that is no tensor; wrap it in a module that does not")
    return [nodes[name] for name in names]


def name_outermost_ops(program: Any) -> None:
    """Makes a layer of each op of the outermost module. A layer's path outlasts tracing, and an op's name does not."""
    for node in (node for node in program.graph.nodes if node.op == "call_function"):
        stack = node.meta.get("nn_module_stack") or {"L__self__": ("", "Module")}
        if not list(stack.values())[-1][0]:
            op = node.target.__name__.partition(".")[0]
            node.meta["nn_module_stack"] = {**stack, node.name: (node.name, op)}


def layer_of(node: Any) -> str:
    """Returns the path of the innermost module that an op belongs to, or else the op's own name."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1] if paths and paths[-1] else node.name)


def _layers(program: Any) -> dict[str, Node]:
    """A layer's op is its class."""
    layers: dict[str, Node] = {}
    name_outermost_ops(program)
    for node in (node for node in program.graph.nodes if node.op == "call_function"):
        path, kind = list(node.meta["nn_module_stack"].values())[-1]
        layers.setdefault(path, Node(kind.rpartition(".")[2], tuple(map(layer_of, node.all_input_nodes))))
    return layers


def _functional(program: Any) -> Any:
    for value in _values(program, program.graph_signature.user_inputs):
        for size in (size.node for size in value.shape if not isinstance(size, int)):
            # PyTorch loads a size such as `2*s` as if it were a symbol, and then fails on it.
            if not size.expr.is_Symbol:
                size.shape_env.var_to_range.pop(size.expr, None)
    narrow_masks(program)
    return written_out(program)


def _output_names(program: Any) -> list[str]:
    """Returns the keys of a returned dictionary, with the path below each; or else `output0` and so on."""
    spec = program.call_spec.out_spec
    outputs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    if not isinstance(outputs, Mapping):
        return [f"output{at}" for at in range(spec.num_leaves)]
    paths = (path for path, _ in pytree.tree_leaves_with_path(outputs))
    return [".".join(str(astuple(step)[0]) for step in path) for path in paths]


def ports(program: Any) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Returns the inputs and the outputs."""
    signature, names = program.graph_signature, size_names(program, program.axis_names)
    inputs = zip(signature.user_inputs, _values(program, signature.user_inputs), strict=True)
    outputs = zip(_output_names(program), _values(program, signature.user_outputs), strict=True)
    return tuple(port_of(*one, names) for one in inputs), tuple(port_of(*one, names) for one in outputs)


def described(program: Any) -> Description:
    inputs, outputs = ports(program)  # first, since tracing it again may join two sizes, and drop a name
    effects = effects_of(_functional(program)) if may_have_effects(program) else None
    return Description(
        inputs,
        outputs,
        _layers(program),
        changed_inputs=tuple(sorted(effects.inputs)) if effects else (),
        has_state=bool(effects and effects.buffers),
    )


def _with_shapes(program: Any, shapes: Sequence[Sizes]) -> Any:
    """Exports it again if some of its open sizes are to be fixed."""
    values = _values(program, program.graph_signature.user_inputs)
    pairs = [list(zip(value.shape, shape, strict=True)) for value, shape in zip(values, shapes, strict=True)]
    if all(isinstance(own, int) or isinstance(wanted, str) for axes in pairs for own, wanted in axes):
        return program
    examples, dynamic = [], torch.export.ShapesCollection()
    for value, axes in zip(values, pairs, strict=True):
        sizes = [wanted if isinstance(wanted, int) else int(own.node.hint) for own, wanted in axes]
        examples.append(torch.zeros(sizes, dtype=value.dtype))
        dynamic[examples[-1]] = {
            at: torch.export.Dim.AUTO for at, (_, size) in enumerate(axes) if isinstance(size, str)
        }
    arguments, keywords = pytree.tree_unflatten(examples, program.call_spec.in_spec)
    return torch.export.export(program.module(), arguments, keywords, dynamic_shapes=dynamic)


class _NodeImporter(GraphNodeImporter):  # type: ignore[misc]
    def _import_torch_op_overload(self, loc: Any, node: Any, concrete_target: Any = None) -> None:
        """IREE's importer drops an assert on a tensor's one element."""
        if node.target not in (torch.ops.aten._assert_async.msg, torch.ops.aten._assert_async.default):
            super()._import_torch_op_overload(loc, node, concrete_target)
            return
        with loc:
            condition, message = [*node.args, "an assert of the model fails"][:2]
            operands = [self._import_argument(loc, condition)]
            holds = ir.Operation.create("torch.aten.Bool.Tensor", [ir.Type.parse("!torch.bool")], operands).result
            ir.Operation.create("torch.runtime.assert", [], [holds], {"message": ir.StringAttr.get(message)})

    def _import_hop(self, loc: Any, node: Any, hop: Any) -> None:
        """An op of control flow that the importer lacks is left for the lowering, which names it with any others."""
        if hasattr(self, f"_import_hop_{hop.name()}"):
            super()._import_hop(loc, node, hop)
            return
        types = list(map(self._cc.value_info_to_type, pytree.tree_leaves(node.meta["val"])))
        operands = [self._import_argument(loc, one) for one in node.all_input_nodes if "val" in one.meta]
        attributes = {"name": ir.StringAttr.get(f"torch.{hop.name()}", loc.context)}
        self._multi_result_nodes.add(node)
        for at, value in enumerate(ir.Operation.create("torch.operator", types, operands, attributes, loc=loc).results):
            self.bind_node_value(node, value, at)


def write_module(program: Any, shapes: Sequence[Sizes], output: Path) -> None:
    name_outermost_ops(program)
    names = program.graph_signature.user_inputs
    is_open = any(isinstance(size, str) for shape in shapes for size in shape)
    conditions = size_conditions(program, names, _values(program, names)) if is_open else []
    functional = _functional(_with_shapes(program, shapes))
    effects = effects_of(functional)
    first_values = freeze(functional, effects)
    fold_lacking(functional.graph)

    importer = FxImporter(context=(context := ir.Context()), graph_node_importer_cls=_NodeImporter)
    # The importer has no hook for locations, which are lines of Python unless they are given here.
    type(importer._cc).get_node_location = lambda _, node: op_location(layer_of(node), node.name, context)
    function = importer.import_graph_module(functional.graph_module, func_name=FUNCTION)
    with ir.Location.unknown(context):
        block = function.regions[0].blocks[0]
        with ir.InsertionPoint.at_block_begin(block):
            if conditions:
                assert_conditions(conditions, list(map(as_builtin, list(block.arguments)[len(first_values) :])))
        if effects.buffers or effects.inputs:
            carry_out(function, effects, first_values)
    with output.open("wb") as stream:
        importer.module_op.write_bytecode(stream)


if __name__ == "__main__":
    serve(load, described, write_module)
