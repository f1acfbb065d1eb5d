"""Causes and remedies in `profile`, from running kernels."""

import ctypes
import platform
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from causes.programs import SUM, Program, column_sums, each, nest, steps
from graphs import normal, save_onnx
from needs import require

import tilegauge

REASSOCIATE = "--iree-llvmcpu-reassociate-fp-reductions"
OPEN_SUM = nest("ij->i", SUM, i=64, j="?").source


@pytest.fixture(autouse=True)
def enough_samples(quick, monkeypatch):
    """Sampling ends when it has enough, however busy the host is."""
    require(platform.machine() == "x86_64", "an x86-64 host")
    for name, value in {"_SAMPLING_S": 30, "_DEEP_SAMPLING_S": 30, "_SAMPLES": 60, "_DEEP_SAMPLES": 60}.items():
        monkeypatch.setattr(f"tilegauge.api.profiling.causes.{name}", value)
    roofs = {"gflops": 1e4, "cache_gbps": 1e4, "memory_gbps": 1e4}
    monkeypatch.setattr("tilegauge.runtime.runner.Runner.roofs", lambda self: dict(roofs))


def profiled(model, **options):
    (row,) = tilegauge.profile(model, threads=2, **options).results
    return row


def forbid_ptrace():
    """Has ptrace fail with EPERM in this thread, by a seccomp filter, as a container does."""
    load_number, if_ptrace, deny, allow = (0x20, 0, 0, 0), (0x15, 0, 1, 101), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
    rules = ctypes.create_string_buffer(struct.pack("HBBI" * 4, *load_number, *if_ptrace, *deny, *allow))
    no_new_privileges, seccomp, prctl = 38, 22, ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(seccomp, 2, struct.pack("HP", 4, ctypes.addressof(rules))) == 0


def kinds(kernel):
    return [cause["kind"] for cause in kernel["causes"]]


@pytest.mark.fast
def test_a_long_sum_is_scalar_in_one_chain_and_in_one_workgroup(shared, cli):
    source = shared / "cases" / "long_sum.mlir"
    row = profiled(source)
    (kernel,) = row["kernels"]
    assert kinds(kernel) == ["scalar", "dependence", "few_workgroups"] and kernel["causes_from"] == "samples"
    assert "addss" in kernel["causes"][1]["message"] and "1 workgroup " in kernel["causes"][2]["message"]
    assert "causes_reason" not in row and "remedies" not in kernel and "listing" not in kernel["hot_loop"]
    assert "chain of dependence" in " ".join(cli("profile", source).out.split())


def test_going_deep_into_a_long_sum_finds_the_flag(shared):
    row = profiled(shared / "cases" / "long_sum.mlir", kernel="*reduction*")
    (kernel,) = row["kernels"]
    assert not any("No faster form" in step for step in row["next_steps"])
    remedy = next(remedy for remedy in kernel["remedies"] if remedy["flags"] == [REASSOCIATE])
    assert remedy["status"] == "ok" and remedy["speedup"] > 0 and remedy["changes_rounding"]
    assert "Expert" in kernel["pipeline"] and any(kernel["tiles"]["vector_reduction"])
    shares = [line["share"] for line in kernel["hot_loop"]["listing"]]
    assert len(shares) == kernel["hot_loop"]["instructions"] and sum(shares) == pytest.approx(1, abs=0.1)


@pytest.mark.idle
def test_that_flag_comes_first_and_is_several_times_as_fast(shared):
    (kernel,) = profiled(shared / "cases" / "long_sum.mlir", kernel="*")["kernels"]
    assert kernel["remedies"][0]["flags"] == [REASSOCIATE] and kernel["remedies"][0]["speedup"] > 3


def test_half_weights_are_converted_and_spilled(shared, monkeypatch):
    """It reads the assembly, since how the samples fall among these instructions differs from CPU to CPU."""
    for name in ("_WORTH_TELLING", "_WORTH_LISTING"):
        monkeypatch.setattr(f"tilegauge.causes.kernel_causes.{name}", 0.001)
    with ThreadPoolExecutor(1, initializer=forbid_ptrace) as container:
        row = container.submit(profiled, shared / "cases" / "half_weights.mlir", arch="x86-64-v3").result()
    messages = {cause["kind"]: cause["message"] for cause in row["kernels"][0]["causes"]}
    assert "conversions (vcvtph2ps)" in messages["shuffles"] and "to the stack" in messages["spills"]


def test_a_loop_on_the_host_loses_its_time_between_kernels():
    assert kinds(profiled(steps(300, 16).compiled("loop.mlir"))) == ["between_kernels"]


def test_a_walk_down_the_columns_of_a_large_array_waits_for_memory():
    (kernel,) = profiled(column_sums(16, i=4096, j=4096).compiled("columns.mlir"))["kernels"]
    assert kinds(kernel)[0] == "memory" and "16.0 KiB apart" in kernel["causes"][0]["message"]


def test_a_bare_module_is_sampled_inside_the_functions_that_it_calls():
    (kernel,) = profiled(each("%y = arith.remf %a, %b : f32").compiled("remainder.mlir"), kernel="*")["kernels"]
    assert kinds(kernel)[0] == "library_calls" and "of the samples" in kernel["causes"][0]["message"]
    on_calls = sum(line["share"] for line in kernel["hot_loop"]["listing"] if line["instruction"].startswith("call"))
    assert on_calls > 0.5 and kernel["remedies"] == [] and "source" in kernel["remedies_reason"]


