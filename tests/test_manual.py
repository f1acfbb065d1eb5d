"""The manual's quick examples, as they are printed."""

import re
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import is_typeddict

import numpy as np
import pytest
from graphs import normal, save_onnx
from kernels import sources
from needs import require
from tuning.test_tune_model import network

import tilegauge
from tilegauge.cli.parser import Parser
from tilegauge.records import causes, schema

ROOT = Path(__file__).parents[1]
ONES = ") -> tensor<16x64xf32> {\n  %b = arith.constant dense<1.0> : tensor<64x64xf32>"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """Each one's words, up to a pipe or a comment."""
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [words for line in lines if (words := shlex.split(line.partition(" | ")[0], comments=True))]


@pytest.mark.own_process
def test_the_readmes_commands(cli, releases):
    """In order, on small files of the names that they use, and with short budgets."""
    network("model.onnx", batch=1)
    Path("samples").mkdir()
    for number, image in enumerate(normal(8, 1, 16, 10, 10)):
        np.savez(f"samples/{number}.npz", image=image)
    Path("layers.csv").write_text(blocks("docs/sweeping.md", "csv")[0].rsplit("\n", 2)[0])
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("tilegauge")]
    assert len(lines) > 5
    for line in lines:
        _, verb, *arguments = shlex.split(re.sub(r"--budget \w+", "--budget 2s", line), comments=True)
        outcome, may_say_no = cli(verb, *arguments), verb in ("compare", "bisect", "reduce")
        assert outcome.status in (0, may_say_no) and (outcome.out or "-o" in arguments), (line, outcome)


@pytest.mark.own_process
def test_the_readmes_python(monkeypatch):
    require(find_spec("transformers"), "transformers")
    monkeypatch.setitem(sys.modules, "kernels", None)  # or it would take our tests of that name for its own package
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    from transformers import AutoModel, AutoTokenizer

    (code,) = blocks("README.md", "python")
    names = {"tilegauge": tilegauge, "AutoModel": AutoModel, "AutoTokenizer": AutoTokenizer}
    download, _, rest = code.partition("batch = ")
    with suppress(OSError):
        exec(download, names)
    require("model" in names, "MiniLM from Hugging Face")
    exec(f"batch = {rest}", names)
    (row,) = tilegauge.load("minilm").results
    assert (row["status"], row["checked_against"]) == ("ok", "pytorch") and row["rewrites"]
    expected = names["model"](**names["batch"]).last_hidden_state.detach()
    np.testing.assert_allclose(names["embeddings"], expected, atol=1e-4)


def test_the_examples_of_sweeps(cli):
    Path("layers.csv").write_text(blocks("docs/sweeping.md", "csv")[0].replace("attention", "bert_attention"))
    sources.write("kernel.mlir", sources.matmul(2, 3, 4))
    for name, array in (("a", np.ones((2, 4))), ("b", np.ones((4, 3))), ("c", np.full((2, 3), 4))):
        np.save(name, array.astype(np.float32))
    shorter = {"64:1025:*2": "64:129:*2", "12": "4"}
    outcomes = [cli(*(shorter.get(word, word) for word in words[1:])) for words in commands("docs/sweeping.md")]
    assert [(outcome.status, " ok " in outcome.out) for outcome in outcomes] == [(0, True)] * 4


def test_the_workflow_for_ci_and_the_examples_of_extraction(cli, stock_tools):
    save_onnx("g (float[1,8,12,12] x) => (float[1,16,10,10] y) { y = Conv(x, w) }", w=normal(16, 8, 3, 3))
    np.savez("inputs.npz", x=normal(1, 8, 12, 12))
    tilegauge.build("model.onnx", output="tuned")
    check, compare = re.findall(r"run: tilegauge (.*)", blocks("docs/deploying.md", "yaml")[0])
    assert cli(check).status == 0 and cli(compare, "--budget=0.1s").status < 2 and Path("comparison.md").exists()
    *extractions, script = commands("docs/causes.md")[-3:]
    assert [cli(*words[1:]).status for words in extractions] == [0, 0]
    assert "[SUCCESS]" in subprocess.check_output(script, env=stock_tools, text=True)


def test_the_examples_of_captures(cli, stock_tools, capsys):
    source = sources.matmul(16, 64, 64).replace(", %b: tensor<64x64xf32>) -> tensor<16x64xf32> {", ONES)
    target = ["--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"]
    record, *reports = commands("docs/captures.md")
    for command in (["iree-compile", sources.write("model.mlir", source), *target, "-o", "model.vmfb"], record):
        subprocess.run(command, env=stock_tools, check=True, capture_output=True)
    outcomes = [cli(*words[1:]) for words in reports]
    assert [outcome.status for outcome in outcomes] == [0] * 5 and all("matmul" in o.out for o in outcomes[:3])
    assert Path("run.html").stat().st_size and Path("run.pftrace").stat().st_size
    exec(blocks("docs/captures.md", "python")[0], {})
    assert "matmul" in capsys.readouterr().out


@pytest.mark.fast
def test_every_command_of_every_page_has_flags_that_exist(cli, monkeypatch):
    """Also those that take long, or need hardware."""

    def parse_and_stop(parser, argv):
        parse(parser, argv)
        raise SystemExit(0)

    parse = Parser.parse_own
    monkeypatch.setattr(Parser, "parse_own", parse_and_stop)
    lines = [words[1:] for page in ROOT.glob("docs/*.md") for words in commands(page) if words[0] == "tilegauge"]
    assert len(lines) > 30 and cli("bench matmul --no-such-flag").status == 2
    assert [(line, outcome.err) for line in lines if (outcome := cli(*line)).status] == []


@pytest.mark.fast
def test_the_python_example(capsys):
    exec(blocks("docs/results.md", "python")[0].replace('budget="30s"', 'budget="1s"'), {})
    assert capsys.readouterr().out.count(" ok ") == 2 and Path("tuned/result.json").exists()


@pytest.mark.fast
def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page.name, file, anchor)


@pytest.mark.fast
def test_every_key_of_a_result_is_named():
    """A comparison's `base_` keys mirror the others, and a convolution's `_w` and `_d` mirror its `_h`."""
    pages = ("results", "sweeping")
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    named = {word for code in re.findall(r"`([\w ]+)`", text) for word in code.split()}
    records = [record for module in (schema, causes) for record in vars(module).values() if is_typeddict(record)]
    keys = {key for record in (*records, tilegauge.Result) for key in record.__annotations__}
    assert len(keys) > 200
    assert {re.sub(r"_[wd]$", "_h", key.removeprefix("base_")) for key in keys - named} - named == set()


@pytest.mark.fast
def test_the_example_of_a_rewrite(monkeypatch):
    example = {}
    exec(blocks("docs/architecture.md", "python")[0], example)
    monkeypatch.setattr("tilegauge.targets.cpu.space.REWRITES", [example["RowByRow"]])
    problem = tilegauge.Matmul(m=9, n=21, k=33, trans_b=1, dtype="f16", epilogue="bias+relu")
    ours = [row for row in tilegauge.bench(problem, configs=5).results if row["config"].startswith("row_by_row")]
    assert len(ours) > 1 and {row["status"] for row in ours} == {"ok"}
