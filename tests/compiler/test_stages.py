"""Whole models through the one compiler: its stages, what it keeps of them, and deliveries."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from kernels.conftest import session, wrap_compiler  # noqa: F401

from tilegauge.compiler.build import Build, SpecEntry
from tilegauge.core.settings import Settings
from tilegauge.ir.reading.origins import Origin
from tilegauge.tuning.session import open_session

pytestmark = pytest.mark.fast

RELEASED = Path(__file__).parents[1] / "formats/1/folder/net"
OURS = """
stream.executable private @main_dispatch_0 {
  stream.executable.export public @main_dispatch_0_scale workgroups() -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %one, %one, %one : index, index, index
  }
  builtin.module {
    func.func @main_dispatch_0_scale(%in: !stream.binding, %out: !stream.binding) attributes {
        tilegauge.flops = 8, tilegauge.bytes = 64,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
      %zero = arith.constant 0 : index
      %factor = arith.constant dense<FACTOR> : vector<8xf32>
      %from = stream.binding.subspan %in[%zero] : !stream.binding -> memref<8xf32>
      %to = stream.binding.subspan %out[%zero] : !stream.binding -> memref<8xf32>
      %x = vector.load %from[%zero] : memref<8xf32>, vector<8xf32>
      %y = arith.mulf %x, %factor : vector<8xf32>
      vector.store %y, %to[%zero] : memref<8xf32>, vector<8xf32>
      return
    }
  }
}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = flow.dispatch @main_dispatch_0::@main_dispatch_0_scale(%x) : (tensor<8xf32>) -> tensor<8xf32>
      loc(fused["tilegauge.rewrite:rewrite_0", "Scale"])
  return %y : tensor<8xf32>
}
"""


def compiled(opened, build):
    return opened.compiler.compile([build], 120)[build]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.mlir").write_text(OURS.replace("FACTOR", "2.0"))
    return tmp_path / "own.mlir"


def test_a_build_resumes_from_the_abi_stage_and_still_has_its_rewrites(wrap_compiler):  # noqa: F811
    wrap_compiler("print(*args, file=open('commands', 'a'))")
    with open_session(Settings(), runs=False) as opened:
        stock = Build(RELEASED / "source.mlirbc", opened.target.flags)
        stage = compiled(opened, replace(stock, stop_at="abi"))
        assert any(stage.ir("abi").walk("linalg.conv_2d_nchw_fchw"))
        rewritten = replace(stock, rewrites=(RELEASED / "rewrites.mlir").read_text(), stop_at="flow")
        assert set(compiled(opened, rewritten).rewritten) == {"rewrite_0", "rewrite_1", "rewrite_3"}
        assert compiled(opened, replace(rewritten, rewrites="")).rewritten == {}
        compiled(opened, replace(stock, flags=(*stock.flags, "--iree-input-demote-f32-to-f16"), stop_at="flow"))
        assert compiled(opened, rewritten).compile_s > 0
    commands = [line for line in Path("commands").read_text().splitlines() if "--compile-to=flow" in line]
    assert ["--compile-from=abi" in command for command in commands] == [True, True, False]


def test_our_own_dispatches_are_read_and_batched(session, own):  # noqa: F811
    binary = compiled(session, Build(own, session.target.flags))
    assert binary.origins({"Scale"}, None) == {"main_dispatch_0_scale": Origin(8, 64, ["Scale"])}
    assert binary.rewritten == {"rewrite_0": {"main_dispatch_0_scale": 1}}
    assert binary.dispatches["main_dispatch_0_scale"].is_ours

    session.compiler.jobs = 1
    builds = [Build(OURS.replace("FACTOR", factor), session.target.flags) for factor in ("3.0", "3.00", "5.0")]
    first, same, other = session.compiler.compile(builds, 120).values()
    assert first.path == other.path and first.fingerprint == same.fingerprint != other.fingerprint


def test_a_models_dropped_entry_is_reported(session):  # noqa: F811
    stock = Build(RELEASED / "source.mlirbc", session.target.flags, stop_at="executable-configurations")
    dispatch = next(found for found in compiled(session, stock).dispatches.values() if "conv" in found.name)
    config = dispatch.ops[dispatch.root].lowering_config
    kept = SpecEntry("kept", config, dispatch.translation_info, patterns=dispatch.patterns, root=dispatch.root)
    lost = replace(kept, step="lost", patterns=dispatch.patterns * 2)
    assert compiled(session, replace(stock, rules=(kept, lost))).dropped == ("lost",)


def test_a_delivery_is_what_stock_iree_rebuilds(session, own, stock_tools):  # noqa: F811
    binary = compiled(session, Build(own, session.target.flags, delivery=True))
    shutil.copytree(binary.folder, out := Path("out"))
    assert {path.name for path in out.iterdir()} == {"flags.txt", "source.mlir", "spec.mlir", "tuned.vmfb"}
    subprocess.run(
        ["iree-compile", "@flags.txt", "source.mlir", "-o", "again.vmfb"], cwd=out, env=stock_tools, check=True
    )
    assert (out / "again.vmfb").read_bytes() == binary.path.read_bytes()
    session.compiler.discard(binary)
    assert not binary.path.exists() and own.exists() and binary.rewritten


def test_a_module_that_two_builds_share_goes_with_the_last(own_cache, session, own):  # noqa: F811
    flags = session.target.flags
    first, second = (compiled(session, Build(own, given)) for given in (flags, (*flags, "--mlir-disable-threading")))
    assert first.path == second.path
    session.compiler.discard(first)
    assert second.path.exists()
    session.compiler.discard(second)
    assert not second.path.exists() and compiled(session, Build(own, flags)).path.exists()
