"""Faults planted in the rewrites and their micro-kernels. Each must be caught, and cost only its own rewrite."""

import random
from dataclasses import replace

import numpy as np
import pytest
from graphs import normal, save_onnx
from kernels import sources

from tilegauge import Mlir
from tilegauge.ir.access import Access
from tilegauge.ir.types import I32
from tilegauge.ir.writing.executable import Executable, Vector
from tilegauge.targets.cpu.finisher import Finisher
from tilegauge.targets.cpu.microkernels.dots import Dots
from tilegauge.targets.cpu.panels import Panels
from tilegauge.targets.cpu.space import MatchSpace
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.final_build import FinalBuilds
from tilegauge.tuning.rewrite_check import RewriteCheck
from tilegauge.tuning.tuner import tune_problem

# A convolution less an offset for each channel (a bias, or a zero point's share), then a mean over all its pixels.
MODEL = """!image = tensor<1x{size}x{size}x{channels}x{operand}>
!filters = tensor<3x3x{channels}x{filters}x{operand}>
!sums = tensor<1x{out}x{out}x{filters}x{total}>
#all = affine_map<(b, h, w, f) -> (b, h, w, f)>
#channel = affine_map<(b, h, w, f) -> (f)>
func.func @main(%x: !image, %w: !filters, %offsets: tensor<{filters}x{total}>) -> tensor<{filters}xf32> {{
  %zero = arith.constant {zero} : {total}
  %empty = tensor.empty() : !sums
  %start = linalg.fill ins(%zero : {total}) outs(%empty : !sums) -> !sums
  %sums = linalg.conv_2d_nhwc_hwcf ins(%x, %w : !image, !filters) outs(%start : !sums) -> !sums
  %y = linalg.generic {{indexing_maps = [#all, #channel, #all], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}}
      ins(%sums, %offsets : !sums, tensor<{filters}x{total}>) outs(%empty : !sums) {{
    ^bb0(%sum: {total}, %offset: {total}, %out: {total}):
      %less = arith.sub{kind} %sum, %offset : {total}
      linalg.yield %less : {total}
  }} -> !sums
  %zeros = arith.constant dense<0.0> : tensor<{filters}xf32>
  %pooled = linalg.generic {{indexing_maps = [#all, #channel], iterator_types = ["reduction", "reduction", "reduction", "parallel"]}}
      ins(%y : !sums) outs(%zeros : tensor<{filters}xf32>) {{
    ^bb0(%value: {total}, %so_far: f32):
      %real = {to_float}
      %size = math.absf %real : f32
      %more = arith.addf %size, %so_far : f32
      linalg.yield %more : f32
  }} -> tensor<{filters}xf32>
  return %pooled : tensor<{filters}xf32>
}}"""  # noqa: E501
TYPES = {
    "f32": ("f32", "f32", "arith.negf %value : f32"),
    "f16": ("f16", "f16", "arith.extf %value : f16 to f32"),
    "int8": ("i8", "i32", "arith.sitofp %value : i32 to f32"),
}


def model(name):
    rng, (operand, total, to_float) = random.Random(f"{name}0"), TYPES[name]
    size, kind = rng.randrange(21, 40, 2), "i" if name == "int8" else "f"
    sizes = {"size": size, "out": size - 2, "channels": rng.randint(16, 24), "filters": rng.randrange(17, 32, 2)}
    types = {"operand": operand, "total": total, "kind": kind, "zero": "0" if kind == "i" else "0.0"}
    return sources.write("model.mlir", MODEL.format(**sizes, **types, to_float=to_float))


def skip_an_edge_tile(patch):
    """The last pixel's last, partial vector is lost."""
    store = Finisher.store

    def mutated(self, vector, position, count):
        code, result = self._code, self._match.result
        is_inside = count == vector.lanes or code.below(position(result) + count, self._match.result_type.elements)
        store(self, code.select(is_inside, vector, code.zeros(vector.lanes, vector.dtype)), position, count)

    patch.setattr(Finisher, "store", mutated)


def drop_a_sign(patch):
    multiply_add = Executable.multiply_add

    def mutated(self, left, right, total):
        return multiply_add(self, left, self.apply(f"math.abs{'f' if right.dtype.is_float else 'i'}", right), total)

    patch.setattr(Executable, "multiply_add", mutated)
    group = Dots._group

    def of_seven_bits(self, tile, *arguments):
        code, word = tile.code, group(self, tile, *arguments)
        elements = code.bitcast(word, self.panels.recoding.stored)
        masked = code.apply("arith.andi", elements, code.constant("127", elements.lanes, elements.dtype))
        return code.bitcast(masked, word.dtype)

    patch.setattr(Dots, "_group", of_seven_bits)


