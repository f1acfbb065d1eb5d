"""No verb replaces a file of another kind, one that the user changed or made read-only, or another model's folder."""

import csv
import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
from graphs import normal, save_onnx
from reports.made import row, save
from tuning.test_tuned_folder import is_killed_at

import tilegauge
from tilegauge import TilegaugeError
from tilegauge.core.overwrite import RECORD_FILE, OwnedFolder

SUFFIXES = ["json", "csv", "md", "html"]
NETWORK = "g (float[4,16] x) => (float[4,8] y) { y = MatMul(x, w) }"


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def is_refused(cli, line, cause):
    before, outcome = contents(), cli(line)
    return outcome.status == 2 and cause in outcome.err and contents() == before


@pytest.mark.fast
@pytest.mark.parametrize(
    ("name", "text", "flag"),
    [
        ("tasks.csv", "task,status,owner\nshop,ok,me\n", "--append"),
        ("tasks.csv", "name,status,owner\nshop,done,me\n", "--append"),
        ("pets.csv", "type,name\ncat,Tom\n", "--append"),
        ("shapes.csv", "name,m,n,k\na,1,2,3\n", ""),
        ("config.json", '{"format": 1}', ""),
        ("README.md", "### Notes on tilegauge\n", ""),
        ("index.html", "<!DOCTYPE html><title>Mine</title>", ""),
    ],
)
def test_a_file_of_another_kind_stays(cli, own_cache, name, text, flag):
    Path(name).write_text(text)
    for verb in (f"report {save('a.json', [row('x')])}", "bench matmul --m 4 --n 4 --k 4"):
        assert is_refused(cli, f"{verb} -o {name} {flag}", "that tilegauge wrote") and not own_cache.exists()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_our_own_file_is_replaced_with_its_mode_unless_it_is_read_only(cli, suffix):
    path, line = Path(f"out.{suffix}"), f"report a.json -o out.{suffix}"
    path.touch()
    for name in ("first", "second"):
        save("a.json", [row(name)])
        assert cli(line).status == 0 and name in path.read_text()
        shutil.copyfile(path, "copy")  # as a checkout makes it, without extended attributes
        Path("copy").replace(path)
    path.chmod(0o600)
    assert cli(line).status == 0 and path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o444)
    assert is_refused(cli, line, "read-only")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("is_renamed", [False, True], ids=["in place", "by renaming"])
def test_a_file_that_the_user_changed_stays(cli, suffix, is_renamed):
    path, line = Path(f"out.{suffix}"), f"report {save('a.json', [row('first')])} -o out.{suffix}"
    assert cli(line).status == 0
    saved = Path("edited") if is_renamed else path
    saved.write_text(path.read_text().replace("first", "the slow one"))
    saved.replace(path)
    if suffix == "csv":
        assert cli(f"{line} --append").status == 0 and "the slow one" in path.read_text()
    assert is_refused(cli, line, "has been changed")


@pytest.mark.fast
def test_a_file_that_was_only_touched_or_copied_is_still_ours(cli):
    line = f"report {save('a.json', [row('first')])} -o out.csv"
    assert cli(line).status == 0
    os.utime("out.csv", (1, 1))
    os.replace(shutil.copy2("out.csv", "copy"), "out.csv")
    assert cli(f"{line} --append").status == cli(line).status == 0


@pytest.mark.fast
def test_the_markdown_that_an_earlier_release_made_of_a_capture_is_ours(cli):
    table = "| kernel | share | calls | total | median | p90 | p99 | max |"
    Path("old.md").write_text(f"### 0_matmul takes 100% of the kernel time\n\n{table}\n")
    assert cli(f"report {save('a.json', [row('x')])} -o old.md").status == 0


@pytest.mark.fast
def test_a_capture_replaces_no_model(cli):
    Path("other.onnx").write_bytes(b"\x08\x09")
    assert is_refused(cli, f"profile {save_onnx(NETWORK, w=normal(16, 8))} --capture other.onnx", "is not a capture")


def test_an_interrupted_sweep_and_its_sequel_append_each_row_once(cli, quick, monkeypatch):
    def sizes():
        with open("log.csv", newline="") as stream:
            return [line["m"] for line in csv.DictReader(stream)]

    def stop_at_the_last(_, name, activity):
        if "6x4x4" in name:
            raise KeyboardInterrupt

    line = "bench matmul --m 4,5,6 --n 4 --k 4 -o log.csv --append --tag by=me"
    with monkeypatch.context() as patch:
        patch.setattr("tilegauge.api.bench._Sweep._report", stop_at_the_last)
        assert cli(line).status == cli(line).status == 130 and sizes() == ["4", "5"]
    with monkeypatch.context() as patch:  # stopped between writing the file and printing the table
        patch.setattr("tilegauge.cli.output.show_all", lambda *_: stop_at_the_last(None, "6x4x4", ""))
        assert cli(line).status == 130
    assert cli(line).status == 0 and sizes() == ["4", "5", "6"]
    assert cli(line).status == 0 and sizes() == ["4", "5", "6"] * 2  # a new measurement


