"""Makes an ONNX graph ready for IREE: its sizes set, functions inlined, shapes folded and hard ops written out."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.passes import common as passes

from tilegauge.frontends.importer import NO_PINS, Pins, Sizes
from tilegauge.frontends.onnx.attention import ATTENTION
from tilegauge.frontends.onnx.blocked import DEQUANTIZED_PRODUCTS, N_BITS
from tilegauge.frontends.onnx.bodies import BODIES
from tilegauge.frontends.onnx.control_flow import BRANCHES, CONTROL_FLOW
from tilegauge.frontends.onnx.detection import DETECTION
from tilegauge.frontends.onnx.editor import Editor, declined, remove_unused
from tilegauge.frontends.onnx.elementwise import ELEMENTWISE
from tilegauge.frontends.onnx.expansion import Expansion
from tilegauge.frontends.onnx.faults import require_no_faults
from tilegauge.frontends.onnx.fused_ops import FUSED_OPS
from tilegauge.frontends.onnx.halves import wide_sums_of
from tilegauge.frontends.onnx.indexing import INDEXING, SPLITS
from tilegauge.frontends.onnx.lowerings import LOWERINGS
from tilegauge.frontends.onnx.nodes import MICROSOFT, op_of
from tilegauge.frontends.onnx.open_ops import FIXED_SLICES, OPEN_OPS
from tilegauge.frontends.onnx.patches import PATCHES
from tilegauge.frontends.onnx.pins import guard_pins, pin
from tilegauge.frontends.onnx.qoperators import QOPERATORS
from tilegauge.frontends.onnx.quantization import quantization_of
from tilegauge.frontends.onnx.recurrences import RECURRENCES
from tilegauge.frontends.onnx.reductions import REDUCING
from tilegauge.frontends.onnx.repairs import ARITHMETIC, UNSIGNED_CASTS
from tilegauge.frontends.onnx.resizing import RESIZES
from tilegauge.frontends.onnx.rotary import ROTARY
from tilegauge.frontends.onnx.sampling import GRID_SAMPLES
from tilegauge.frontends.onnx.selections import SELECTIONS
from tilegauge.frontends.onnx.serialization import LARGE_ELEMENTS, load_model, through_protobuf
from tilegauge.frontends.onnx.spectra import SPECTRA
from tilegauge.frontends.onnx.windows import WINDOWS

OPSET = 17  # IREE imports older models quietly, and then fails to compile some of their ops
# Ops that are written in terms of others as soon as their inputs' shapes are known.
COMPOSITES = BODIES | ELEMENTWISE | PATCHES | REDUCING | SELECTIONS  # a later table takes a body's place
COMPOSITES |= QOPERATORS | FUSED_OPS | ATTENTION | ROTARY | RECURRENCES | N_BITS | SPLITS
COMPOSITES |= DETECTION | GRID_SAMPLES | RESIZES | SPECTRA | CONTROL_FLOW | FIXED_SLICES | LOWERINGS
# Ops that IREE gets wrong in some forms. The composites may use them.
REPAIRS = ARITHMETIC | WINDOWS | INDEXING
_NEED_FOLDING = {"Shape", "Size", "If", "Range", "ConstantOfShape"}
_NEED_FOLDING |= {op for op, body in BODIES.items() if COMPOSITES[op] is body}
_TYPED_BY_ONNX = {"SequenceMap"}  # our own inference does not type its body
_UNBATCHED_SCAN = 9  # the opset
_MOST_ROUNDS = 64
_OWN_NAME = "tilegauge.name"  # among a node's metadata


def prepared(path: Path, shapes: Sequence[Sizes], pins: Pins = NO_PINS) -> ir.Model:
    """Returns the model with these shapes for its inputs. Raises `UnsupportedOps` for the nodes that we decline."""
    model = load_model(path)
    pin(model, pins)
    declared = _declared_shapes(model)
    model = simplified(model, shapes, COMPOSITES)
    if any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes()):
        _expand(model, DEQUANTIZED_PRODUCTS)
    _expand(model, wide_sums_of(model))
    _expand(model, REPAIRS)
    _expand(model, quantization_of(model))
    _expand(model, OPEN_OPS | UNSIGNED_CASTS)
    require_no_faults(model, {op for op, expansion in COMPOSITES.items() if not expansion.is_optional})
    guard_pins(model, pins)
    for value, shape in zip(model.graph.outputs, declared, strict=True):
        if value.shape is None:
            value.shape = shape
        elif shape is not None and len(shape) == len(value.shape):
            pairs = zip(value.shape, shape, strict=True)
            value.shape = ir.Shape([own if isinstance(own, int) else stated for own, stated in pairs])
    return model


def simplified(model: ir.Model, shapes: Sequence[Sizes], composites: Mapping[str, Expansion]) -> ir.Model:
    """Returns the model in one graph of a recent opset, with its shapes worked out and these ops written out."""
    passes.RemoveInitializersFromInputsPass()(model)
    model = _inlined(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _fix_sizes(model, shapes)
    model = _upgraded(model)
    ops = {node.op_type for node in model.graph.all_nodes()}
    if ops & _TYPED_BY_ONNX:
        passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    Editor(model).require_named_sizes(dict(zip(model.graph.inputs, shapes, strict=True)))
    needs_folding = bool(ops & _NEED_FOLDING)
    # An op that is written out or folded may give the shape that the next one needs.
    for _ in range(_MOST_ROUNDS):
        is_expanded = Editor(model).expand(composites)
        if not (needs_folding and _fold(model)) and not is_expanded:
            break
    remove_unused(model)
    _expand(model, BRANCHES)
    return model


def _expand(model: ir.Model, expansions: Mapping[str, Expansion]) -> None:
    if any(op_of(node) in expansions for node in model.graph.all_nodes()):
        Editor(model).expand(expansions)
        remove_unused(model)


def _declared_shapes(model: ir.Model) -> list[ir.Shape | None]:
    """Returns the outputs' shapes as the model states them. No size is fixed unless all its inputs' are."""
    were_fixed = _has_fixed_inputs(model)
    return [
        None
        if value.shape is None
        else ir.Shape([dim if were_fixed and _is_fixed(dim) else None for dim in value.shape])
        for value in model.graph.outputs
    ]


def _is_fixed(dim: int | ir.SymbolicDim) -> bool:
    return isinstance(dim, int) and dim > 0


def _has_fixed_inputs(model: ir.Model) -> bool:
    inputs = (value for value in model.graph.inputs if not value.is_initializer())
    return all(_is_fixed(dim) for value in inputs for dim in value.shape or ())


def _fix_sizes(model: ir.Model, shapes: Sequence[Sizes]) -> None:
    """Sizes that the exporter worked out may be those of its own example, and would stand in the way of the true ones.

    They stay only where nothing else tells them: for the outputs of ops that are not ONNX's own.
    """
    were_fixed = _has_fixed_inputs(model)
    named: dict[str | None, int] = {}
    for value, shape in zip(model.graph.inputs, shapes, strict=True):
        for dim, size in zip(value.shape or (), shape, strict=False):
            if isinstance(dim, ir.SymbolicDim) and dim.value and isinstance(size, int):
                named[dim.value] = size
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])

    def kept(dim: int | ir.SymbolicDim) -> int | None:
        if isinstance(dim, ir.SymbolicDim):
            return named.get(dim.value)
        return dim if were_fixed and dim > 0 else None

    _forget_shapes(model)
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(list(map(kept, value.shape)))
    for value in model.graph.initializers.values():
        if (tensor := value.const_value) is not None:
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def _forget_shapes(model: ir.Model) -> None:
    for value in (value for node in model.graph.all_nodes() if not node.domain for value in node.outputs):
        value.shape = None


def _inlined(model: ir.Model) -> ir.Model:
    """The nodes of a function get the name of the node that called it."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    versions = (item for function in model.functions.values() for item in function.opset_imports.items())
    if any(model.opset_imports.get(domain, version) != version for domain, version in versions):
        return through_protobuf(model, partial(onnx.inliner.inline_local_functions, convert_version=True))
    if model.functions:
        with _names_kept(model):
            passes.InlinePass()(model)
        model.functions.clear()
    return model


