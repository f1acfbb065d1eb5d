"""A model's kernels as problems of their own, and the rules that come of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tilegauge.compiler.proof import dropped_entries
from tilegauge.core.cases import Case
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import input_values
from tilegauge.ir.lift import lift_kernels
from tilegauge.ir.program import Program
from tilegauge.targets.cpu.kernel_space import DEFAULT, KernelSpace, Tiles, is_tunable
from tilegauge.targets.cpu.plans import Plan
from tuning.modules import ADD, RELU, Module, outputs

DYNAMIC = """
func.func @main(%x: tensor<?x?x32xf32>, %w: tensor<32x48xf32>, %acc: tensor<?x48xf32>) -> tensor<?x48xf32> {
  %rows = tensor.collapse_shape %x [[0, 1], [2]] : tensor<?x?x32xf32> into tensor<?x32xf32>
  %y = linalg.matmul ins(%rows, %w : tensor<?x32xf32>, tensor<32x48xf32>) outs(%acc : tensor<?x48xf32>) -> tensor<?x48xf32>
  return %y : tensor<?x48xf32>
}
"""  # noqa: E501


def kinds():
    m = Module()
    x = m.argument([1, 14, 14, 16])
    m.results.append(m.named("conv_2d_nhwc_hwcf", x, m.argument([3, 3, 16, 32]), m.filled([1, 12, 12, 32]), stride=1))
    m.results.append(m.named("depthwise_conv_2d_nhwc_hwc", x, m.argument([3, 3, 16]), m.filled([1, 12, 12, 16]), 1))
    m.results.append(m.named("pooling_nhwc_max", x, m.empty([2, 2]), m.filled([1, 7, 7, 16], "-9.0"), stride=2))
    y, type = m.named("matmul", m.argument([24, 16]), m.weights([16, 64]), m.filled([24, 64]))
    m.results.append(
        m.op(f"linalg.softmax dimension(1) ins({y} : {type}) outs({m.empty([24, 64])[0]} : {type}) -> {type}", type)
    )
    return m


def statuses(session, phases, shapes, flags=()):
    """Of the default and the first seeds of each kernel, alone."""
    lifted, found = lift_kernels(phases.phases["flow"].read_text(), "main", shapes), {}
    kernels = [kernel for kernel in phases.dispatches.values() if is_tunable(kernel) and kernel.name in lifted]
    spaces = [
        KernelSpace(session.cpu, k, lifted[k.name].source, (*session.cpu.flags, *flags), lifted[k.name].dynamic_size)
        for k in kernels
    ]
    builds = [[space.build(tiles) for tiles in (DEFAULT, *space.seeds()[:2])] for space in spaces]
    compiled = session.compiler.compile([build for group in builds for build in group], 120)
    for kernel, group in zip(kernels, builds, strict=True):
        types = lifted[kernel.name].arguments
        case = Case(kernel.name, tuple(input_values([str(type) for type in types], ())), None)
        program = Program("", "main", types, (), None, None)
        scenario = Scenario(program, kernel.name, {}, [case].copy)
        verifier = session.executor.verifier(scenario)
        verdicts = [verifier.judge(build, compiled[build], 30, is_default=not build.rules) for build in group]
        found[kernel.ops[kernel.root].pattern.name, kernel.name] = [verdict.status for verdict in verdicts]
    return found, lifted


@pytest.mark.parametrize(
    ("plan", "wanted"),
    [
        ("default", ["conv_12x12x32x3x3x16", "conv_12x12x16x3x3", "conv_7x7x16x2x2", "matmul", "softmax"]),
        ("early_data_tiling", ["mmt4d"]),
    ],
)
def test_each_kind_of_kernel_is_lifted_and_takes_tiles(session, build, plan, wanted):
    flags = Plan((plan,)).flags
    found, _ = statuses(session, build("stock", kinds().write("kinds.mlir"), flags), [], flags)
    assert len(found) >= 5
    for word in wanted:
        assert any(word in op + name for op, name in found), (word, list(found))
    assert all(default == "unverified" and seeds and set(seeds) == {"ok"} for default, *seeds in found.values()), found


def test_a_dynamic_kernel_that_updates_its_operand_is_lifted_at_the_users_sizes(session, build):
    Path("dynamic.mlir").write_text(DYNAMIC)
    found, lifted = statuses(session, build("stock", Path("dynamic.mlir").absolute()), [(3, 7, 32), (32, 48), (21, 48)])
    (((_, name), verdicts),) = found.items()
    assert sorted(type.shape for type in lifted[name].arguments) == [(21, 32), (21, 48), (32, 48)]
    assert verdicts[1:] == ["ok"] * len(verdicts[1:]) and "tensor<?x32xf32>" in lifted[name].source


def test_a_rule_matches_its_own_kernel_and_its_equals_alone(session, build):
    m = Module()
    for rows, body in ((12, RELU), (12, ADD), (12, None), (18, RELU), (12, RELU)):
        y = m.named("matmul", m.argument([rows, 8]), m.argument([8, 32]), m.filled([rows, 32]))
        m.results.append(m.elementwise(body, y, *[m.argument([rows, 32])] * (body == ADD)) if body else y)
    source = m.write("alike.mlir")
    kernels = list(build("stock", source).dispatches.values())
    assert len({kernel.identity for kernel in kernels}) == len(kernels) == 4, "IREE itself merges the equal two"
    assert len({kernel.shape_class for kernel in kernels}) == 1

    rule = KernelSpace(session.cpu, kernels[0], "", (), 0).rule(Tiles((6, 16, 0), (3, 16, 2)), "first")
    tuned = build("ours", source, rules=[rule]).dispatches.values()
    assert [not dropped_entries([rule], [kernel]) for kernel in tuned] == [True, False, False, False]
    np.testing.assert_equal(outputs("ours/tuned.vmfb", m.inputs()), outputs("stock/tuned.vmfb", m.inputs()))

    # One more op in the epilogue's body makes it another kernel.
    *others, last = rule.patterns
    other = replace(rule, patterns=(*others, replace(last, body=last.body[:-1])))
    assert not any(kernel.step for kernel in build("ours", source, rules=[other]).dispatches.values())


def test_a_relatives_winner_becomes_a_seed_at_this_kernels_size(session, build):
    m = Module()
    m.results.append(m.named("matmul", m.argument([18, 8]), m.argument([8, 32]), m.filled([18, 32])))
    (kernel,) = build("stock", m.write("one.mlir")).dispatches.values()
    space = KernelSpace(session.cpu, kernel, "", (), 0)
    assert Tiles((18, 8, 0), (9, 8, 8)) not in space.seeds()
    space.hint([Tiles((900, 8, 0), (9, 8, 16)).knobs()])
    assert space.seeds()[1] == Tiles((18, 8, 0), (9, 8, 8))
