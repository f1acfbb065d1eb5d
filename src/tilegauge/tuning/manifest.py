"""Adds to a delivery what it takes to call its module without tilegauge: the manifest, and the loader."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from pathlib import Path

import msgspec

from tilegauge.compiler.build import Binary
from tilegauge.compiler.recipe import WEIGHTS_FILE, WEIGHTS_SCOPE, reads_weights_file
from tilegauge.core.cpu_features import missing_features, usable_features
from tilegauge.core.files import write_whole
from tilegauge.frontends.delivered import LOADER_FILE, MANIFEST_FILE, Bounds, Manifest, ManifestPort
from tilegauge.frontends.folder_model import model_digest
from tilegauge.frontends.open_sizes import with_names
from tilegauge.frontends.ops.fields import FIELDS, OPS
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import is_scalar
from tilegauge.ir.guards.building import MESSAGE_START
from tilegauge.ir.ops import Type, UnreadableIr
from tilegauge.ir.reading.interface import exported_types
from tilegauge.ir.sizes import fixed_shape
from tilegauge.ir.types import DType, parse_type
from tilegauge.runtime.loader import MANIFEST_FORMAT
from tilegauge.runtime.worker.runtime import ELEMENT_TYPES
from tilegauge.targets.cpu.cross_flags import CPU_FLAG
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.target import Target
from tilegauge.tuning.session import Session

# Each after those that it imports.
_LOADER_SOURCES = (
    "core/machine.py",
    "core/cpu_features.py",
    "core/cache_layout.py",
    "runtime/worker/runtime.py",
    "runtime/worker/placement.py",
    "runtime/worker/feeding.py",
    "runtime/host_arrays.py",
    "runtime/loader.py",
)
_LOADER_HEAD = '''"""Calls the module in this folder. It needs only NumPy, iree-base-runtime and manifest.json.

import model
outputs = model.load()(name=array, ...)

This file joins several of tilegauge's, which timed and checked the module with the same code. `Model` is in the last.
"""
'''


def _port(name: str, dtype: DType, shape: Sequence[int | str | None] | None) -> ManifestPort:
    return ManifestPort(name, dtype.numpy_name, None if shape is None else list(shape), ELEMENT_TYPES[dtype.numpy_name])


def _inputs(scenario: Scenario) -> list[ManifestPort]:
    arguments, declared = scenario.program.arguments, scenario.signature.arguments
    names = scenario.signature.input_names or [f"input{at}" for at in range(len(arguments))]
    shapes = with_names(tuple(fixed_shape(type.shape) for type in arguments), scenario.open_axes)
    ports = zip(names, arguments, shapes, declared or map(str, arguments), strict=True)
    return [_port(name, type.dtype, None if is_scalar(own) else shape) for name, type, shape, own in ports]


def _entry_facts(binary: Binary, function: str) -> tuple[list[Type], list[str]]:
    """Returns the types of the tensors that the function gives, and the guards' messages, if the IR can be read."""
    with suppress(UnreadableIr):
        module = binary.ir("abi")
        messages = dict.fromkeys(op.string("message") or "" for op in module.walk("util.status.check_ok"))
        guards = [message.removeprefix(MESSAGE_START) for message in messages if message.startswith(MESSAGE_START)]
        return exported_types(module, function), guards
    return [], []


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
    if not isinstance(target, Cpu):
        return []
    features = usable_features(target.architecture, target.features)
    # LLVM goes by the name of an Arm host's core, which may imply more than an older Linux reports.
    unreported = missing_features(features) if f"{CPU_FLAG}=host" in target.flags else []
    return [feature for feature in features if feature not in unreported]


def _loader_source() -> str:
    sources = (resources.files("tilegauge").joinpath(name).read_text("utf-8") for name in _LOADER_SOURCES)
    return re.sub(r"(?m)^from tilegauge\S* import (\([^)]*\)|.*)\n", "", "\n\n".join([_LOADER_HEAD, *sources]))


def add_manifest(session: Session, scenario: Scenario, binary: Binary, origin: Manifest | None = None) -> None:
    """`origin` is the manifest of the folder whose own source was built, which knows what that source was made from."""
    assert binary.folder
    target, function = session.target, scenario.program.function.removesuffix("$async")
    parameters = [(scope, str(path)) for scope, path in scenario.parameters if path != scenario.program.weights_file]
    parameters += [(WEIGHTS_SCOPE, WEIGHTS_FILE)] * reads_weights_file(binary.folder)
    inputs, (exported, guards) = _inputs(scenario), _entry_facts(binary, function)
    op = scenario.facts.get("op", "")
    manifest = Manifest(
        format=MANIFEST_FORMAT,
        inputs=inputs,
        outputs=_outputs(scenario, exported),
        function=function,
        threads=session.settings.threads,
        cpu_features=cpu_features(target),
        iree=session.compiler.toolchain.version,
        driver=session.settings.driver,
        arch=target.arch,
        architecture=target.architecture if isinstance(target, Cpu) else None,
        parameters=parameters,
        dims=scenario.facts.get("open_dims", {}),
        fixed_dims=scenario.facts.get("dims", {}),
        precision=session.settings.precision,
        bounds=Bounds(scenario.tolerance.rtol, scenario.tolerance.atol),
        guards=guards,
        changed_inputs=[inputs[at].name for at in scenario.changed_inputs],
        has_state=scenario.has_state,
        fed_back=list(scenario.all_fed_back),
        kernel={key: value for key, value in scenario.facts.items() if key in ("op", *FIELDS)} if op in OPS else None,
        nodes=dict(scenario.nodes) if scenario.nodes else None,
        model_digest=model_digest(scenario.framework) if scenario.framework else None,
    )
    if origin:
        manifest = replace(
            manifest, fixed_dims=origin.fixed_dims, kernel=origin.kernel, model_digest=origin.model_digest
        )
    write_manifest(binary.folder, manifest)
    write_whole(binary.folder / LOADER_FILE, _loader_source())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / MANIFEST_FILE, msgspec.json.format(msgspec.json.encode(manifest), indent=2) + b"\n")
