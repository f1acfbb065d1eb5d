"""A model's layers, which are the places of its matches, and the functions that single layers get.

A layer needs a function of its own if it has a configuration or rounded weights of its own, or if it hands a tensor to
another layer. That function only fetches those and calls one that is shared, so like layers compile once.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tilegauge.compiler.recipe import ROUNDED_FILE, ROUNDED_SCOPE
from tilegauge.compiler.rewrites import Call, LayerSwap, Swap
from tilegauge.core.cases import Array
from tilegauge.core.digest import digest
from tilegauge.core.errors import explained
from tilegauge.ir.guards.building import INVALID_ARGUMENT, quoted_message
from tilegauge.ir.marks import SHARED_PREFIX
from tilegauge.ir.types import I32, I64, IO_TYPES, DType, TensorType, io_name
from tilegauge.ir.writing.any_sizes import AnySizes
from tilegauge.ir.writing.emit import Function, Value, Wiring
from tilegauge.ir.writing.executable import Index, Vector
from tilegauge.targets.matches import MatchChoices
from tilegauge.targets.space import Config

_STALE = f"the weights are not those that {ROUNDED_FILE} was made from, so build the model again with its cases"


@dataclass(frozen=True)
class Layer:
    name: str  # that of its node, with a number if another layer has it too
    number: int  # among the model's layers
    rewrite: str  # the name of its match's rule
    call: Call
    producers: Mapping[int, str]  # the layer that makes an argument, for those that have one
    has_other_readers: bool  # of its result, beside the layers whose `producers` name it


@dataclass(frozen=True)
class RoundedWeights:
    arrays: Sequence[Array]  # the codes, the scales and the zero points
    checksum: int  # of the argument that they stand for


def precision_of(config: Config) -> str:
    """Returns the precision that a configuration asks for, or nothing if it keeps the model's own."""
    precision: str = getattr(config, "precision", "")
    return "" if precision == "f32" else precision


def checksum(weights: Array) -> int:
    """Returns the sum of their words, each times an odd number of its own, in 64 bits with a sign."""
    words = weights.reshape(-1).view(np.int32)
    return int(np.dot(words.astype(np.int64), np.arange(1, 2 * len(words), 2, dtype=np.int64)))