def _move_ops(model: ir.Model, ops: Collection[str], old_domain: str, new_domain: str) -> None:
    for node in model.graph.all_nodes():
        if node.op_type in ops and node.domain == old_domain:
            node.domain = new_domain
            model.opset_imports.setdefault(MICROSOFT, 1)


def _upgraded(model: ir.Model) -> ir.Model:
    for node in model.graph.all_nodes():
        if node.op_type == "SimplifiedLayerNormalization":  # ONNX Runtime has it in ONNX's domain, though ONNX has not
            node.domain = MICROSOFT
            model.opset_imports.setdefault(MICROSOFT, 1)
        if node.op_type == "Scan" and model.opset_imports.get("", OPSET) < _UNBATCHED_SCAN:
            raise declined(node, "is of opset 8, whose batch ONNX's converter would drop")
    if model.opset_imports.setdefault("", OPSET) >= OPSET:
        return model
    # ONNX Runtime takes LayerNormalization in any opset. The converter fails on it and on unknown ops, unless foreign.
    own = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    aside = {op for op in own if op == "LayerNormalization" or not onnx.defs.has(op)}
    _move_ops(model, aside, "", MICROSOFT)
    model = through_protobuf(model, partial(onnx.version_converter.convert_version, target_version=OPSET))
    _move_ops(model, aside, MICROSOFT, "")
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _forget_shapes(model)
    return model


@contextmanager
def _names_kept(model: ir.Model) -> Iterator[None]:
    """Passes make the names of nodes unique, where we want all that stand for one node to have its name."""
    for node in model.graph.all_nodes():
        node.metadata_props[_OWN_NAME] = node.name or ""
    yield
    for node in model.graph.all_nodes():
        node.name = node.metadata_props.pop(_OWN_NAME, node.name)


def _fold(model: ir.Model) -> bool:
    """Works out the small constants, and takes the branch of an `If` that those decide. Says whether it did any.

    onnxscript is told no names of sizes, since it takes any sum of those to be positive, and it infers no shapes.
    """
    from onnxscript import optimizer  # it is slow to load

    def should_fold(node: ir.Node) -> bool | None:
        inputs = [value.const_value for value in node.inputs if value and value.const_value is not None]
        if any(tensor.size > LARGE_ELEMENTS for tensor in inputs):
            return False  # IREE folds the larger constants itself
        return math.prod(inputs[0].numpy().tolist()) <= LARGE_ELEMENTS if node.op_type == "ConstantOfShape" else None

    remove_unused(model)
    before = set(model.graph.all_nodes())
    limits = {"input_size_limit": LARGE_ELEMENTS, "output_size_limit": LARGE_ELEMENTS}
    with _names_kept(model):
        optimizer.fold_constants(model, onnx_shape_inference=False, should_fold=should_fold, **limits)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return any(node.graph is None and node.op_type != "Identity" for node in before)
