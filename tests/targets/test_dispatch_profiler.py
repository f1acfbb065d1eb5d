import csv
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tilegauge.cli.dispatch_profiler import _parser
from tilegauge.runtime.runner import Runner

pytestmark = pytest.mark.usefixtures("without_triton")
SIZES = "--problem-m=8 --problem-n=16 --problem-k=32"
TINY = "matmul_8x16x32_f32t_f32t_f32t"
DEFAULT = f"{TINY}_tile_config_default"
ONE = f"--device=cpu {SIZES} --dispatches={DEFAULT}"
FOLDER = Path("generated/linalg/matmul", TINY)
HEADER = (
    "Provider,op_kind,Operation,bytes,flops,batch_count,m,n,k,lhs,rhs,result,split_k_mode,split_k_slices,"
    "Tile config,Core class,Instruction class,Verification,Runtime(ms),GFLOPs"
)
F16_TILES = ["256x128_32x3", "128x256_32x3", "128x128_64x4", "128x128_32x5", "128x64_32x5", "64x64_64x5", "64x64_32x10"]


@pytest.fixture
def run(cli):
    return lambda line, *more: cli(f"dispatch-profiler {line}", *more)


def listed(outcome):
    """The dispatches that `generate` names."""
    blocks = re.findall(r"/(\w+)/\w+\.mlir\n((?:    .*\n)+)", outcome.out)
    return [f"{operation}_{tile}" for operation, tiles in blocks for tile in tiles.split()]


