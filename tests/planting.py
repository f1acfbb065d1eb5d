"""Plants a fault of 1% in one node of a model from any framework, as a faulty import or compiler would make it."""

from iree.compiler import ir

from tilegauge.frontends import guarded
from tilegauge.ir.ops import parse

_FLOAT_OPS = ("arith.addf", "arith.mulf", "arith.subf", "arith.divf", "math.tanh", "math.exp")
# A pass of the compiler's that is wrong: it takes a cosine for a sine.
WRONG_PASS = """pdl.pattern : benefit(1) {
  %x = pdl.operand
  %type = pdl.type
  %cos = pdl.operation "math.cos"(%x : !pdl.value) -> (%type : !pdl.type)
  pdl.rewrite %cos {
    %sin = pdl.operation "math.sin"(%x : !pdl.value) -> (%type : !pdl.type)
    pdl.replace %cos with %sin
  }
}
"""


def faulty_lowering(node):
    """Returns a stand-in for `guarded.write_guarded`, after which the node's last float result is 1% too large."""
    lower = guarded.write_guarded

    def lower_wrongly(imported, source, *arguments):
        warning = lower(imported, source, *arguments)
        module = parse(source)
        own = (op for op in module.walk() if op.name.startswith("linalg.") and node in [p.name for p in op.places])
        if working := [op for op in own if any(op.walk(*_FLOAT_OPS))]:
            _scale(working[-1].raw)
            with source.open("wb") as stream:
                module.raw.write_bytecode(stream)
        return warning

    return lower_wrongly


def _scale(op):
    (result,) = op.results
    readers = [(use.owner, use.operand_number) for use in result.uses]
    with op.context, op.location, ir.InsertionPoint.after(op):
        identity = ir.AffineMapAttr.get(ir.AffineMap.get_identity(result.type.rank))
        parallel = ir.Attribute.parse("#linalg.iterator_type<parallel>")
        attributes = {
            "indexing_maps": ir.ArrayAttr.get([identity, identity]),
            "iterator_types": ir.ArrayAttr.get([parallel] * result.type.rank),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 1]),
        }
        scaled = ir.Operation.create("linalg.generic", [result.type], [result, result], attributes, regions=1)
        element = result.type.element_type
        body = scaled.regions[0].blocks.append(element, element)
        with ir.InsertionPoint(body):
            factor = ir.Operation.create("arith.constant", [element], [], {"value": ir.FloatAttr.get(element, 1.01)})
            product = ir.Operation.create("arith.mulf", [element], [body.arguments[0], factor.result])
            ir.Operation.create("linalg.yield", [], [product.result])
    for reader, at in readers:
        reader.operands[at] = scaled.result
