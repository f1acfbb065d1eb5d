"""The `generated` folder: its manifest, and for each operation a source with a function for each dispatch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec

from tilegauge.api.dispatch_profiler.catalog import Dispatch, Operation, Selection
from tilegauge.compiler.build import Build, SpecEntry
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, read_whole, write_whole
from tilegauge.ir.marks import step_attribute

_MANIFEST = "manifest.json"
_MARK = "// Written by tilegauge. Once edited, it is compiled as it stands until the next `generate`. "


def write_manifest(root: Path, selection: Selection) -> None:
    write_whole(make_folder(root) / _MANIFEST, json.dumps(asdict(selection)) + "\n")


def read_manifest(root: Path) -> Selection | None:
    """Returns what `generate` was asked for. The dispatches follow from that and from today's device."""
    if not (path := root / _MANIFEST).exists():
        return None
    try:
        return msgspec.json.decode(read_whole(path), type=Selection)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise TilegaugeError(f"{path} is damaged; run `generate` again") from error


def source_of(dispatches: Sequence[Dispatch]) -> tuple[str, tuple[SpecEntry, ...]]:
    """Returns a source that holds the tiles itself, and the spec entries by which to check that they took effect."""
    functions, rules = [], []
    for dispatch in dispatches:
        assert isinstance(dispatch.build, Build) and isinstance(dispatch.build.source, str)
        text = dispatch.build.source.replace("@main(", f"@{dispatch.name}(")
        text = text.replace("@main_dispatch_", f"@{dispatch.name}_dispatch_")  # executables beside the function
        for rule in dispatch.build.rules:
            assert isinstance(rule, SpecEntry)
            own = replace(rule, step=f"{dispatch.configuration}_{rule.step}")
            rules.append(own)
            tiles = f"lowering_config = {rule.lowering_config}"
            if rule.translation_info:
                both = f"\n          {tiles},\n          translation_info = {rule.translation_info}"
                tiles = f"compilation_info = #iree_codegen.compilation_info<{both}>"
            text = text.replace(step_attribute(rule.step), f"{step_attribute(own.step)}, {tiles}")
        functions.append(text)
    body = "\n".join(functions)
    return f"{_MARK}{digest(body)}\n{body}", tuple(rules)


@dataclass(frozen=True)
class Files:
    """The paths of one operation's files. Split-K operations of one name share a folder."""

    root: Path
    operation: Operation

    @property
    def folder(self) -> Path:
        return self.root / "linalg" / self.operation.kind / self.operation.name

    @property
    def stem(self) -> str:
        name, slices = self.operation.name, self.operation.slices
        return f"{name}_split_k_slice_{slices}" if slices else name

    @property
    def source(self) -> Path:
        return self.folder / f"{self.stem}.mlir"

    @property
    def modules(self) -> tuple[Path, Path]:
        """The same bytes under both of the old names: what is timed is what was verified."""
        return self.folder / f"{self.stem}_profile.vmfb", self.folder / f"{self.stem}_verify.vmfb"

    @property
    def commands(self) -> Path:
        return self.folder / f"{self.stem}_commands.txt"

    @property
    def references(self) -> Path:
        return self.root / "reference_cache" / self.operation.name

    def edited_source(self) -> bytes | None:
        if not self.source.exists():
            return None
        content = read_whole(self.source)
        first, _, body = content.decode(errors="replace").partition("\n")
        return None if first == _MARK + digest(body) else content

    def write_source(self, text: str) -> None:
        make_folder(self.folder)
        if not self.source.exists() or read_whole(self.source) != text.encode():
            self.remove_modules()
            write_whole(self.source, text)
        if not (whole := self.folder / f"{self.operation.name}.mlir").exists():
            plain = self.operation.problem.scenario().program.source
            write_whole(whole, source_of([Dispatch(self.operation, Build(plain, ()))])[0])

    def remove_modules(self) -> None:
        for module in self.modules:
            module.unlink(missing_ok=True)
