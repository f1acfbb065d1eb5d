"""A function that `jax.export` serialized. Its StableHLO is what IREE compiles."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from iree.compiler import ir
from iree.compiler.passmanager import PassManager
from jax.extend.mlir import refine_polymorphic_shapes
from jax.interpreters import mlir as jax_mlir

from tilegauge.frontends.importer import Node, Port, Sizes
from tilegauge.frontends.scripted import Description, op_location, serve
from tilegauge.frontends.scripts.jax_shapes import with_sizes_on_host
from tilegauge.frontends.scripts.jax_sizes import functions_of, size_conditions
from tilegauge.frontends.scripts.size_conditions import assert_conditions
from tilegauge.ir.types import io_name
from tilegauge.runtime.worker.frameworks import load_export

_TRANSFORMATION = re.compile(r"\w+\(.*\)|call_exported")  # such as `jit(f)`, among the scopes of an op
_CONTRACTIONS = ("dot_general", "conv_general_dilated")


def _ops(op: Any) -> Iterator[Any]:
    for inner in (inner for region in op.regions for block in region for inner in block):
        yield inner
        yield from _ops(inner)


def _scoped(location: Any) -> Any:
    """Returns the innermost part of a location that has scopes. An op of an inlined function has those of its call."""
    if isinstance(location, ir.CallSiteLoc):
        return _scoped(location.callee) or _scoped(location.caller)
    has_scopes = isinstance(location, ir.NameLoc) and "/" in location.name_str
    return location if has_scopes and not location.name_str.endswith("/call_exported") else None


def _layer(location: Any) -> str | None:
    """Returns an op's named scopes, such as Flax's modules. Without any, it is known by its primitive and its line."""
    if not (location := _scoped(location)):
        return None
    *scopes, primitive = location.name_str.split("/")
    if named := [scope for scope in scopes if not _TRANSFORMATION.fullmatch(scope)]:
        return "/".join(named)
    line = re.search(r'([^"/]+)":(\d+):\d+', str(location))
    return f"{primitive.removeprefix('jit(').removesuffix(')')}@{line[1]}:{line[2]}" if line else primitive


def layers_of(exported: Any) -> dict[str, Node]:
    """A layer's op is its matmul or convolution, or else its first primitive."""
    layers: dict[str, Node] = {}
    module = _parsed(exported.mlir_module())
    for op in _ops(module.operation):
        if len(op.operands) and (layer := _layer(op.location)):
            primitive = _scoped(op.location).name_str.rpartition("/")[2]
            known = layers.setdefault(layer, Node(primitive))
            producers = (*known.producers, *filter(None, (_layer(value.location) for value in op.operands)))
            layers[layer] = Node(primitive if primitive in _CONTRACTIONS else known.op, producers)
    return layers


def _parsed(text: str | bytes) -> Any:
    """Drops what JAX says of sharding, in a dialect that IREE lacks."""
    (context := ir.Context()).allow_unregistered_dialects = True
    module = ir.Module.parse(text, context)
    for op in _ops(module.operation):
        for name in [name for name in op.attributes if name.startswith("sdy.")]:
            del op.attributes[name]
    return module


def _spelled(key_path: str) -> str:
    """Turns `params['dense'][0]` into `params.dense.0`."""
    return ".".join(re.findall(r"[^\[\]'.]+", key_path))


def _input_names(exported: Any, module: Any) -> list[str]:
    """Only the locations of the module's arguments hold the names, and those that are never read have none."""
    functions = functions_of(module)
    arguments = functions.get("_wrapped_jax_export_main", functions["main"]).regions[0].blocks[0].arguments
    kept = zip(reversed(exported.module_kept_var_idx), reversed(list(arguments)), strict=False)
    known = {at: _spelled(one.location.name_str) for at, one in kept if isinstance(one.location, ir.NameLoc)}
    return [known.get(at, f"input{at}") for at in range(len(exported.in_avals))]


def _output_names(exported: Any) -> list[str]:
    """A dictionary's keys name the outputs; a tuple's positions are numbered."""
    leaves = jax.tree.leaves_with_path(exported.out_tree.unflatten(exported.out_avals))
    names = (_spelled(jax.tree_util.keystr(path)) for path, _ in leaves)
    return [name if name and not name[0].isdigit() else f"output{at}" for at, name in enumerate(names)]


def described(exported: Any) -> Description:
    def port(name: str, declared: Any) -> Port:
        sizes = (size if isinstance(size, int) else str(size) * str(size).isidentifier() for size in declared.shape)
        return Port(name, io_name(declared.dtype.name), tuple(sizes))

    module = _parsed(exported.mlir_module())
    return Description(
        tuple(map(port, _input_names(exported, module), exported.in_avals)),
        tuple(map(port, _output_names(exported), exported.out_avals)),
        layers_of(exported),
    )


def _with_shapes(exported: Any, shapes: Sequence[Sizes]) -> str:
    """Exports it again, for these shapes, and with the arguments that it never reads."""
    scope, declared = jax.export.SymbolicScope(), []
    for shape, own in zip(shapes, exported.in_avals, strict=True):
        spelled = ",".join(
            str(symbol if isinstance(size, str) else size) for size, symbol in zip(shape, own.shape, strict=True)
        )
        declared.append(jax.ShapeDtypeStruct(jax.export.symbolic_shape(spelled, scope=scope), own.dtype))
    arguments, keywords = exported.in_tree.unflatten(declared)
    function = jax.jit(exported.call, keep_unused=True)
    again = jax.export.export(function, platforms=exported.platforms[:1])(*arguments, **keywords)
    if any(isinstance(size, str) for shape in shapes for size in shape):
        return str(again.mlir_module())
    return with_static_shapes(again.mlir_module())


def with_static_shapes(module: str) -> str:
    """Works out every size in a module whose inputs have fixed ones."""
    refined = refine_polymorphic_shapes(module.encode(), validate_static_shapes=True)
    with jax_mlir.make_ir_context():
        return str(jax_mlir.ir.Module.parse(refined).operation.get_asm(enable_debug_info=True))


def named_module(exported: Any, shapes: Sequence[Sizes]) -> Any:
    """Returns the function for these shapes, with the name of its layer as each op's location."""
    module = _parsed(_with_shapes(exported, shapes))
    for number, op in enumerate(_ops(module.operation)):
        if layer := _layer(op.location):
            op.operation.location = op_location(layer, str(number), module.context)
    return module


def write_module(exported: Any, shapes: Sequence[Sizes], output: Path) -> None:
    module = named_module(exported, shapes)
    if any(isinstance(size, str) for shape in shapes for size in shape):
        block = functions_of(module)["main"].regions[0].blocks[0]
        conditions = size_conditions(_parsed(exported.mlir_module()), exported.module_kept_var_idx)
        with ir.Location.unknown(module.context), ir.InsertionPoint.at_block_begin(block):
            assert_conditions(conditions, list(block.arguments))
        PassManager.parse("builtin.module(inline{default-pipeline=})", module.context).run(module.operation)
        with module.context:
            with_sizes_on_host(_ops(module.operation))
    with output.open("wb") as stream:
        module.operation.write_bytecode(stream)


if __name__ == "__main__":
    serve(load_export, described, write_module)
