"""The steps of an exported program, some of them as a program of their own, and PyTorch's time for each layer."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilegauge.core.cases import Array
from tilegauge.frontends.importer import Sizes
from tilegauge.frontends.pieces import Dataflow, Excerpt, Step, serve
from tilegauge.frontends.scripts.pytorch import layer_of, name_outermost_ops
from tilegauge.frontends.scripts.pytorch_effects import Effects, freeze
from tilegauge.ir.types import IO_TYPES
from tilegauge.runtime.worker.pt2 import load_program

_ARRAY_TYPES = {getattr(torch, dtype.numpy_name, None) for dtype in IO_TYPES.values()} - {torch.bfloat16}


class Program:
    def __init__(self, path: Path, _: Sequence[Sizes]) -> None:
        self.exported = load_program(path)
        name_outermost_ops(self.exported)

    @cached_property
    def functional(self) -> Any:
        """The program with PyTorch's own ops, none of them in place, and with its buffers as they start."""
        functional = self.exported.run_decompositions({})
        freeze(functional, Effects({}, {}))
        return functional

    @cached_property
    def ops(self) -> list[Any]:
        return [node for node in self.functional.graph.nodes if node.op == "call_function"]


def dataflow(program: Program) -> Dataflow:
    steps = []
    for node in program.ops:
        value, inputs = node.meta.get("val"), tuple(operand.name for operand in node.all_input_nodes)
        is_array = isinstance(value, torch.Tensor) and value.dtype in _ARRAY_TYPES
        reads_elements = not node.target.__name__.startswith(("sym_size", "sym_numel"))
        steps.append(Step((layer_of(node),), inputs, (node.name,), is_array, reads_elements))
    signature = program.functional.graph_signature
    return Dataflow(tuple(signature.user_inputs), tuple(signature.user_outputs), tuple(steps))


def write(program: Program, excerpt: Excerpt, output: Path) -> None:
    graph, computed = torch.fx.Graph(), dict[str, Any]()
    given = {port.name: graph.placeholder(f"input{at}") for at, port in enumerate(excerpt.inputs)}

    def operand(node: Any) -> Any:
        if node.op == "get_attr":
            return graph.get_attr(node.target)
        return given[node.name] if node.name in given else computed[node.name]

    for node in (program.ops[at] for at in excerpt.steps):
        computed[node.name] = graph.node_copy(node, operand)
        computed[node.name].meta = {"nn_module_stack": node.meta["nn_module_stack"]}
    graph.output(tuple(computed[port.name] for port in excerpt.outputs))

    traced = {node.name: node.meta.get("val") for node in program.functional.graph.nodes}
    examples, open_axes = [], []
    for port in excerpt.inputs:
        value = traced[port.name]
        sizes = [size if isinstance(size, int) else value.shape[at].node.hint for at, size in enumerate(port.sizes)]
        examples.append(torch.zeros(sizes, dtype=value.dtype))
        open_axes.append({at: torch.export.Dim.AUTO for at, size in enumerate(port.sizes) if isinstance(size, str)})
    module = torch.fx.GraphModule(program.functional.graph_module, graph)
    torch.export.save(torch.export.export(module, tuple(examples), dynamic_shapes=tuple(open_axes)), output)


class _Timer(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.samples_ns: dict[Any, list[int]] = defaultdict(list)

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        arguments, keywords = self.fetch_args_kwargs_from_env(node)
        start = time.perf_counter_ns()
        result = node.target(*arguments, **keywords)
        self.samples_ns[node].append(time.perf_counter_ns() - start)
        return result


def node_times(program: Program, inputs: list[Array], threads: int, repeats: int) -> Mapping[str, float]:
    """Each call starts from the first state, since a cache may fill up."""
    torch.set_num_threads(threads)
    timer = _Timer(module := program.exported.module())
    first_states = [(state, state.clone()) for state in module.buffers()]
    with torch.inference_mode():
        for _ in range(1 + repeats):
            timer.run(*pytree.tree_map(torch.tensor, inputs), enable_io_processing=False)
            for state, first in first_states:
                if not torch.equal(state, first):
                    state.copy_(first)
    times_ns = Counter[str]()
    for node, samples in timer.samples_ns.items():
        times_ns[layer_of(node)] += round(median(samples[1:]))
    return times_ns


if __name__ == "__main__":
    serve(Program, dataflow, write, node_times)
