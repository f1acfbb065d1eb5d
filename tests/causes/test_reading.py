"""What is read from a kernel's machine code, for any CPU or GPU, without running it."""

import re
import shutil

import pytest
from causes.programs import ADD, PRODUCT, SUM, Program, each, lookup, matmul, nest, polynomial, repeated
from needs import require

import tilegauge
from tilegauge.causes import x86
from tilegauge.causes.hot_loop import hot_loop
from tilegauge.causes.kernel_causes import Conditions, call_causes, explained
from tilegauge.causes.loops import find_loops
from tilegauge.causes.module_code import read_code, read_gpu_code

LANES = {"x86-64-v3": 8, "x86-64-v4": 16, "cortex-a76": 4}
# By the first cause: a program for so many lanes, and for an architecture.
PROGRAMS = {
    "scalar": lambda lanes, arch: nest("i->", SUM, i=4096, arch=arch),
    "dependence": lambda lanes, arch: matmul((1, lanes), (64, lanes), arch=arch),
    "spills": lambda lanes, arch: matmul((16, 4 * lanes), depth=1, arch=arch),
    "gathers": lambda lanes, arch: lookup("%bits", arch=arch),
    "divisions": lambda lanes, arch: each(repeated("{new} = arith.divf %b, {old} : f32", 4), arch=arch),
    "library_calls": lambda lanes, arch: each("%y = arith.remf %a, %b : f32", arch=arch),
    "narrow_vectors": lambda lanes, arch: polynomial(4096, lanes // 2, 16, arch=arch),
}


def code_of(program):
    (code,) = read_code(program.compiled("program.mlir")).values()
    return code


def causes_of(program, **known):
    code = code_of(program)
    return explained({"name": code.name, **known}, code, None, Conditions(4 * LANES[program.arch]))["causes"]


@pytest.mark.parametrize("arch", LANES)
@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.fast
def test_the_first_cause(kind, arch):
    causes = causes_of(PROGRAMS[kind](LANES[arch], arch))
    assert causes[0]["kind"] == kind and re.fullmatch(r"Its hot loop .*\d.*\.", causes[0]["message"])
    assert [cause["share"] for cause in causes] == sorted((cause["share"] for cause in causes), reverse=True)


@pytest.mark.parametrize("arch", LANES)
@pytest.mark.fast
def test_good_code_has_no_cause(arch):
    assert causes_of(matmul((4, 2 * LANES[arch]), arch=arch)) == []
    assert causes_of(each(ADD, arch=arch)) == []


@pytest.mark.fast
def test_a_kernel_near_its_roof_has_no_cause_and_none_explains_more_than_it_lacks():
    program = nest("i->", SUM, i=4096, arch="x86-64-v3")
    assert causes_of(program, roof_percent=85) == []
    assert [cause["share"] for cause in causes_of(program, roof_percent=60)] == [0.4, 0.4]


@pytest.mark.parametrize(
    ("workgroups", "busy", "kinds"),
    [(2, 2, ["few_workgroups"]), (64, 4, ["uneven_workers"]), (64, 7.9, []), (200_000, 8, ["small_workgroups"])],
)
@pytest.mark.fast
def test_the_causes_that_a_capture_shows(workgroups, busy, kinds):
    code = code_of(matmul((4, 16), arch="x86-64-v3"))
    kernel = {"name": code.name, "median_ns": 1e6, "workgroups": workgroups, "threads_used": busy}
    causes = explained(kernel, code, None, Conditions(32, workers=8, is_calm=True))["causes"]
    assert [cause["kind"] for cause in causes] == kinds


@pytest.mark.fast
def test_the_time_between_kernels_is_a_cause_only_beyond_the_cost_of_a_call():
    kernels = [{"name": "step", "calls": 500, "total_ns": 40_000}]
    assert call_causes(120_000, kernels) == []
    assert call_causes(4_000_000, kernels, dropped=50_000) == []
    (cause,) = call_causes(4_000_000, kernels)
    assert cause["kind"] == "between_kernels" and cause["share"] == 0.99 and "500 dispatches" in cause["message"]


@pytest.mark.parametrize("arch", LANES)
@pytest.mark.fast
def test_trips_and_strides_are_read_from_the_code(arch):
    lanes = LANES[arch]
    code = code_of(matmul((4, lanes), (8, 2 * lanes), m=64, n=128, k=96, depth=1, arch=arch))
    inner = next(loop for loop in code.loops if loop.is_innermost)
    assert (inner.trips, inner.iterations()) == (96, 96 * 2 * 2)
    assert set(inner.strides.values()) == {4, 4 * 128}
    assert hot_loop(code)["arithmetic"] == 4 and hot_loop(code)["vector_bytes"] == 4 * lanes


@pytest.mark.fast
def test_a_branch_backwards_is_not_always_a_loop():
    # jmp 3; ret; dec ecx; jne 3; jmp 2
    outside, loop = find_loops(list(x86.decode(bytes.fromhex("eb01 c3 ffc9 75fc ebf9"), 0)))
    assert [one.mnemonic for one in loop.instructions] == ["dec", "jne"] and len(outside.instructions) == 3


@pytest.mark.fast
def test_the_newer_products_of_x86_are_decoded():
    code = list(x86.decode(bytes.fromhex("62f2764852c2 c4e27550c2 62f5744858c2 c4e26b5ec1"), 0))
    assert [one.mnemonic for one in code] == ["vdpbf16ps", "vpdpbusd", "vaddph", "tdpbssd"]
    assert {one.work for one in code} == {"arithmetic"}


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("x86-64-v3", "f32"), ("znver4", "bf16"), ("alderlake", "i8"), ("neoverse-v1", "f32"), ("neoverse-n1", "i8")],
)
def test_our_own_kernels_are_read_and_have_no_cause(arch, dtype):
    problem = tilegauge.Matmul(m=192, n=256, k=512, dtype=dtype)
    rows = tilegauge.bench(problem, configs=4, arch=arch, compile_only=True, causes=True).results
    kernel = rows[-1]["kernels"][0]
    assert kernel["causes"] == [] and kernel["causes_from"] == "assembly", kernel
    assert "read from the assembly" in rows[-1]["causes_reason"]
    assert kernel["hot_loop"]["arithmetic"] >= 8 and kernel["hot_loop"]["stack_accesses"] == 0


