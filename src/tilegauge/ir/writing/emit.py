"""Writes MLIR functions out of linalg and tensor ops. Nothing that a user typed ever reaches this text."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilegauge.core.digest import digest
from tilegauge.ir.loops import Operand
from tilegauge.ir.marks import (
    BYTES_ATTRIBUTE,
    FLOPS_ATTRIBUTE,
    HALF_ATTRIBUTE,
    INTEGER_ATTRIBUTE,
    OPEN_COUNT,
    REWRITE_MARK,
    SHARED_PREFIX,
)
from tilegauge.ir.sizes import Size, Symbol, is_open, product, size_of, symbols_of, tells, typical, written
from tilegauge.ir.types import I32, DType, TensorType
from tilegauge.ir.writing.any_sizes import AnySizes
from tilegauge.ir.writing.claims import launched_count
from tilegauge.ir.writing.executable import Executable
from tilegauge.ir.writing.external import HALF_SIZE, TritonKernel

_CLAIMED_BYTES = 16 << 10  # a smaller result crosses between cores in the time that it takes to clear the counters


@dataclass(frozen=True)
class Value:
    name: str
    type: TensorType

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


@dataclass(frozen=True)
class Wiring:
    """What passes between one layer's function and the rest of its model, beside the match's arguments and result.

    A form is the target's own description of further tensors that stand for a result, such as its rows in bytes.
    """

    rounded_weights: tuple[TensorType, ...] = ()  # the codes, the scales and the zero points
    takes: tuple[int, ...] = ()  # the arguments that are handed over in the form that the function wants
    gives: tuple[Hashable, ...] = ()  # the forms in which it hands its own result over
    is_result_read: bool = True  # otherwise only those forms are


Indexed = Sequence[tuple[Value, Operand]]  # values, and how loops index them
Body = Callable[..., str]  # takes an element of each operand, and returns the output's new one


def _list(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Iterable[Value]) -> str:
    return ", ".join(str(value.type) for value in values)


def _work(flops: Size, tensors: Iterable[TensorType]) -> dict[str, Size]:
    return {FLOPS_ATTRIBUTE: flops, BYTES_ATTRIBUTE: sum(type.size_bytes for type in tensors)}


def indexing_map(loops: Iterable[str], operand: Operand) -> str:
    terms = [[loop if step == 1 else f"{loop} * {step}" for loop, step in axis.terms] for axis in operand.axes]
    return f"affine_map<({', '.join(loops)}) -> ({', '.join(map(' + '.join, terms))})>"


def _grouping(fine: Sequence[Size], coarse: Sequence[Size]) -> str:
    """Returns which dimensions of `fine` make up each dimension of `coarse`."""
    groups: list[list[int]] = []
    start = 0
    for position, extent in enumerate(coarse):
        end = len(fine) if position == len(coarse) - 1 else start + 1
        while product(fine[start:end]) != extent and end < len(fine):
            end += 1
        groups.append(list(range(start, end)))
        start = end
    return _list(map(_list, groups))


class Function:
    """A function, written an op at a time.

    `@main` is a whole program. Any other is a rewrite, which a model calls.
    """

    def __init__(
        self, arguments: Sequence[TensorType], name: str = "main", rule: str = "", wiring: Wiring | None = None
    ) -> None:
        """A function for single layers names the `rule` of their match, whose functions share equal executables."""
        self._name, self._rule, self.wiring = name, rule, wiring or Wiring()
        self._lines: list[str] = []
        self.executables: dict[str, str] = {}  # by name
        self.triton_kernels: list[TritonKernel] = []
        self.globals: dict[str, str] = {}  # by name
        self.has_scratch = False  # as one of its executables has
        self.claiming_threads = 0  # of the CPU, if its workgroups can claim their numbers by their cores
        self._depth = 1
        self._embedded: list[Value] = []
        self._uses = Counter[str]()
        self._sizes: dict[str, str] = {}  # the ops that work open sizes out, so that none is written twice
        stems = itertools.chain(("lhs", "rhs"), itertools.repeat("bias" if name == "main" else "input"))
        self.arguments = [Value(self._fresh(stem), type) for stem, type in zip(stems, arguments, strict=False)]
        self.rounded_weights = [Value(self._fresh("rounded"), type) for type in self.wiring.rounded_weights]
        self.taken: dict[int, list[Value]] = {}  # by the argument that each stands for
        self.given: dict[Hashable, Sequence[Value]] = {}  # by form

    def handed_over(self, argument: int, types: Sequence[TensorType]) -> list[Value]:
        """Returns the argument in the form that the function wants, if the layer that makes it hands that over."""
        if argument in self.wiring.takes and argument not in self.taken:
            self.taken[argument] = [Value(self._fresh("handed"), type) for type in types]
        return self.taken.get(argument, [])

    def hand_over(self, form: Hashable, values: Sequence[Value]) -> None:
        """Gives the result in one of the forms of `wiring.gives`."""
        self.given[form] = values

    def text(self, result: Value) -> str:
        return "\n".join([*self.globals.values(), *self.symbols(result).values()])

    def symbols(self, result: Value) -> dict[str, str]:
        """Returns the text of each of its executables, and last its own, by their names."""
        op, end = ("func.func", "return") if self._name == "main" else ("util.func private", "util.return")
        arguments = [*self.arguments, *self.rounded_weights, *itertools.chain(*self.taken.values())]
        results = [result, *itertools.chain(*self.given.values())]
        taken = ", ".join(f"{value.name}: {value.type}" for value in arguments if value not in self._embedded)
        head = f"{op} @{self._name}({taken}) -> {f'({_types(results)})' if self.given else result.type} {{"
        function = [head, *self._lines, f"  {end} {_names(results)} : {_types(results)}", "}", ""]
        return {**self.executables, self._name: "\n".join(function)}

    def dispatch(
        self,
        stem: str,
        code: Executable,
        operands: Sequence[Value],
        flops: Size = 0,
        is_integer: bool = False,
        rarely_read: Sequence[Value] = (),
        of_weights: bool = False,
    ) -> list[Value]:
        """Calls an executable that we wrote. `stem` is the end of its name in a profile.

        The operands that are `rarely_read` do not count among the bytes that it moves. A dispatch `of_weights` may
        be run by the compiler.
        """
        facts = _work(flops, [code.results[0], *(value.type for value in operands if value not in rarely_read)])
        if is_integer:
            facts[INTEGER_ATTRIBUTE] = 1
        is_large = typical(code.workgroups) > 1 and typical(code.results[0].size_bytes) >= _CLAIMED_BYTES
        shares = self.claiming_threads if is_large and not of_weights else 0
        text = partial(code.text, attributes=facts, shares=shares)
        name = f"{self._rule}_{stem}_{digest(text(''))[:6]}" if self._rule else self._dispatch_name(stem)
        self.executables[name] = text(name)
        self.has_scratch |= code.has_scratch or bool(shares)
        launched, sizes = code.workgroups, [(self.size(size_of(symbol)), "index") for symbol in code.symbols]
        if shares and is_open(launched):
            sizes.append((self.size(launched), "index"))
            launched = launched_count(launched, shares)
        workload = f"[{self.size(launched)}]" if is_open(code.workgroups) else ""
        if not shares:
            return self._call(name, workload, operands, sizes, code.results)
        type = TensorType((shares,), I32)
        counters = self._tensor("counters", f"flow.tensor.splat {self.constant(0, I32)} : {type}", type)
        further = [*sizes, (counters.name, str(type))]
        return self._call(name, workload, operands, further, [*code.results, type], counters)[:-1]

    def shared_dispatch(
        self, stem: str, code: Executable, operands: Sequence[Value], result: TensorType, sizes: AnySizes
    ) -> Value:
        """Calls an executable that is written for any `sizes`, so that a model compiles it once for all its layers."""
        name, values = f"{SHARED_PREFIX}{stem}_{digest(code.text('', {}))[:6]}", sizes.values
        self.executables[name] = code.text(name, {FLOPS_ATTRIBUTE: 0, BYTES_ATTRIBUTE: OPEN_COUNT})
        (workgroups,) = symbols_of(code.workgroups)
        numbers = [(self.size(values[symbol]), "index") for symbol in code.symbols]
        return self._call(name, f"[{self.size(values[workgroups])}]", operands, numbers, [result])[0]

    def call(self, name: str, operands: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
        results = [Value(self._fresh("result"), type) for type in types]
        call = f"util.call @{name}({_names(operands)}) : ({_types(operands)}) -> ({_types(results)})"
        self.write(f"{_names(results)} = {call}")
        return results

    def launch(
        self,
        stem: str,
        kernel: TritonKernel,
        programs: Size,
        operands: Sequence[Value],
        result: TensorType,
        flops: Size,
    ) -> Value:
        """Calls so many programs of a Triton kernel. Any products are of the first operand's type."""
        kernel, dtype = replace(kernel, name=self._dispatch_name(stem)), operands[0].type.dtype
        facts = _work(flops, [result, *(value.type for value in operands)])
        if flops != 0 and dtype.bits < 32:
            facts[HALF_ATTRIBUTE if dtype.is_float else INTEGER_ATTRIBUTE] = 1
        self.executables[kernel.name] = kernel.text(facts)
        self.triton_kernels.append(kernel)
        halves = [
            self._pure(f"arith.{op} {self.size(size_of(symbol))}, {self.size(HALF_SIZE)} : index")
            for symbol in kernel.symbols
            for op in ("divui", "remui")
        ]
        sizes = [(self._pure(f"arith.index_cast {half} : index to i32"), "i32") for half in halves]
        # Left to itself, IREE writes a result straight into a concatenation, however that is aligned.
        room = self._tensor("room", f"flow.tensor.empty : {self._sized(result)}", result)
        return self._call(kernel.name, f"[{self.size(programs)}]", [*operands, room], sizes, [result], room)[0]

    def _dispatch_name(self, stem: str) -> str:
        return f"main_dispatch_{len(self.executables)}_{stem}" if self._name == "main" else f"{self._name}_{stem}"

    def _call(
        self,
        name: str,
        workload: str,
        operands: Sequence[Value],
        sizes: Sequence[tuple[str, str]],
        types: Sequence[TensorType],
        tied: Value | None = None,
    ) -> list[Value]:
        """`sizes` has the name and the type of each open size that the executable takes.

        The last result is written over the `tied` operand, if there is one.
        """
        # The location lasts through the compile, and is the proof that the rewrite took effect.
        location = "" if self._name == "main" else f' loc("{REWRITE_MARK}{self._rule or self._name}")'
        results = [Value(self._fresh("result"), type) for type in types]
        taken = [*((value.name, self._sized(value.type)) for value in operands), *sizes]
        names, takes = (", ".join(column) for column in zip(*taken, strict=True))
        gives = [self._sized(value.type) for value in results]
        if tied:
            gives[-1] = f"{tied.name} as {gives[-1]}"
        call = f"flow.dispatch @{name}::@{name}{workload}({names}) : ({takes}) -> ({', '.join(gives)})"
        self.write(f"{_names(results)} = {call}{location}")
        return results

    def size(self, size: Size) -> str:
        """Returns the name of a size as an `index`. An open one is worked out from the sizes of the arguments."""
        return written(size, self._pure, self._symbol)

    def _pure(self, op: str) -> str:
        if op not in self._sizes:
            self._sizes[op] = self.scalar("size", op)
        return self._sizes[op]

    def _symbol(self, symbol: Symbol) -> str:
        axes = ((value, axis, size) for value in self.arguments for axis, size in enumerate(value.type.shape))
        value, axis, size = next(one for one in axes if tells(one[2], symbol))
        dim = self._pure(f"tensor.dim {value.name}, {self.size(axis)} : {value.type}")
        times = size // size_of(symbol)
        return dim if times == 1 else self._pure(f"arith.divui {dim}, {self.size(times)} : index")

    def _open_sizes(self, type: TensorType) -> str:
        return ", ".join(self.size(size) for size in type.shape if is_open(size))

    def _sized(self, type: TensorType) -> str:
        """Spells a type as the `flow` dialect does, with its open sizes after it."""
        return f"{type}{{{self._open_sizes(type)}}}" if is_open(*type.shape) else str(type)

    def _mixed(self, sizes: Iterable[Size]) -> str:
        return _list(self.size(size) if is_open(size) else size for size in sizes)

    def _fresh(self, stem: str) -> str:
        self._uses[stem] += 1
        return f"%{stem}" if self._uses[stem] == 1 else f"%{stem}_{self._uses[stem]}"

    def write(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def scalar(self, stem: str, op: str) -> str:
        name = self._fresh(stem)
        self.write(f"{name} = {op}")
        return name

    def _tensor(self, stem: str, op: str, type: TensorType) -> Value:
        return Value(self.scalar(stem, op), type)

    def constant(self, value: float, dtype: DType | None = None) -> str:
        """Writes a constant, which is an `index` unless `dtype` is given."""
        literal = repr(float(value)) if dtype and dtype.is_float else int(value)
        return self.scalar("constant" if value else "zero", f"arith.constant {literal} : {dtype or 'index'}")

    def submitted(self, value: Value) -> Value:
        """Ends the command buffer after the value, so that later dispatches get their memory in another allocation."""
        barrier = f"flow.tensor.barrier {value.name} : {self._sized(value.type)} on #hal.device.affinity<@__device_0>"
        return self._tensor("submitted", barrier, value.type)

    def embed(self, position: int, data: bytes) -> None:
        """Turns one of the arguments into a constant with these elements."""
        argument = self.arguments[position]
        self._embedded.append(argument)
        self.write(f'{argument.name} = arith.constant dense<"0x{data.hex()}"> : {argument.type}')

    def parameter(self, scope: str, key: str, type: TensorType) -> Value:
        """Returns a tensor that the module reads from a parameter file."""
        name = f"parameter_{key}"
        self.globals[name] = f'util.global private @{name} = #flow.parameter.named<"{scope}"::"{key}"> : {type}'
        return self._tensor("weights", f"util.global.load immutable @{name} : {type}", type)

    def parameter_in_place(self, scope: str, key: str, type: TensorType) -> Value:
        """Reads a parameter without a global. A spec makes that only once it has joined the model's initializers."""
        return self._tensor("weights", f'flow.tensor.constant #flow.parameter.named<"{scope}"::"{key}"> : {type}', type)

    def put(self, name: str, value: Value) -> None:
        """Leaves a tensor for `get` in another function. Once both are inlined, the global between them goes."""
        self.globals[name] = f"util.global private mutable @{name} : {value.type}"
        self.write(f"util.global.store {value.name}, @{name} : {value.type}")

    def get(self, name: str, type: TensorType) -> Value:
        return self._tensor("handed", f"util.global.load @{name} : {type}", type)

    def trace(self, key: str, value: Value) -> None:
        """Shows a tensor to a runner that asks for traces."""
        self.write(f'flow.tensor.trace "{key}" = [{value.name} : {self._sized(value.type)}]')

    def convert(self, scalar: str, source: DType, target: DType) -> str:
        if source == target:
            return scalar
        wider = target.size_bytes > source.size_bytes
        op = ("extf" if wider else "truncf") if target.is_float else ("extsi" if wider else "trunci")
        return self.scalar("converted", f"arith.{op} {scalar} : {source} to {target}")

    def arithmetic(self, op: str, left: str, right: str, dtype: DType) -> str:
        """`op` is `add`, `sub` or `mul`."""
        return self.scalar(op, f"arith.{op}{'f' if dtype.is_float else 'i'} {left}, {right} : {dtype}")

    def empty(self, type: TensorType) -> Value:
        return self._tensor("empty", f"tensor.empty({self._open_sizes(type)}) : {type}", type)

    def from_sizes(self, sizes: Sequence[Size], type: TensorType) -> Value:
        if len(type.shape) > 1 and len(sizes) > 1:  # IREE stores an element of a matrix over the ones after it too
            return self.reshape(self.from_sizes(sizes, TensorType((len(sizes),), type.dtype)), type.shape)
        elements = [self._pure(f"arith.index_cast {self.size(size)} : index to {type.dtype}") for size in sizes]
        return self._tensor("sizes", f"tensor.from_elements {', '.join(elements)} : {type}", type)

    def zeros(self, type: TensorType) -> Value:
        zero, empty = self.constant(0, type.dtype), self.empty(type)
        return self._tensor("zeros", f"linalg.fill ins({zero} : {type.dtype}) outs({empty}) -> {type}", type)

    def regroup(self, value: Value, shape: Sequence[Size]) -> Value:
        """Splits dimensions or joins them, in the ops that importers use, so that IREE may move it about."""
        type = TensorType(tuple(shape), value.type.dtype)
        if type == value.type:
            return value
        if len(shape) < len(value.type.shape):
            op = f"tensor.collapse_shape {value.name} {_grouping(value.type.shape, shape)}"
        else:
            groups = _grouping(shape, value.type.shape)
            op = f"tensor.expand_shape {value.name} {groups} output_shape {self._mixed(shape)}"
        return self._tensor("view", f"{op} : {value.type} into {type}", type)

    def flattened(self, value: Value, shape: Sequence[Size]) -> Value:
        """Regroups in two steps, by way of the dimensions that both shapes have in common, which suits any two."""
        ends, others = (list(itertools.accumulate(sizes, operator.mul)) for sizes in (value.type.shape, shape))
        if ends[-1] != others[-1]:  # they are equal at run time
            flat = self.regroup(value, ends[-1:])
            return self.regroup(self.cast(flat, others[-1:]), shape)
        shared = dict.fromkeys([1, *(end for end in ends if end in others)])
        common = [end // start for start, end in itertools.pairwise(shared)] or [1]
        return self.regroup(self.regroup(value, common), shape)

    def cast(self, value: Value, shape: Sequence[Size]) -> Value:
        """Returns the tensor under other sizes, which must come out the same at run time."""
        type = TensorType(tuple(shape), value.type.dtype)
        if str(type) == str(value.type):
            return Value(value.name, type)
        return self._tensor("view", f"tensor.cast {value} to {type}", type)

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        """Returns any view of the same memory. IREE leaves it where it is."""
        type = TensorType(tuple(shape), value.type.dtype)
        if type == value.type:
            return value
        op = f"flow.tensor.reshape {value.name} : {self._sized(value.type)} -> {self._sized(type)}"
        return self._tensor("view", op, type)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        """Returns the same bits as elements of another type. The last dimension changes to suit."""
        *outer, last = value.type.shape
        type = TensorType((*outer, last * value.type.dtype.bits // dtype.bits), dtype)
        op = f"flow.tensor.bitcast {value.name} : {self._sized(value.type)} -> {self._sized(type)}"
        return value if type == value.type else self._tensor("bits", op, type)

    def slice(
        self, value: Value, shape: Sequence[Size], starts: Sequence[Size] = (), steps: Sequence[Size] = ()
    ) -> Value:
        """By default it returns the beginning of every dimension."""
        type = TensorType(tuple(shape), value.type.dtype)
        if type == value.type:
            return value
        where = " ".join(map(self._mixed, (starts or [0] * len(shape), shape, steps or [1] * len(shape))))
        return self._tensor("slice", f"tensor.extract_slice {value.name}{where} : {value.type} to {type}", type)

    def between(self, value: Value, before: int, after: int, literal: str) -> Value:
        """Returns the tensor's elements in a row, between so many of one number. Its producer may write them there."""
        dtype, count = value.type.dtype, value.type.elements
        type, number = TensorType((before + count + after,), dtype), self.scalar("outside", f"arith.constant {literal}")
        whole = self._tensor("room", f"flow.tensor.empty : {self._sized(type)}", type)
        pieces: list[tuple[Size, Value]] = [(before, self.reshape(value, [count]))]
        for start, length in ((0, before), (before + count, after)):
            if length:
                end = TensorType((length,), dtype)
                pieces.append((start, self._tensor("outside", f"flow.tensor.splat {number} : {end}", end)))
        for start, piece in pieces:
            update = f"flow.tensor.update {piece.name}, {whole.name}[{self.size(start)}] : {self._sized(piece.type)}"
            whole = self._tensor("padded", f"{update} -> {whole.name} as {self._sized(type)}", type)
        return whole

    def pad(self, value: Value, operand: Operand, outside: int = 0) -> Value:
        """Applies the padding of the operand's axes."""
        type = operand.with_padding_applied().type
        if type == value.type:
            return value
        zero, widths = self.constant(outside, type.dtype), _list(axis.pad for axis in operand.axes)
        padded = self._tensor("padded", f"tensor.pad {value.name} low{widths} high{widths} {{", type)
        self.write(f"^bb0({', '.join(self._fresh('i') + ': index' for _ in type.shape)}):")
        self.write(f"  tensor.yield {zero} : {type.dtype}")
        self.write(f"}} : {value.type} to {type}")
        return padded

    def spread(self, value: Value, operand: Operand, shape: Sequence[Size]) -> Value:
        """Puts the elements into zeros of that shape, as far in and as far apart as the operand's axes say."""
        zeros, axes = self.zeros(TensorType(tuple(shape), value.type.dtype)), operand.axes
        where = f"{_list(axis.pad for axis in axes)} {_list(value.type.shape)} {_list(axis.spread for axis in axes)}"
        op = f"tensor.insert_slice {value.name} into {zeros.name}{where} : {value.type} into {zeros.type}"
        return self._tensor("spread", op, zeros.type)

    def attention(self, loops: Sequence[str], operands: Indexed, scale: float) -> Value:
        """Writes IREE's own op. Its operands are the queries, keys and values, perhaps a mask, and the output."""
        *ins, (out, _) = operands
        maps, dtype = [indexing_map(loops, operand) for _, operand in operands], out.type.dtype
        names, types = [value.name for value, _ in ins], [str(value.type) for value, _ in ins]
        for items, item in (
            (maps, indexing_map(loops, Operand(dtype, ()))),
            (names, self.constant(scale, dtype)),
            (types, str(dtype)),
        ):
            items.insert(3, item)
        taken, score = ", ".join([*names, out.name]), self._fresh("score")
        body = f"{{ ^bb0({score}: f32): iree_linalg_ext.yield {score} : f32 }}"
        op = f'"iree_linalg_ext.attention"({taken}) <{{indexing_maps = {_list(maps)}}}> ({body})'
        return self._tensor("attention", f"{op} : ({', '.join(types)}, {out.type}) -> {out.type}", out.type)

    def softmax(self, value: Value) -> Value:
        op = f"linalg.softmax dimension({len(value.type.shape) - 1}) ins({value}) outs({self.empty(value.type)})"
        return self._tensor("softmax", f"{op} -> {value.type}", value.type)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        type = TensorType(tuple(value.type.shape[index] for index in order), value.type.dtype)
        op = f"linalg.transpose ins({value}) outs({self.empty(type)}) permutation = {_list(order)}"
        return self._tensor("transposed", op, type)

    def named(self, op: str, lhs: Value, rhs: Value, out: Value) -> Value:
        operands = f"ins({lhs.name}, {rhs.name} : {lhs.type}, {rhs.type}) outs({out})"
        return self._tensor("product", f"{op} {operands} -> {out.type}", out.type)

    def generic(self, stem: str, loops: Sequence[str], operands: Indexed, body: Body, attribute: str = "") -> Value:
        """Writes a `linalg.generic`, whose last operand is its output."""
        *ins, (out, written) = operands
        kinds = _list('"parallel"' if loop in written.loops else '"reduction"' for loop in loops)
        result = self._tensor(stem, "linalg.generic {", out.type)
        self.write(f"    indexing_maps = {_list(indexing_map(loops, operand) for _, operand in operands)},")
        self.write(f"    iterator_types = {kinds}}}")
        reads = f"ins({_names(value for value, _ in ins)} : {_types(value for value, _ in ins)}) " if ins else ""
        mark = f" attrs = {{{attribute}}}" if attribute else ""
        self.write(f"    {reads}outs({out}){mark} {{")
        elements = {self._fresh("x"): value.type.dtype for value, _ in operands}
        self.write(f"^bb0({', '.join(f'{name}: {dtype}' for name, dtype in elements.items())}):")
        self._depth += 1
        self.write(f"linalg.yield {body(*elements)} : {out.type.dtype}")
        self._depth -= 1
        self.write(f"}} -> {out.type}")
        return result

    def loop(
        self, count: Size, starts: Sequence[Value], step: Callable[[str, Sequence[Value]], Sequence[Value]]
    ) -> list[Value]:
        """Writes a loop on the host. `step` takes its counter and the carried tensors, and returns the next ones."""
        counter, results = self._fresh("step"), self._fresh("ends")
        carried = [Value(self._fresh("carried"), start.type) for start in starts]
        firsts = ", ".join(
            f"{own.name} = {self._hidden(start).name}" for own, start in zip(carried, starts, strict=True)
        )
        loop = f"scf.for {counter} = {self.size(0)} to {self.size(count)} step {self.size(1)} iter_args({firsts})"
        self.write(f"{results}:{len(starts)} = {loop} -> ({_types(starts)}) {{")
        outer_sizes = dict(self._sizes)
        self._depth += 1
        ends = [self._hidden(end) for end in step(counter, list(map(self._tied, carried)))]
        self.write(f"scf.yield {_names(ends)} : {_types(ends)}")
        self._depth -= 1
        self._sizes = outer_sizes
        self.write("}")
        return [self._tied(Value(f"{results}#{at}", start.type)) for at, start in enumerate(starts)]

    def _hidden(self, value: Value) -> Value:
        """Hides where a tensor lies in its buffer. IREE gives a loop's first iteration the offset of the later ones."""
        return self._tied(self._tensor("hidden", f"util.optimization_barrier {value}", value.type))

    def _tied(self, value: Value) -> Value:
        """Tells IREE the open sizes of a tensor."""
        op = f"flow.tensor.tie_shape {value.name} : {self._sized(value.type)}"
        return self._tensor("tied", op, value.type) if is_open(*value.type.shape) else value

    def region(self, stem: str, body: Callable[[], Value]) -> Value:
        """Makes the ops of `body` one dispatch, which IREE neither splits nor fuses with another."""
        header = len(self._lines)
        self._depth += 1
        inner = body()
        self.write(f"flow.return {inner}")
        self._depth -= 1
        result = self._tensor(stem, f"flow.dispatch.region -> ({inner.type}) {{", inner.type)
        self._lines.insert(header, self._lines.pop())
        self.write("}")
        return result
