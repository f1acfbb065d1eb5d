"""Refuses a model that is too large or too deeply nested to be compiled, before any work on it."""

from collections.abc import Iterable
from pathlib import Path

import onnx

from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.onnx.reading import subgraphs

MOST_NODES = 100_000  # once every function is inlined
MOST_LEVELS = 30  # of loops, branches and functions; protobuf itself reads no more than about 32


def too_deep(path: Path) -> TilegaugeError:
    cause = f"{path} nests its loops, branches and functions more than {MOST_LEVELS} levels deep"
    return TilegaugeError(f"{cause}; export it with fewer levels")


def require_within_limits(model: onnx.ModelProto, path: Path) -> None:
    """A function that calls itself counts as too deep."""
    functions = {(one.domain, one.name, one.overload): one for one in model.functions}
    counts: dict[tuple[tuple[str, str, str], int], int] = {}  # of a function's nodes, by the level of its call

    def count(nodes: Iterable[onnx.NodeProto], level: int) -> int:
        if level > MOST_LEVELS:
            raise too_deep(path)
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in functions and (key, level) not in counts:
                counts[key, level] = count(functions[key].node, level + 1)
            total += max(1, counts.get((key, level), 1)) + sum(count(one.node, level + 1) for one in subgraphs(node))
        return total

    if (total := count(model.graph.node, 0)) > MOST_NODES:
        cause = f"{path} has {total:,} nodes{' once its functions are inlined' * bool(functions)}"
        raise TilegaugeError(f"{cause}, and the limit is {MOST_NODES:,}; split it, or export what repeats as a Loop")
