"""What `compare` tells a compiler engineer: what changed, where B goes wrong, and what its build costs."""

import json
import subprocess
from pathlib import Path

import pytest
from graphs import normal, save_onnx
from kernels import sources
from kernels.test_own_mlir import SPOILER

import tilegauge
from reports.made import failed, model, row, save
from tilegauge.api.check import check
from tilegauge.ir.reading.schedules_text import Schedule, read_schedules

QUICK = {"budget": 0.05, "threads": 1}
BUILD_KEYS = ("compile_ns", "module_bytes", "dispatch_count")
# The spoiler changes the constant, which only the kernel in the middle has.
THREE_STEPS = """!t = tensor<32x32xf32>
func.func @main(%x: !t, %w: !t) -> !t {
  %empty = tensor.empty() : !t
  %s = linalg.softmax dimension(1) ins(%x : !t) outs(%empty : !t) -> !t
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !t) -> !t
  %p = linalg.matmul ins(%s, %w : !t, !t) outs(%zeros : !t) -> !t
  %g = math.tanh %p : !t
  %r = linalg.softmax dimension(0) ins(%g : !t) outs(%empty : !t) -> !t
  return %r : !t
}"""


def spoiling():
    return f"--iree-preprocessing-transform-spec-filename={sources.write('spec.mlir', SPOILER)}"


def changes_of(kernel):
    return {change["what"]: (change["a"], change["b"]) for change in kernel["changes"]}


def test_a_kernel_s_changes_are_named_live_and_saved(quick):
    source, flags = sources.write("steps.mlir", THREE_STEPS), ["--iree-opt-data-tiling"]
    (live,) = tilegauge.compare(source, flags_b=flags, **QUICK).results
    (saved,) = tilegauge.compare(*(tilegauge.profile(source, compile_flags=f, threads=1) for f in ([], flags))).results
    for compared in (live, saved):
        (product,) = (kernel for kernel in compared["kernels"] if "matmul" in kernel["base_name"])
        changes = changes_of(product)
        assert changes["fusion"][0] == "[contraction + elementwise]" and "encoding" in changes["fusion"][1]
        assert "DoubleTiling" in changes["pipeline"][0] and "Mmt4d" in changes["pipeline"][1]
        assert "vector_common_parallel = [" in changes["tiles"][0]
        assert [compared["base_dispatch_count"], compared["dispatch_count"]] == [3, 5]
    assert all(
        "instructions: " in side for side in changes_of(next(k for k in live["kernels"] if k["names"][1:]))["hot loop"]
    )
    assert not any(kernel["changes"] for kernel in live["kernels"] if "softmax" in kernel["name"])


def test_tiles_are_compared_though_a_runtime_records_no_kernels(monkeypatch):
    monkeypatch.setattr("tilegauge.runtime.recording._FAMILIES", "a-mode-of-a-later-release")
    source = sources.write("steps.mlir", THREE_STEPS)
    (compared,) = tilegauge.compare(source, flags_b="--iree-llvmcpu-distribution-size=8", **QUICK).results
    assert "in A, " in compared["kernels_reason"] and "between_ns" not in compared
    assert all(kernel["total_ns"] is None for kernel in compared["kernels"]) and len(compared["kernels"]) == 3
    assert any("distribution = [8, 8, 0]" in changes_of(k).get("tiles", "  ")[1] for k in compared["kernels"])


def test_a_generated_problem_that_changed_is_explained_too(monkeypatch):
    monkeypatch.setattr("tilegauge.api.comparing.alternation.regressed", lambda ratio, threshold: True)
    problems = [tilegauge.Matmul(m=m, n=32, k=32) for m in (16, 32)]
    for compared in tilegauge.compare(problems, flags_b="--iree-opt-data-tiling", compile_jobs=1, **QUICK).results:
        (kernel,) = compared["kernels"]
        assert kernel["base_name"].startswith("main_dispatch_0") and "fusion" in changes_of(kernel)


