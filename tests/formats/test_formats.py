"""Files that earlier releases wrote. A folder is named after its format, and is never written again."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, onnx_answers

import tilegauge
from tilegauge.compiler.install import find_toolchain
from tilegauge.frontends.delivered import open_delivery
from tilegauge.tuning.store import TrialStore

pytestmark = pytest.mark.fast

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_result_opens_whole_and_can_be_shown(cli, path):
    written, result = json.loads(path.read_text()), tilegauge.load(path)
    assert result.kind == path.stem and result.results == written["results"] != []
    assert json.loads(result.to_json()) | {"format": written["format"]} == written
    shown = cli("report", path)
    assert shown.out and "tilegauge:" not in shown.err
    cli("report -o page.html -o rows.csv", path)
    assert Path("page.html").exists() and len(Path("rows.csv").read_text().splitlines()) == 1 + len(result.results)


@pytest.mark.parametrize("path", sorted(HERE.glob("*/trials.sqlite")), ids=lambda path: path.parent.name)
def test_a_trial_store_opens_whole(path):
    copy = Path(shutil.copy(path, "trials.sqlite"))
    with closing(sqlite3.connect(copy)) as raw:
        written = {(scope, name): json.loads(text) for scope, name, text in raw.execute("SELECT * FROM trials")}
    with closing(TrialStore(copy)) as store:
        read = {(scope, name): record for scope, _ in written for name, record in store.read(scope).items()}
    assert read == written
    assert any("form" in record.get("knobs", {}) for record in read.values())


@pytest.mark.parametrize("path", sorted(HERE.glob("*/trials.sqlite")), ids=lambda path: path.parent.name)
def test_a_new_search_leaves_the_stored_trials_as_they_are(cli, own_cache, path, short_search):
    def rows():
        with closing(sqlite3.connect(own_cache / "trials.sqlite")) as raw:
            return set(raw.execute("SELECT * FROM trials"))

    own_cache.mkdir()
    shutil.copy(path, own_cache)
    before = rows()
    assert cli("tune matmul --m 32 --n 32 --k 16 --budget 1h").status == 0
    assert before < rows()


@pytest.mark.parametrize("folder", sorted(HERE.glob("*/folder")), ids=lambda path: path.parent.name)
def test_a_tuned_folder_opens_and_is_still_checked(cli, folder):
    model, kernel = tilegauge.load(folder).results
    assert (len(model["rewrites"]), model["dims"], kernel["op"]) == (3, {"batch": 4}, "matmul")
    assert "net, by kernel" in cli("report", folder).out

    own = cli("check --format json", folder)
    assert (own.status, [(row["name"], row["rules"]) for row in own.rows]) == (0, [(kernel["name"], 1), ("net", 6)])
    assert cli("check", folder, folder.parent / "net.onnx").status == 0
    resized = cli("check --dim batch=2 --format json", folder, folder.parent / "net.onnx")
    assert (resized.status, len(resized.rows[0]["stale_rules"])) == (1, 6)


FIRST, SECOND = HERE / "1/folder", HERE / "1/with_manifests/folder"  # without a manifest; with one of no number


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize(
    ("folder", "name", "shape"), [(FIRST, "input0", (4, 16, 14, 14)), (SECOND, "x", (2, 7, 32))], ids=["0", "1"]
)
def test_an_older_folder_loads_and_stays_as_it_is(folder, name, shape, is_alone):
    copy = shutil.copytree(folder / "net", "net") if is_alone else Path(shutil.copytree(folder, "out"), "net")
    before, x = contents("."), normal(*shape)
    (y,) = tilegauge.load_model(copy)(**{name: x}).values()
    np.testing.assert_allclose(y, onnx_answers(folder.parent / "net.onnx", [x])[0], rtol=1e-3, atol=1e-2)
    manifest = open_delivery(Path(copy)).manifest
    assert (manifest.arch, manifest.precision, "avx2" in manifest.cpu_features) == ("x86-64-v3", "f32", True)
    assert manifest.fixed_dims == ({} if is_alone else {"batch": shape[0]}) and contents(".") == before


@pytest.mark.parametrize("folder", [FIRST, SECOND], ids=["0", "1"])
def test_every_verb_takes_an_older_folder(cli, folder, quick):
    shutil.copytree(folder, "out")
    before, model = contents("out"), folder.parent / "net.onnx"
    for line in ("check out/net", f"check out/net {model}"):
        assert cli(line, "--format=json").rows[0]["status"] == "ok"
    (row,) = cli("build out/net --arch x86-64-v3 -o again --format json").rows
    assert (row["status"], row["config"]) == ("ok", "the folder's own")
    assert json.loads(Path("again/net/manifest.json").read_text())["fixed_dims"].keys() == {"batch"}
    assert cli("profile out/net --format json").rows[0]["kernels"]
    assert cli("extract out/net --kernel * -o kernel").status == 0
    assert cli("compare out/net again/net --budget 0.1s --threshold 10000%").status == 0
    assert contents("out") == before


def test_an_older_folder_in_bf16_is_known_for_one_even_alone():
    for folder in (SECOND / "rounded", Path(shutil.copytree(SECOND / "rounded", "rounded"))):
        assert open_delivery(folder).manifest.precision == "bf16"


def test_an_older_kernel_is_held_to_its_op(cli):
    folder = Path(shutil.copytree(FIRST, "out"), "matmul_64x256x256_f32")
    assert cli("check --format json", folder).rows[0]["status"] == "ok"
    source = (folder / "source.mlir").read_text().replace("arith.addf", "arith.subf")
    (folder / "source.mlir").write_text(source)
    subprocess.run([find_toolchain().compiler, "@flags.txt", "source.mlir", "-o", "tuned.vmfb"], cwd=folder, check=True)
    assert cli("check --format json", folder).rows[0]["status"] == "wrong"


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 99}', "has format 99"), ('{"format": "2"}', "damaged"), ("[]", "damaged")]
)
def test_a_newer_manifest_is_refused_by_name_and_a_damaged_one_as_such(cli, text, message):
    Path(shutil.copytree(SECOND / "net", "net"), "manifest.json").write_text(text)
    for line in ("check net", "build net", "profile net", "compare net net", "extract net --kernel * -o kernel"):
        outcome = cli(line)
        assert outcome.status == 2 and message in outcome.err
    with pytest.raises(tilegauge.TilegaugeError, match=message):
        tilegauge.load_model("net")