def _require_checksum(fn: Function, weights: Value, wanted: int) -> None:
    """Where the weights are in the module, the compiler works this out, and leaves nothing or a failure."""
    sizes, result = AnySizes(), TensorType((1,), I64)
    code = sizes.executable([TensorType((weights.type.size_bytes // I32.size_bytes,), I32)], result, 1)

    def add(at: Index, totals: Sequence[Vector]) -> list[Vector]:
        word = code.convert(code.load(code.inputs[0], at, 1), I64)
        return [code.multiply_add(word, code.counting(2 * at + 1, 0, 1), totals[0])]

    code.store(code.fold((0, code.inputs[0].elements, 1), [code.zeros(1, I64)], add)[0], code.outputs[0], 0)
    total = fn.shared_dispatch("checksum", code, [weights], result, sizes)
    found = fn.scalar("checksum", f"tensor.extract {total.name}[{fn.size(0)}] : {total.type}")
    is_stale = fn.scalar("is_stale", f"arith.cmpi ne, {found}, {fn.constant(wanted, I64)} : i64")
    status = fn.constant(INVALID_ARGUMENT, I32)
    fn.write(f"scf.if {is_stale} {{ util.status.check_ok {status}, {quoted_message(_STALE)} }}")


def _layers_of(rewrites: Mapping[str, MatchChoices]) -> dict[str, Layer]:
    places = [
        (occurrence, (rule, call))
        for rule, choices in rewrites.items()
        for call, occurrence in enumerate(choices.match.occurrences)
    ]
    places.sort(key=lambda place: place[0].position)
    names: dict[int | None, str] = {}  # by position
    taken, repeats = {occurrence.name for occurrence, _ in places}, Counter[str]()
    for occurrence, _ in places:
        name = occurrence.name
        while name in repeats or (name != occurrence.name and name in taken):
            repeats[occurrence.name] += 1
            name = f"{occurrence.name} ({repeats[occurrence.name]})"
        names[occurrence.position], repeats[name] = name, 1
    layers = {}
    for number, (occurrence, call) in enumerate(places):
        name = names[occurrence.position]
        producers = {at: names[position] for at, position in enumerate(occurrence.producers) if position in names}
        layers[name] = Layer(name, number, call[0], call, producers, occurrence.has_other_readers)
    return layers


class LayerFunctions:
    def __init__(self, rewrites: Mapping[str, MatchChoices], unused: Sequence[MatchChoices]) -> None:
        """`unused` are the matches that take no rewrite. They read their arguments as any other op does."""
        self._rewrites = rewrites
        self.layers = _layers_of(rewrites)
        read = {at for choices in unused for one in choices.match.occurrences for at in one.producers}
        for name, layer in self.layers.items():
            if rewrites[layer.rewrite].match.occurrences[layer.call[1]].position in read:
                self.layers[name] = replace(layer, has_other_readers=True)
        self._rounded: Mapping[tuple[str, str], RoundedWeights] = {}
        self._folder = Path()
        self._parameters: dict[str, Array] = {}  # by key
        self._shared: dict[tuple[str, Config, Wiring], tuple[Swap, Function]] = {}

    def use(self, rounded: Mapping[tuple[str, str], RoundedWeights], folder: Path) -> None:
        """Takes weights by layer and precision. The folder gets their files, and must outlast the builds."""
        self._rounded, self._folder = rounded, folder

    def swaps(
        self, configs: Mapping[str, Config], plain: Mapping[str, Config], guards: bool, hands_over: bool = True
    ) -> list[LayerSwap]:
        """Returns the functions of the layers that need one. `configs` are by layer, and `plain` by rule.

        With `guards`, a function that has rounded weights fails if the model has others than they were made from.
        """
        wirings, sources = self._wired(configs, hands_over)
        swaps = []
        for name, wiring in wirings.items():
            layer, config = self.layers[name], configs[name]
            if wiring != Wiring() or config != plain[layer.rewrite] or (name, precision_of(config)) in self._rounded:
                swap = self.swap(layer, config, f"layer_{layer.number}", wiring, sources[name], guards)
                producers = {at: self.layers[layer.producers[at]].call for at in wiring.takes}
                swaps.append(LayerSwap(layer.call, swap, producers, wiring.is_result_read))
        return swaps

    def _wired(
        self, configs: Mapping[str, Config], hands_over: bool
    ) -> tuple[dict[str, Wiring], dict[str, dict[int, str]]]:
        """Returns each layer's hand-overs, and the globals from which it takes arguments."""
        gives: dict[str, list[Hashable]] = defaultdict(list)
        sources: dict[str, dict[int, str]] = defaultdict(dict)
        read = {name for name, layer in self.layers.items() if layer.has_other_readers}
        for name, layer in self.layers.items():
            wanted = self._rewrites[layer.rewrite].wanted(configs[name]) if hands_over and name in configs else {}
            for argument, maker in layer.producers.items():
                producer, form = self.layers[maker], wanted.get(argument)
                forms = list(dict.fromkeys([*gives[maker], form]))
                if form and maker in configs and self._rewrites[producer.rewrite].can_give(configs[maker], forms):
                    gives[maker], sources[name][argument] = forms, _handed(producer, forms.index(form))
                else:
                    read.add(maker)
        wirings = {
            name: Wiring((), tuple(sources[name]), tuple(gives[name]), name in read or not gives[name])
            for name in configs
        }
        return wirings, sources

    def swap(
        self,
        layer: Layer,
        config: Config,
        name: str,
        wiring: Wiring | None = None,
        sources: Mapping[int, str] | None = None,
        guards: bool = False,
    ) -> Swap:
        """Returns a function of that name for one layer, which takes the match's arguments and gives its result."""
        match, precision = self._rewrites[layer.rewrite].match, precision_of(config)
        fn, rounded, operands = Function(match.arguments, name), self._rounded.get((layer.name, precision)), []
        for number, array in enumerate(rounded.arrays if rounded else ()):
            key, type = f"{layer.number}_{precision}_{number}", TensorType(array.shape, _dtype_of(array))
            operands.append(fn.parameter_in_place(ROUNDED_SCOPE, key, type))
            self._parameters[key] = array
        if rounded and guards and match.rhs:
            _require_checksum(fn, fn.arguments[match.rhs.argument], rounded.checksum)
        wiring = replace(wiring or Wiring(), rounded_weights=tuple(value.type for value in operands))
        shared, written = self._shared_function(layer.rewrite, config, wiring)
        for argument, values in written.taken.items():
            source = (sources or {})[argument]
            operands += [fn.get(f"{source}_{at}", value.type) for at, value in enumerate(values)]
        targets = {
            f"{_handed(layer, wiring.gives.index(form))}_{at}": value.type
            for form, values in written.given.items()
            for at, value in enumerate(values)
        }
        result, *given = fn.call(shared.name, [*fn.arguments, *operands], [match.result_type, *targets.values()])
        for target, value in zip(targets, given, strict=True):
            fn.put(target, value)
        return replace(shared, name=name, symbols={**shared.symbols, **fn.symbols(result)}, globals=fn.globals)

    def _shared_function(self, rule: str, config: Config, wiring: Wiring) -> tuple[Swap, Function]:
        if (rule, config, wiring) not in self._shared:
            choices = self._rewrites[rule]
            name = f"{SHARED_PREFIX}{digest(rule, config.knobs(), repr(wiring))[:8]}"
            fn = Function(choices.match.arguments, name, rule, wiring)
            self._shared[rule, config, wiring] = choices.written(fn, config, name), fn
        return self._shared[rule, config, wiring]

    def tracing(self, layer: Layer, arguments: Sequence[int]) -> LayerSwap:
        """Returns a function that traces some arguments, under their `trace_key`, and then calls the match's own."""
        match, name = self._rewrites[layer.rewrite].match, f"layer_{layer.number}"
        fn = Function(match.arguments, name)
        for argument in arguments:
            fn.trace(trace_key(layer, argument), fn.arguments[argument])
        (result,) = fn.call(layer.rewrite, fn.arguments, [match.result_type])
        return LayerSwap(layer.call, Swap(name, match, "traced", fn.symbols(result)))

    def parameter_file(self, swaps: Sequence[LayerSwap]) -> Path | None:
        """Returns a file with the rounded weights that the functions read, if they read any."""
        texts = (text for layer in swaps for text in layer.swap.symbols.values())
        keys = (key for text in texts for key in re.findall(rf'"{ROUNDED_SCOPE}"::"(\w+)"', text))
        used = {key: self._parameters[key] for key in keys}
        if not used:
            return None
        from iree.runtime import ParameterIndex

        path, index = self._folder / f"{digest(list(used))}.irpa", ParameterIndex()
        if not path.exists():
            for key, array in used.items():
                index.add_buffer(key, array.reshape(-1).view(np.uint8))
            with explained(f"cannot write {path}"):
                path.touch()  # IREE would make it for its owner and group alone
                index.create_archive_file(str(path))
        return path


def trace_key(layer: Layer, argument: int) -> str:
    return f"{layer.number} {argument}"


def _handed(producer: Layer, form: int) -> str:
    return f"layer_{producer.number}_form_{form}"


def _dtype_of(array: Array) -> DType:
    """In the code that is written, integers have no sign."""
    return IO_TYPES[str(io_name(array.dtype.name)).removeprefix("u")]