@pytest.mark.fast
def test_schedules_are_read_in_each_release_s_spelling():
    text = """#config = #iree_cpu.lowering_config<vector_common_parallel = [1, 1]>
#config1 = #iree_cpu.lowering_config<distribution = [64, 64, 0], vector_reduction = [0, 0, 8]>
#config2 = #iree_codegen.lowering_config<tile_sizes = [[8, 32], [4, 4]]>
#translation = #iree_codegen.translation_info<pipeline = CPUDoubleTilingExpert, {enable_loop_peeling}>
#translation1 = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {enable_loop_peeling}>
#translation2 = #iree_codegen.translation_info<pipeline = SPIRVBaseVectorize workgroup_size = [8, 2, 1]>
  func.func @old() attributes {translation_info = #translation} {
    %0 = linalg.fill {lowering_config = #config} ins(%cst : f32)
    %1 = linalg.matmul {lowering_config = #config1, other} ins(%a, %b)
  func.func @main$async_new() attributes {translation_info = #translation1} {
    %1 = linalg.matmul {lowering_config = #config1} ins(%a, %b)
  func.func @gpu() attributes {translation_info = #translation2} {
    %1 = linalg.matmul {lowering_config = #config2} ins(%a, %b)
  func.func @unconfigured() {
"""
    cpu = Schedule(
        "DoubleTilingExpert with enable_loop_peeling", {"distribution": [64, 64, 0], "vector_reduction": [0, 0, 8]}
    )
    gpu = Schedule("BaseVectorize", {"level 0": [8, 32], "level 1": [4, 4]})
    assert read_schedules(text) == {"old": cpu, "main$async_new": cpu, "gpu": gpu}


def test_the_first_wrong_dispatch_is_named(cli):
    source = sources.write("steps.mlir", THREE_STEPS)
    (alike,) = tilegauge.compare(source, flags_b=[spoiling()], **QUICK).regressions
    assert (alike["status"], alike["uncompared_dispatches"]) == ("wrong", [])
    assert alike["first_wrong_dispatch"].startswith("main_dispatch_1_matmul")
    # These flags move the tanh into the next dispatch, so A never holds the product alone.
    flags = [spoiling(), "--iree-opt-level=O3", "--iree-opt-data-tiling"]
    (fused,) = tilegauge.compare(source, flags_b=flags, **QUICK).regressions
    (product,) = fused["uncompared_dispatches"]
    assert fused["first_wrong_dispatch"].startswith("main_dispatch_2_softmax") and "_1_matmul" in product
    assert "may lie just before it" in cli("report", save("fused.json", [fused], "compare")).out


def test_a_reproducer_shows_the_fault_with_iree_alone(cli, stock_tools):
    source = sources.write("own.mlir", sources.matmul(8, 8, 8))
    outcome = cli(f"compare {source} --flags-b={spoiling()} --reproducer bug --git-bisect answers --format json -j 1")
    assert (outcome.status, outcome.rows[0]["reproducer"]) == (1, "bug")
    assert outcome.rows[0]["first_wrong_dispatch"] in Path("bug/issue.md").read_text()
    assert subprocess.run(["sh", "bug/run.sh"], env=stock_tools, capture_output=True).returncode == 1
    sound = cli(f"compare {source} --flags-b= --reproducer none --budget 0.05s --threshold 10000% -j 1")
    assert sound.status == 0 and "no reproducer was written" in sound.err and not Path("none").exists()


@pytest.mark.fast
def test_a_reproducer_that_cannot_be_written_is_refused_at_once(cli, modules):
    assert "needs its source" in cli("compare --reproducer bug", *modules).err
    assert "`reproducer` is for" in cli("compare --reproducer bug a.json", save("a.json", [row("x")])).err


