"""A failed compile names its dispatch, and where that comes from."""

import sys
from pathlib import Path

import pytest

from tilegauge.compiler.install import find_toolchain

TYPE = "tensor<8x16xf32>"
THREE_KERNELS = f"""func.func @main(%x: {TYPE}) -> {TYPE} {{
  %a = math.tanh %x : {TYPE}
  %b = util.optimization_barrier %a : {TYPE}
  %empty = tensor.empty() : {TYPE}
  %c = linalg.softmax dimension(1) ins(%b : {TYPE}) outs(%empty : {TYPE}) -> {TYPE}
  %d = util.optimization_barrier %c : {TYPE}
  %e = arith.extf %d : {TYPE} to tensor<8x16xf64>
  %f = math.erf %e : tensor<8x16xf64>
  %g = arith.truncf %f : tensor<8x16xf64> to {TYPE}
  return %g : {TYPE}
}}"""


def reason_of(cli, line):
    Path("three.mlir").write_text(THREE_KERNELS)
    (row,) = cli(f"{line} three.mlir --format json").rows
    assert row["status"] == "compile_failed"
    return row["reason"]


@pytest.mark.parametrize("verb", ["profile", "bench", "build -o out"])
def test_an_op_that_cannot_be_lowered(cli, verb):
    reason = reason_of(cli, f"{verb} --iree-input-demote-f64-to-f32=false")
    assert "math.erf" in reason and "in main_dispatch_2_" in reason and ".mlir:8" in reason


def test_a_symbol_that_the_linker_lacks(cli):
    reason = reason_of(cli, "profile --arch x86-64-v3 --iree-input-demote-f32-to-f16")
    assert "undefined symbol" in reason and "in main_dispatch_1_softmax" in reason and "from three.mlir:5" in reason


def test_a_crash_that_names_nothing(cli, own_cache, monkeypatch):
    real, tools = find_toolchain().compiler, Path("tools").absolute()
    tools.mkdir()
    (tools / "iree-compile").write_text(
        f"#!{sys.executable} -S\nimport os, subprocess, sys\n"
        f"status = subprocess.call([{real!r}, *sys.argv[1:]])\n"
        "is_whole = not any(word.startswith(('--compile-to', '--version')) for word in sys.argv)\n"
        "if status < 0 or is_whole and b'softmax' in open(sys.argv[-3], 'rb').read():\n    os.kill(os.getpid(), 11)\n"
        "sys.exit(status)\n"
    )
    (tools / "iree-compile").chmod(0o755)
    monkeypatch.setenv("IREE_TOOL_PATH", str(tools))
    reason = reason_of(cli, "profile")
    assert "died on SIGSEGV; in main_dispatch_1_softmax" in reason and "from three.mlir:5" in reason
