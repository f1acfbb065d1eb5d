import shutil
import subprocess
from contextlib import chdir

import pytest
from kernels import sources
from needs import require

from tilegauge.cli.main import main
from tilegauge.compiler.install import find_toolchain

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
# With the identity for %w, any number of products gives the same answer.
PRODUCTS = """!t = tensor<96x96xf32>
func.func @main(%x: !t, %w: !t) -> !t {{
  %first = arith.constant 0 : index
  %step = arith.constant 1 : index
  %count = arith.constant {count} : index
  %zero = arith.constant 0.0 : f32
  %y = scf.for %i = %first to %count step %step iter_args(%a = %x) -> !t {{
    %empty = tensor.empty() : !t
    %zeros = linalg.fill ins(%zero : f32) outs(%empty : !t) -> !t
    %b = linalg.matmul ins(%a, %w : !t, !t) outs(%zeros : !t) -> !t
    scf.yield %b : !t
  }}
  return %y : !t
}}"""


@pytest.fixture(scope="session")
def modules(tmp_path_factory):
    """The paths of a module that multiplies twice, and of one that does so forty times."""
    folder = tmp_path_factory.mktemp("modules")
    for name, count in (("few", 2), ("many", 40)):
        target = ["--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"]
        command = [find_toolchain().compiler, "-", *target, "-o", folder / f"{name}.vmfb"]
        subprocess.run(command, input=PRODUCTS.format(count=count), text=True, check=True)
    return folder / "few.vmfb", folder / "many.vmfb"


@pytest.fixture(scope="session")
def measured(tmp_path_factory, common_cache):
    """A folder in which each verb has run for real, and has written KIND.json, KIND.html and its rows of all.csv."""
    folder = tmp_path_factory.mktemp("measured")
    lines = {
        "bench": "bench matmul --m 16,32,64 --n 24 --k 32 --peer",
        "tune": "tune matmul --m 16 --n 24 --k 32 --budget 10m --compile-jobs 2 -o tuned",
        "profile": "profile net.mlir -r 20 --capture run.ireeprof",
        "compare": "compare bench.json tune.json --threshold 10000%",
    }
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEGAUGE_CACHE_DIR", str(common_cache))
        patch.setattr("tilegauge.tuning.nearby.propose", lambda *_: [])  # the stock flag sets make a short search
        patch.setattr("tilegauge.tuning.deliver._LONGEST_TIMING_S", 0.1)
        patch.setattr("tilegauge.measure.host_load._others_busy_s", lambda: 0.0)
        sources.write("net.mlir", sources.matmul())
        for kind, line in lines.items():
            assert main(f"{line} -o {kind}.json -o {kind}.html -o all.csv --append --tag verb={kind}".split()) == 0
        assert main(["inspect", "run.ireeprof", "-o", "capture.html"]) == 0
        assert main(["inspect", "run.ireeprof", "-o", "all.csv", "--append", "--tag", "verb=inspect"]) == 0
    return folder


@pytest.fixture(scope="module")
def browser():
    """Debian's Chromium."""
    chromium = shutil.which("chromium")
    require(chromium, "chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET.split(), "--disable-sync"])