def table(path):
    with open(path, newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
@pytest.mark.fast
def test_the_old_flow(run, request, device):
    if device == "vulkan":
        request.getfixturevalue("lavapipe")
    where = f"--device={device} --generated-dir=work --batch-size=2"
    assert run(f"generate {where} {SIZES} --dispatches={TINY}").status == 0
    assert run(f"compile {where}").status == 0
    files = {path.name for path in Path("work", FOLDER).iterdir()}
    assert files == {f"{TINY}.mlir", f"{TINY}_profile.vmfb", f"{TINY}_verify.vmfb"}
    outcome = run(f"profile {where} --dispatches=matmul_8x16*f32t_tile --output=out.csv")
    rows = table("out.csv")
    assert outcome.status == 0 and ",".join(rows[0]) == HEADER and len(rows) == 3
    assert all(row["Verification"] == "SUCCESS" and float(row["Runtime(ms)"]) > 0 for row in rows)
    last = rows[-1]
    assert ",".join(last.values()).startswith(f"IREE Codegen,matmul,{TINY},3584,8192,1,8,16,32,f32t,f32t,f32t,N/A,N/A,")
    assert float(last["GFLOPs"]) == pytest.approx(8192e-6 / float(last["Runtime(ms)"]), abs=0.01, rel=0.01)
    assert outcome.out.split("-" * 64 + "\n")[-1].startswith(
        f"Dispatch      : {DEFAULT}\nProvider      : IREE Codegen\nOpKind        : OperationKind.Matmul\n"
        f"Operation     : {TINY}\nConfiguration : tile_config_default\n"
        "Arguments     : --batch_count=1 --m=8 --n=16 --k=32 --lhs=f32t --rhs=f32t --result=f32t\n"
        "                --split_k_mode=N/A --split_k_slices=N/A\n"
        f"Verification  : SUCCESS\nRuntime(ms)   : {last['Runtime(ms)']}\nGFLOPs        : {last['GFLOPs']}\n"
    )
    assert len(list(Path("work/generated/reference_cache", TINY).glob("*.npy"))) == 3


def test_the_seven_f16_tiles_compile_to_mma_sync(run):
    name = "matmul_3456x1024x2048_f16t_f16t_f16t"
    assert listed(run(f"generate --dispatches={name}")) == [
        f"{name}_tile_config_{t}_tensorcore_mmasync" for t in F16_TILES
    ]
    outcome = run("compile")
    assert outcome.status == 0 and "no longer has pipeline stages" in outcome.err
    module = Path("generated/linalg/matmul", name, f"{name}_profile.vmfb").read_bytes().decode("latin-1")
    entries = {re.search(r"config_(\w+)_tensorcore", entry)[1]: entry for entry in module.split(".entry ")[1:]}
    for tile in F16_TILES:
        m, n, k, _ = map(int, re.split("[x_]", tile))
        warps = int(re.search(r"\.maxntid (\d+)", entries[tile])[1]) // 32
        assert warps == (8 if 256 in (m, n) else 4)
        assert entries[tile].count("mma.sync.aligned.m16n8k16.row.col.f16") * warps * 16 * 8 * 16 == m * n * k


def test_the_built_in_problems_and_the_flags_that_choose_them(run):
    def operations(flags):
        return {name.partition("_tile_config")[0] for name in listed(run(f"generate --dry-run {flags}"))}

    types = ("f16t_f16t_f16t", "f32t_f32t_f32t", "f16t_f16t_f32t")
    old = {f"matmul_{shape}_{t}" for shape in ("256x512x128", "2560x2560x2560", "3456x1024x2048") for t in types}
    old |= {f"{stem}_{t}" for stem in ("matmul_splitk_128x128x12288", "batch_matmul_16x512x64x512") for t in types[:2]}
    convolutions = operations("--operation-kind=conv2d")
    assert operations("--op-kind=matmul --mlir-dialect=linalg") == old and operations("") == old | convolutions
    assert convolutions and all(name.startswith("conv2d_") for name in convolutions)
    added = operations("--problem-m=64:192:64,512 --problem-k=96 --dispatches=x256x96_f32")
    assert added == {f"matmul_{m}x256x96_{types[1]}" for m in (64, 128, 512)}
    assert operations("--dispatch=batch*f32t,2560*f16t_f32t") == {
        f"batch_matmul_16x512x64x512_{types[1]}",
        f"matmul_2560x2560x2560_{types[2]}",
    }
    assert run("generate --dispatches=f32t*batch").status == 2
    only = "generate --dry-run --dispatches=256x512x128_f16t_f16t_f16t"
    extra = set(listed(run(f"{only} --default-config"))) - set(listed(run(only)))
    assert extra == {"matmul_256x512x128_f16t_f16t_f16t_tile_config_default"} and not Path("generated").exists()


def test_what_iree_has_lost_is_said(run):
    f32 = run("generate --dispatches=matmul_3456x1024x2048_f32t_f32t_f32t_tile_config_128x128_16x5_tensorcore_mmasync")
    assert listed(f32)[0].endswith("128x128_16x5_simt_ffma") and "no tensor-core instruction for f32" in f32.err
    split = run("generate --dispatches=splitk*f16")
    assert "18 slices do not divide K" in split.err and "larger than the problem" in split.err
    assert re.findall(r"slice_(\d+)", split.out) == ["2", "4", "16"]
    for flag, words in {"use-wmma": "no longer has wmma", "use-mma-sync": "flag for mma.sync"}.items():
        for spelling in (f"--{flag}", f"--iree-codegen-llvmgpu-{flag}"):
            assert words in run(f"generate --dry-run --dispatches=batch {spelling}").err
    assert "it takes sm_60" in run("generate --cuda-arch=sm_50").err


@pytest.mark.parametrize(
    ("flags", "value", "shows"),
    [
        (("--iree-hal-target-backends", "--device"), "cpu", "backends=llvm-cpu"),
        (("--iree-hal-cuda-llvm-target-arch", "--cuda-arch"), "sm_86", "--iree-cuda-target=sm_86"),
        (("--iree-hal-benchmark-dispatch-repeat-count", "--batch-size"), "7", "repeat-count=7 "),
        (("--iree-flow-split-matmul-reduction", "--split-k-slices"), "4", "creation-split-matmul-reduction=4"),
        (("--mlir-print-ir-after-all", "--print-ir-after-all"), None, "--mlir-print-ir-after-all"),
        (("--benchmark-repetitions",), "9", "--benchmark_repetitions=9"),
    ],
)
def test_a_flag_reaches_the_commands(run, flags, value, shows):
    line = f"profile --dry-run {SIZES} --dispatches={DEFAULT}"
    usual = run(line).out
    assert shows not in usual and not Path("generated").exists()
    assert all(text in usual for text in ("=sm_80", "repeat-count=100", "--batch_size=100", "repetitions=5"))
    assert all(shows in run(line, f"{flag}={value}" if value else flag).out for flag in flags)


def test_the_switches_of_profile(run, monkeypatch):
    def block(flags):
        return dict(re.findall(r"^(\S+) +: (.*)", run(f"profile {ONE} {flags}").out, re.MULTILINE))

    measures, measure = [], Runner.measure
    monkeypatch.setattr(
        Runner, "measure", lambda *arguments: measures.append(arguments[1].executable) or measure(*arguments)
    )
    unverified = block("--verification-enabled=false --benchmark-repetitions=2")
    assert unverified["Verification"] == "Not verified" and float(unverified["Runtime(ms)"]) > 0
    assert [binary.launches for binary in measures] == [100, 100] and not Path("generated/reference_cache").exists()
    for flag in ("--profiling-enabled=False", "--benchmark=0 --verification-providers=numpy"):
        assert [block(flag)[label] for label in ("Verification", "GFLOPs")] == ["SUCCESS", "Not profiled"]
    assert block("--compile-only") == {} and len(measures) == 2
    assert "iree-compile" in run(f"compile {ONE} --verbose").out and "iree-compile" not in run(f"compile {ONE}").out


def test_saved_commands_run_with_stock_tools_and_sums_are_split(run, stock_tools):
    outcome = run(f"profile {ONE} --split-k-slices=4 --batch-size=1 --save-cmds --print-ir-after-all --output=out.csv")
    assert outcome.status == 0 and table("out.csv")[0]["split_k_slices"] == "4"
    passes = next(FOLDER.glob("print_ir_after_all_*.mlir")).read_text()
    assert "IR Dump After" in passes and "tensor<4x8x16xf32>" in passes
    compile, verify, _, remark = next(FOLDER.glob("*_split_k_slice_4_commands.txt")).read_text().splitlines()
    assert remark.startswith("# ok")
    for command in (compile.removesuffix(" --mlir-print-ir-after-all"), verify):
        output = subprocess.run(
            shlex.split(command), env=stock_tools, check=True, capture_output=True, text=True
        ).stdout
    assert "[SUCCESS]" in output


def test_csv_is_tagged_appended_and_never_lost(run):
    line = f"profile {ONE} --benchmark=false --output=out.csv"
    run(f"{line} --append --tags=run:first,note:=a:b")
    run(f"{line} --append --tags=run:second,note:")
    assert [(row["run"], row["note"]) for row in table("out.csv")] == [("first", "'=a:b"), ("second", "")]
    before = Path("out.csv").read_text()
    assert before.startswith(f"run,note,{HEADER}\n")
    for flags in ("--append --tags=other:1", "--tags=nocolon", "--tags=m:1", "--dispatches=nothing", "--batch-size=0"):
        assert run(f"{line} {flags}").status == 2 and Path("out.csv").read_text() == before
    run(line)
    assert len(table("out.csv")) == 1


def test_binaries_follow_their_flags_and_each_is_compiled_once(run, own_build):
    def compiles(flags, *where):
        before = len(own_build.calls("iree-compile", "module.vmfb"))
        assert run(f"compile {ONE} {flags}", *(where or ["--iree-bin-dir", own_build.folder])).status == 0
        return len(own_build.calls("iree-compile", "module.vmfb")) - before, (
            FOLDER / f"{TINY}_profile.vmfb"
        ).read_bytes()

    count, first = compiles("")
    assert count == 1 and compiles("", "--build-dir", own_build.folder.parent) == (0, first)
    count, other = compiles("--batch-size=2")
    assert count == 1 and other != first
    assert compiles("--force-compile")[0] == 1


@pytest.mark.parametrize("flag", ["--num-cpu", "-j"])
def test_the_number_of_compiles_at_once(run, flag, monkeypatch):
    jobs = []
    monkeypatch.setattr("tilegauge.api.dispatch_profiler.steps.Steps.compile", lambda s: jobs.append(s._session))
    run(f"compile {ONE} {flag} 5")
    assert jobs[0].compiler.jobs == 5


def test_a_failure_is_reported_and_spares_the_other_dispatches(run, own_build):
    refuse = 'for a; do case "$a" in *.mlir) grep -qs config_default "$a" && echo "x: error: no" && exit 1; esac; done'
    own_build.wrap("iree-compile", refuse)
    line = f"profile --device=cpu {SIZES} --dispatches={TINY} --benchmark=false --output=out.csv --iree-bin-dir"
    outcome = run(line, own_build.folder)
    assert outcome.status == 1 and f"{DEFAULT} did not compile: no" in outcome.err
    assert [row["Verification"] for row in table("out.csv")] == ["SUCCESS", "SUCCESS", "FAILED"]


@pytest.mark.parametrize(
    "name", ["generated/manifest.json", FOLDER / f"{TINY}_verify.vmfb", FOLDER / f"{TINY}_commands.txt"]
)
def test_a_file_of_the_users_is_not_replaced(run, name):
    FOLDER.mkdir(parents=True)
    Path(name).write_text("{}")
    outcomes = [run(f"{step} {ONE} --save-cmds") for step in ("generate", "compile")]
    assert any(one.status == 2 and str(name) in one.err for one in outcomes) and Path(name).read_text() == "{}"


def test_an_edited_source_is_what_runs(run):
    run(f"compile {ONE}")
    source = FOLDER / f"{TINY}.mlir"
    source.write_text(source.read_text().replace("constant 0.0", "constant 1.0"))
    outcome = run(f"profile {ONE}")
    assert outcome.status == 1 and "FAILED\nRuntime(ms)   : Not profiled" in outcome.out and "was edited" in outcome.err
    source.write_text("nonsense")
    assert run(f"compile {ONE}").status == 1 and not list(FOLDER.glob("*.vmfb"))
    assert "was edited; remove it" in run(f"generate {ONE}").err and source.read_text() == "nonsense"
    source.unlink()
    assert run(f"generate {ONE}").status == 0 and "func.func" in source.read_text()
    Path("generated/manifest.json").write_text('{"m": ["x"]}')
    assert "run `generate` again" in run("compile").err


def test_every_old_flag_is_taken_and_tested(shared):
    options = (shared / "replaces" / "dispatch-profiler-options.txt").read_text()
    flags = set(re.findall(r'"(--?[a-z][a-z-]*)",', options))
    assert len(flags) > 30 and flags <= _parser().flags
    tested = Path(__file__).read_text()
    assert [flag for flag in flags if flag not in tested and not flag.endswith(("wmma", "mma-sync"))] == []
