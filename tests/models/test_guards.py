"""An imported model's module refuses the sizes and indices that the model does not allow, and then goes on."""

import subprocess
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx

import tilegauge
from tilegauge.compiler.install import find_toolchain
from tilegauge.ir.guards.messages import limits
from tilegauge.ir.guards.module import add_guards
from tilegauge.ir.ops import parse
from tilegauge.ir.sizes import Demand, Symbol, least, size_of

pytestmark = pytest.mark.fast

HOST = "--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"
ENCODER = """g (int64[1,S] ids) => (float[1,S,32] y) { [words] e = Gather(table, ids)  n = Shape<start=1>(ids)
  p = Slice(positions, zero, n, zero)  s = Add(e, p)  y = MatMul(s, w) }"""
WEIGHTS = {"table": normal(100, 32), "positions": normal(64, 32), "zero": [0], "w": normal(32, 32)}


def main_of(path, driver="local-sync"):
    """Returns the module's entry, as a caller without our loader has it."""
    main = rt.load_vm_flatbuffer(Path(path).read_bytes(), driver=driver).main

    def call(*inputs):
        output = main(*inputs)
        return np.array(output.to_host()) if np.prod(output.shape) else np.zeros(output.shape)

    return call


def built(text, *feeds, opset=17, **weights):
    path = save_onnx(text, opset=opset, **weights)
    (row,) = tilegauge.build(path, cases=list(feeds), output="out").results
    assert "folder" in row, row
    return path, Path("out", row["folder"])


def guarded(text, *names):
    """Compiles a function in linalg with its guards, at the level that strips assertions."""
    module = parse(text)
    add_guards(module, "main", names)
    command = [find_toolchain().compiler, "-", *HOST, "--iree-opt-level=O3", "-o", "guarded.vmfb"]
    subprocess.run(command, input=module.text(), text=True, check=True)
    return main_of("guarded.vmfb")


def refused(message, call, *inputs):
    with pytest.raises(ValueError, match="INVALID_ARGUMENT") as error:
        call(*inputs)
    assert f"guard: {message}" in str(error.value)


def ids(count, word=1):
    return np.full((1, count), word)


def test_an_encoder_refuses_a_length_and_a_word_past_its_tables_under_any_flags():
    path, folder = built(ENCODER, {"ids": ids(8)}, {"ids": ids(32, 7)}, **WEIGHTS)
    stock = [find_toolchain().compiler, folder / "source.mlirbc", *HOST, "--iree-opt-level=O3", "-o", "stock.vmfb"]
    subprocess.run(stock, check=True)
    for call in map(main_of, (folder / "tuned.vmfb", "stock.vmfb")):
        for count in (65, 100_000):
            refused("ids.shape[1] must be at most 64", call, ids(count))
        for word in (100, -101, 10**7, 2**32 + 1, -(2**63)):
            refused("ids: an index lies outside an axis of size 100 (at words)", call, ids(5, word))
        for allowed in (ids(64, 99), ids(1, -100), ids(7, -1)):
            np.testing.assert_allclose(call(allowed), onnx_answers(path, [allowed])[0], rtol=1e-4, atol=1e-4)


def test_sizes_that_meet_are_equal_and_a_sum_is_a_sum():
    text = """g (float[P,4] past, float[N,4] x, float[T,4] mask) => (float[?,4] y) {
      all = Concat<axis=0>(past, x)  y = Mul(all, mask) }"""

    def feed(*sizes):
        return dict(zip(("past", "x", "mask"), (normal(size, 4) for size in sizes), strict=True))

    path, folder = built(text, feed(2, 3, 5), feed(8, 1, 9))
    call = main_of(folder / "tuned.vmfb")
    for sizes in ((2, 3, 6), (2, 3, 4), (0, 1, 8)):
        with pytest.raises(ValueError, match=r"guard: .*mask\.shape\[0\]"):
            call(*feed(*sizes).values())
    inputs = list(feed(0, 6, 6).values())
    np.testing.assert_array_equal(call(*inputs), onnx_answers(path, inputs)[0])


def test_an_image_is_no_smaller_than_all_its_windows_need():
    text = "g (float[1,4,H,W] x) => (float[1,4,?,?] y) { a = Conv<strides=[3,3]>(x, w)  y = Conv(a, v) }"
    feeds = {"x": normal(1, 4, 16, 24)}, {"x": normal(1, 4, 31, 40)}
    path, folder = built(text, *feeds, w=normal(4, 4, 5, 5), v=normal(4, 4, 3, 1))
    call = main_of(folder / "tuned.vmfb")
    for height in (0, 1, 4, 5, 10):
        refused("x.shape[2] must be at least 11", call, normal(1, 4, height, 9))
    refused("x.shape[3] must be at least 5", call, normal(1, 4, 11, 4))
    x = normal(1, 4, 11, 5)
    np.testing.assert_allclose(call(x), onnx_answers(path, [x])[0], rtol=1e-4, atol=1e-3)


