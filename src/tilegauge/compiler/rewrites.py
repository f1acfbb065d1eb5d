"""Writes a model's other spec, which runs before dispatches are formed, and swaps subgraphs for functions."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tilegauge.ir.marks import RESERVED_ATTRIBUTE
from tilegauge.ir.matching.match import Match
from tilegauge.ir.matching.subgraph import Subgraph
from tilegauge.ir.reading.nesting import parse_foreign
from tilegauge.ir.reading.open_shapes import RESOLVING_PASSES
from tilegauge.ir.writing.external import TritonKernel
from tilegauge.ir.writing.transform import OP, VALUE, Script, clause, module_text

REWRITE_FLAG = "--iree-preprocessing-transform-spec-filename"


@dataclass(frozen=True)
class Swap:
    name: str  # of the function; its executables' names start with it
    match: Match
    form: str
    source: str  # the executables and the function
    executables: tuple[str, ...]
    triton_kernels: tuple[TritonKernel, ...] = ()


def rewrites_text(swaps: Sequence[Swap]) -> str:
    if not swaps:
        return ""
    script, module = Script(), "%module"
    for name in RESOLVING_PASSES if swaps[0].match.is_traced else ():
        module = script.run_pass(name, module)
    turns = [(swap.match.subgraph, swap.name, partial(_swap, swap)) for swap in swaps]
    for larger, node in dict.fromkeys(place for swap in swaps for place in swap.match.unsuitable):
        turns.append((larger, "keeps smaller rewrites away", partial(_reserve, larger, node)))
    # A subgraph may be part of a larger one, or of one that asks for constant weights. Those have their turn first.
    for subgraph, comment, write in sorted(turns, key=lambda turn: (-len(turn[0].nodes), not turn[0].weights)):
        with script.attempt(script.find(subgraph.roots, module), comment) as root:
            write(script, root)
        # The ops that were swapped must be gone before a smaller subgraph finds them.
        script.write(f"transform.apply_dce to {script.find(clause('util.func'), module)} : {OP}")
    for name in ("inline", *((*RESOLVING_PASSES, "cse") if swaps[0].match.is_traced else ["canonicalize"])):
        module = script.run_pass(name, module)
    functions = [textwrap.indent(_described(swap), "  ") for swap in swaps]
    return module_text([*functions, script.text("__transform_main", "%module")])


def _described(swap: Swap) -> str:
    head = f"util.func private @{swap.name}("
    return swap.source.replace(head, f"// {swap.match}, as {swap.form}\n{head}")


def _reserve(subgraph: Subgraph, node: int, script: Script, root: str) -> None:
    """No pattern matches an op that has one attribute more."""
    script.annotate(subgraph.require(script, root)[node], RESERVED_ATTRIBUTE, "true")


def _swap(swap: Swap, script: Script, root: str) -> None:
    nodes = swap.match.subgraph.require(script, root)
    operands = [script.operand(nodes[number], operand) for number, operand in swap.match.subgraph.inputs]
    inputs = script.let(f"merge_handles {', '.join(operands)} : {VALUE}")
    output = script.let(f"get_result {root}[0] : ({OP}) -> {VALUE}")
    module = script.let(f"util.get_nearest_symbol_table {root} : ({OP}) -> {OP}")
    *_, function = (
        script.let(f"util.import_symbol @{symbol} into {module} if undefined : ({OP}) -> {OP}")
        for symbol in (*swap.executables, swap.name)
    )
    call = f"util.cast_and_call {function}({inputs}) -> {output} after {root}"
    script.let(f"{call} : ({OP}, {VALUE}, {VALUE}, {OP}) -> {OP}")


def replaces(spec: bytes, name: str, match: Match) -> bool:
    """Says whether the spec's rewrite of that name stands for the very ops of the match.

    In another release's spec it may end at another op of the epilogue, or begin at another view.
    """

    def matcher(text: str) -> str:
        lines = text.partition(f"// {name}\n")[2].partition("transform.merge_handles")[0]
        return re.sub(r"%\w+", "%", lines)

    return matcher(spec.decode(errors="replace")) == matcher(rewrites_text([Swap(name, match, "", "", ())]))


def read_rewrites(spec: bytes) -> dict[str, str]:
    """The rewrites in a preprocessing spec of ours, by name, each with a description of the op that it is for."""
    lines = spec.decode(errors="replace").split("\n")
    rewrites = {}
    for name, function in parse_foreign(spec).symbols("util.func").items():
        if name.removeprefix("rewrite_").isdigit():
            # The line above the function is a comment: "// OP, as REWRITE".
            line = next((place.line for place in function.places if place.line), 1)
            comment = "".join(lines[line - 2 : line - 1]).partition("//")[2].strip()
            rewrites[name] = comment.rpartition(", as ")[0] or comment
    return rewrites
