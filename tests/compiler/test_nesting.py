"""MLIR that is nested without end is refused on every way in, and never kills our process."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kernels import sources

import tilegauge
from tilegauge.ir.ops import parse
from tilegauge.ir.reading.nesting import MAX_NESTING, parse_foreign

DEPTH = 20_000


def modules(depth):
    return "module {" * (depth + 1) + "}" * (depth + 1)


def chain(first, link, depth=DEPTH):
    """Aliases `#a0` to `#aDEPTH`, of which each holds the one before."""
    return f"#a0 = {first}\n" + "".join(f"#a{at + 1} = {link.format(f'#a{at}')}\n" for at in range(depth))


DEEP = {
    "ops": modules(DEPTH),
    "arrays": f"module attributes {{a.b = {'[' * DEPTH}{']' * DEPTH}}} {{}}",
    "types": f"func.func private @f({'tuple<' * DEPTH}i8{'>' * DEPTH})",
    "signs": f"module attributes {{a.b = affine_map<(d) -> ({'- ' * 10 * DEPTH}d)>}} {{}}",
    "aliases": chain("[]", "[{}]") + f"module attributes {{a.b = #a{DEPTH}}} {{}}",
    "locations": chain('loc("a")', 'loc("b"({}))') + f"module {{}} loc(#a{DEPTH})",
}


@pytest.mark.fast
@pytest.mark.parametrize("kind", DEEP)
def test_each_kind_of_nesting_is_refused(kind):
    with pytest.raises(tilegauge.TilegaugeError, match="nested more than"):
        parse_foreign(DEEP[kind].encode())


@pytest.mark.fast
def test_the_limit_is_the_same_for_text_and_bytecode():
    def forms(depth):
        parse(modules(depth)).raw.write_bytecode(stream := io.BytesIO())
        return modules(depth).encode(), stream.getvalue()

    assert [len(list(parse_foreign(form).walk())) for form in forms(MAX_NESTING)] == [MAX_NESTING] * 2
    for form in (*forms(MAX_NESTING + 1), *forms(1500)):
        with pytest.raises(tilegauge.TilegaugeError, match=f"more than {MAX_NESTING} levels"):
            parse_foreign(form)
    long = chain('loc("a")', 'loc("b"({}))', 1200) + "module {} loc(#a1200)"
    assert len(parse_foreign(long.encode()).places) == 1201


@pytest.mark.fast
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_named(encoding):
    with pytest.raises(tilegauge.TilegaugeError, match="byte order mark"):
        parse_foreign(modules(0).encode(encoding))


def run(line):
    done = subprocess.run([sys.executable, "-m", "tilegauge", *line.split()], capture_output=True, text=True)
    assert done.returncode in (1, 2) and "Traceback" not in done.stderr, (line, done.returncode, done.stderr)
    return " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    "verb",
    ["bench", "profile", "tune -o out", "build -o out", "extract -o out", "compare --flags-b=--iree-opt-level=O1"],
)
def test_every_verb_refuses_it(verb):
    assert "deep.mlir is nested more than" in run(f"{verb} {sources.write('deep.mlir', DEEP['ops'])}")


def test_so_does_a_folder_in_any_of_its_files():
    tilegauge.build(sources.write("own.mlir", sources.matmul()), output="out")
    for name in ("source.mlir", "spec.mlir", "rewrites.mlir"):
        folder = Path(shutil.copytree("out/own", name.removesuffix(".mlir")))
        (folder / name).write_text(DEEP["ops"])
        assert re.search("nested more than|the compiler died", run(f"check {folder}"))
