"""Proves that spec entries took effect, since IREE drops some without a word, and reads delivered specs back."""

from collections.abc import Collection, Iterable

from tilegauge.compiler.build import DispatchEntry, SpecEntry
from tilegauge.ir.dispatch import Dispatch
from tilegauge.ir.marks import STEP_ATTRIBUTE
from tilegauge.ir.ops import Op, Value, bindings, parse, parse_attribute


def dropped_entries(entries: Iterable[SpecEntry | DispatchEntry], dispatches: Collection[Dispatch]) -> tuple[str, ...]:
    """The steps of the entries that are not in force in a configured module's dispatches."""
    return tuple(entry.step for entry in entries if not _in_force(entry, dispatches))


def _in_force(entry: SpecEntry | DispatchEntry, dispatches: Collection[Dispatch]) -> bool:
    config = str(parse_attribute(entry.lowering_config))
    pipeline = entry.translation_info and str(parse_attribute(entry.translation_info))
    configured = [
        dispatch
        for dispatch in dispatches
        if any(op.step == entry.step and op.lowering_config == config for op in dispatch.ops)
        and pipeline in (None, dispatch.translation_info)
    ]
    if configured and isinstance(entry, DispatchEntry):
        # A model's entry must have configured all the dispatches that it was made for, and no other.
        return configured == [dispatch for dispatch in dispatches if dispatch.patterns == entry.patterns]
    return bool(configured)


def read_entries(spec: bytes) -> list[SpecEntry]:
    """As much of each entry in a tuning spec of ours as it takes to tell whether it is in force."""
    entries = []
    for op in parse(spec).walk("transform.annotate"):
        name, step, value = op.string("name"), _step(op.operands[0]), _annotation(op)
        if step is None or value is None:
            continue
        if name == "compilation_info":
            both = bindings("dialects.iree_codegen").CompilationInfoAttr(value.raw_attribute("value"))
            entries.append(SpecEntry(step, str(both.lowering_config), str(both.translation_info)))
        elif name == "lowering_config":
            entries.append(SpecEntry(step, str(value.attribute("value"))))
    return entries


def _annotation(annotate: Op) -> Op | None:
    """The constant whose value a `transform.annotate` attaches."""
    constant = annotate.operands[-1].producer
    return constant if constant and constant.name == "transform.param.constant" else None


def _step(handle: Value) -> str | None:
    """The step that the spec gives to the ops of a handle, or else the step by which it found them."""
    for user in handle.users:
        if user.name == "transform.annotate" and user.string("name") == STEP_ATTRIBUTE:
            constant = _annotation(user)
            return constant.string("value") if constant else None
    wanted = handle.producer.raw_attribute("op_attrs") if handle.producer else None
    return str(wanted[STEP_ATTRIBUTE].value) if wanted is not None and STEP_ATTRIBUTE in wanted else None


def read_rewrites(spec: bytes) -> dict[str, str]:
    """The rewrites in a preprocessing spec of ours, by name, each with a description of the op that it is for."""
    lines = spec.decode(errors="replace").split("\n")
    rewrites = {}
    for name, function in parse(spec).symbols("util.func").items():
        if name.removeprefix("rewrite_").isdigit():
            # The line above the function is a comment: "// OP, as REWRITE".
            line = next((place.line for place in function.places if place.line), 1)
            comment = "".join(lines[line - 2 : line - 1]).partition("//")[2].strip()
            rewrites[name] = comment.rpartition(", as ")[0] or comment
    return rewrites
