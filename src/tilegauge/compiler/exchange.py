"""Passes IR between our bindings and a compiler of another release.

Bytecode does not go to an older release. Text does, but either an op's own syntax or its generic form may have changed,
so each is tried. Where neither will do, the fault is ours and not that compiler's.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.compiler.build import Failure
from tilegauge.compiler.install import Toolchain, UnsupportedRelease, compile_failure
from tilegauge.compiler.process import run
from tilegauge.core.digest import content_digest, digest
from tilegauge.core.files import make_folder, write_whole
from tilegauge.ir.ops import Op, UnreadableIr, parse
from tilegauge.ir.reading.nesting import parse_foreign

_READING_S = 600
# The compiler finds that these leave it nothing to do only once it has read its input.
_ONLY_READ = ("--compile-from=abi", "--compile-to=input", "--mlir-print-op-on-diagnostic=false")
_TEXT_FORMS = (["--mlir-print-debuginfo"], ["--mlir-print-debuginfo", "--mlir-print-op-generic"])


def _complaint(toolchain: Toolchain, source: Path) -> str | None:
    """Returns why the compiler cannot parse the file, or None if it can."""
    own, of_nothing = (
        compile_failure(run([toolchain.compiler, *_ONLY_READ, str(path), "-o", os.devnull], _READING_S))
        for path in (source, os.devnull)
    )
    return own.reason if own and not (of_nothing and own.reason.endswith(of_nothing.reason)) else None


def _complaint_about(toolchain: Toolchain, text: str) -> str | None:
    with TemporaryDirectory() as scratch:
        write_whole(path := Path(scratch, "source.mlir"), text)
        return _complaint(toolchain, path)


def _not_read(toolchain: Toolchain, complaint: str | None) -> UnsupportedRelease:
    cause = f"tilegauge cannot write this program as MLIR that IREE {toolchain.version} reads ({complaint})"
    return UnsupportedRelease(f"{cause}; that is no fault of IREE's, so give it MLIR of its own release")


def require_read(toolchain: Toolchain, text: str) -> None:
    """Raises UnsupportedRelease if MLIR that we generated has an op or a syntax that the compiler lacks."""
    if toolchain.is_foreign and (complaint := _complaint_about(toolchain, text)):
        raise _not_read(toolchain, complaint)


def _texts(module: Op, has_locations: bool) -> Iterator[str]:
    for is_generic in (False, True):
        yield str(module.raw.get_asm(enable_debug_info=has_locations, print_generic_op_form=is_generic))


def text_for(toolchain: Toolchain, module: Op, has_locations: bool = True) -> str:
    """Returns the module as text that the compiler reads, or raises UnsupportedRelease."""
    complaints = []
    for text in _texts(module, has_locations):
        if not (toolchain.is_foreign and (complaint := _complaint_about(toolchain, text))):
            return text
        complaints.append(complaint)
    raise _not_read(toolchain, complaints[0])


def readable_by(toolchain: Toolchain, source: Path, cache: Path) -> Path:
    """Returns the file itself, or a copy in the cache as text if it is bytecode that only our own release reads."""
    if not toolchain.is_foreign or source.suffix.lower() != ".mlirbc":
        return source
    copy = cache / "phases" / f"{digest(content_digest(source), toolchain.identity)}.mlir"
    with suppress(FileNotFoundError):
        os.utime(copy)
        return copy
    if _complaint(toolchain, source):
        with suppress(UnreadableIr):  # then the compiler has the last word
            text = text_for(toolchain, parse_foreign(source))
            make_folder(copy.parent)
            write_whole(copy, text)
            return copy
    return source


def write_for(toolchain: Toolchain, module: Op, path: Path) -> None:
    """Writes the module in the quickest form that the compiler reads, which goes by the content and not the name."""
    if toolchain.is_foreign:
        write_whole(path, text_for(toolchain, module))
    else:
        with path.open("wb") as stream:
            module.raw.write_bytecode(stream)


def _phase_number(dump: Path) -> int:
    return int(dump.name.split(".")[-3])  # in NAME.NUMBER.PHASE.mlir


def compiled_ir(
    toolchain: Toolchain, arguments: Sequence[str], output: Path, timeout_s: float, cwd: Path | None = None
) -> Op | Failure:
    """Runs the compiler as far as the phase that the arguments name, and returns all of its IR, to be edited."""
    unreadable, dumps = None, output.with_suffix(".phases")
    if toolchain.is_too_old:  # its output lacks the data of resources, which its dump of that phase has
        arguments = [*arguments, f"--dump-compilation-phases-to={dumps}"]
    for form in _TEXT_FORMS if toolchain.is_foreign else [["--emit-mlir-bytecode"]]:
        if failure := compile_failure(run([toolchain.compiler, *arguments, *form, "-o", str(output)], timeout_s, cwd)):
            return failure
        try:
            return parse(max(dumps.glob("*.mlir"), key=_phase_number, default=output))
        except UnreadableIr as error:
            unreadable = unreadable or error
    raise UnsupportedRelease(f"tilegauge cannot read the IR of IREE {toolchain.version} ({unreadable})")
