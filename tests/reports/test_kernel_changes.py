"""The kernels of two builds are matched by their source, and their changes add up to the change of the whole."""

import pytest
from graphs import normal, save_onnx
from kernels import sources

import tilegauge
from reports.made import model, save

QUICK = {"budget": 0.05, "threads": 1, "threshold": "10000%"}
# Two products of one shape, which only their source tells apart. O3 renames both, and folds the transpose away.
TWO_PRODUCTS = """!t = tensor<32x32xf32>
func.func @main(%x: !t, %w: !t) -> !t {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !t
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !t) -> !t
  %t = linalg.transpose ins(%x : !t) outs(%empty : !t) permutation = [1, 0]
  %a = linalg.matmul ins(%t, %w : !t, !t) outs(%zeros : !t) -> !t
  %g = math.tanh %a : !t
  %b = linalg.matmul ins(%g, %w : !t, !t) outs(%zeros : !t) -> !t
  return %b : !t
}"""
ATTENTION = """g (float[32,16] x) => (float[32,16] y) {
    q = MatMul(x, w)  k = Transpose(x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x)
}"""


def assert_it_adds_up(row, kernels, base_ns):
    assert sum(kernel["total_ns"] for kernel in kernels) + row["between_ns"] == pytest.approx(row["median_ns"])
    assert sum(kernel["base_total_ns"] for kernel in kernels) + row["base_between_ns"] == pytest.approx(base_ns)
    assert min(row["between_ns"], row["base_between_ns"]) >= 0


def groups(row):
    return sorted((sorted(kernel["base_names"]), sorted(kernel["names"])) for kernel in row["kernels"])


def test_renamed_and_split_kernels_keep_their_rows_live_and_saved(quick):
    source = sources.write("two.mlir", TWO_PRODUCTS)
    flags = ["--iree-opt-level=O3"], ["--iree-opt-data-tiling"]
    (live,) = tilegauge.compare(source, flags_a=flags[0], flags_b=flags[1], **QUICK).results
    profiles = [tilegauge.profile(source, compile_flags=own, threads=1) for own in flags]
    (saved,) = tilegauge.compare(*profiles).results
    for row in (live, saved):
        assert_it_adds_up(row, row["kernels"], row["base_median_ns"])
        assert row["ratio"] == pytest.approx(row["median_ns"] / row["base_median_ns"], rel=2e-3)
        by_line = {tuple(kernel["nodes"]): kernel for kernel in row["kernels"]}
        first, second = (next(k for nodes, k in by_line.items() if f"two.mlir:{line}" in nodes) for line in (7, 9))
        assert len(by_line) == 2 and "_0_matmul_like" in first["base_name"] and "_1_matmul_like" in second["base_name"]
        assert any("encod" in name for name in first["names"])


def test_a_rewritten_kernel_is_held_against_all_that_it_replaced(ours_wins):
    path = save_onnx(ATTENTION, w=normal(16, 16) / 4)
    (tuned,) = tilegauge.tune(path, output="out", peer=True, threads=1).results
    (compared,) = tilegauge.compare(path, "out/model", **QUICK).results
    for kernels in (tuned["kernel_changes"], compared["kernels"]):
        (attention,) = (kernel for kernel in kernels if any("attention" in name for name in kernel["names"]))
        assert len(attention["base_names"]) >= 3 and any("softmax" in name for name in attention["base_names"])
        assert all(kernel["names"] and kernel["base_names"] for kernel in kernels)
    assert_it_adds_up(tuned, tuned["kernel_changes"], tuned["default_median_ns"])
    assert all(kernel["default_median_ns"] for kernel in tuned["kernels"])

    assert tuned["speedup"] == pytest.approx(tuned["default_median_ns"] / tuned["median_ns"], rel=1e-3)
    assert tuned["speedup_low"] <= tuned["speedup"] <= tuned["speedup_high"]
    assert "beside_peer_ns" not in tuned  # the peer ran in the very same rounds
    if not tuned["crowded"]:
        assert tuned["peer_percent"] == pytest.approx(100 * tuned["peer_median_ns"] / tuned["median_ns"], rel=1e-3)


def test_stock_flags_that_were_never_timed_are_not_compared_with(ours_wins):
    path = save_onnx(ATTENTION, w=normal(16, 16) / 4)
    (row,) = tilegauge.tune(path, threads=1, compile_jobs=1, fresh=True).results
    assert row["speedup"] and not any(key.startswith("stock_") for key in row)


def kernel(name, time_ns, roots, *others):
    return {"name": name, "calls": 1, "median_ns": time_ns, "total_ns": time_ns, "share": 0.1} | {
        "roots": roots.split(),
        "sources": [*roots.split(), *others],
    }


def compared(a, b, a_ns=1e4, b_ns=2e4):
    files = [
        save(f"{letter}.json", [model("net", {"k": ns}) | {"kernels": kernels}], "profile")
        for letter, kernels, ns in (("a", a, a_ns), ("b", b, b_ns))
    ]
    return tilegauge.compare(*files).results[0]


@pytest.mark.fast
def test_a_kernel_that_layers_share_does_not_chain_them_into_one_row():
    a = [kernel("first", 900, "m1", "relu"), kernel("twice", 500, "m2 m3"), kernel("gone", 10, "other")]
    b = [kernel("pack", 50, "m1 m2 m3"), kernel("x", 800, "m1"), kernel("relu", 100, "relu")]
    b += [kernel("y", 700, "m2"), kernel("z", 600, "m3")]
    row = compared(a, b)
    assert groups(row) == [(["first"], ["relu", "x"]), (["gone"], []), (["twice"], ["pack", "y", "z"])]
    assert [(k["base_total_ns"], k["total_ns"]) for k in row["kernels"]] == [(500, 1350), (10, 0), (900, 900)]
    assert_it_adds_up(row, row["kernels"], row["base_median_ns"])


@pytest.mark.fast
def test_kernels_of_unrelated_sources_are_matched_by_name_and_shape():
    a = [kernel("main_dispatch_0_matmul_like_8x8x8_f32", 10, "one:1"), kernel("main_dispatch_1_sort_9", 5, "one:2")]
    b = [kernel("main_dispatch_0_sort_9", 5, "two:1"), kernel("main_dispatch_1_matmul_8x8x8_f32", 30, "two:2")]
    assert groups(compared(a, b)) == [([a[0]["name"]], [b[1]["name"]]), ([a[1]["name"]], [b[0]["name"]])]


@pytest.mark.fast
def test_a_side_without_kernels_says_why():
    before = model("net", {"k": 1e6})
    after = before | {"kernels": [], "kernels_reason": "this device gives no timestamps"}
    (row,) = tilegauge.compare(save("a.json", [before], "profile"), save("b.json", [after], "profile")).results
    assert row["kernels_reason"] == "in B, this device gives no timestamps" and not row.get("kernels")
