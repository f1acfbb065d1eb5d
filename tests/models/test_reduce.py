"""`reduce`, on faults of each kind. Every folder's script is run with stock IREE, with the fault and without it."""

import os
import re
import subprocess
import sys
from itertools import chain, cycle, repeat
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, save_onnx
from planting import WRONG_PASS, faulty_lowering

import tilegauge
from tilegauge.api.reduce import ReduceRequest, reproduce
from tilegauge.compiler.install import find_toolchain
from tilegauge.frontends import guarded
from tilegauge.frontends.onnx import importer, prepare
from tilegauge.frontends.onnx.expansion import Expansion
from tilegauge.runtime.backend import Burst
from tilegauge.runtime.runner import Runner

DOUBLES = "--iree-input-demote-f64-to-f32=false"
PDL = "--iree-preprocessing-pdl-spec-filename"
HARMLESS = "--iree-opt-strip-assertions"
T = "tensor<12x20xf32>"


def mlir(body, arguments=f"%x: {T}", result=T):
    """Writes a function whose body ends with the value `%y`."""
    Path("model.mlir").write_text(f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %y : {result}\n}}")
    return "model.mlir"


def network(middle, size=6):
    text = f"""g (float[{size},24] x) => (float[{size},8] y) {{
        a = MatMul(x, w)  b = Tanh(a)  c = Add(b, bias)  {middle}  e = Relu(d)  y = MatMul(e, v) }}"""
    return save_onnx(text, w=normal(24, 16), bias=normal(16), v=normal(16, 8))


def own_iree(code):
    """Returns a folder whose compiler first runs Python code, which may change the text in `source`."""
    real, folder = find_toolchain().compiler, Path("own iree").absolute()
    folder.mkdir()
    (folder / "iree-compile").write_text(
        f"#!{sys.executable} -S\nimport os, re, subprocess, sys, time\nargs = sys.argv[1:]\n"
        f"if 'source.mlir' not in args:\n    os.execv({real!r}, [{real!r}, *args])\n"
        f"source = open('source.mlir').read()\n{code}\nargs[args.index('source.mlir')] = '-'\n"
        f"sys.exit(subprocess.run([{real!r}, *args], input=source.encode()).returncode)\n"
    )
    (folder / "iree-compile").chmod(0o755)
    return folder


@pytest.fixture
def script(stock_tools):
    """Runs the folder's script, and says whether it passes."""

    def passes(without=None, folder="bug", **variables):
        flags = Path(folder, "flags.txt")
        if without:
            flags.write_text("".join(line for line in flags.read_text().splitlines(True) if without not in line))
        done = subprocess.run(["sh", f"{folder}/run.sh"], env=stock_tools | variables, capture_output=True)
        return done.returncode == 0

    return passes


def reduced(cli, line, *more):
    outcome = cli(f"reduce -o bug --format json {line}", *more)
    assert outcome.status == 0, outcome
    return outcome.rows[0], Path("bug/source.mlir").read_text()


def test_a_failed_compile_becomes_its_op_and_its_flag(cli, script):
    model = network("p = Cast<to=11>(c)  [odd] q = Erf(p)  d = Cast<to=1>(q)")
    row, source = reduced(cli, f"{model} {HARMLESS} {DOUBLES}")
    assert (row["fault"], row["nodes"], row["flags"], row["user_data"]) == ("compile_failed", ["odd"], [DOUBLES], [])
    assert row["lines"] == source.count("\n") < 15 and "math.erf" in source and "1x1xf64" in source
    issue = Path("bug/issue.md").read_text()
    assert find_toolchain().version in issue and source in issue and "odd" not in issue
    assert not script() and script(without=DOUBLES)


def test_a_linkers_error_becomes_its_op(cli, script):
    body = f"""%a = math.tanh %x : {T}
        %b = arith.extf %a : {T} to tensor<12x20xf64>
        %c = math.cos %b : tensor<12x20xf64>
        %d = arith.truncf %c : tensor<12x20xf64> to {T}
        %y = math.exp %d : {T}"""
    row, source = reduced(cli, f"{mlir(body)} {DOUBLES}")
    assert "undefined symbol" in row["reason"] and row["ops"] == 1 and "math.cos" in source
    assert "see current operation" not in Path("bug/issue.md").read_text()
    assert not script() and script(without=DOUBLES)