def test_a_folder_is_its_models_whatever_its_weights(cli):
    for folder in "ab":
        Path("project", folder).mkdir(parents=True)
        save_onnx(NETWORK, f"project/{folder}/model.onnx", w=normal(16, 8))
    assert cli("build project/a/model.onnx -o project/out").status == 0
    Path("project").rename("moved")
    for verb in ("build", "tune"):
        assert is_refused(cli, f"{verb} moved/b/model.onnx -o moved/out", "out/model is the folder of another model")
    module = Path("moved/out/model/tuned.vmfb")
    module.chmod(0o444)
    assert is_refused(cli, "build moved/a/model.onnx -o moved/out", "read-only")
    module.chmod(0o600)
    before = module.read_bytes()
    save_onnx(NETWORK, "moved/a/model.onnx", w=2 * normal(16, 8))
    assert cli("build moved/a/model.onnx -o moved/out").status == 0
    assert module.read_bytes() != before and module.stat().st_mode & 0o777 == 0o600
    # Given the folder too, the user says that it is the same network.
    assert cli("build moved/out/model moved/b/model.onnx -o moved/out").status == 0
    assert len(tilegauge.load("moved/out").results) == 1


def test_a_build_says_that_it_replaces_a_tuned_one(cli, quick):
    model = save_onnx(NETWORK, w=normal(16, 8))
    assert cli(f"tune {model} --budget 1s -o out").status == 0
    assert ["replaces a tuned build" in cli(f"build {model} -o out").out for _ in range(2)] == [True, False]


def test_neither_another_function_nor_another_result_takes_a_folders_place(cli):
    text = """func.func @NAME(%a: tensor<4xf32>) -> tensor<4xf32> {
      %0 = math.absf %a : tensor<4xf32>
      return %0 : tensor<4xf32>
    }"""
    Path("m.mlir").write_text(text.replace("NAME", "first") + text.replace("NAME", "second"))
    for _ in range(2):
        assert cli("build m.mlir --function first -o out").status == 0
    assert is_refused(cli, "build m.mlir --function second -o out", "the folder of the function first")
    assert is_refused(cli, f"report {save('a.json', [row('x')])} -o out/result.json", "lists what `tune` delivered")


def test_extract_keeps_what_the_user_added_or_edited(cli):
    line = f"extract {save_onnx(NETWORK, 'a.onnx', w=normal(16, 8))} -o hot"
    assert cli(line).status == 0
    Path("hot/input0_real.npy").write_text("mine")
    assert cli(line).status == 0 and Path("hot/input0_real.npy").read_text() == "mine"
    assert is_refused(cli, f"extract {shutil.copy('a.onnx', 'b.onnx')} -o hot", "another model")
    Path("hot/spec.mlir").write_text("// mine")
    assert is_refused(cli, line, "spec.mlir is not as `extract` wrote it")


def fill(path, version, verb="extract"):
    with OwnedFolder(path, verb, ["a", "only_*"]).writing() as files:
        for name in ("a", f"only_{version}"):
            (files / name).write_text(version)


@pytest.mark.fast
def test_a_folder_is_one_verbs():
    fill(Path("out"), "old")
    with pytest.raises(TilegaugeError, match="holds other files"):
        fill(Path("out"), "new", "reduce")


@pytest.mark.parametrize("case", ["first", "again", "working folder", "no links"])
def test_a_kill_at_any_step_leaves_a_folder_that_the_same_command_takes(monkeypatch, case):
    def no_link(*_):
        raise OSError(errno.EPERM, "no links here")

    if case == "no links":
        monkeypatch.setattr(os, "link", no_link)
    start = Path.cwd()
    for step in itertools.count():
        folder, own = start / str(step) / "out", []
        if case != "first":
            fill(folder, "old")
            (folder / "notes").write_text("mine")
            own = ["notes"]
        monkeypatch.chdir(folder if case == "working folder" else start)
        was_killed = is_killed_at(step, lambda folder=folder: fill(folder, "new"))
        if case == "again":
            assert (folder / f"only_{(folder / 'a').read_text()}").exists()
        fill(folder, "last")
        assert sorted(set(os.listdir(folder)) - {RECORD_FILE}) == ["a", *own, "only_last"] and Path.cwd().exists()
        assert os.listdir(folder.parent) == ["out"]
        if not was_killed:
            break
    assert step > 20
