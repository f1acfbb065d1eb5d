"""The `generated` folder: its manifest, and for each operation a source with a function for each dispatch."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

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
    """What `generate` was asked for. The dispatches follow from that and from the device, which may since differ."""
    if not (path := root / _MANIFEST).exists():
        return None
    try:
        selection = Selection(**json.loads(read_whole(path)))
        sizes = [*selection.m, *selection.n, *selection.k, *selection.slices]
        if all(isinstance(size, int) and size > 0 for size in sizes) and all(map(str.isprintable, selection.patterns)):
            return selection
    except (ValueError, TypeError, RecursionError):
        pass
    raise TilegaugeError(f"{path} is damaged; run `generate` again")


def source_of(dispatches: Sequence[Dispatch]) -> tuple[str, tuple[SpecEntry, ...]]:
    """The tiles stand in the source, so that iree-compile needs no other file. The rules serve to check on them."""
    functions, rules = [], []
    for dispatch in dispatches:
        assert isinstance(dispatch.build, Build) and isinstance(dispatch.build.source, str)
        text = dispatch.build.source.replace("@main(", f"@{dispatch.name}(")
        for rule in dispatch.build.rules:
            assert isinstance(rule, SpecEntry)
            rules.append(own := replace(rule, step=f"{dispatch.configuration}_{rule.step}"))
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
    """One operation's. Split-K ones of one name share a folder."""

    root: Path
    operation: Operation

    @property
    def folder(self) -> Path:
        return self.root / "linalg" / self.operation.kind / self.operation.name

    @property
    def stem(self) -> str:
        return self.operation.name + f"_split_k_slice_{self.operation.slices}" * bool(self.operation.slices)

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
        first, _, body = (content := read_whole(self.source)).decode(errors="replace").partition("\n")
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
