"""Writes a problem's function in one of our forms, with the rules that tile it."""

from __future__ import annotations

from dataclasses import replace

from tilegauge.core.build import Rule
from tilegauge.core.loops import Loops, Operand
from tilegauge.core.problem import Program
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.copies import Copier
from tilegauge.targets.cpu.nest import Nest, accumulator, with_sum_split, with_windows_copied
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import FILL, FINISH, PRODUCT, inner, product_rules
from tilegauge.toolchain.contraction import accumulate, finish, needs_finish
from tilegauge.toolchain.mlir import Function, Value


def prepared_loops(loops: Loops, form: str, im2col: bool) -> Loops:
    """The loops that are left once the input has been padded, or its windows copied out."""
    if im2col:
        return with_windows_copied(loops.simplified()).simplified()
    padded = replace(loops, lhs=loops.lhs.with_padding_applied())
    if form == "direct":
        return padded  # IREE's pipeline knows a convolution by its full set of loops
    # IREE rebuilds a convolution that has no batch loop, and its configuration is lost on the way.
    return padded.simplified(keep=loops.parallel[0] if padded.simplified().windowed else "")


def nest_of(loops: Loops, config: CpuConfig) -> Nest:
    """`loops` are the prepared ones."""
    if config.form in ("dot", "split_k"):
        lanes = config.form == "dot"
        loops = with_sum_split(loops, config.vector_columns if lanes else config.slices, lanes)
    return Nest(loops, config.along)


def needs_unpacking(config: CpuConfig, nest: Nest) -> bool:
    """Whether the packed result differs in memory from the plain one."""
    in_order = nest.along == nest.loops.parallel[-1] and nest.columns % config.vector_columns == 0
    return config.form == "packed_both" or (config.form == "packed" and not in_order)


