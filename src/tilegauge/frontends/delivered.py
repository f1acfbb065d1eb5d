"""A folder that `tune` or `build` delivered, and its manifest, which says how its module is called."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tilegauge.compiler.recipe import FLAGS_FILE, SOURCES, SPEC_FILE
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.frontends.importer import Graph, Port
from tilegauge.ir.types import io_name

MANIFEST_FILE, LOADER_FILE = "manifest.json", "model.py"
_FILES = (FLAGS_FILE, SPEC_FILE)


@dataclass(frozen=True)
class ManifestPort:
    name: str
    dtype: str  # NumPy's name
    shape: list[int | str | None] | None  # a name or None for an open size; no list for a number that is no tensor
    element_type: str  # the runtime's name


@dataclass(frozen=True)
class Manifest:
    inputs: list[ManifestPort]
    outputs: list[ManifestPort]
    function: str
    threads: int
    cpu_features: list[str]  # that the module's code may use, by LLVM's names
    iree: str  # the compiler's release
    driver: str
    arch: str  # the CPU or the GPU, as the compiler names it
    architecture: str | None  # of a CPU, as `uname -m` names it
    parameters: list[tuple[str, str]] = field(default_factory=list)  # each file's scope and path
    dims: dict[str, list[int]] = field(default_factory=dict)  # the values of each open size that it was tuned at
    changed_inputs: list[str] = field(default_factory=list)  # the names of those that a call writes to
    has_state: bool = False  # a call leaves something in the module for the next

    @property
    def graph(self) -> Graph | None:
        """What it says of the model, unless that takes or gives a number that is no tensor."""
        if any(port.shape is None for port in (*self.inputs, *self.outputs)):
            return None
        inputs, outputs = (
            tuple(Port(p.name, io_name(p.dtype), tuple("" if n is None else n for n in p.shape or ())) for p in ports)
            for ports in (self.inputs, self.outputs)
        )
        changed = tuple(at for at, port in enumerate(self.inputs) if port.name in self.changed_inputs)
        return Graph(inputs, outputs, None, None, "", changed_inputs=changed, has_state=self.has_state)


def read_manifest(folder: Path) -> Manifest | None:
    """Returns None for a folder that has none."""
    if not (path := folder / MANIFEST_FILE).is_file():
        return None
    try:
        return msgspec.json.decode(read_whole(path), type=Manifest)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise TilegaugeError(f"{path} is damaged ({error}); tune or build the model again") from error


def is_delivery(folder: Path) -> bool:
    return not folder.name.endswith(".partial") and all((folder / name).is_file() for name in _FILES)


def deliveries(folder: Path) -> list[Path]:
    """Returns the folder itself, or those that it holds."""
    found = (
        [folder] if is_delivery(folder) else sorted(filter(is_delivery, folder.iterdir())) if folder.is_dir() else []
    )
    if not found:
        raise TilegaugeError(f"{folder} is not a folder that `tilegauge tune` wrote: it has no {' and '.join(_FILES)}")
    return found


def one_delivery(folder: Path) -> Path:
    first, *others = deliveries(folder)
    if others:
        raise TilegaugeError(f"{folder} holds several winners; give one's own folder, such as {first}")
    return first


def source_in(folder: Path) -> Path:
    if not (own := [folder / name for name in SOURCES if (folder / name).is_file()]):
        raise TilegaugeError(f"{folder} has no source; give the model too")
    return own[0]
