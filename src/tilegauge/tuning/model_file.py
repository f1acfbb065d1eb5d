"""From the user's model file to a compiled module, with what is known of its signature and its kernels."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from tilegauge.compiler.build import Build, Failure
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.compiler import Compiler
from tilegauge.compiler.install import find_toolchain
from tilegauge.core.cases import Array
from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends.onnx_import import Graph, Port, fixed_sizes, import_model, read_graph
from tilegauge.frontends.problems import MLIR_SUFFIXES
from tilegauge.frontends.signature import input_values
from tilegauge.ir.origins import read_arguments, read_origins
from tilegauge.runtime import hostlock
from tilegauge.targets.torq import detect_torq
from tilegauge.tuning.session import open_session

SOURCE_SUFFIXES = (*MLIR_SUFFIXES, ".onnx")


@dataclass(frozen=True)
class Model:
    """Each field but `path` is filled in where the kind of file allows it."""

    path: Path  # what goes to the compiler, and then what came out
    graph: Graph | None = None
    inputs: Sequence[Array] = ()  # of an ONNX model, whose sizes they fixed
    kernels: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    arguments: Mapping[str, Sequence[str]] = field(default_factory=dict)
    machine: Mapping[str, Any] = field(default_factory=dict)


def port_type(port: Port, sizes: Sequence[int | str | None]) -> str:
    return (
        f"tensor<{''.join(f'{size}x' if isinstance(size, int) else '?x' for size in sizes)}{port.dtype or 'unknown'}>"
    )


def open_model(path: Path, dims: Mapping[str, int], given: Sequence[Any], settings: Settings) -> Model:
    """Imports it, if it is ONNX."""
    if path.suffix.lower() != ".onnx":
        if dims:
            raise TilegaugeError("--dim is for ONNX models, whose sizes have names; here, give sizes with --input")
        return Model(path)
    graph = read_graph(path)
    shapes = fixed_sizes(graph, dims)
    if not given and any(None in shape for shape in shapes):
        unset = dict.fromkeys(
            size for port in graph.inputs for size in port.sizes if isinstance(size, str) and size not in dims
        )
        cure = "give each input with --input" if "" in unset else "add " + " ".join(f"--dim {name}=N" for name in unset)
        raise TilegaugeError(f"{path.name} leaves sizes open; {cure}")
    inputs = input_values([port_type(port, shape) for port, shape in zip(graph.inputs, shapes, strict=True)], given)

    sizes = [array.shape for array in inputs]
    releases = [metadata.version("onnx"), find_toolchain().identity]
    key = digest([file_digest(file) for file in (path, *graph.weight_files)], sizes, releases)
    imported = make_folder(settings.cache / "imports" / key) / "model.mlirbc"
    proof = imported.with_name("digest")
    if not (imported.is_file() and proof.is_file() and proof.read_bytes() == file_digest(imported).encode()):
        with BuildCache(settings.cache).scratch() as scratch, hostlock.busy():
            import_model(path, sizes, scratch / imported.name, settings.timeout_s)
            os.replace(scratch / imported.name, imported)
            write_whole(proof, file_digest(imported))
    os.utime(imported.parent)
    return Model(imported, graph, inputs)


def compile_model(model: Model, settings: Settings, tell: Callable[[], None]) -> Model | Failure:
    """For the CPU or a GPU."""
    with open_session(settings, runs=False) as session, hostlock.busy():
        build = Build(model.path, session.target.flags)
        binary = session.compiler.compile([build], settings.timeout_s, on_poll=tell)[build]
        if isinstance(binary, Failure):
            return binary
        flow = binary.ir("flow")
        origins = read_origins(flow, model.graph.nodes if model.graph else None)
        kernels = {name: vars(origin) for name, origin in origins.items()}
        return replace(
            model, path=binary.path, machine=session.machine, kernels=kernels, arguments=read_arguments(flow)
        )


def compile_for_torq(model: Model, settings: Settings, runtime: Mapping[str, Any]) -> Model | Failure:
    """With the compiler of the environment that will run it."""
    toolchain, torq = detect_torq(settings, runtime)
    build = Build(model.path, torq.flags)
    with hostlock.busy():
        binary = Compiler(toolchain, BuildCache(settings.cache), "torq", 1).compile([build], settings.timeout_s)[build]
    return binary if isinstance(binary, Failure) else replace(model, path=binary.path)