@pytest.mark.fast
def test_a_kernels_assembly_has_what_it_calls_and_no_addresses():
    calling, plain = (code_of(each(f"%y = arith.{op} %a, %b : f32", arch="x86-64-v3")) for op in ("remf", "addf"))
    assert re.findall(r"^\w+:", plain.assembly(), re.MULTILINE) == [f"{plain.name}:"]
    assert "    call callee0\n" in calling.assembly() and "\ncallee0:\n" in calling.assembly()
    assert not re.search(r" (j\w+|call) 0x|rip[+-]0x", calling.assembly())


@pytest.mark.fast
def test_llvm_mca_adds_cycles_where_it_knows_the_cpu():
    require(shutil.which("llvm-mca"), "llvm-mca")
    code = code_of(nest("i->", SUM, i=4096, arch="x86-64-v3"))
    known, unknown = (explained({"name": ""}, code, None, Conditions(32, cpu)) for cpu in ("skylake", "no-such-cpu"))
    assert known["hot_loop"]["cycles"] == pytest.approx(8 * 4, rel=0.05) and "cycles" not in unknown["hot_loop"]


@pytest.mark.parametrize(("target", "arch"), [("cuda", "sm_80"), ("rocm", "gfx942")])
def test_a_gpus_assembly_is_read(target, arch):
    nest("mk,kn->mn", PRODUCT, m=128, n=128, k=256).compiled("product.mlir")
    (row,) = tilegauge.bench("product.mlir", target=target, arch=arch, compile_only=True, causes=True).results
    (kernel,) = row["kernels"]
    assert kernel["causes_from"] == "assembly" and kernel["hot_loop"]["arithmetic"] >= 16


@pytest.mark.fast
def test_a_gpus_spills_and_unused_matrix_units():
    body = "ld.local.v4.b32 {%f1,%f2,%f3,%f4}, [%rd1];\nfma.rn.f32 %f1, %f2, %f3, %f1;\nst.local.b32 [%rd1], %f1;\n" * 8
    ptx = f".visible .entry kernel(\n)\n{{\n.reg .f32 %f<5>;\n$L__BB0_1:\n{body}@%p1 bra $L__BB0_1;\nret;\n}}\n"
    kernel = {"name": "kernel", "half": True, "flops": 1e9, "bytes": 1e6}
    causes = explained(kernel, read_gpu_code(ptx)["kernel"], None, Conditions(16))["causes"]
    assert [cause["kind"] for cause in causes] == ["no_matrix_instructions", "spills"]
    assert "8 stores to the stack and 8 loads" in causes[1]["message"]


@pytest.mark.parametrize("arch", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.fast
def test_a_gather_under_a_mask_is_one_though_most_of_its_instructions_are_shuffles(arch):
    source = """func.func @main(%table: tensor<4096xf32>, %places: tensor<500000xi32>) -> tensor<500000xf32> {
      %empty = tensor.empty() : tensor<500000xf32>
      %found = linalg.map ins(%places : tensor<500000xi32>) outs(%empty : tensor<500000xf32>) (%place: i32, %old: f32) {
        %index = arith.index_castui %place : i32 to index
        %value = tensor.extract %table[%index] : tensor<4096xf32>
        linalg.yield %value : f32
      }
      return %found : tensor<500000xf32>
    }"""
    assert causes_of(Program(source, arch=arch))[0]["kind"] == "gathers"


@pytest.mark.fast
def test_a_chain_is_followed_along_the_longer_of_two_ways_round_a_loop():
    source = """func.func @main(%x: tensor<4000xf32>, %y: tensor<4000xf32>, %sum: tensor<f32>) -> tensor<4000xf32> {
      %sums:2 = iree_linalg_ext.scan dimension(0) inclusive(true)
          ins(%x : tensor<4000xf32>) outs(%y, %sum : tensor<4000xf32>, tensor<f32>) {
      ^bb0(%a: f32, %b: f32):
        %c = arith.addf %a, %b : f32
        iree_linalg_ext.yield %c : f32
      } -> tensor<4000xf32>, tensor<f32>
      return %sums#0 : tensor<4000xf32>
    }"""
    messages = {cause["kind"]: cause["message"] for cause in causes_of(Program(source, arch="x86-64-v3"))}
    assert "through memory" in messages["dependence"]


@pytest.mark.fast
def test_many_tiny_dispatches_lose_their_time_between_kernels_however_short_the_call():
    assert call_causes(30_000, [{"name": "step", "calls": 40, "total_ns": 1500}])[0]["kind"] == "between_kernels"
    assert call_causes(30_000, [{"name": "step", "calls": 3, "total_ns": 1500}]) == []


@pytest.mark.fast
def test_pointers_that_a_kernel_loads_as_it_starts_make_no_gather():
    unrolled = nest("ik,kj->ij", PRODUCT, i=8, j=8, k=8, arch="x86-64-v3")
    assert "gathers" not in [cause["kind"] for cause in causes_of(unrolled)]
