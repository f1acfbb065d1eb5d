"""Writes a problem's function in one of our forms, with the rules that tile it."""

from __future__ import annotations

from dataclasses import replace

from tilegauge.compiler.build import SpecEntry
from tilegauge.ir.contraction import accumulate, finish, needs_finish
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.program import Program
from tilegauge.targets.cpu import winograd
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.copies import Copier
from tilegauge.targets.cpu.nest import Nest
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import FILL, FINISH, PRODUCT, inner, product_rules
from tilegauge.targets.recast import accumulator, with_sum_split, with_windows_copied


def prepared_loops(loops: Loops, form: str, windows: str) -> Loops:
    """The loops that are left once the input has been padded, or its windows copied out."""
    if windows == "winograd":
        return winograd.product_loops(loops)
    if windows == "im2col":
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
        self._loops = prepared_loops(program.loops, config.form, config.windows)
        self._fn = Function(program.arguments)
        self._copier = Copier(self._fn, cpu)
        self._rules: list[SpecEntry] = []

    def write(self) -> tuple[str, tuple[SpecEntry, ...]]:
        fn, given = self._fn, self._given
        if self._config.windows == "winograd":
            transforms, bias = winograd.Transforms(fn, self._copier, given), self._bias(given)
            products = self._result(transforms.image(fn.arguments[0]), transforms.filters(fn.arguments[1]))
            result = transforms.result(products, bias)
        else:
            result = self._result(self._prepared_lhs(), fn.arguments[1])
        return fn.text(fn.reshape(result, self._program.results[0].shape)), (*self._copier.rules, *self._rules)

    def _result(self, lhs: Value, rhs: Value) -> Value:
        fn, loops, form = self._fn, self._loops, self._config.form
        lhs, rhs = fn.reshape(lhs, loops.lhs.type.shape), fn.reshape(rhs, loops.rhs.type.shape)
        if form in ("packed", "packed_both"):
            return self._packed(lhs, rhs)
        if form in ("dot", "split_k"):
            return self._split(lhs, rhs)
        bias = self._bias(loops)
        if not self._config.along:
            return finish(fn, loops, accumulate(fn, loops, lhs, rhs, fn.zeros(loops.result.type)), bias)
        return fn.kernel("result", lambda: self._finished(loops, lhs, rhs, bias))

    def _prepared_lhs(self) -> Value:
        fn, simple = self._fn, self._given.simplified()
        lhs = fn.reshape(fn.arguments[0], simple.lhs.type.shape)
        # What is copied anyway is widened on the way, which takes the conversions out of the inner loop.
        widens = self._config.form.startswith("packed") or (self._config.along and simple.lhs.dtype.is_float)
        dtype = accumulator(simple) if widens else simple.lhs.dtype
        if self._config.windows == "im2col":
            lhs = self._copier.im2col(lhs, simple.lhs, replace(with_windows_copied(simple).lhs, dtype=dtype))
        elif any(axis.pad for axis in simple.lhs.axes):
            lhs = self._copier.pad(lhs, simple.lhs, dtype)
        return lhs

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
        # IREE broadcasts the left operand and reads the right one in vectors, whichever way the tiles lie.
        (rhs, rhs_operand), (lhs, lhs_operand) = sides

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
        split, dtype = nest_of(loops, self._config).loops, accumulator(loops)
        covered = split.depth * split.size(loop for loop in split.parallel if loop not in loops.parallel)
        rest = loops.depth - covered

        def terms(value: Value, start: int, count: int) -> Value:
            return fn.slice(value, (*value.type.shape[:-1], count), start)

        def head(value: Value, operand: Operand) -> Value:
            return fn.regroup(terms(value, 0, covered), operand.type.shape)

        if rest:
            # Sliced inside the kernel, the operands are read in place. Outside, they would be copied.
            partial = fn.kernel("partial", lambda: self._product(split, head(lhs, split.lhs), head(rhs, split.rhs)))
        else:
            views = fn.reshape(lhs, split.lhs.type.shape), fn.reshape(rhs, split.rhs.type.shape)
            partial = fn.kernel("partial", lambda: self._product(split, *views))
        operands = [(partial, split.result), (fn.zeros(replace(loops.result.type, dtype=dtype)), loops.result)]
        total = fn.generic("total", split.parallel, operands, lambda x, y: fn.arithmetic("add", x, y, dtype))
        if rest:
            total = accumulate(fn, loops, terms(lhs, covered, rest), terms(rhs, covered, rest), total)
        return finish(fn, loops, total, self._bias(loops))
