"""What a call of an exported program does beside giving its outputs: it may update buffers, and change its inputs.

A functional graph takes each buffer as an input, and gives the new values ahead of its outputs. Here the buffers become
globals of the module, and the new values are stored there and in the caller's tensors, once all else has been computed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.dialects import arith, flow, tensor
from torch.export.graph_signature import InputKind, OutputKind

_UPDATES_UNDECLARED = ("batch_norm", "instance_norm")  # in the names of ops that write to their statistics


@dataclass(frozen=True)
class Effects:
    """Each has the position of the new value among the graph's results."""

    buffers: Mapping[str, int]  # by the buffer's name, in the order of the graph's inputs
    inputs: Mapping[int, int]  # by the position among the model's inputs


def may_have_effects(program: Any) -> bool:
    """Tests any program quickly. Only a functional one says what its effects are, and that is slow to make."""

    def may_write(op: Any) -> bool:
        if isinstance(op, torch._ops.OpOverload):
            return bool(op._schema.is_mutable) or any(name in op.name() for name in _UPDATES_UNDECLARED)
        return isinstance(op, torch._ops.HigherOrderOperator)

    has_more_outputs = len(program.graph_signature.output_specs) > len(program.graph_signature.user_outputs)
    return has_more_outputs or any(may_write(node.target) for node in program.graph.nodes)


def effects_of(functional: Any) -> Effects:
    signature, buffers, inputs = functional.graph_signature, {}, {}
    for at, spec in enumerate(signature.output_specs):
        if spec.kind == OutputKind.BUFFER_MUTATION:
            buffers[spec.target] = at
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            inputs[signature.user_inputs.index(spec.target)] = at
        elif spec.kind == OutputKind.PARAMETER_MUTATION:
            raise ValueError(f"it changes its parameter {spec.target}; make that a buffer")
        elif spec.kind != OutputKind.USER_OUTPUT:
            raise ValueError(f"it has an output of the kind {spec.kind.name}, which a module cannot give")
    in_order = [spec.target for spec in signature.input_specs if spec.target in buffers]
    return Effects({name: buffers[name] for name in in_order}, inputs)


def freeze(functional: Any, effects: Effects) -> list[Any]:
    """Makes constants of the tensors that no call changes. Returns the first values of the buffers that are left.

    The graph then takes those buffers, and after them the model's inputs.
    """
    graph, tensors = functional.graph, {**functional.constants, **functional.state_dict}
    nodes = graph.find_nodes(op="placeholder")
    for spec, node in zip(functional.graph_signature.input_specs, nodes, strict=True):
        if spec.kind == InputKind.USER_INPUT or spec.target in effects.buffers:
            continue
        if not isinstance(tensors.get(spec.target), torch.Tensor):
            raise ValueError(f"it holds {spec.target or node.name}, which is no tensor")
        node.op, node.target = "get_attr", f"frozen_{node.name}"
        setattr(graph.owning_module, node.target, tensors[spec.target].detach())
    return [tensors[name] for name in effects.buffers]


def _create(name: str, operands: Sequence[Any], *results: Any, **attributes: Any) -> Any:
    op = ir.Operation.create(name, list(results), list(operands), attributes)
    return op.result if len(results) == 1 else op


def _builtin_type(value: Any, keeps_sign: bool = False) -> Any:
    """Returns the type that a tensor of PyTorch has in MLIR's own dialects, whose integers have no sign."""
    sizes, _, element = str(value.type).partition("<[")[2].removesuffix(">").partition("],")
    element = element[1:] if element.startswith(("si", "ui")) and not keeps_sign else element
    return ir.Type.parse(f"tensor<{'x'.join([*filter(None, sizes.split(',')), element])}>")


def as_builtin(value: Any) -> Any:
    return _create("torch_c.to_builtin_tensor", [value], _builtin_type(value))


def _as_torch(value: Any, type: Any) -> Any:
    return _create("torch_c.from_builtin_tensor", [value], type)


