"""The `generated` folder: its manifest, and for each operation a source with a function for each dispatch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec

from tilegauge.api.dispatch_profiler.catalog import Dispatch, Operation, Selection
from tilegauge.compiler.build import Binary, Build, Failure, SpecEntry
from tilegauge.compiler.spec import compilation_info
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, read_whole
from tilegauge.core.overwrite import Kind, check_replaceable, write_output
from tilegauge.ir.marks import step_attribute

_SPLIT_K_FLAG = "--iree-dispatch-creation-split-matmul-reduction"
_MANIFEST = "manifest.json"
_MARK = "// Written by tilegauge. Once edited, it is compiled as it stands. "
_MANIFEST_KIND = Kind("a manifest of dispatches", rb'\{"kind": ')
_SOURCE = Kind("a source", rb"// Written by tilegauge\. ")
_BINARY = Kind("a module", rb".{0,512}IREE")
REFERENCE = Kind("an array", rb"\x93NUMPY")
COMMANDS = Kind("a list of commands", rb"[^\n]*iree-compile")
IR_DUMP = Kind("a dump of IR", rb"// -----// IR Dump")


def write_manifest(root: Path, selection: Selection) -> None:
    write_output(make_folder(root) / _MANIFEST, _MANIFEST_KIND, json.dumps(asdict(selection)) + "\n")


def read_manifest(root: Path) -> Selection | None:
    """Returns what `generate` was asked for. The dispatches follow from that and from today's device."""
    if not (path := root / _MANIFEST).exists():
        return None
    try:
        return msgspec.json.decode(read_whole(path), type=Selection)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise TilegaugeError(f"{path} is damaged; remove it, and run `generate` again") from error


def source_of(dispatches: Sequence[Dispatch]) -> tuple[str, tuple[SpecEntry, ...]]:
    """Returns a source that holds the tiles itself, and the spec entries by which to check that they took effect."""
    functions, rules = [], []
    for dispatch in dispatches:
        assert isinstance(dispatch.build, Build) and isinstance(dispatch.build.source, str)
        text = dispatch.build.source.replace("@main(", f"@{dispatch.name}(")
        text = text.replace("main_dispatch_", f"{dispatch.name}_dispatch_")  # executables beside the function
        for rule in dispatch.build.rules:
            own = replace(rule, step=f"{dispatch.configuration}_{rule.step}")
            rules.append(own)
            tiles = f"compilation_info = {compilation_info(rule)}"
            text = text.replace(step_attribute(rule.step), f"{step_attribute(own.step)}, {tiles}")
        functions.append(text)
    body = "\n".join(functions)
    return f"{_MARK}{digest(body)}\n{body}", tuple(rules)


@dataclass
class Module:
    """One operation's dispatches, which are compiled together, and their files."""

    root: Path
    operation: Operation
    flags: tuple[str, ...]
    launches: int
    members: Sequence[Dispatch]
    chosen: Sequence[Dispatch]  # the members that this command's own flags select

    def __post_init__(self) -> None:
        root, operation, launches = self.root, self.operation, self.launches
        self.program = operation.scenario.program
        self.compiled: dict[Dispatch, Binary | Failure] = {}
        self.stem = operation.name
        if operation.slices:  # split operations of one name share a folder
            self.flags += (f"{_SPLIT_K_FLAG}={operation.slices}",)
            self.stem += f"_split_k_slice_{operation.slices}"
        self.folder = root / "linalg" / operation.kind / operation.name
        self.source = self.folder / f"{self.stem}.mlir"
        # The same bytes under both of the old names: what is timed is what was verified.
        self.binaries = self.folder / f"{self.stem}_profile.vmfb", self.folder / f"{self.stem}_verify.vmfb"
        self.commands = self.folder / f"{self.stem}_commands.txt"
        self.references = root / "reference_cache" / operation.name
        self.arguments = [str(self.source), *Build(self.source, self.flags, launches=launches).all_flags]

    def edited_source(self) -> bytes | None:
        if not self.source.exists():
            return None
        content = read_whole(self.source)
        first, _, body = content.decode(errors="replace").partition("\n")
        return None if first.endswith(digest(body)) else content

    def write_source(self) -> None:
        if self.edited_source() is not None:
            raise TilegaugeError(f"{self.source} was edited; remove it to have it written again")
        text, _ = source_of(self.members)
        make_folder(self.folder)
        if not self.source.exists() or read_whole(self.source) != text.encode():
            self.remove_binaries()
            write_output(self.source, _SOURCE, text, adds=True)  # its digest has shown it to be as we wrote it
        if not (whole := self.folder / f"{self.operation.name}.mlir").exists():
            write_output(whole, _SOURCE, source_of([Dispatch(self.operation, Build(self.program.source, ()))])[0])

    def remove_binaries(self) -> None:
        for path in self.binaries:
            check_replaceable(path, _BINARY)
            path.unlink(missing_ok=True)

    def write_binaries(self, binary: Binary) -> None:
        for path in self.binaries:
            write_output(path, _BINARY, read_whole(binary.path))
