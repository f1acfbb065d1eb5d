"""A folder that `tune` or `build` delivered, and its manifest. Every verb and `load_model` opens one here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from tilegauge.compiler.recipe import FLAGS_FILE, MODULE, SOURCES, SPEC_FILE
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.settings import DRIVERS, TARGET_OF_DRIVER, Settings, from_options
from tilegauge.frontends.formats import needs_import, refuse_other_model
from tilegauge.frontends.importer import Graph, Node, Port
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.old_folders import migrated
from tilegauge.ir.marks import FLOPS_ATTRIBUTE
from tilegauge.ir.types import io_name
from tilegauge.runtime.loader import MANIFEST_FORMAT

MANIFEST_FILE, LOADER_FILE = "manifest.json", "model.py"
_RECIPE = (FLAGS_FILE, SPEC_FILE)


@dataclass(frozen=True)
class ManifestPort:
    name: str
    dtype: str  # NumPy's name
    shape: list[int | str | None] | None  # a name or None for an open size; no list for a number that is no tensor
    element_type: str  # the runtime's name


@dataclass(frozen=True)
class Bounds:
    """The user's own bounds on the answers. Where there are none, those of the precision hold."""

    rtol: float | None
    atol: float | None


@dataclass(frozen=True)
class SpentBudget:
    """The error that the user allowed, and what the module showed on the cases that were held out."""

    max_error: float
    error: float  # the mean
    largest_error: float
    held_out_cases: int
    error_function: str | None  # the name of the user's own, if those errors are its values
    call_error: float  # the most that one call's output may be off, as a share of its norm
    precisions: dict[str, str]  # by the layer's name


@dataclass(frozen=True)
class Manifest:
    format: int
    inputs: list[ManifestPort]
    outputs: list[ManifestPort]
    function: str
    threads: int
    cpu_features: list[str]  # that the module's code may use, by LLVM's names
    iree: str  # the compiler's release
    driver: str
    arch: str  # the CPU or the GPU, as the compiler names it
    architecture: str | None  # of a CPU, as `uname -m` names it
    parameters: list[tuple[str, str]]  # each file's scope and path
    dims: dict[str, list[int]]  # the values of each open size that it was tuned at
    fixed_dims: dict[str, int]  # the model's named sizes that are not open in the module
    precision: str  # the coarsest type that products in f32 may be made in, or `mixed` for a budget of error
    bounds: Bounds
    guards: list[str]  # the message of each
    changed_inputs: list[str]  # the names of those that a call writes to
    has_state: bool  # a call leaves something in the module for the next
    fed_back: list[tuple[int, int]]  # the positions of an output, and of the input that it becomes
    kernel: dict[str, Any] | None  # the op and the fields of a generated one
    nodes: dict[str, Node] | None = None  # of an imported model, by the names in the source's locations
    model_digest: str | None = None  # of that model's files
    error_budget: SpentBudget | None = None  # only where precision was given up

    @property
    def graph(self) -> Graph | None:
        """What the manifest says of the model, unless that takes or gives a number that is no tensor."""
        if any(port.shape is None for port in (*self.inputs, *self.outputs)):
            return None
        inputs, outputs = (
            tuple(Port(p.name, io_name(p.dtype), tuple("" if n is None else n for n in p.shape or ())) for p in ports)
            for ports in (self.inputs, self.outputs)
        )
        changed = tuple(at for at, port in enumerate(self.inputs) if port.name in self.changed_inputs)
        return Graph(inputs, outputs, self.nodes, None, "", changed_inputs=changed, has_state=self.has_state)


@dataclass(frozen=True)
class Delivered:
    folder: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def module(self) -> Path:
        return self.folder / MODULE

    @property
    def source(self) -> Path:
        if not (own := [self.folder / name for name in SOURCES if (self.folder / name).is_file()]):
            raise TilegaugeError(f"{self.folder} has no source; give the model too")
        return own[0]

    @property
    def has_our_source(self) -> bool:
        """Whether the source is a kernel that we wrote, which cannot be its own reference."""
        return FLOPS_ATTRIBUTE.encode() in read_whole(self.source)

    def problem(self, options: Mapping[str, object], path: Path | None = None) -> Mlir:
        """Returns the folder's source, or its module, or another model, to be called and checked as it was when tuned.

        What the options give comes first.
        """
        manifest = self.manifest
        problem = from_options(Mlir, {**options, "path": path or self.source, "in_bf16": manifest.precision == "bf16"})
        if manifest.error_budget:
            problem = replace(problem, call_error=manifest.error_budget.call_error)
        if problem.rtol is None and problem.atol is None:
            problem = replace(problem, rtol=manifest.bounds.rtol, atol=manifest.bounds.atol)
        if not path:
            problem = replace(problem, feed_back=problem.feed_back or manifest.fed_back)
        if path in (None, self.module):
            return replace(problem, name=self.name, is_delivered=True)
        if needs_import(problem.source) and not (problem.dims or problem.inputs or problem.cases):
            return replace(problem, dims={**manifest.fixed_dims, **manifest.dims})
        return problem

    def settings(self, settings: Settings, options: Mapping[str, Any]) -> Settings:
        """Takes the folder's target, its GPU and its threads, where none are given."""
        manifest = self.manifest
        target = options.get("target") or TARGET_OF_DRIVER[manifest.driver]
        arch = settings.arch or (manifest.arch if target != "cpu" and DRIVERS[target] == manifest.driver else None)
        threads = settings.threads if settings.threads_given else manifest.threads
        return replace(settings, target=target, arch=arch or None, threads=threads, threads_given=True)


def open_delivery(folder: Path) -> Delivered:
    """An older folder gets its manifest in today's format, in memory alone."""
    path = folder / MANIFEST_FILE
    try:
        fields = msgspec.json.decode(read_whole(path), type=dict) if path.is_file() else {"format": 0}
        number = msgspec.convert(fields.get("format", 1), int)
        if number > MANIFEST_FORMAT:
            raise TilegaugeError(
                f"{path} has format {number}, and this tilegauge reads up to {MANIFEST_FORMAT}; upgrade it"
            )
        if number < MANIFEST_FORMAT:
            fields = {**migrated(folder, fields), "format": MANIFEST_FORMAT}
        manifest = msgspec.convert(fields, Manifest)
        if manifest.driver not in TARGET_OF_DRIVER:
            raise msgspec.ValidationError(f"there is no driver {manifest.driver!r}")
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise TilegaugeError(f"{path} is damaged ({error}); tune or build the model again") from error
    return Delivered(folder, manifest)


def is_delivery(folder: Path) -> bool:
    """A folder may have been cut down to what it takes to run, or to what it takes to compile."""
    is_whole = any(all((folder / name).is_file() for name in names) for names in (_RECIPE, (MANIFEST_FILE, MODULE)))
    return is_whole and not folder.name.endswith(".partial")


def delivery_folders(folder: Path) -> list[Path]:
    """Returns the folder itself, or those that it holds."""
    if is_delivery(folder):
        return [folder]
    if not (found := sorted(filter(is_delivery, folder.glob("*")))):
        raise TilegaugeError(f"{folder} is not a folder that `tilegauge tune` wrote: it has no {' and '.join(_RECIPE)}")
    return found


def delivery_at(path: Path) -> Delivered | None:
    """Decides whether what the user names is a folder, with one delivery, or else a file."""
    refuse_other_model(path)
    if not path.is_dir():
        return None
    first, *others = delivery_folders(path)
    if others:
        raise TilegaugeError(f"{path} holds several winners; give one's own folder, such as {first}")
    return open_delivery(first)