def test_an_op_without_a_lowering_stays_in_its_own_dialect(cli, script):
    text = """g (float[4,6] x) => (float[4,6] y) <float[4,6] b> {
        a = Tanh(x)  [odd] b = com.microsoft.Unheard<level=3>(a)  y = Relu(b) }"""
    row, source = reduced(cli, str(save_onnx(text)))
    assert (row["ops"], row["nodes"]) == (1, ["odd"]) and "Unheard" in source and "[1,1]" in source and not script()


def test_a_wrong_op_is_found_among_weights_that_stay_at_home(cli, script):
    Path("pass.mlir").write_text(WRONG_PASS)
    np.savez("secret.npz", x=(secret := normal(6, 24)))
    row, source = reduced(cli, f"{network('[odd] d = Cos(c)')} --case secret.npz {PDL}=pass.mlir {HARMLESS}")
    assert (row["fault"], row["nodes"], row["user_data"]) == ("wrong", ["odd"], [])
    assert row["lines"] < 15 and "dense" not in source and len(row["flags"]) == 1
    assert np.fromfile("bug/input0.bin", np.float32).item() not in secret
    assert "+            %5 = math.sin" in Path("bug/config.diff").read_text() and Path("bug/assembly.diff").exists()
    Path("pass.mlir").unlink()
    assert not script() and script(without=PDL)


def test_a_fault_of_another_build_keeps_the_size_and_the_pair_of_ops_that_it_needs(cli, script):
    faulty = own_iree(
        "if 'math.exp' in source and any(int(n) >= 7 for n in re.findall(r'x(\\d+)xf32', source)):\n"
        "    source = source.replace('math.cos', 'math.sin')"
    )
    body = f"""%a = math.tanh %x : {T}
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %two = arith.constant 2 : index
        %b = scf.for %i = %zero to %two step %one iter_args(%v = %a) -> {T} {{
          %p = math.exp %v : {T}
          %q = arith.mulf %p, %x : {T}
          %r = math.cos %q : {T}
          scf.yield %r : {T}
        }}
        %y = arith.addf %b, %x : {T}"""
    row, source = reduced(cli, f"{mlir(body)} --iree-b", faulty)
    assert row["fault"] == "wrong" and sorted(re.findall(r"= (\w+\.\w+)", source)) == ["math.cos", "math.exp"]
    assert "tensor<1x7xf32>" in source and str(faulty) not in Path("bug/issue.md").read_text()
    assert not script() and script(IREE_B=os.path.dirname(sys.executable))


def test_an_input_that_the_fault_needs_is_kept_and_owned_up_to(cli, script):
    faulty = own_iree("source = source.replace('<123456789>', '<123456788>')")
    body = f"""%key = arith.constant dense<123456789> : tensor<12x20xi32>
        %is_key = arith.cmpi eq, %x, %key : tensor<12x20xi32>
        %y = arith.uitofp %is_key : tensor<12x20xi1> to {T}"""
    np.save("x.npy", np.where(np.arange(240) == 239, 123456789, 1).astype(np.int32).reshape(12, 20))
    row, _ = reduced(cli, f"{mlir(body, '%x: tensor<12x20xi32>')} --input @x.npy --iree-b", faulty)
    assert "inputs" in row["user_data"][0] and "**This folder holds inputs" in Path("bug/issue.md").read_text()
    assert np.fromfile("bug/input0.bin", np.int32).tolist() == [123456789] and not script()


def test_weights_that_must_be_constants_become_random_ones(cli, script):
    faulty = own_iree("if re.search('dense<[\\[\"]', source):\n    os.kill(os.getpid(), 11)")
    body = """%w = arith.constant dense<[0.123, 4.567, 8.901]> : tensor<3xf32>
        %a = math.tanh %x : tensor<3xf32>
        %y = arith.mulf %a, %w : tensor<3xf32>"""
    row, source = reduced(cli, f"{mlir(body, '%x: tensor<3xf32>', 'tensor<3xf32>')} --iree-b", faulty)
    assert "SIGSEGV" in row["reason"] and row["user_data"] == [] and "tensor<2xf32>" in source
    assert "dense<[" in source and not re.search(r"1\.23|4\.567", source) and not script()


