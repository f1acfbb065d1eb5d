"""The one error for a model that cannot be built. It lists every op at fault, by the user's names, with what to do."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from tilegauge.core.errors import ListingError, TilegaugeError
from tilegauge.core.units import few, plural, printable

_MARK = "ops at fault: "  # starts the line that brings them from an import's process
_MOST_SENTENCES, _LONGEST_NAME = 40, 120  # only the start of a process's output is kept


@dataclass(frozen=True)
class OpFault:
    node: str  # the user's name for a node or a layer; it may be empty
    op: str  # as the model's format names it
    reason: str = "is not supported"  # follows the node in a sentence
    remedy: str = ""  # what to do, where more can be said than for any op of the format


class UnsupportedOps(TilegaugeError):
    """An import's process raises this once it has looked at every node, and ends with `as_line` as its last line."""

    def __init__(self, faults: Iterable[OpFault]) -> None:
        self.faults = tuple(dict.fromkeys(faults))
        super().__init__(self.faults)

    def __str__(self) -> str:
        return ". ".join(sentences(self.faults))

    def as_line(self) -> str:
        needs_remedy = not all(fault.remedy for fault in self.faults)
        return _MARK + json.dumps([len(self.faults), sentences(self.faults), needs_remedy])


def sentences(faults: Iterable[OpFault]) -> list[str]:
    """Returns one sentence for all the nodes that have the same op and the same fault."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for fault in faults:
        groups.setdefault((fault.op, fault.reason, fault.remedy), []).append(fault.node[:_LONGEST_NAME])
    texts = []
    for (op, reason, remedy), (first, *others) in groups.items():
        text = f"the node {first} ({op}) {reason}" if first else f"the op {op} {reason}"
        if others:
            text += f" (likewise {few(others)})"
        texts.append(printable(f"{text}; {remedy}" if remedy else text))
    if others := [op for op, _, _ in groups][_MOST_SENTENCES:]:
        texts[_MOST_SENTENCES:] = [printable(f"and further nodes of {', '.join(dict.fromkeys(others))}")]
    return texts


def refusal(model: object, last_line: str, remedy: str) -> TilegaugeError | None:
    """Returns the user's error, if `UnsupportedOps.as_line` wrote that line. `remedy` is for faults that have none."""
    if not last_line.startswith(_MARK):
        return None
    count, texts, needs_remedy = json.loads(last_line.removeprefix(_MARK))
    advice = f"; {remedy}" if needs_remedy else ""
    if len(texts) == 1:
        return TilegaugeError(f"cannot import {model} ({texts[0]}){advice}")
    return ListingError(f"cannot import {model}, for {plural(count, 'node')}{advice}:", texts)
