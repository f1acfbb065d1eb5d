"""Finds a decoder's cache in an ONNX graph by what its nodes do with it, whatever its inputs and outputs are called."""

import onnx

from tilegauge.frontends.onnx.reading import inputs_of_model

# For each op, the position of an output that is the longer form of an input, and that input's. The values' is last.
_GROWING = {
    ("", "Attention"): ((1, 4), (2, 5)),
    ("com.microsoft", "Attention"): ((1, 4),),
    ("com.microsoft", "MultiHeadAttention"): ((1, 6), (2, 7)),
    ("com.microsoft", "GroupQueryAttention"): ((1, 3), (2, 4)),
}
_CACHE_RANK = 4  # batch, head, token and feature


def cache_pairs(model: onnx.ModelProto) -> tuple[tuple[int, int], ...]:
    """Returns the positions of each output that is an input with new tokens after it, and of that input.

    A Concat counts only in a model with a softmax, and if other nodes read it too, as attention does.
    """
    graph, ports = model.graph, inputs_of_model(model)
    inputs, outputs = ({value.name: at for at, value in enumerate(values)} for values in (ports, graph.output))
    read, has_softmax = (
        {name for node in graph.node for name in node.input},
        any(n.op_type == "Softmax" for n in graph.node),
    )
    pairs = []
    for node in graph.node:
        positions: tuple[tuple[int, int], ...] = _GROWING.get((node.domain, node.op_type), ())
        if node.op_type == "Concat" and has_softmax and len(node.input) == 2 and node.output[0] in read:
            is_cache = node.input[0] in inputs and len(_dims(ports[inputs[node.input[0]]])) == _CACHE_RANK
            positions = ((0, 0),) if is_cache and node.input[1] not in inputs else ()
        for output, input in positions:
            if output < len(node.output) and input < len(node.input):
                pairs.append((node.output[output], node.input[input]))
    return tuple((outputs[output], inputs[input]) for output, input in pairs if output in outputs and input in inputs)


def head_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """Returns the value of a name for a cache's last size. onnxruntime-genai leaves it open, though it is fixed."""
    declared = {value.name: _dims(value) for value in (*model.graph.input, *model.graph.value_info)}
    sizes = {}
    for node in model.graph.node:
        numbers, growing = {one.name: one.i for one in node.attribute}, _GROWING.get((node.domain, node.op_type))
        # The last size of `rows` holds that of the cache, once for each of `heads`.
        if node.op_type == "Concat" and len(node.input) == 2 and numbers.get("axis") in (2, -2):
            past, rows, heads = declared.get(node.input[0]), declared.get(node.input[1]), 1
        elif growing and (values := growing[-1][1]) < len(node.input):
            past, rows = declared.get(node.input[values]), declared.get(node.output[0])
            heads = numbers.get("num_heads", 0)
        else:
            continue
        if past and rows and heads and len(past) >= _CACHE_RANK and past[-1].dim_param and rows[-1].dim_value:
            sizes[past[-1].dim_param] = rows[-1].dim_value // heads
    return sizes


def _dims(value: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)