def test_a_crash_in_a_call(cli, script):
    body = """%t = math.tanh %x : tensor<10xf32>
        %zero = arith.constant 0 : index
        %count = tensor.dim %i, %zero : tensor<?xi64>
        %empty = tensor.empty(%count) : tensor<?xf32>
        %y = linalg.map ins(%i : tensor<?xi64>) outs(%empty : tensor<?xf32>) (%at: i64, %out: f32) {
          %index = arith.index_cast %at : i64 to index
          %value = tensor.extract %t[%index] : tensor<10xf32>
          %square = arith.mulf %value, %value : f32
          linalg.yield %square : f32
        }"""
    model = mlir(body, "%x: tensor<10xf32>, %i: tensor<?xi64>", "tensor<?xf32>")
    row, source = reduced(cli, f"{model} --input 10xf32=1 --input 64xi64={2**44}")
    assert row["fault"] == "crashed" and "tensor.extract" in source and not re.search("tanh|mulf", source)
    issue = Path("bug/issue.md").read_text()
    assert "the process died" in issue and "worker" not in issue and "In the original" not in issue
    assert not script()
    (indices,) = re.findall(r"--input=1xi64=@(\S+)", Path("bug/run.sh").read_text())
    Path("bug", indices).write_bytes(bytes(8))
    assert script()


def test_a_compile_that_hangs(cli, script):
    faulty = own_iree("if 'math.cos' in source:\n    time.sleep(60)")
    model = mlir("%a = math.cos %x : tensor<f32>\n%y = math.exp %a : tensor<f32>", "%x: tensor<f32>", "tensor<f32>")
    row, source = reduced(cli, f"{model} --timeout 3s --iree-bin-dir", faulty)
    assert (row["fault"], row["ops"]) == ("timed_out", 1) and "math.cos" in source
    assert not script() and script(IREE_B=os.path.dirname(sys.executable))


def long_sum():
    """Returns a command line whose side B adds a million values one after the other."""
    flag = "--iree-llvmcpu-reassociate-fp-reductions"
    body = """%zero = arith.constant dense<0.0> : tensor<f32>
        %sum = linalg.reduce { arith.addf } ins(%x : tensor<1048576xf32>) outs(%zero : tensor<f32>) dimensions = [0]
        %y = math.tanh %sum : tensor<f32>"""
    model = mlir(body, "%x: tensor<1048576xf32>", "tensor<f32>")
    return f"{model} -j 1 --rtol 0.1 --atol 0.1 --flags-a {flag}=true --flags-b {flag}=false"


def test_a_stall_in_the_first_rounds_hides_no_regression(cli, monkeypatch):
    a_ns = chain([20e6], [1e6] * 5, [2e6] * 6, repeat(1e6))
    times_ns = (next(a_ns) if side == "a" else 9e6 for side in cycle("abba"))
    monkeypatch.setattr(Runner, "measure", lambda *_: Burst([next(times_ns)], 0))
    row, _ = reduced(cli, long_sum())
    assert (row["fault"], row["status"]) == ("slower", "ok")


@pytest.mark.idle
def test_a_regression_becomes_the_kernel_that_got_slower(cli, script):
    row, source = reduced(cli, long_sum())
    assert (row["fault"], row["status"]) == ("slower", "ok") and row["ratio"] > 1.5
    assert "linalg.reduce" in source and "tanh" not in source and Path("bug/assembly.diff").exists()
    assert not script()
    Path("bug/flags.txt").write_text(Path("bug/flags_a.txt").read_text())
    assert script()


def test_a_node_that_every_build_gets_wrong_is_held_to_its_framework(cli, own_cache, script, monkeypatch):
    fault = Expansion(lambda editor, node: [editor.add("Sub", *node.inputs)], "A B")
    monkeypatch.setattr(prepare, "REPAIRS", {"Add": fault})
    monkeypatch.setattr(importer, "write_mlir", lambda path, shapes, output, *_: importer._main(path, output, shapes))
    row, source = reduced(cli, str(network("d = Sigmoid(c)")))
    assert (row["fault"], row["user_data"]) == ("wrong", []) and row["lines"] < 15 and "[2,2]" in source
    assert not script()
    Path("bug/source.mlir").write_text(source.replace("onnx.Sub", "onnx.Add"))
    assert script()

    (of_node,) = own_cache.glob("reproducers/*/source.mlir")  # as `profile` leaves it
    assert "the node's own weights" in of_node.with_name("issue.md").read_text() and not script(folder=of_node.parent)
    of_node.write_text(of_node.read_text().replace("onnx.Sub", "onnx.Add"))
    assert script(folder=of_node.parent)


def test_a_node_that_is_lowered_wrongly_stays_lowered(cli, own_cache, script, monkeypatch):
    monkeypatch.setattr(guarded, "write_guarded", faulty_lowering("odd"))
    row, source = reduced(cli, str(network("[odd] d = Exp(c)")))
    assert (row["fault"], row["nodes"], row["user_data"]) == ("wrong", ["odd"], [])
    assert "tensor<2x2xf32>" in source and not script()
    Path("bug/source.mlir").write_text(source.replace("1.010000e+00", "1.0"))
    assert script()


