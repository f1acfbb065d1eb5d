"""Which ops of the source each dispatch computes, read from a module that is compiled to `flow`, or further.

Two builds number and name their dispatches differently, but the locations of the ops inside them stay the same.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tilegauge.ir.loops import is_contraction
from tilegauge.ir.ops import Op, Place
from tilegauge.ir.reading.origins import source_names

_COMPUTING = ("linalg.", "iree_linalg_ext.", "iree_encoding.", "tensor.pad")
# IREE copies one fill into every dispatch that needs it, and the others are parts of ops.
_NOT_COMPUTING = (".fill", ".yield", ".index")
_VIEWS = ("flow.tensor.reshape", "flow.tensor.slice", "flow.tensor.bitcast", "flow.tensor.clone", "flow.tensor.encode")


@dataclass(frozen=True)
class Source:
    """A model's source, which gives each of its ops a key."""

    digest: str
    nodes: Collection[str] | None  # the names of an imported model's nodes

    def keys(self, places: Iterable[Place]) -> list[str]:
        """A node's name holds in any file of the model, and a line's number only in that very file."""
        if self.nodes is not None:
            return source_names(places, self.nodes)
        first = next((place for place in places if source_names([place], None)), None)
        if first is None:
            return []
        return [first.name if first.line is None else f"{self.digest}:{first.line}"]


@dataclass(frozen=True)
class Computed:
    """What one dispatch computes. Where IREE shares it, only `roots` tell of its later uses."""

    roots: list[str]  # the keys of its main op, wherever it is called
    sources: list[str]  # of all its ops
    last: str  # of the op that gives its result, or empty
    ops: list[str]  # their kinds, in order
    feeds: str | None  # a dispatch that reads its result


def read_computed(module: Op, source: Source) -> dict[str, Computed]:
    """Returns what each dispatch computes, by name. Those that run only as the module loads are left out."""
    calls = defaultdict(list)
    for function in module.symbols("util.func").values():
        for call in function.walk("flow.dispatch", "stream.cmd.dispatch"):
            calls[call.entry_point[1]].append(call)
    executables = module.symbols("flow.executable", "hal.executable").values()
    bodies = {function.symbol: function for one in executables for function in one.walk("func.func")}
    computed = {}
    for name, own_calls in calls.items():
        roots = [key for call in own_calls for key in source.keys(call.places)]
        ops = list(filter(_computes, bodies[name].walk())) if name in bodies else []
        keys = [*roots, *(key for op in ops for key in source.keys(op.places))]
        kinds, reader = list(map(_kind, ops)), _reader(own_calls[0])
        last = " ".join(source.keys((ops or own_calls[:1])[-1].places))
        computed[name] = Computed(list(dict.fromkeys(roots)), list(dict.fromkeys(keys)), last, kinds, reader)
    return computed


def _reader(op: Op) -> str | None:
    """Returns the name of a dispatch that reads the op's result, perhaps through reshapes and slices."""
    for user in (user for result in op.results for user in result.users):
        if user.name == "flow.dispatch":
            return user.entry_point[1]
        if user.name in _VIEWS and (name := _reader(user)):
            return name
    return None


def _computes(op: Op) -> bool:
    return op.name.startswith(_COMPUTING) and not op.name.endswith(_NOT_COMPUTING)


def _kind(op: Op) -> str:
    """Names an op alike whether or not IREE has turned it into a `linalg.generic`."""
    if not (op.name.startswith("linalg.") and op.indexing_maps):
        return op.name.partition(".")[2]
    if is_contraction(op):
        return "contraction"
    if op.reductions:
        return "reduction"
    return "elementwise" if any(inner.name != "linalg.yield" for inner in op.walk()) else "copy"