def test_every_compiled_row_has_its_build_s_figures(quick, no_waves):
    path = save_onnx("g (float[8,16] x) => (float[8,16] y) { y = MatMul(x, w) }", w=normal(16, 16))
    problems = [tilegauge.Matmul(m=m, n=8, k=8) for m in (4, 8)]
    results = [tilegauge.bench(problems, compile_only=only, compile_jobs=1) for only in (True, False)]
    results += [tilegauge.profile(path), tilegauge.tune(path), tilegauge.build(path, output="out")]
    results += [check("out"), tilegauge.compare(path, "out/model", **QUICK)]
    wrong = tilegauge.bench(sources.write("own.mlir", sources.matmul()), compile_flags=[spoiling()])
    assert wrong.failed
    for result in (*results, wrong):
        assert all(one[key] > 0 for one in result.results for key in BUILD_KEYS), result.kind


def test_builds_are_gated_when_asked(cli):
    line = "compare matmul --m 32 --n 32 --k 32 --flags-b=--iree-opt-data-tiling --budget 0.05s --threshold 10000%"
    outcome = cli(f"{line} --dispatch-threshold 0 --size-threshold 1000% --compile-threshold 10000% --format json")
    assert (outcome.status, outcome.rows[0]["regressed_in"]) == (1, ["dispatch_count"])
    assert json.loads(outcome.out)["settings"]["limits"] == {"compile_ns": 100, "module_bytes": 10, "dispatch_count": 0}


@pytest.mark.fast
@pytest.mark.parametrize(("flag", "key"), list(zip(("compile", "size", "dispatch"), BUILD_KEYS, strict=True)))
def test_saved_builds_are_gated_when_asked(cli, flag, key):
    save("a.json", [row("x", **{key: 100})])
    save("b.json", [row("x", **{key: 120})])
    statuses = [cli(f"compare a.json b.json {more}").status for more in ("", f"--{flag}-threshold 25%")]
    gated = cli(f"compare a.json b.json --{flag}-threshold 10% --format json")
    assert (statuses, gated.status, gated.rows[0]["regressed_in"]) == ([0, 0], 1, [key])
    unknown = cli(f"compare a.json {save('old.json', [row('x')])} --{flag}-threshold 10% --git-bisect build")
    assert unknown.status == 125 and f"{key} is not known" in unknown.err


@pytest.mark.fast
@pytest.mark.parametrize(
    ("rows", "statuses"),
    [
        ([row("x", 1.01e6)], (0, 0, 0)),
        ([row("x", 3e6)], (1, 0, 1)),
        ([row("x", 1.2e6)], (125, 0, 125)),  # noise could hide a regression
        ([failed("x", "compile_failed")], (125, 1, 1)),
        ([row("x", status="unverified")], (0, 125, 1)),
        ([row("y")], (125, 125, 125)),
    ],
)
def test_git_bisect_is_told_to_skip_what_cannot_be_judged(cli, rows, statuses):
    line = f"compare {save('a.json', [row('x')])} {save('b.json', rows)} --threshold 30%"
    assert tuple(cli(f"{line} --git-bisect {sought}").status for sought in ("time", "answers", "any")) == statuses


@pytest.mark.fast
def test_git_bisect_skips_a_commit_that_left_no_compiler(cli):
    Path("build").mkdir()
    line = "compare matmul --m 4 --n 4 --k 4 --iree-b build"
    assert [cli(line).status, cli(f"{line} --git-bisect any").status] == [2, 125]


@pytest.mark.fast
def test_workgroups_and_a_lost_fusion_are_named():
    def profile(name, *kernels):
        listed = [{"name": f"k{n}", "median_ns": 100 - n, "calls": 1, **one} for n, one in enumerate(kernels)]
        return save(name, [model("net", {"k": 1e6}) | {"kernels": listed}], "profile")

    fused = {"roots": ["m"], "sources": ["m", "t"], "ops": ["contraction", "elementwise"], "workgroups": 16}
    product = {"roots": ["m"], "sources": ["m"], "ops": ["contraction"], "workgroups": 1}
    rest = {"roots": ["t"], "sources": ["t"], "ops": ["elementwise"], "workgroups": 4}
    (compared,) = tilegauge.compare(profile("a.json", fused), profile("b.json", rest, product)).results
    assert changes_of(compared["kernels"][0]) == {
        "fusion": ("[contraction + elementwise]", "[contraction] [elementwise]"),
        "workgroups": ("16", "1"),
    }