def test_a_kernel_of_a_model_is_tried_alone_with_its_weights_as_constants():
    graph = "g (float[32,96] x) => (float[32,64] y) { h = MatMul(x, v) s = Softmax(h) y = Gemm<transB=1>(s, w) }"
    model = save_onnx(graph, v=normal(96, 128), w=normal(64, 128))
    deep = [kernel for kernel in profiled(model, kernel="2_*")["kernels"] if "remedies" in kernel]
    assert len(deep) == 1 and "_dispatch_2_" in deep[0]["name"]
    passed = [remedy["description"].split()[0] for remedy in deep[0]["remedies"] if remedy["status"] == "ok"]
    assert {"Pack", "Tile", "Rewrite"} <= set(passed), deep[0]["causes"]


def test_a_kernel_of_open_size_is_tried_as_the_dispatch_that_it_is():
    Path("open.mlir").write_text(OPEN_SUM)
    (kernel,) = profiled("open.mlir", inputs=["64x4096xf32=0.5"], kernel="*")["kernels"]
    assert any(remedy["status"] == "ok" for remedy in kernel["remedies"]), kernel


def test_the_users_own_flag_may_be_what_to_leave_out():
    flag = "--iree-llvmcpu-disable-distribution"
    each("%y = math.tanh %a : f32", "i->i", i=1 << 20).compiled("tanh.mlir")
    (kernel,) = profiled("tanh.mlir", compile_flags=[flag], kernel="*")["kernels"]
    remedy = next(remedy for remedy in kernel["remedies"] if remedy["description"] == f"Leave out {flag}")
    assert kinds(kernel)[0] == "few_workgroups" and remedy["speedup"] and not remedy["changes_rounding"]


@pytest.mark.fast
def test_a_pattern_that_names_no_kernel_is_refused_before_any_timing(monkeypatch):
    monkeypatch.delattr("tilegauge.api.profile._measure")
    with pytest.raises(tilegauge.TilegaugeError, match=r"matches 'conv\*'; the kernels are: 0_reduction"):
        profiled(nest("i->", SUM, i=64).compiled("sum.mlir"), kernel="conv*")


def test_where_ptrace_is_forbidden_the_assembly_is_read():
    with ThreadPoolExecutor(1, initializer=forbid_ptrace) as container:
        row = container.submit(profiled, nest("i->", SUM, i=500_000).compiled("sum.mlir")).result()
    assert row["causes_reason"] == "The causes are read from the assembly, since this system forbids ptrace."
    assert row["kernels"][0]["causes_from"] == "assembly" and kinds(row["kernels"][0])[0] == "scalar"


def test_a_failure_to_find_causes_leaves_the_profile_whole(monkeypatch):
    monkeypatch.setattr("tilegauge.causes.library._DECODERS", {})
    row = profiled(nest("i->", SUM, i=500_000).compiled("sum.mlir"))
    assert row["median_ns"] and row["kernels"][0]["share"] == 1 and "KeyError" in row["causes_reason"]


@pytest.mark.parametrize("flags", ["--arch cortex-a76", "--target cuda --arch sm_80", "bare"])
def test_code_that_cannot_run_here_is_read_from_its_assembly(flags, cli):
    require(not Path("/dev/nvidiactl").exists(), "a machine without a GPU")
    module = Program(nest("i->", SUM, i=4096).source, arch="cortex-a76").compiled("sum.mlir")
    line = f"profile {module}" if flags == "bare" else f"profile sum.mlir {flags}"
    outcome = cli(f"{line} --kernel * --format json")
    (row,) = outcome.rows
    assert outcome.status == 0 and row["status"] == "compiled" and row["median_ns"] is None
    assert row["kernels"][0]["hot_loop"]["listing"][0]["share"] is None
    assert "cuda" in flags or kinds(row["kernels"][0])[:2] == ["scalar", "dependence"]
    assert "read from the assembly" in " ".join(cli(line).out.split())


def test_bench_samples_its_kernels_on_request(cli):
    nest("i->", SUM, i=500_000).compiled("sum.mlir")
    assert "kernels" not in cli("bench sum.mlir --format json").rows[0]
    (kernel,) = cli("bench sum.mlir --causes --format json").rows[0]["kernels"]
    assert kinds(kernel)[0] == "scalar" and kernel["causes_from"] == "samples"


@pytest.mark.parametrize("arch", ["host", "cortex-a76"])
def test_the_function_that_a_kernel_calls_is_named(arch):
    Path("remainder.mlir").write_text(each("%y = arith.remf %a, %b : f32").source)
    (kernel,) = profiled("remainder.mlir", arch=arch)["kernels"]
    assert "to fmodf" in kernel["causes"][0]["message"]


def test_a_renamed_copy_has_its_own_name_in_a_profile_and_in_tune(brief):
    for name in ("first", "second"):
        Path(f"{name}.mlir").write_text(nest("i->", SUM, i=4096).source)
        assert profiled(f"{name}.mlir")["kernels"][0]["nodes"] == [f"{name}.mlir:6"]
    (row,) = tilegauge.tune("second.mlir", budget="1h", output="tuned").results
    assert row["kernels"][0]["nodes"] == ["second.mlir:6"]


def test_open_sizes_are_what_a_source_lacks_for_its_roofs(cli):
    Path("open.mlir").write_text(OPEN_SUM)
    assert "where sizes are open" in " ".join(cli("profile open.mlir --input 64x4096xf32=0.5").out.split())
