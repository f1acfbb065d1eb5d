"""Files that earlier releases wrote. A folder is named after its format, and is never written again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import tilegauge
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
def test_a_new_search_leaves_the_stored_trials_as_they_are(cli, own_cache, path):
    def rows():
        with closing(sqlite3.connect(own_cache / "trials.sqlite")) as raw:
            return set(raw.execute("SELECT * FROM trials"))

    own_cache.mkdir()
    shutil.copy(path, own_cache)
    before = rows()
    assert cli("tune matmul --m 32 --n 32 --k 16 --budget 1s").status == 0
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
