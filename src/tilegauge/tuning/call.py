"""What a profile asks for, and the call that it comes to once the module's signature is known."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tilegauge.core.cases import Array, Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.signature import choose_function, expected_values, input_values, is_scalar
from tilegauge.ir.values import declared_types, parse_type
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.model_file import Model, port_type


@dataclass(frozen=True, kw_only=True)
class Request:
    function: str | None = None
    inputs: Sequence[Any] = ()
    expected_outputs: Sequence[Any] = ()
    rtol: float | None = None
    atol: float | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    parameters: Sequence[str | os.PathLike[str]] = ()
    device: str | None = None
    python: str | None = None
    repeat: int | None = None
    warmup: bool = True
    device_io: bool = True
    feed_back: Sequence[tuple[int | str, int | str]] = ()
    tda: str = "dmabuf"
    runtime_flags: Sequence[str] = ()
    capture: str | os.PathLike[str] | None = None

    @classmethod
    def take(cls, options: dict[str, Any]) -> Request:
        """Takes its own out of `options`. None stands for an option's default."""
        return cls(**{spec.name: value for spec in fields(cls) if (value := options.pop(spec.name, None)) is not None})


@dataclass(frozen=True)
class Call:
    function: str
    case: Case
    results: Sequence[str] | None  # their types
    expected: list[Array]
    fed_back: list[tuple[int, int]]
    device_io: bool

    @classmethod
    def of(cls, model: Model, functions: Mapping[str, Mapping[str, str]], request: Request) -> Call:
        function = choose_function(list(functions), request.function)
        arguments, results = declared_types(functions[function].get("iree.abi.declaration", ""))
        output_names: Sequence[str] = ()
        input_names: Sequence[str] = ()
        if graph := model.graph:
            inputs = list(model.inputs)
            arguments = tuple(port_type(port, array.shape) for port, array in zip(graph.inputs, inputs, strict=True))
            results = tuple(port_type(port, port.sizes) for port in graph.outputs)
            output_names, input_names = ([port.name for port in ports] for ports in (graph.outputs, graph.inputs))
        else:
            # A module from PyTorch or ONNX declares nothing, but its source shows what it takes.
            imported = model.arguments.get(f"{function.removesuffix('$async')}$async")
            takes_nothing = "(0v_" in functions[function]["repr"]  # the calling convention shows nowhere else
            arguments = arguments or (tuple(imported) if imported else () if takes_nothing else arguments)
            inputs = input_values(arguments, request.inputs)

        fed_back = []
        for output, input in request.feed_back:
            pair = (
                _position("output", output, output_names, results and len(results)),
                _position("input", input, input_names, len(inputs)),
            )
            if arguments and results and not _fits(results[pair[0]], arguments[pair[1]]):
                raise TilegaugeError(
                    f"output {output} ({results[pair[0]]}) does not fit input {input} ({arguments[pair[1]]})"
                )
            fed_back.append(pair)
        scalars = frozenset(index for index, type in enumerate(arguments or ()) if is_scalar(type))
        case = Case("inputs", tuple(inputs), None, scalars)
        return cls(
            function, case, results, expected_values(results, request.expected_outputs), fed_back, request.device_io
        )

    def set_up(self, runner: Runner) -> int:
        """Returns the time that loading took."""
        runner.give(self.case.inputs, self.case.scalars, self.device_io, self.fed_back)
        return runner.load(self.function)


def parameter_file(text: str | os.PathLike[str]) -> tuple[str, str]:
    scope, _, path = ("", "", os.fspath(text)) if os.path.isfile(text) else os.fspath(text).rpartition("=")
    if not os.path.isfile(path):
        raise TilegaugeError(f"cannot read the parameters in {path}: no such file")
    return scope, os.path.abspath(path)


def _position(kind: str, wanted: int | str, names: Sequence[str], count: Any) -> int:
    if wanted in names:
        return names.index(wanted)
    if not str(wanted).isdecimal() or (count is not None and int(wanted) >= (count or 0)):
        known = f", or one of: {', '.join(names)}" if names else ""
        raise TilegaugeError(f"--feed-back: there is no {kind} {wanted}; give its position, from 0{known}")
    return int(wanted)


def _fits(result: str, argument: str) -> bool:
    ours, theirs = parse_type(result), parse_type(argument)
    if not ours or not theirs:
        return result == argument
    sizes = zip(ours[0], theirs[0], strict=False)
    return (
        ours[1] == theirs[1]
        and len(ours[0]) == len(theirs[0])
        and all(None in pair or pair[0] == pair[1] for pair in sizes)
    )
