"""A model's other spec, which runs before kernels are formed, and swaps ops for functions that do the same."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from tilegauge.ir.marks import REWRITE_MARK
from tilegauge.ir.matching import Match, bias_dimensions
from tilegauge.ir.transform import OP, VALUE, Script, clause, module_text
from tilegauge.ir.types import TensorType

REWRITE_FLAG = "--iree-preprocessing-transform-spec-filename"


@dataclass(frozen=True)
class Rewrite:
    name: str  # an identifier
    site: Match
    form: str
    source: str  # a function `@main` of the site's arguments


def rewrites_text(rewrites: Sequence[Rewrite]) -> str:
    if not rewrites:
        return ""
    script, module = Script(), "%module"
    functions = clause("util.func")
    # A site without padding, or that starts from any tensor, would also match those that are more particular.
    for rewrite in sorted(rewrites, key=lambda r: (not r.site.padding, r.site.fill is None, not r.site.bias)):
        site = rewrite.site
        with script.attempt(script.find(clause(site.op, site.attributes, site.types), module), rewrite.name) as op:
            _swap(script, op, rewrite)
        # The op that was swapped must be gone before a less particular site finds it.
        script.write(f"transform.apply_dce to {script.find(functions, module)} : {OP}")
    images = dict.fromkeys(rewrite.site.types[2] for rewrite in rewrites if rewrite.site.image_layout == "nchw")
    for image in images:
        _move_channels(script, module, image)
    for name in ("inline", "canonicalize", *["iree-preprocessing-convert-conv-to-channels-last"] * bool(images)):
        module = script.run_pass(name, module)
    return module_text([*map(_function, rewrites), script.text("__transform_main", "%module")])


def _function(rewrite: Rewrite) -> str:
    source = rewrite.source.replace("func.func @main(", f"util.func private @{rewrite.name}(")
    source = source.replace("\n  return ", "\n  util.return ")
    # The location lasts into the kernel, and is the proof that the rewrite took effect.
    source = re.sub(
        r"^( *linalg\.yield .*\n *\} -> .*|.* = tensor\.extract .*)$",
        rf'\1 loc("{REWRITE_MARK}{rewrite.name}")',
        source,
        flags=re.M,
    )
    return textwrap.indent(f"// {rewrite.site}, as {rewrite.form}\n{source}", "  ")


def _array(numbers: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, numbers))}>"


def _swap(script: Script, op: str, rewrite: Rewrite) -> None:
    site = rewrite.site
    first, start = (op, 0), [(op, 2)]
    if padding := site.padding:
        widths = [("static_low", _array(padding.low)), ("static_high", _array(padding.high))]
        pad = script.producer(op, 0, clause("tensor.pad", widths))
        script.producer(
            script.one(clause("tensor.yield"), pad), 0, clause("arith.constant", [("value", padding.value)])
        )
        first = pad, 0
    if site.fill:
        fill = script.producer(op, 2, clause("linalg.fill"))
        script.producer(fill, 0, clause("arith.constant", [("value", site.fill)]))
        start = []
    elif site.bias:
        start = [
            (script.producer(op, 2, clause("linalg.broadcast", [("dimensions", _array(bias_dimensions(site)))])), 0)
        ]
    values = [script.operand(*place) for place in (first, (op, 1), *start)]
    inputs = script.let(f"merge_handles {', '.join(values)} : {VALUE}")
    output = script.let(f"get_result {op}[0] : ({OP}) -> {VALUE}")
    module = script.let(f"util.get_nearest_symbol_table {op} : ({OP}) -> {OP}")
    function = script.let(f"util.import_symbol @{rewrite.name} into {module} if undefined : ({OP}) -> {OP}")
    script.let(
        f"util.cast_and_call {function}({inputs}) -> {output} after {op} : ({OP}, {VALUE}, {VALUE}, {OP}) -> {OP}"
    )


def _move_channels(script: Script, module: str, image: TensorType) -> None:
    """Moves the channels innermost in the elementwise ops between the rewrites too, so that the moves cancel."""
    kinds = ", ".join(["#linalg.iterator_type<parallel>"] * 4)
    elementwise = f"{clause('linalg.generic', [('iterator_types', f'[{kinds}]')])} filter_result_type = {image}"
    with script.attempt(script.find(elementwise, module), f"channels last in {image.spelling}") as op:
        script.require(script.find(clause("linalg.index"), op), 0)  # it would count along the wrong loop
        script.let(f"structured.pack {op} packed_sizes = [0, {image.shape[1]}, 0, 0] : ({OP}) -> {OP}")
