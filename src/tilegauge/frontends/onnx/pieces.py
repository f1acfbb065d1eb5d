"""Cuts an ONNX model into pieces that follow one another, so that each can be checked on its own inputs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.dataflow import Dataflow, inner_nodes, values_read
from tilegauge.frontends.onnx.reading import inputs_of_model, read_model
from tilegauge.frontends.onnx.weights import load_weights, weight_files

_NO_TENSORS = ("SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceMap", "SplitToSequence", "Optional")


@dataclass(frozen=True)
class Piece:
    output: str
    inputs: list[str]
    nodes: list[onnx.NodeProto]  # in order, with those that compute its constants
    names: list[str]  # of the nodes among those that are not folded


class Pieces:
    def __init__(self, path: Path, roots: Collection[str]) -> None:
        """A piece starts at each node that `roots` names, or that holds such a node."""
        self._path, self._model = path, read_model(path)
        self._flow = flow = Dataflow(self._model)
        self.inputs = [value.name for value in inputs_of_model(self._model)]
        starts = (node for node in flow.nodes if any(own.name in roots for own in (node, *inner_nodes(node))))
        outputs = [value.name for value in self._model.graph.output]
        cuts = {*outputs, *(name for node in starts for name in values_read(node) if name in flow.varying)}
        self._ends = [
            name for node in flow.nodes if node.op_type not in _NO_TENSORS for name in node.output if name in cuts
        ]
        self.outputs = list(dict.fromkeys([*outputs, *self._ends]))  # of the model that `write_exposed` writes

    def write_exposed(self, path: Path) -> None:
        """Writes the whole model, with the result of each piece as one more output."""
        model = self._loaded(read_model(self._path))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs[len(model.graph.output) :])
        onnx.save(model, path, save_as_external_data=True, location="weights")

    def __iter__(self) -> Iterator[Piece]:
        known = {*self.inputs, *self._ends}
        for end in self._ends:
            nodes = self._flow.behind([end], known)
            made = {name for node in nodes for name in node.output}
            read = dict.fromkeys(name for node in nodes for name in values_read(node))
            names = [node.name for node in nodes if not self._flow.is_folded(node)] or [nodes[-1].name]
            yield Piece(end, [name for name in read if name in known and name not in made], nodes, names)

    def model_of(self, piece: Piece, values: Mapping[str, Array], is_fixed: bool = True) -> bytes:
        """Returns the piece as a model, with the types of `values`. With `is_fixed` it has their shapes too."""

        def port(name: str) -> onnx.ValueInfoProto:
            shape = values[name].shape if is_fixed else [None] * values[name].ndim
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values[name].dtype), shape)

        whole, read = self._model, {name for node in piece.nodes for name in values_read(node)}
        constants = [tensor for tensor in whole.graph.initializer if tensor.name in read]
        output = port(piece.output) if is_fixed else onnx.ValueInfoProto(name=piece.output)
        graph = helper.make_graph(piece.nodes, "piece", list(map(port, piece.inputs)), [output], constants)
        versions = {"opset_imports": whole.opset_import, "ir_version": max(whole.ir_version, 4)}
        return bytes(self._loaded(helper.make_model(graph, functions=whole.functions, **versions)).SerializeToString())

    def _loaded(self, model: onnx.ModelProto) -> onnx.ModelProto:
        load_weights(model, weight_files(model, self._path))
        return model