def drop_the_zero_point(patch):
    finish = Finisher.finish

    def mutated(self, sums, position, count):
        bare = Finisher(self._code, replace(self._match, epilogue=()), self._along)
        finish(bare, sums, position, count)

    patch.setattr(Finisher, "finish", mutated)


def saturate_the_sums(patch):
    multiply_add = Executable.multiply_add

    def mutated(self, left, right, total) -> Vector:
        op, limit = ("minimumf", "4.0") if total.dtype.is_float else ("minsi", "32767")
        ceiling = self.constant(limit, total.lanes, total.dtype)
        return self.apply(f"arith.{op}", multiply_add(self, left, right, total), ceiling)

    patch.setattr(Executable, "multiply_add", mutated)
    step = Dots.step

    def in_16_bits(self, tile, *arguments):
        totals = step(self, tile, *arguments)
        return [tile.code.apply("arith.minsi", x, tile.code.constant("32767", x.lanes, x.dtype)) for x in totals]

    patch.setattr(Dots, "step", in_16_bits)


def swap_two_axes(patch):
    """The result is stored with its rows for columns. The mean over all pixels cannot tell."""
    start = MatchSpace.__init__

    def mutated(self, cpu, match, *more):
        _, h, w, _ = match.loops.parallel
        strides = {**match.result.strides, h: match.result.stride(w), w: match.result.stride(h)}
        start(self, cpu, replace(match, result=Access(strides)), *more)

    patch.setattr(MatchSpace, "__init__", mutated)


MUTATIONS = [skip_an_edge_tile, drop_a_sign, drop_the_zero_point, saturate_the_sums, swap_two_axes]


def faults_of_each_rewrite(session, path):
    scenario = session.scenario(Mlir(path))
    space = session.space(scenario)
    check = RewriteCheck(session, space, Budget(0, 1e6, lambda *_: None))
    plans = {plan.layout: plan for plan in reversed(space.seeds())}
    return {layout: check.faults(plan).get("rewrite_0", "") for layout, plan in plans.items()}


@pytest.mark.parametrize("name", TYPES)
def test_each_fault_is_caught_in_each_rewrite(session, name):
    path = model(name)
    assert set(faults_of_each_rewrite(session, path).values()) == {""}
    for mutation in MUTATIONS:
        with pytest.MonkeyPatch.context() as patch:
            mutation(patch)
            faults = faults_of_each_rewrite(session, path)
        assert faults and all(fault.startswith("wrong: alone") for fault in faults.values()), (mutation, faults)


def forget_the_column_sums(patch):
    patch.setattr(Panels, "column_sums", lambda _, code, panel, first, lanes: code.zeros(lanes, I32))


def forget_the_row_sums(patch):
    patch.setattr(Dots, "needs_row_sums", False)


def pad_with_zeros(patch):
    """The byte that stands for zero is the zero point."""
    start = MatchSpace.__init__
    patch.setattr(MatchSpace, "__init__", lambda self, cpu, match, *_: start(self, cpu, replace(match, outside="0")))


def test_each_fault_is_caught_behind_a_requantization(session):
    text = """g (uint8[1,12,9,9] x) => (uint8[1,21,9,9] y) {
        y = QLinearConv<pads=[1,1,1,1]>(x, scale, zero, filters, scales, some, coarse, zero)
    }"""
    constants = {"scale": np.float32(0.02), "scales": abs(normal(21)) / 100, "coarse": np.float32(0.3)}
    filters = (normal(21, 12, 3, 3) * 20).astype(np.int8)
    path = save_onnx(text, **constants, filters=filters, zero=np.uint8(120), some=np.int8(3))
    assert set(faults_of_each_rewrite(session, path).values()) == {""}
    mutations = [skip_an_edge_tile, drop_a_sign, saturate_the_sums, forget_the_column_sums, forget_the_row_sums]
    for mutation in [*mutations, pad_with_zeros]:
        with pytest.MonkeyPatch.context() as patch:
            mutation(patch)
            faults = faults_of_each_rewrite(session, path)
        assert faults and all(fault.startswith("wrong: alone") for fault in faults.values()), (mutation, faults)


def test_a_fault_that_the_whole_model_cannot_show_is_not_delivered(session, no_waves, monkeypatch):
    swap_two_axes(monkeypatch)
    problem, budget = Mlir(model("f32")), Budget(0, 1e9, lambda *_: None)
    finals = FinalBuilds(session, session.scenario(problem), budget)
    finals.default_verdict()
    assert finals.judge(finals.space.build(finals.space.seeds()[0])).status == "ok"
    row = tune_problem(session, problem, budget, None).row
    assert row["rewrites"] == [] and row["dropped_rules"][0]["reason"].startswith("wrong: alone")