def test_a_scatter_writes_nowhere_else():
    text = "g (float[6,3] x, int64[2,3] at, float[2,3] new) => (float[6,3] y) { y = ScatterElements(x, at, new) }"
    x, new, at = normal(6, 3), normal(2, 3), np.array([[0, 5, -6], [-1, 2, 3]])
    path, folder = built(text, {"x": x, "at": at, "new": new})
    call = main_of(folder / "tuned.vmfb")
    for index in (6, -7, 2**40):
        with pytest.raises(ValueError, match=r"guard: at.*: an index lies outside"):
            call(x, np.where(at == 2, index, at), new)
    np.testing.assert_array_equal(call(x, at, new), onnx_answers(path, [x, at, new])[0])


def test_many_indices_of_open_shapes_are_searched_in_several_dispatches():
    names = [f"at{number}" for number in range(24)]
    inputs, outputs = (", ".join(map(port.format, names)) for port in ("int64[{0}_m,{0}_n] {0}", "float[?,?,4] {}_y"))
    nodes = " ".join(f"{name}_y = Gather(table, {name})" for name in names)
    cases = (dict.fromkeys(names, np.ones((size, size + 1), int)) for size in (2, 3))
    call = main_of(built(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", *cases, table=normal(9, 4))[1] / "tuned.vmfb")
    refused("at23", call, *[ids(2)] * 23, ids(2, 9))


def test_an_integer_is_not_divided_by_0():
    text = "g (int32[4] a, int32[4] b) => (int32[4] y) { [share] y = Div(a, b) }"
    a, b = np.int32([7, -7, 0, 9]), np.int32([2, 2, 5, -1])
    call = main_of(built(text, {"a": a, "b": b})[1] / "tuned.vmfb")
    refused("b: an integer is divided by 0 (at share)", call, a, np.int32([1, 1, 0, 1]))
    assert call(np.int32([7, -7, 0, -(2**31)]), b).tolist() == [3, -3, 0, -(2**31)]


def test_a_name_stays_text_in_a_message():
    text = """util.func public @main(%x: tensor<?xf32>) -> tensor<3xf32> {
      %y = tensor.extract_slice %x[0] [3] [1] : tensor<?xf32> to tensor<3xf32>
      util.return %y : tensor<3xf32> }"""
    call = guarded(text, 'a"\\\n; %s%n é')
    refused('a"\\ , %s%n é.shape[0] must be at least 3', call, normal(2))
    np.testing.assert_array_equal(call(normal(3)), normal(3))


def test_a_branch_is_guarded_only_when_it_is_taken():
    text = """util.func public @main(%x: tensor<?xf32>, %start: tensor<i64>) -> tensor<2xf32> {
      %number = tensor.extract %start[] : tensor<i64>
      %at = arith.index_cast %number : i64 to index
      %none = arith.constant -1 : index
      %wanted = arith.cmpi ne, %at, %none : index
      %y = scf.if %wanted -> tensor<2xf32> {
        %piece = tensor.extract_slice %x[%at] [2] [1] : tensor<?xf32> to tensor<2xf32>
        scf.yield %piece : tensor<2xf32>
      } else {
        %zeros = arith.constant dense<0.0> : tensor<2xf32>
        scf.yield %zeros : tensor<2xf32>
      }
      util.return %y : tensor<2xf32> }"""
    call, x = guarded(text, "x", "start"), normal(5)
    for start in (4, -2, 2**40, 2**63 - 1):
        refused("a size or an index that follows from", call, x, np.array(start))
    np.testing.assert_array_equal(call(x, np.array(3)), x[3:])
    assert call(x[:1], np.array(-1)).tolist() == [0, 0]


def test_an_assertion_outlives_the_flags_that_strip_those_and_no_size_is_divided_by_0():
    text = """util.func public @main(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
      %c0 = arith.constant 0 : index
      %c3 = arith.constant 3 : index
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %m = tensor.dim %y, %c0 : tensor<?xf32>
      %odd = arith.cmpi ne, %n, %c3 : index
      cf.assert %odd, "three is unlucky"
      %share = arith.divsi %n, %m : index
      %piece = tensor.extract_slice %x[0] [%share] [1] : tensor<?xf32> to tensor<?xf32>
      util.return %piece : tensor<?xf32> }"""
    call = guarded(text, "x", "y")
    with pytest.raises(ValueError, match=r"guard: .*x\.shape\[0\].*: three is unlucky"):
        call(normal(3), normal(1))
    refused("y.shape[0] must be at least 1", call, normal(4), normal(0))
    np.testing.assert_array_equal(call(normal(4), normal(2)), normal(4)[:2])


def test_a_model_without_open_sizes_or_indices_pays_for_no_guard():
    text = "g (float[4,8] x) => (float[2,8] y) { a = MatMul(x, w)  y = Gather(a, rows) }"
    _, folder = built(text, {"x": normal(4, 8)}, w=normal(8, 8), rows=[3, -4])
    assert not list(parse(folder / "source.mlirbc").walk("util.status.check_ok"))


@pytest.mark.parametrize(
    ("type", "steps", "size"),
    [
        ("i8", "%a = arith.extsi %x : i8 to i32  %i = arith.addi %a, %c128 : i32", 256),
        ("i8", "%a = arith.extui %x : i8 to i32  %i = arith.shrui %a, %c4 : i32", 16),
        ("i32", "%i = arith.andi %x, %c128 : i32", 129),
        ("i32", "%a = arith.maxsi %x, %c4 : i32  %i = arith.minsi %a, %c128 : i32", 129),
        ("i32", "%a = arith.maxsi %x, %c4 : i32  %i = arith.addi %a, %c4 : i32", None),
    ],
)
def test_an_index_that_cannot_leave_its_table_needs_no_guard(type, steps, size):
    def is_guarded(size):
        module = parse(f"""util.func public @main(%in: tensor<4x{type}>, %table: tensor<{size}xi8>) -> tensor<4xi8> {{
          %c4 = arith.constant 4 : i32
          %c128 = arith.constant 128 : i32
          %empty = tensor.empty() : tensor<4xi8>
          %y = linalg.generic {{indexing_maps = [affine_map<(d) -> (d)>, affine_map<(d) -> (d)>],
              iterator_types = ["parallel"]}} ins(%in : tensor<4x{type}>) outs(%empty : tensor<4xi8>) {{
            ^bb0(%x: {type}, %out: i8):
              {steps}
              %at = arith.index_cast %i : i32 to index
              %value = tensor.extract %table[%at] : tensor<{size}xi8>
              linalg.yield %value : i8
          }} -> tensor<4xi8>
          util.return %y : tensor<4xi8> }}""")
        add_guards(module, "main", ["x", "table"])
        return any(module.walk("util.status.check_ok"))

    assert [is_guarded(size - 1), is_guarded(size)] == [True, False] if size else is_guarded(2**40)


N = size_of(Symbol("n"))


@pytest.mark.parametrize(
    ("demands", "text"),
    [
        ([Demand(least(N, 512), "==", N)], "at most 512"),
        ([Demand(1, "<=", (N - 700) // 3 + 1), Demand(N, "<=", 77777)], "at least 700 and at most 77777"),
        ([Demand(N // 32 * 32, "==", N), Demand(1, "<=", N)], "a multiple of 32 and at least 32"),
        ([Demand(N, "==", 1000)], "1000"),
        ([Demand(N % 2, "==", 1)], ""),
    ],
)
def test_demands_on_one_size_are_told_as_its_limits(demands, text):
    assert limits(demands) == text


def test_a_loop_refuses_the_index_of_any_of_its_steps():
    text = """g (float[5,4] table, int64 first, int64 steps) => (float[4] y) {
      y = Loop<body = b (int64 i, bool go, float[4] total) => (bool again, float[4] next) {
        again = Identity(go)  at = Add(first, i)  row = Gather(table, at)  next = Add(total, row)
      }>(steps, yes, zeros) }"""
    feed = {"table": normal(5, 4), "first": np.array(1), "steps": np.array(3)}
    call = main_of(built(text, feed, yes=True, zeros=np.zeros(4, np.float32))[1] / "tuned.vmfb")
    with pytest.raises(ValueError, match=r"guard: .*first"):
        call(normal(5, 4), np.array(3), np.array(3))
    assert not call(normal(5, 4), np.array(9), np.array(0)).any()
    np.testing.assert_allclose(call(normal(5, 4), np.array(2), np.array(3)), normal(5, 4)[2:].sum(0), rtol=1e-5)


@pytest.mark.parametrize(("target", "arch"), [("cuda", "sm_80"), ("rocm", "gfx942")])
def test_guards_compile_for_cards(target, arch):
    path = save_onnx("g (int64[B,S] ids) => (float[B,S,32] y) { y = Gather(table, ids) }", table=normal(100, 32))
    (row,) = tilegauge.build(path, dims={"B": [1, 2], "S": [4, 9]}, target=target, arch=arch, output="out").results
    assert row["status"] == "compiled", row["reason"]