def _copied(value: Any) -> Any:
    """Returns a tensor in memory of its own. IREE removes a plain copy, but not a choice that it cannot foresee.

    The copy is made after the barrier that hides the choice, and the guards so far are checked before that.
    """
    type = ir.Type.parse("tensor<i1>")
    true = _create("arith.constant", [], type, value=ir.Attribute.parse(f"dense<true> : {type}"))
    hidden = _as_torch(_create("util.optimization_barrier", [true], type), ir.Type.parse("!torch.vtensor<[],i1>"))
    zero = _create("torch.constant.int", [], ir.Type.parse("!torch.int"), value=ir.Attribute.parse("0 : i64"))
    return _create("torch.aten.where.ScalarOther", [hidden, value, zero], value.type)


def _read(mutable: Any, type: Any) -> Any:
    """Returns the value of an input that is changed. IREE leaves the sign on its integers, unlike on any others."""
    value = _create("torch.copy.to_vtensor", [mutable], type)
    signless, signed = _builtin_type(value), _builtin_type(value, keeps_sign=True)
    if signless == signed:
        return value
    own, index = _create("torch_c.to_builtin_tensor", [value], signed), ir.IndexType.get()
    sizes = [tensor.dim(own, arith.constant(index, axis)) for axis in range(signed.rank) if signed.is_dynamic_dim(axis)]
    return _as_torch(flow.tensor_bitcast(signless, own, sizes, sizes), type)


def _global(name: str, first: Any, type: Any) -> None:
    if first.dtype == torch.bool:
        elements = str(first.tolist()).lower()
    else:
        elements = f'"0x{first.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes().hex()}"'
    value = ir.Attribute.parse(f"dense<{elements if first.numel() else ''}> : {type}")
    names = {"sym_name": ir.StringAttr.get(name), "sym_visibility": ir.StringAttr.get("private")}
    _create("util.global", [], type=ir.TypeAttr.get(type), is_mutable=ir.UnitAttr.get(), initial_value=value, **names)


def carry_out(function: Any, effects: Effects, first_values: Sequence[Any]) -> None:
    """Changes the import of a frozen graph, so that it takes the model's inputs and gives the model's outputs."""
    block = function.regions[0].blocks[0]
    arguments, end = list(block.arguments), block.operations[len(block.operations) - 1]
    states, inputs = arguments[: len(first_values)], arguments[len(first_values) :]
    symbols = [f"state_{at}" for at in range(len(states))]
    with ir.InsertionPoint(function):
        for symbol, first, state in zip(symbols, first_values, states, strict=True):
            _global(symbol, first, _builtin_type(state))
    with ir.InsertionPoint.at_block_begin(block):
        for symbol, state in zip(symbols, states, strict=True):
            loaded = _create("util.global.load", [], _builtin_type(state), **_naming(symbol))
            state.replace_all_uses_with(_as_torch(loaded, state.type))
        for changed in (inputs[at] for at in effects.inputs):
            # IREE does not know that the new value goes where the old one lies. So all reads are of a finished copy.
            type, uses = changed.type, [(use.owner, use.operand_number) for use in changed.uses]
            changed.set_type(ir.Type.parse(str(type).replace("!torch.vtensor", "!torch.tensor")))
            copy = _copied(_read(changed, type))
            _create("util.optimization_barrier", [as_builtin(copy)], _builtin_type(copy))
            for op, at in uses:
                op.operands[at] = copy
    with ir.InsertionPoint(end):
        results = list(end.operands)
        for symbol, at in zip(symbols, effects.buffers.values(), strict=True):
            # Without a copy the state might be an input's memory, which the caller may reuse.
            _create("util.global.store", [as_builtin(_copied(results[at]))], **_naming(symbol))
        for position, at in effects.inputs.items():
            _create("torch.overwrite.tensor.contents", [_copied(results[at]), inputs[position]])
        outputs = results[len(effects.buffers) + len(effects.inputs) :]
        _create("func.return", outputs)
    end.erase()
    for _ in states:
        block.erase_argument(0)
    type = ir.FunctionType.get([one.type for one in block.arguments], [one.type for one in outputs])
    function.attributes["function_type"] = ir.TypeAttr.get(type)


def _naming(symbol: str) -> dict[str, Any]:
    return {"global": ir.FlatSymbolRefAttr.get(symbol)}
