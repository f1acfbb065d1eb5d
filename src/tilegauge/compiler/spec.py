"""Writes tuning specs, reads delivered ones back, and proves that their entries took effect."""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from tilegauge.compiler.build import SpecEntry
from tilegauge.core.errors import TilegaugeError
from tilegauge.ir.marks import STEP_ATTRIBUTE, step_attribute
from tilegauge.ir.ops import Op, Value, bindings, parse_attribute
from tilegauge.ir.reading.dispatch import Dispatch
from tilegauge.ir.reading.nesting import parse_foreign
from tilegauge.ir.writing.transform import Script, clause, module_text

SPEC_FLAG = "--iree-codegen-tuning-spec-path"
LIBRARY_FLAG = "--iree-codegen-transform-dialect-library"
# For a CPU, IREE runs these after the spec. They rebuild ops, which loses their configurations, so a model's spec runs
# them first.
_REBUILDING_PASSES = (
    "iree-codegen-rematerialize-parallel-ops",
    "iree-codegen-insert-batch-dim-for-batchless-conv",
    "iree-llvmcpu-expand-f16-op-to-f32",
    "iree-convert-accgemm-to-gemm",
)


def spec_flag(flags: Sequence[str]) -> str:
    """For CUDA and Vulkan, IREE ignores SPEC_FLAG without a word. It takes the same file as a library."""
    ignored = {"--iree-hal-target-device=cuda", "--iree-hal-target-device=vulkan"} & set(flags)
    return LIBRARY_FLAG if ignored else SPEC_FLAG


def spec_text(entries: Sequence[SpecEntry]) -> str:
    """All entries go into one sequence. With more, IREE verifies them in parallel under a lock, and can deadlock."""
    script, dispatch = Script(), "%dispatch"
    if any(entry.patterns and entry.lowering_config.startswith("#iree_cpu.") for entry in entries):
        for name in _REBUILDING_PASSES:
            dispatch = script.run_pass(name, dispatch)
    for entry in entries:
        if entry.patterns:
            with script.attempt(dispatch, entry.step) as function:
                _dispatch_entry(script, function, entry)
        else:
            op = script.find(entry.match or f"attributes {{{step_attribute(entry.step)}}}", dispatch)
            _configure(script, op, entry)
    return module_text([script.text("__kernel_config", "%dispatch", dispatch, "iree_codegen.tuning_spec_entrypoint")])


def compilation_info(entry: SpecEntry) -> str:
    """Returns the attribute that gives a dispatch's root op the entry's tiles and pipeline."""
    both = f"lowering_config = {entry.lowering_config},\n      translation_info = {entry.translation_info}"
    return f"#iree_codegen.compilation_info<\n      {both}>"


def _configure(script: Script, op: str, entry: SpecEntry) -> None:
    script.annotate(op, STEP_ATTRIBUTE, f'"{entry.step}"')
    script.annotate(op, "compilation_info", compilation_info(entry))


def _dispatch_entry(script: Script, function: str, entry: SpecEntry) -> None:
    """Configures the dispatch if it has just the entry's ops, with just their bodies."""
    found = script.find("interface{TilingInterface}", function)
    script.require(found, len(entry.patterns))
    ops = script.split(found, len(entry.patterns))
    for op, pattern in zip(ops, entry.patterns, strict=True):
        script.one(pattern.clause, op)
        for name, count in pattern.body:
            script.require(script.find(clause(name), op), count)
        if pattern.body:
            script.require(script.find("", op), 1 + sum(count for _, count in pattern.body))
    _configure(script, ops[entry.root], entry)
    for position, config in entry.other_configs:
        script.annotate(ops[position], "lowering_config", config)


def spec_option(flag: str, spec: Path) -> str:
    """IREE takes what follows an @ in a library's path for the name of a sequence. A relative path may have none."""
    if flag != LIBRARY_FLAG or "@" not in str(spec):
        return f"{flag}={spec}"
    if "@" in (path := os.path.relpath(spec)):
        raise TilegaugeError("for this target IREE reads no spec from a path with @ in it; choose another --cache-dir")
    return f"{flag}={path}"


def dropped_entries(entries: Iterable[SpecEntry], dispatches: Collection[Dispatch]) -> tuple[str, ...]:
    """The steps of the entries that are not in force in a configured module. IREE drops some without a word."""
    return tuple(entry.step for entry in entries if not _in_force(entry, dispatches))


def _in_force(entry: SpecEntry, dispatches: Collection[Dispatch]) -> bool:
    config = str(parse_attribute(entry.lowering_config))
    pipeline = entry.translation_info and str(parse_attribute(entry.translation_info))
    marked = [one for one in dispatches if any((op.step, op.lowering_config) == (entry.step, config) for op in one.ops)]
    configured = [dispatch for dispatch in marked if pipeline in (None, dispatch.translation_info)]
    if configured and entry.patterns:
        # A model's entry must have configured all the dispatches that it was made for, and no other.
        return configured == [dispatch for dispatch in dispatches if dispatch.patterns == entry.patterns]
    return bool(configured)


def read_entries(spec: bytes) -> list[SpecEntry]:
    """Returns as much of each entry in a tuning spec of ours as shows whether it is in force."""
    entries = []
    for op in parse_foreign(spec).walk("transform.annotate"):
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