def test_an_error_finer_than_irees_own_bound_fails_the_script(cli, script):
    faulty = own_iree("source = source.replace('1.000000e+03', '1000.001')")
    body = "%c = arith.constant dense<1000.0> : tensor<f64>\n%y = arith.addf %x, %c : tensor<f64>"
    row, _ = reduced(cli, f"{mlir(body, '%x: tensor<f64>', 'tensor<f64>')} --iree-b", faulty)
    assert row["fault"] == "wrong" and not script() and script(IREE_B=os.path.dirname(sys.executable))


def test_an_expected_output_keeps_what_computes_it(cli, script):
    Path("two.mlir").write_text(
        """func.func @main(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
        %a = arith.addf %x, %x : tensor<2xf32>
        %b = arith.mulf %x, %x : tensor<2xf32>
        return %a, %b : tensor<2xf32>, tensor<2xf32> }"""
    )
    row, source = reduced(cli, "two.mlir --input 2xf32=3 --expected-output 2xf32=6 --expected-output 2xf32=8")
    assert row["ops"] == 1 and "mulf" in source and row["user_data"] and not script()
    assert "--input=2xf32=3.0,3.0 --expected_output=2xf32=8.0,8.0" in Path("bug/issue.md").read_text()


def test_nothing_fails(cli):
    outcome = cli(f"reduce {mlir(f'%y = math.tanh %x : {T}')} {HARMLESS} -o bug --format json")
    assert outcome.status == 1 and "fault" not in outcome.rows[0] and not Path("bug").exists()


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_best_so_far_is_kept(script, is_interrupted):
    def on_progress(progress):
        if is_interrupted and progress.activity == "shrinking sizes":
            raise KeyboardInterrupt

    model = mlir(
        "%a = math.absf %x : tensor<9xf64>\n%y = math.erf %a : tensor<9xf64>", "%x: tensor<9xf64>", "tensor<9xf64>"
    )
    try:
        result = tilegauge.reduce(model, output="bug", budget=60 if is_interrupted else 1e-6, on_progress=on_progress)
    except tilegauge.Interrupted as stop:
        result = stop.result
    (row,) = result.results
    assert (result.interrupted, row["finished"], row["ops"]) == (is_interrupted, False, 1 if is_interrupted else 2)
    assert "tensor<9xf64>" in Path("bug/source.mlir").read_text() and not script()


def test_a_folder_is_replaced_only_as_it_was_written(cli, script):
    Path("broken.mlir").write_text("func.func @main( {")
    for _ in range(2):
        row, source = reduced(cli, "broken.mlir")
        assert source == "func.func @main( {" and row["user_data"] and not script()
    Path("bug/issue.md").write_text("my own words")
    outcome = cli("reduce broken.mlir -o bug")
    assert outcome.status == 2 and "issue.md" in outcome.err and Path("bug/issue.md").read_text() == "my own words"


def test_any_verbs_failed_compile_leaves_a_script_without_weights(cli, script):
    model = network("p = Cast<to=11>(c)  [odd] q = Cos(p)  d = Cast<to=1>(q)")
    (row,) = cli(f"profile {model} {DOUBLES} --format json").rows
    assert re.search(r"the node \w+ \(.*\), in main\S*_dispatch_\d\w+: undefined symbol", row["reason"])
    folder = row["reproducer"]
    assert "dense<" not in Path(folder, "source.mlir").read_text()
    assert not script(folder=folder) and script(without=DOUBLES, folder=folder)


def test_two_sources_that_another_verb_has_compared(script):
    for name, op in (("a", "math.sin"), ("b", "math.cos")):
        body = f"%w = arith.constant dense<[0.123, 4.567]> : tensor<2xf32>\n%a = {op} %x : tensor<2xf32>\n"
        Path(mlir(f"{body}%y = arith.mulf %a, %w : tensor<2xf32>", "%x: tensor<2xf32>", "tensor<2xf32>")).rename(
            f"{name}.mlir"
        )
    row = reproduce(
        ReduceRequest(tilegauge.Mlir("b.mlir"), Path("bug"), {}, problem_a=tilegauge.Mlir("a.mlir"), notes=["A note."])
    )
    assert (row["fault"], row["user_data"]) == ("wrong", []) and not script()
    assert "A note." in (issue := Path("bug/issue.md").read_text()) and not re.search(r"1\.23|4\.567", issue)
    Path("bug/source_a.mlir").replace("bug/source.mlir")
    assert script()
