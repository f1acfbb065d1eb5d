"""Writes a model's other spec, which runs before dispatches are formed, and swaps subgraphs for functions."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from tilegauge.ir.marks import RESERVED_ATTRIBUTE
from tilegauge.ir.matching.match import Match
from tilegauge.ir.matching.subgraph import Subgraph
from tilegauge.ir.ops import Op
from tilegauge.ir.reading.nesting import parse_foreign
from tilegauge.ir.reading.open_shapes import RESOLVING_PASSES, functions_of, statements
from tilegauge.ir.sizes import typical
from tilegauge.ir.writing.external import TritonKernel
from tilegauge.ir.writing.transform import OP, VALUE, Script, clause, module_text

REWRITE_FLAG = "--iree-preprocessing-transform-spec-filename"
_MOST_FOLDED_AT_ONCE = 256 << 20  # bytes of weights, of which the compiler then holds two more copies
_FOLDED_TYPES = re.compile(r"tensor<(\d+x)*(b?f16|f32|i1|i8|i16|i32|i64)>")


@dataclass(frozen=True)
class Swap:
    name: str  # of the function
    match: Match
    form: str
    symbols: Mapping[str, str]  # the texts of the function and of what it calls, which other swaps may call too
    triton_kernels: tuple[TritonKernel, ...] = ()
    globals: Mapping[str, str] = field(default_factory=dict)  # the definitions of those that its functions use
    wrapped: str = ""  # in quotes: a function of the model, in whose place one of the symbols is exported
    has_scratch: bool = False  # a dispatch has results that nothing reads


Call: TypeAlias = tuple[str, int]  # the name of a match's swap, and the number of one of its places


@dataclass(frozen=True)
class LayerSwap:
    """A function for one place of a match, which takes the place of the function for all of them."""

    call: Call
    swap: Swap
    producers: Mapping[int, Call] = field(default_factory=dict)  # of the arguments that are handed over to it
    gives_result: bool = True  # otherwise only what it hands over has any values


def folds_at_once(module: Op) -> bool:
    """Says whether all of a module's constant expressions, the packing of its weights among them, may be one function.

    Folding them takes no time to speak of, but compiling a function for each does. IREE folds all of a function or
    none of it, so there must be nothing in it that IREE cannot fold. The values of globals would go into it too, where
    a parameter is no longer imported.
    """
    initialized = [op for op in module.body if op.name in ("util.initializer", "util.global")]
    if any(op.attribute("type") != "!hal.device" for op in initialized):
        return False
    size_bytes = 0
    for function in functions_of(module):
        for op in statements(function):
            if op.name.endswith(".constant") and op.results[0].type.shape:
                type = op.results[0].type
                if op.name != "arith.constant" or not type.tensor or not _FOLDED_TYPES.fullmatch(str(type)):
                    return False
                size_bytes += typical(type.tensor.size_bytes)
    return size_bytes <= _MOST_FOLDED_AT_ONCE


def rewrites_text(swaps: Sequence[Swap], at_once: bool = False, layers: Sequence[LayerSwap] = ()) -> str:
    """Returns the spec. `at_once` is what `folds_at_once` says of the model."""
    if not swaps:
        return ""
    script, module = Script(), "%module"
    for name in RESOLVING_PASSES if swaps[0].match.is_traced else ():
        module = script.run_pass(name, module)
    searches = [(swap.match.subgraph, swap.name, partial(_swap, swap)) for swap in swaps]
    for larger, node in dict.fromkeys(place for swap in swaps for place in swap.match.unsuitable):
        searches.append((larger, "keeps smaller rewrites away", partial(_reserve, larger, node)))
    # A subgraph may lie within a larger one, or within one that asks for constant weights. Those go first.
    for subgraph, comment, write in sorted(searches, key=lambda one: (-len(one[0].nodes), not one[0].weights)):
        with script.attempt(script.find(subgraph.roots, module), comment) as root:
            write(script, root)
        # The ops that were swapped must be gone before a smaller subgraph finds them.
        script.write(f"transform.apply_dce to {script.find(clause('util.func'), module)} : {OP}")
    globals = {name: text for layer in layers for name, text in layer.swap.globals.items()}
    if globals:
        script.add_globals(globals.values(), module)
    _swap_layers(layers, {swap.name: swap.match.count for swap in swaps}, script, module)
    for name in filter(None, (layer.swap.wrapped for layer in layers)):  # or it would be compiled twice
        script.annotate(script.one(clause("util.func", [("sym_name", name)]), module), "sym_visibility", '"private"')
    tidying = [*RESOLVING_PASSES, "cse"] if swaps[0].match.is_traced else ["canonicalize"]
    for name in ("inline", *["symbol-dce"] * bool(layers), *tidying):
        module = script.run_pass(name, module)
    if any(swap.match.is_nested for swap in swaps):
        # IREE folds nothing within a region, so the weights would be packed anew each time.
        script.run_pass("iree-top-level-scf-to-cfg", script.find(clause("util.func"), module))
    if at_once:
        module = _join_constant_expressions(script, module)
    if any("flow.tensor.constant" in text for layer in layers for text in layer.swap.symbols.values()):
        script.run_pass("iree-flow-outline-constants", module)  # IREE imports only the parameters of globals
    symbols = {name: f"{text}\n" for name, text in globals.items()}
    for swap in (*swaps, *(layer.swap for layer in layers)):
        symbols |= swap.symbols
    symbols |= {swap.name: f"// {swap.match}, as {swap.form}\n{swap.symbols[swap.name]}" for swap in swaps}
    texts = [textwrap.indent(text, "  ") for text in symbols.values()]
    return module_text([*texts, script.text("__transform_main", "%module")])


def _join_constant_expressions(script: Script, module: str) -> str:
    # IREE knows that a broadcast is not worth keeping only once that is a `linalg.generic`.
    script.let(f"structured.generalize {script.find(clause('linalg.broadcast'), module)} : ({OP}) -> {OP}")
    limit = f'"max-size-increase-threshold" = {2 * _MOST_FOLDED_AT_ONCE}'
    hoisted = script.run_pass("iree-util-hoist-into-globals", module, limit)
    return script.run_pass("iree-util-combine-initializers", hoisted)


def _reserve(subgraph: Subgraph, node: int, script: Script, root: str) -> None:
    """No pattern matches an op that has one attribute more."""
    script.annotate(subgraph.require(script, root)[node], RESERVED_ATTRIBUTE, "true")


def _swap(swap: Swap, script: Script, root: str) -> None:
    if swap.match.recurrence:  # a call would stay even with no users, so it is redirected
        script.one(swap.match.subgraph.nodes[0].header or "", root)
        _imported(swap, script, root)
        script.annotate(root, "callee", f"@{swap.name}")
        return
    nodes = swap.match.subgraph.require(script, root)
    operands = [script.operand(nodes[number], operand) for number, operand in swap.match.subgraph.inputs]
    inputs = script.let(f"merge_handles {', '.join(operands)} : {VALUE}")
    output = script.let(f"get_result {root}[0] : ({OP}) -> {VALUE}")
    function = _imported(swap, script, root)
    call = f"util.cast_and_call {function}({inputs}) -> {output} after {root}"
    script.let(f"{call} : ({OP}, {VALUE}, {VALUE}, {OP}) -> {OP}")


def _swap_layers(layers: Sequence[LayerSwap], counts: Mapping[str, int], script: Script, module: str) -> None:
    """Redirects single calls. In a model with other layers than ours the compile fails, since none can be told."""
    hand_overs = Counter(call for layer in layers for call in layer.producers.values())
    wanted = [*(layer.call for layer in layers), *hand_overs]
    calls: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for name, _ in wanted):
        found = script.find(clause("util.call", [("callee", f"@{name}")]), module)
        script.require(found, counts[name])
        calls[name] = script.split(found, counts[name])
    for layer in layers:
        call = calls[layer.call[0]][layer.call[1]]
        for argument, (name, number) in layer.producers.items():
            script.require_same(script.producer(call, argument), calls[name][number])
        if not layer.gives_result:
            readers = script.let(f"get_consumers_of_result {call}[0] : ({OP}) -> {OP}")
            script.require(readers, hand_overs[layer.call])
        _imported(layer.swap, script, call)
        script.annotate(call, "callee", f"@{layer.swap.name}")


def _imported(swap: Swap, script: Script, op: str) -> str:
    """Copies the swap's symbols into the module that holds the op, and returns its function there."""
    module = script.let(f"util.get_nearest_symbol_table {op} : ({OP}) -> {OP}")
    imports = {
        symbol: script.let(f"util.import_symbol @{symbol} into {module} if undefined : ({OP}) -> {OP}")
        for symbol in swap.symbols
    }
    return imports[swap.name]


def replaces(spec: bytes, name: str, match: Match) -> bool:
    """Says whether the spec's rewrite of that name stands for the very ops of the match.

    In another release's spec it may end at another op of the epilogue, or begin at another view.
    """

    def matcher(text: str) -> str:
        lines = text.partition(f"// {name}\n")[2].partition("transform.merge_handles")[0]
        return re.sub(r"%\w+", "%", lines)

    return matcher(spec.decode(errors="replace")) == matcher(rewrites_text([Swap(name, match, "", {name: ""})]))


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
