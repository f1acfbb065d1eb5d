"""Writes tuning specs, and checks that the compiler followed them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tilegauge.core.build import Rule

STEP_ATTRIBUTE = "tilegauge.step"
SPEC_FLAG = "--iree-codegen-tuning-spec-path"
LIBRARY_FLAG = "--iree-codegen-transform-dialect-library"
_OP = "!transform.any_op"
_PARAM = "!transform.any_param"


def spec_flag(flags: Sequence[str]) -> str:
    """For CUDA and Vulkan, IREE ignores SPEC_FLAG without a word. It takes the same file as a library."""
    ignored = {"--iree-hal-target-device=cuda", "--iree-hal-target-device=vulkan"} & set(flags)
    return LIBRARY_FLAG if ignored else SPEC_FLAG


def step_attribute(step: str) -> str:
    return f'{STEP_ATTRIBUTE} = "{step}"'


def spec_text(rules: Sequence[Rule]) -> str:
    lines = []
    kernel, use = "%kernel", "readonly"
    if any(rule.match and "iree_cpu" in rule.lowering_config for rule in rules):
        # IREE would run this pass after the spec, rebuild a convolution of batch 1, and lose its configuration.
        kernel, use = "%batched", "consumed"
        lines.append(
            f'{kernel} = transform.apply_registered_pass "iree-codegen-insert-batch-dim-for-batchless-conv" '
            f"to %kernel : ({_OP}) -> {_OP}"
        )
    for rule in rules:
        op = f"%{rule.step}"
        match = rule.match or f"attributes {{{step_attribute(rule.step)}}}"
        lines += ["", f"{op} = transform.structured.match {match} in {kernel} : ({_OP}) -> {_OP}"]
        annotations = {STEP_ATTRIBUTE: f'"{rule.step}"'} if rule.match else {}
        if rule.translation_info:
            annotations["compilation_info"] = (
                f"#iree_codegen.compilation_info<\n      lowering_config = {rule.lowering_config},"
                f"\n      translation_info = {rule.translation_info}>"
            )
        else:
            annotations["lowering_config"] = rule.lowering_config
        for name, value in annotations.items():
            param = f"{op}_{name.rpartition('.')[2]}"
            lines.append(f"{param} = transform.param.constant {value} -> {_PARAM}")
            lines.append(f'transform.annotate {op} "{name}" = {param} : {_OP}, {_PARAM}')
    body = "".join(f"    {line}\n" if line else "\n" for line in [*lines, f"transform.yield {kernel} : {_OP}"])
    return (
        "module attributes {transform.with_named_sequence} {\n"
        f"  transform.named_sequence @__kernel_config(%kernel: {_OP} {{transform.{use}}}) -> {_OP}\n"
        "      attributes {iree_codegen.tuning_spec_entrypoint} {\n"
        f"{body}  }}\n}}\n"
    )


def dropped_rules(rules: Iterable[Rule], configured_kernels: Sequence[str]) -> list[Rule]:
    """The rules that are not in force in any of the kernels, given as the compiler dumped them once configured."""
    return [rule for rule in rules if not any(_in_force(rule, kernel) for kernel in configured_kernels)]


def _in_force(rule: Rule, kernel: str) -> bool:
    marker = step_attribute(rule.step)
    op = next((line for line in kernel.splitlines() if marker in line), None)
    if op is None:
        return False
    aliases = dict(re.findall(r"^(#\w+) = (.+)$", kernel, re.MULTILINE))
    op = re.sub(r"#\w+\b(?![.<])", lambda alias: aliases.get(alias[0], alias[0]), op)
    return f"lowering_config = {rule.lowering_config}" in op and (rule.translation_info or "") in kernel
