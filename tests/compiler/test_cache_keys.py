"""A cached build is never stale."""

from pathlib import Path

import numpy as np
import pytest
from iree import runtime
from kernels import sources
from kernels.conftest import session  # noqa: F401

from tilegauge.compiler.build import Build
from tilegauge.compiler.compiler import Compiler

WITH_PARAMETER = """util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<4xf32>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = util.global.load @w : tensor<4xf32>
  %y = arith.addf %x, %w : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
IMPORT = "--iree-parameter-import=model=w.irpa --iree-parameter-import-maximum-size=1000"


def test_a_parameter_file_that_changed_is_built_in_again(cli, brief):
    line = f"{sources.write('m.mlir', WITH_PARAMETER)} {IMPORT} --input 4xf32=1 --format json --expected-output"
    for value in (1, 5):
        runtime.save_archive_file({"w": np.full(4, value, np.float32)}, "w.irpa")
        assert cli(f"bench {line} 4xf32={value + 1}").rows[0]["status"] == "ok"
    assert cli(f"tune {line} 4xf32=6 --budget 1s -o out").rows[0]["status"] == "ok"
    assert cli("check out").status == 0


@pytest.mark.parametrize(
    "flag",
    [
        "--x=libs/a b.bc",
        "--x=scope=libs/a b.bc",
        "--x=other.bc,libs/a b.bc",
        "--x=libs/a b.bc@sequence",
        "--x=libs",
        "--x=builtin.module(pass{path=libs})",
        "@flags",
    ],
)
def test_the_key_covers_what_a_flag_names(session, flag):  # noqa: F811
    def key():
        compiler = Compiler(session.compiler.toolchain, session.compiler.cache, "", 1)
        return compiler.key(Build("", (flag,)))

    Path("libs").mkdir()
    Path("libs/a b.bc").write_text("one")
    Path("flags").write_text("--x=libs\n")
    before = key()
    assert key() == before
    Path("libs/a b.bc").write_text("three")
    assert key() != before


@pytest.mark.parametrize("work", ["bench matmul --m 8 --n 8 --k 8 --compile-only", "profile m.mlir"])
def test_a_flag_that_writes_files_writes_them_every_time(cli, quick, work):
    sources.write("m.mlir", sources.matmul())
    for _ in range(2):
        assert cli(f"{work} --iree-hal-dump-executable-sources-to=dumps").status == 0
        files = list(Path("dumps").iterdir())
        assert files
        for file in files:
            file.unlink()