class LayoutWriter:
    def __init__(self, program: Program, cpu: Cpu, config: CpuConfig) -> None:
        assert program.loops
        self._program, self._cpu, self._config = program, cpu, config
        self._given = program.loops
        self._loops = prepared_loops(program.loops, config.form, config.im2col)
        self._fn = Function(program.arguments)
        self._copier = Copier(self._fn, cpu)
        self._rules: list[Rule] = []

    def write(self) -> tuple[str, tuple[Rule, ...]]:
        fn, loops, form = self._fn, self._loops, self._config.form
        lhs, rhs = self._prepared_lhs(), fn.reshape(fn.arguments[1], loops.rhs.type.shape)
        if not self._config.along:
            result = finish(fn, loops, accumulate(fn, loops, lhs, rhs, fn.zeros(loops.result.type)), self._bias(loops))
        elif form in ("packed", "packed_both"):
            result = self._packed(lhs, rhs)
        elif form in ("dot", "split_k"):
            result = self._split(lhs, rhs)
        else:
            bias = self._bias(loops)
            result = fn.kernel("result", lambda: self._finished(loops, lhs, rhs, bias))
        return fn.text(fn.reshape(result, self._program.results[0].shape)), (*self._copier.rules, *self._rules)

    def _prepared_lhs(self) -> Value:
        fn, simple = self._fn, self._given.simplified()
        lhs = fn.reshape(fn.arguments[0], simple.lhs.type.shape)
        # What is copied anyway is widened on the way, which takes the conversions out of the inner loop.
        widens = self._config.form.startswith("packed") or (self._config.along and simple.lhs.dtype.is_float)
        dtype = accumulator(simple) if widens else simple.lhs.dtype
        if self._config.im2col:
            lhs = self._copier.im2col(lhs, simple.lhs, replace(with_windows_copied(simple).lhs, dtype=dtype))
        elif any(axis.pad for axis in simple.lhs.axes):
            lhs = self._copier.pad(lhs, simple.lhs, dtype)
        return fn.reshape(lhs, self._loops.lhs.type.shape)

    def _bias(self, loops: Loops) -> Value | None:
        return self._fn.reshape(self._fn.arguments[2], loops.bias.type.shape) if loops.bias else None

    def _product(self, tiled: Loops, lhs: Value, rhs: Value) -> Value:
        dtype = accumulator(tiled)
        nest = nest_of(self._loops, self._config)
        self._rules += product_rules(self._cpu, self._config, nest, tiled, needs_finish(tiled, dtype))
        start = self._fn.zeros(replace(tiled.result.type, dtype=dtype), FILL if self._config.cache_depth else None)
        return accumulate(self._fn, tiled, lhs, rhs, start, PRODUCT)

    def _finished(self, tiled: Loops, lhs: Value, rhs: Value, bias: Value | None) -> Value:
        step = FINISH if self._config.cache_depth else None
        return finish(self._fn, tiled, self._product(tiled, lhs, rhs), bias, step)

    def _packed(self, lhs: Value, rhs: Value) -> Value:
        fn, loops, config = self._fn, self._loops, self._config
        nest, dtype = nest_of(loops, config), accumulator(loops)
        wide, tall = (lhs, rhs) if nest.wide_is_lhs else (rhs, lhs)
        tiles = {nest.along: config.vector_columns}
        sides = [self._copier.pack(wide, nest.wide, nest.along, config.vector_columns, loops.reductions, dtype)]
        if config.form == "packed_both":
            assert nest.across
            tiles = {nest.across: config.vector_rows, **tiles}
            sides.append(self._copier.pack(tall, nest.tall, nest.across, config.vector_rows, loops.reductions, dtype))
        else:
            sides.append((self._copier.widen(tall, dtype), nest.tall))
        (lhs, lhs_operand), (rhs, rhs_operand) = sides if nest.wide_is_lhs else reversed(sides)

        parallel = {loop: -(-loops.extents[loop] // tiles.get(loop, 1)) for loop in loops.parallel}
        parallel |= {inner(loop): size for loop, size in tiles.items()}
        extents = parallel | {loop: loops.extents[loop] for loop in loops.reductions}
        tiled = Loops(extents, lhs_operand, rhs_operand, Operand.over(loops.result.dtype, extents, parallel))
        if needs_unpacking(config, nest):
            bias = self._bias(loops)
            positions = {loops.parallel.index(loop): size for loop, size in tiles.items()}

            def unpacked() -> Value:
                total = fn.unpack(self._product(tiled, lhs, rhs), loops.result.type.shape, positions)
                return finish(fn, loops, total, bias)

            return fn.kernel("result", unpacked)
        channels = [loop for loop in parallel if loops.bias and loop.removesuffix(inner("")) in loops.bias.loops]
        tiled = replace(
            tiled, epilogue=loops.epilogue, bias=loops.bias and Operand.over(loops.bias.dtype, extents, channels)
        )
        bias = self._bias(tiled)
        return fn.kernel("result", lambda: self._finished(tiled, lhs, rhs, bias))

    def _split(self, lhs: Value, rhs: Value) -> Value:
        """Partial sums in one kernel. A second adds them up, and a third takes any terms left over."""
        fn, loops = self._fn, self._loops
        split = nest_of(loops, self._config).loops
        covered = split.depth * split.size(loop for loop in split.parallel if loop not in loops.parallel)
        if covered == loops.depth:
            views = fn.reshape(lhs, split.lhs.type.shape), fn.reshape(rhs, split.rhs.type.shape)
            partial = fn.kernel("partial", lambda: self._product(split, *views))
        else:

            def head(value: Value, operand: Operand) -> Value:
                return fn.regroup(fn.slice(value, (*value.type.shape[:-1], covered)), operand.type.shape)

            partial = fn.kernel("partial", lambda: self._product(split, head(lhs, split.lhs), head(rhs, split.rhs)))
        dtype = partial.type.dtype
        operands = [(partial, split.result), (fn.zeros(replace(loops.result.type, dtype=dtype)), loops.result)]
        total = fn.generic("total", split.parallel, operands, lambda x, y: fn.arithmetic("add", x, y, dtype))
        if rest := loops.depth - covered:
            left, right = (fn.slice(value, (*value.type.shape[:-1], rest), covered) for value in (lhs, rhs))
            total = accumulate(fn, loops, left, right, total)
        return finish(fn, loops, total, self._bias(loops))
