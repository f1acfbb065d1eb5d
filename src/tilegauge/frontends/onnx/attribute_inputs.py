"""Finds the inputs of a model that serve an op as attributes do, such as the axes of a sum.

No compiled module can follow those. If all cases give one the same value, the import pins it to that, under a guard.
"""

import math
from collections.abc import Container, Iterator

import onnx

from tilegauge.frontends.onnx.reading import all_graphs, inputs_of_model

REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("Sum", "Mean", "Prod", "Min", "Max", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
)
# The positions of the inputs that an op needs as constants.
CONSTANT_INPUTS = {
    **dict.fromkeys((*REDUCTIONS, "Squeeze", "Unsqueeze", "CumSum", "CumProd", "LogCumSumExp"), (1,)),
    **dict.fromkeys(("Col2Im", "Dropout", "DFT"), (2,)),
    **dict.fromkeys(("Slice", "Pad"), (3,)),
}
# Those that decide its output's shape. They can have only one value where the model states that shape.
_SHAPING_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "TopK", "OneHot", "Upsample"), (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    "Resize": (1, 2, 3),
    "MaxUnpool": (2,),
    "STFT": (1, 3),
    "MelWeightMatrix": (0, 1),
}
_INPUTS_READ = {"Shape": 0, "Size": 0, "CastLike": 1}  # for their elements, where that is not all of them
_MOST_ELEMENTS = 32


def attribute_inputs(model: onnx.ModelProto) -> tuple[int, ...]:
    """Returns their positions. Other nodes may lie between such an input and the op that it serves."""
    inputs, nodes = inputs_of_model(model), [node for graph in all_graphs(model.graph) for node in graph.node]
    positions = {value.name: at for at, value in enumerate(inputs)}
    small = {value.name for value in inputs if _is_fixed(value) and _elements(value) <= _MOST_ELEMENTS}
    if not small:
        return ()
    stated = {value.name for value in model.graph.output if _is_fixed(value) and all(map(_is_fixed, inputs))}
    sources = {name: frozenset([name]) for name in positions}  # the inputs whose elements each value follows from
    found: set[str] = set()
    for node in nodes:
        for name in _attributes_of(node, sources, is_stated=not stated.isdisjoint(node.output)):
            if small.issuperset(own := sources.get(name, frozenset())):
                found |= own
        read = node.input[: _INPUTS_READ.get(node.op_type)]
        if own := frozenset(source for name in read for source in sources.get(name, ())):
            sources |= dict.fromkeys(filter(None, node.output), own)
    return tuple(sorted(positions[name] for name in found))


def _attributes_of(node: onnx.NodeProto, varying: Container[str], is_stated: bool) -> Iterator[str]:
    positions = [*CONSTANT_INPUTS.get(node.op_type, ()), *(_SHAPING_INPUTS.get(node.op_type, ()) if is_stated else ())]
    repeats = node.op_type == "Pad" and any(one.name == "mode" and one.s != b"constant" for one in node.attribute)
    may_train = node.op_type == "Dropout" and any(node.input[2:])
    if repeats or may_train:
        positions.append(1)  # the pads, or the ratio
    elif node.op_type == "Slice" and any(name in varying for name in node.input[4:]):
        positions += [4, 1, 2]  # the steps, and the bounds, which a negative step needs too
    return (node.input[at] for at in positions if at < len(node.input) and not node.domain)


def _is_fixed(value: onnx.ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)


def _elements(value: onnx.ValueInfoProto) -> int:
    return math.prod(dim.dim_value for dim in value.type.tensor_type.shape.dim)
