"""A dispatch as the compiler has formed it: its ops, their loops, and the tiles that it chose for them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilegauge.ir.loops import is_contraction, read_contraction
from tilegauge.ir.marks import FLOPS_ATTRIBUTE, STEP_ATTRIBUTE
from tilegauge.ir.ops import ATTENTION_OPS, Op, parse_attribute
from tilegauge.ir.writing.transform import clause

_TILED = ("linalg.", "tensor.pad", "iree_linalg_ext.")
# The first four are parts of other ops, and IREE adds the last kind after a spec has run.
_NOT_TILED = ("linalg.yield", "linalg.index", "iree_linalg_ext.yield", "iree_linalg_ext.index", "iree_linalg_ext.map_")
_CPU_CONFIG = "#iree_cpu.lowering_config<"


@dataclass(frozen=True)
class Pattern:
    """What a spec can see of an op."""

    name: str
    maps: str  # of a linalg.generic
    operand_types: tuple[str, ...]
    body: tuple[tuple[str, int], ...]  # of a linalg.generic: how many ops of each name

    @property
    def clause(self) -> str:
        """The `transform.structured.match` clause that finds ops of this name, maps and types."""
        return clause(self.name, [("indexing_maps", self.maps)] if self.maps else [], self.operand_types)


def pattern_of(op: Op) -> Pattern:
    types = tuple(str(value.type) for value in op.operands)
    if op.name != "linalg.generic":
        return Pattern(op.name, "", types, ())
    body = Counter(inner.name for inner in op.walk())
    return Pattern(op.name, op.attribute("indexing_maps") or "", types, tuple(sorted(body.items())))


class DispatchOp:
    """An op that can be tiled. Its loops are known by their position."""

    def __init__(self, op: Op) -> None:
        maps = [] if op.name in ATTENTION_OPS else op.indexing_maps
        self.pattern = pattern_of(op)
        self.step = op.string(STEP_ATTRIBUTE)  # the name by which a spec entry knows it
        self.is_contraction = is_contraction(op)
        self.loops = read_contraction(op)
        self.element_bytes = _element_bytes(op)
        self.extents = op.extents if maps else ()  # empty for an op that is not a nest of loops
        self.parallel = tuple(loop in maps[-1].loops for loop in range(len(self.extents)))
        # The loops along which some operand lies in memory, the result's first.
        innermost = [map.loops[-1] for map in reversed(maps) if map.loops]
        self.fastest = tuple(dict.fromkeys(loop for loop in innermost if loop is not None))
        # Whether it reads a window that moves with its result.
        indices = [index for map in maps for index in map.indices if index]
        self.slides = any(len(index.terms) + (index.constant > 0) > 1 for index in indices)
        self.lowering_config = op.attribute("lowering_config")
        self.levels = _levels(self.lowering_config or "")  # that configuration's tile sizes, on the CPU


class Dispatch:
    def __init__(self, function: Op) -> None:
        self.name = function.symbol  # as in a profile
        self.translation_info = function.attribute("translation_info") or ""
        self.is_ours = function.has(FLOPS_ATTRIBUTE)  # a rewrite wrote its code, so it lists no ops
        inside = () if self.is_ours else function.walk()
        tiled = [op for op in inside if op.name.startswith(_TILED) and not op.name.startswith(_NOT_TILED)]
        self.ops = list(map(DispatchOp, tiled))
        self.patterns = tuple(op.pattern for op in self.ops)
        # The root is the op whose loops are shared out among workgroups.
        self.root = next((position for position, op in enumerate(self.ops) if "distribution" in op.levels), None)
        self.step = next((op.step for op in self.ops if op.step), None)  # the spec entry that configured it


def read_dispatches(module: Op) -> dict[str, Dispatch]:
    """Returns the dispatches of a module that has been compiled as far as `executable-configurations`, by name.

    One with nothing to tile is left out, unless it is ours.
    """
    executables = module.symbols("hal.executable").values()
    dispatches = [Dispatch(function) for executable in executables for function in executable.walk("func.func")]
    return {dispatch.name: dispatch for dispatch in dispatches if dispatch.ops or dispatch.is_ours}


def _element_bytes(op: Op) -> int:
    """Returns the size of the elements that the op computes with. The CPU widens small floats to f32."""
    dtype = op.operands[-1].type.dtype
    if dtype is None:
        return 4
    return max(4, dtype.size_bytes) if dtype.is_float else dtype.size_bytes


def _levels(config: str) -> dict[str, tuple[int, ...]]:
    if not config.startswith(_CPU_CONFIG):
        return {}
    # The bindings have no class for this attribute, but what stands between its brackets is a dictionary.
    levels = parse_attribute("{" + config.removeprefix(_CPU_CONFIG).removesuffix(">") + "}")
    fixed = [level for level in levels if all(hasattr(size, "value") for size in level.attr)]  # not scalable
    return {level.name: tuple(size.value for size in level.attr) for level in fixed}


def dispatch_calls(function: Op, functions: Mapping[str, Op]) -> Iterator[Op]:
    """Yields the `stream.cmd.dispatch` ops of a function, and of those among `functions` that it calls."""
    for op in function.walk("stream.cmd.dispatch", "util.call"):
        if op.name == "stream.cmd.dispatch":
            yield op
        elif (callee := op.string("callee") or "") in functions:
            others = {name: other for name, other in functions.items() if name != callee}  # it may call itself
            yield from dispatch_calls(functions[callee], others)
