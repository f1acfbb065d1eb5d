"""The steps of a JAX export, some of them as an export of their own, and XLA's time for each layer."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import jax
from iree.compiler import ir
from jax.extend.mlir import serialize_portable_artifact
from jaxlib.mlir.dialects import stablehlo

from tilegauge.core.cases import Array
from tilegauge.frontends.importer import FUNCTION, Port, Sizes
from tilegauge.frontends.mlir_pieces import Function, inlined
from tilegauge.frontends.pieces import Dataflow, Excerpt, serve
from tilegauge.frontends.scripts.jax import layers_of, named_module, with_static_shapes
from tilegauge.ir.ops import Op, Value, parse
from tilegauge.runtime.worker.frameworks import load_export

_INSTRUCTION = re.compile(r'^\s*(?:ROOT )?%(\S+) = .*op_name="[^"]*\blayer(\d+)/', re.MULTILINE)


class Export:
    def __init__(self, path: Path, shapes: Sequence[Sizes]) -> None:
        exported = load_export(path)
        self.layers = list(layers_of(exported))
        self._text = named_module(exported, shapes).operation.get_asm(enable_debug_info=True)

    def parsed(self) -> tuple[Op, Function]:
        module = inlined(parse(self._text))
        return module, Function(module, FUNCTION, set(self.layers))


def dataflow(export: Export) -> Dataflow:
    return export.parsed()[1].dataflow()


def _exported(export: Export, excerpt: Excerpt, scopes: Mapping[str, str]) -> Any:
    """Returns the excerpt as an export, with each layer's ops in the named scope that `scopes` has for it."""
    module, function = export.parsed()
    function.replace_by(excerpt)
    _fix_sizes(module.symbols("func.func")[FUNCTION], excerpt.inputs)
    for op in module.walk():
        for layer in function.node_of(op):
            name = f"{scopes[layer]}/{op.name.partition('.')[2]}"
            op.raw.location = ir.Location.name(name, context=op.raw.context)
    text = module.raw.get_asm(enable_debug_info=True)
    open_sizes = [size for port in excerpt.inputs for size in port.sizes if isinstance(size, str)]
    if not open_sizes:
        text = with_static_shapes(text)
    main, scope = parse(text).symbols("func.func")[FUNCTION], jax.export.SymbolicScope()

    def declared(value: Value, sizes: Sequence[int | str] = ()) -> Any:
        """JAX wants a name for each open size of an output, and any will do."""
        sizes = sizes or [open_sizes[0] if size is None else size for size in value.type.shape]
        assert value.type.dtype
        shape = jax.export.symbolic_shape(",".join(map(str, sizes)), scope=scope)
        return jax.ShapeDtypeStruct(shape, value.type.dtype.numpy)

    # A function of the same types gives the export its other fields.
    results = list(map(declared, main.body[-1].operands))
    outline = jax.jit(lambda *_: [jax.numpy.zeros(one.shape, one.dtype) for one in results], keep_unused=True)
    inputs = map(declared, main.arguments, (port.sizes for port in excerpt.inputs))
    exported = jax.export.export(outline, platforms=["cpu"])(*inputs)
    serialized = serialize_portable_artifact(text, stablehlo.get_current_version())
    return replace(exported, mlir_module_serialized=serialized, uses_global_constants=bool(open_sizes))


def _fix_sizes(main: Op, inputs: Sequence[Port]) -> None:
    """JAX calls a function only with its very types."""
    with main.raw.context, ir.Location.unknown():
        for argument, port in zip(main.arguments, inputs, strict=True):
            sizes = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in port.sizes]
            argument.raw.set_type(ir.RankedTensorType.get(sizes, argument.raw.type.element_type))
        results = [value.raw.type for value in main.body[-1].operands]
        type = ir.FunctionType.get([argument.raw.type for argument in main.arguments], results)
        main.raw.attributes["function_type"] = ir.TypeAttr.get(type)


def write(export: Export, excerpt: Excerpt, output: Path) -> None:
    output.write_bytes(_exported(export, excerpt, {layer: layer for layer in export.layers}).serialize())


def node_times(export: Export, inputs: list[Array], threads: int, repeats: int) -> Mapping[str, float]:
    """XLA's profiler times each instruction of the compiled function, which keeps the scope of the op at its root."""
    os.environ["PJRT_NPROC"] = str(threads)
    flow, layers = dataflow(export), export.layers
    ports = {name: Port(name, x.dtype.name, x.shape) for name, x in zip(flow.inputs, inputs, strict=True)}
    whole = Excerpt.of(flow.pieces(()), ports, flow.inputs)
    exported = _exported(export, whole, {layer: f"layer{at}" for at, layer in enumerate(layers)})
    compiled = jax.jit(exported.call).lower(*inputs).compile()
    jax.block_until_ready(compiled(*inputs))
    samples_ns = defaultdict(list)
    with TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch):
            for _ in range(repeats):
                jax.block_until_ready(compiled(*inputs))
        trace = jax.profiler.ProfileData.from_file(str(next(Path(scratch).rglob("*.xplane.pb"))))
        for event in (event for plane in trace.planes for line in plane.lines for event in line.events):
            samples_ns[event.name].append(event.duration_ns)
    times_ns = Counter[str]()
    for instruction, number in _INSTRUCTION.findall(compiled.as_text()):
        if samples := samples_ns[instruction]:
            times_ns[layers[int(number)]] += round(median(samples) * len(samples) / repeats)
    return times_ns


if __name__ == "__main__":
    serve(Export, dataflow, write, node_times)
