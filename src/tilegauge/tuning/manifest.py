"""Adds to a delivery what it takes to call its module without tilegauge: the manifest, and the loader."""

import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources

import msgspec

from tilegauge.compiler.build import Binary
from tilegauge.compiler.recipe import WEIGHTS_FILE, WEIGHTS_SCOPE, reads_weights_file
from tilegauge.core.files import write_whole
from tilegauge.frontends.delivered import LOADER_FILE, MANIFEST_FILE, Manifest, ManifestPort
from tilegauge.frontends.open_sizes import with_names
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import is_scalar
from tilegauge.ir.ops import Type, UnreadableIr
from tilegauge.ir.sizes import fixed_shape
from tilegauge.ir.types import DType, parse_type
from tilegauge.runtime.worker.runtime import ELEMENT_TYPES
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.target import Target
from tilegauge.tuning.session import Session

# The features that have instructions which a compiler may choose for a model.
_USED_FEATURES = {
    "x86_64": re.compile(r"s?sse[34].*|avx2?|avxvnni|avx512(?!vp2).*|fma|f16c|bmi2?|lzcnt|movbe|popcnt|gfni"),
    "aarch64": re.compile(r"fullfp16|fp16fml|dotprod|i8mm|bf16|sve2?|sme"),
}


def _port(name: str, dtype: DType, shape: Sequence[int | str | None] | None) -> ManifestPort:
    return ManifestPort(name, dtype.numpy_name, None if shape is None else list(shape), ELEMENT_TYPES[dtype.numpy_name])


def _inputs(scenario: Scenario) -> list[ManifestPort]:
    arguments, declared = scenario.program.arguments, scenario.signature.arguments
    names = scenario.signature.input_names or [f"input{at}" for at in range(len(arguments))]
    shapes = with_names(tuple(fixed_shape(type.shape) for type in arguments), scenario.open_axes)
    ports = zip(names, arguments, shapes, declared or map(str, arguments), strict=True)
    return [_port(name, type.dtype, None if is_scalar(own) else shape) for name, type, shape, own in ports]


def _exported(binary: Binary, function: str) -> list[Type]:
    """Returns the types of the tensors that the compiled function gives, where its IR can be read."""
    with suppress(UnreadableIr, KeyError):
        functions = binary.ir("abi").symbols("util.func")
        body = functions.get(f"{function}$async") or functions[function]
        return [op.operands[0].type for op in body.walk("hal.tensor.export")]
    return []


def _outputs(scenario: Scenario, exported: Sequence[Type]) -> list[ManifestPort]:
    """The compiled function knows the ranks, which an ONNX model need not declare. Only the source knows the signs."""
    declared = scenario.signature.results or [str(type) for type in scenario.program.results or exported]
    names, ports = scenario.signature.output_names, []
    is_known = len(exported) == sum(not is_scalar(spelled) for spelled in declared)
    shapes = (type.shape for type in exported if is_known)
    for at, spelled in enumerate(declared):
        if parsed := parse_type(spelled):
            shape = None if is_scalar(spelled) else next(shapes, parsed[0])
            ports.append(_port(names[at] if names else f"output{at}", parsed[1], shape))
    return ports


def cpu_features(target: Target) -> list[str]:
    if not isinstance(target, Cpu) or target.architecture not in _USED_FEATURES:
        return []
    return sorted(filter(_USED_FEATURES[target.architecture].fullmatch, target.features))


def add_manifest(session: Session, scenario: Scenario, binary: Binary) -> None:
    assert binary.folder
    target, function = session.target, scenario.program.function.removesuffix("$async")
    parameters = [(scope, str(path)) for scope, path in scenario.parameters if path != scenario.program.weights_file]
    parameters += [(WEIGHTS_SCOPE, WEIGHTS_FILE)] * reads_weights_file(binary.folder)
    inputs = _inputs(scenario)
    manifest = Manifest(
        inputs=inputs,
        outputs=_outputs(scenario, _exported(binary, function)),
        function=function,
        threads=session.settings.threads,
        cpu_features=cpu_features(target),
        iree=session.compiler.toolchain.version,
        driver=session.settings.driver,
        arch=target.arch,
        architecture=target.architecture if isinstance(target, Cpu) else None,
        parameters=parameters,
        dims=scenario.facts.get("open_dims", {}),
        changed_inputs=[inputs[at].name for at in scenario.changed_inputs],
        has_state=scenario.has_state,
    )
    write_whole(binary.folder / MANIFEST_FILE, msgspec.json.format(msgspec.json.encode(manifest), indent=2) + b"\n")
    write_whole(
        binary.folder / LOADER_FILE, (resources.files("tilegauge.tuning.standalone") / LOADER_FILE).read_bytes()
    )
