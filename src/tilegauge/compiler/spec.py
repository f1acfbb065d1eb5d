"""Writes tuning specs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tilegauge.compiler.build import DispatchEntry, SpecEntry
from tilegauge.core.errors import TilegaugeError
from tilegauge.ir.marks import STEP_ATTRIBUTE, step_attribute
from tilegauge.ir.transform import OP, PARAM, Script, clause, module_text

SPEC_FLAG = "--iree-codegen-tuning-spec-path"
LIBRARY_FLAG = "--iree-codegen-transform-dialect-library"
_BATCH_PASS = "iree-codegen-insert-batch-dim-for-batchless-conv"
# IREE runs these after the spec. They rebuild ops, which loses their configurations, so a model's spec runs them first.
_REBUILDING_PASSES = (
    "iree-codegen-rematerialize-parallel-ops",
    _BATCH_PASS,
    "iree-llvmcpu-expand-f16-op-to-f32",
    "iree-convert-accgemm-to-gemm",
)


def spec_flag(flags: Sequence[str]) -> str:
    """For CUDA and Vulkan, IREE ignores SPEC_FLAG without a word. It takes the same file as a library."""
    ignored = {"--iree-hal-target-device=cuda", "--iree-hal-target-device=vulkan"} & set(flags)
    return LIBRARY_FLAG if ignored else SPEC_FLAG


def spec_text(rules: Sequence[SpecEntry | DispatchEntry]) -> str:
    """All rules go into one sequence. With more, IREE verifies them in parallel under a lock, and can deadlock."""
    of_kernels = [rule for rule in rules if isinstance(rule, DispatchEntry)]
    if not of_kernels:
        return module_text([_op_rules([rule for rule in rules if isinstance(rule, SpecEntry)])])
    main, kernel = Script(), "%kernel"
    for name in _REBUILDING_PASSES:
        kernel = main.run_pass(name, kernel)
    for rule in of_kernels:
        with main.attempt(kernel, rule.step) as function:
            _kernel_rule(main, function, rule)
    return module_text([main.text("__kernel_config", "%kernel", kernel, "iree_codegen.tuning_spec_entrypoint")])


def _compilation_info(rule: SpecEntry | DispatchEntry) -> str:
    return (
        f"#iree_codegen.compilation_info<\n      lowering_config = {rule.lowering_config},"
        f"\n      translation_info = {rule.translation_info}>"
    )


def _kernel_rule(script: Script, kernel: str, rule: DispatchEntry) -> None:
    if rule.lifted:
        script.one(clause("func.func", [(STEP_ATTRIBUTE, f'"{rule.step}"')]), kernel)
    script.require(found := script.find("interface{TilingInterface}", kernel), len(rule.patterns))
    ops = script.split(found, len(rule.patterns))
    for op, pattern in zip(ops, rule.patterns, strict=True):
        script.one(
            clause(pattern.name, [("indexing_maps", pattern.maps)] * bool(pattern.maps), pattern.operand_types), op
        )
        for name, count in pattern.body:
            script.require(script.find(clause(name), op), count)
        if pattern.body:
            script.require(script.find("", op), 1 + sum(count for _, count in pattern.body))
    script.annotate(ops[rule.root], STEP_ATTRIBUTE, f'"{rule.step}"')
    script.annotate(ops[rule.root], "compilation_info", _compilation_info(rule), f"%{rule.step}_compilation_info")
    for position, config in rule.other_configs:
        script.annotate(ops[position], "lowering_config", config)


def _op_rules(rules: Sequence[SpecEntry]) -> str:
    lines = []
    kernel, use = "%kernel", "readonly"
    if any(rule.match and "iree_cpu" in rule.lowering_config for rule in rules):
        # IREE would run this pass after the spec, rebuild a convolution of batch 1, and lose its configuration.
        kernel, use = "%batched", "consumed"
        lines.append(f'{kernel} = transform.apply_registered_pass "{_BATCH_PASS}" to %kernel : ({OP}) -> {OP}')
    for rule in rules:
        op = f"%{rule.step}"
        match = rule.match or f"attributes {{{step_attribute(rule.step)}}}"
        lines += ["", f"{op} = transform.structured.match {match} in {kernel} : ({OP}) -> {OP}"]
        annotations = {STEP_ATTRIBUTE: f'"{rule.step}"'} if rule.match else {}
        if rule.translation_info:
            annotations["compilation_info"] = _compilation_info(rule)
        else:
            annotations["lowering_config"] = rule.lowering_config
        for name, value in annotations.items():
            param = f"{op}_{name.rpartition('.')[2]}"
            lines.append(f"{param} = transform.param.constant {value} -> {PARAM}")
            lines.append(f'transform.annotate {op} "{name}" = {param} : {OP}, {PARAM}')
    body = "".join(f"    {line}\n" if line else "\n" for line in [*lines, f"transform.yield {kernel} : {OP}"])
    return (
        f"  transform.named_sequence @__kernel_config(%kernel: {OP} {{transform.{use}}}) -> {OP}\n"
        "      attributes {iree_codegen.tuning_spec_entrypoint} {\n"
        f"{body}  }}\n"
    )


def spec_option(flag: str, spec: Path) -> str:
    """IREE takes what follows an @ in a library's path for the name of a sequence. A relative path may have none."""
    if flag != LIBRARY_FLAG or "@" not in str(spec):
        return f"{flag}={spec}"
    if "@" in (path := os.path.relpath(spec)):
        raise TilegaugeError("for this target IREE reads no spec from a path with @ in it; choose another --cache-dir")
    return f"{flag}={path}"
