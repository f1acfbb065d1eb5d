"""CSV, Markdown, notebooks, and files that are damaged or cannot be written."""

import codecs
import copy
import csv
import html
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import tilegauge
from reports.made import HOSTILE, failed, model, row, save, tuned_model
from tilegauge.cli.main import main
from tilegauge.core.units import printable
from tilegauge.report.files import write_results
from tilegauge.report.markdown import escaped

pytestmark = pytest.mark.fast


def append(path, one):
    write_results(path, [("", one)], "csv", append=True)


def read(path, **dialect):
    with open(path, newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream, **dialect))


def result(rows, **tags):
    return tilegauge.Result("bench", {}, {}, rows, tags=tags)


def test_every_verb_appends_its_tagged_rows_to_one_file(measured):
    rows = read(measured / "all.csv")
    assert [row["verb"] for row in rows] == [*["bench"] * 3, "tune", "profile", *["compare"] * 3, "inspect"]
    assert next(iter(rows[0])) == "verb" and all(None not in row and None not in row.values() for row in rows)
    assert [bool(row["candidates"]) for row in rows] == [row["verb"] == "tune" for row in rows]
    assert float(rows[4]["median_ns"]) == tilegauge.load(measured / "profile.json").results[0]["median_ns"]
    assert tilegauge.load(measured / "bench.json").tags == {"verb": "bench"}


def test_any_report_of_inspect_is_csv_too(cli, measured):
    capture = measured / "run.ireeprof"
    lines = [json.loads(line) for line in cli("inspect memory --format=jsonl", capture).out.splitlines()]
    rows = list(csv.DictReader(io.StringIO(cli("inspect memory --format=csv", capture).out)))
    assert [(row["type"], row["peak_bytes"]) for row in rows] == [
        (x["type"], str(x.get("peak_bytes", ""))) for x in lines
    ]
    assert "matmul" not in cli("inspect dispatch --format=csv --filter=none", capture).out


cells = st.text('ab,;"\n\r\t \u2028é', max_size=5).map("x{}".format)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.sampled_from(["m", "n", 'odd, "key"', "peer"]), cells), min_size=1, max_size=4))
def test_appending_keeps_each_cell_under_its_column(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("sheet") / "rows.csv"
    for one in rows:
        append(path, result([{"status": "ok", **one}]))
    assert [{key: cell for key, cell in row.items() if cell} for row in read(path)] == [
        {"status": "ok"} | r for r in rows
    ]


def test_appending_follows_a_file_that_a_spreadsheet_saved(cli):
    Path("log.csv").write_bytes(codecs.BOM_UTF8 + b"my note;status;name\r\n=A1;ok;old")
    Path("log.csv").chmod(0o640)
    assert (
        cli("report -o log.csv --append --tags who:me,flags:a=1,b --tag name=x", save("a.json", [row("new")])).status
        == 0
    )
    old, new = read("log.csv", delimiter=";")
    assert (old["my note"], old["name"], old["who"], new["my note"], new["name"]) == ("=A1", "old", "", "", "new")
    assert (new["who"], new["flags"], new["tag_name"]) == ("me", "a=1,b", "x")
    data = Path("log.csv").read_bytes()
    assert (
        data.startswith(codecs.BOM_UTF8)
        and data.count(b"\r\n") == 3
        and Path("log.csv").stat().st_mode & 0o777 == 0o640
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_appending_to_a_file_in_another_encoding_keeps_old_and_new_names(encoding):
    Path("log.csv").write_text("name,status\nété,ok\n", encoding=encoding)
    append(Path("log.csv"), result([row("层")]))
    assert [line["name"] for line in read("log.csv")] == ["été", "层"]


def test_keys_of_a_later_release_survive_a_load():
    path = save("a.json", [model("net", {"k": 1e6}, later={"x": [1]})], "profile", socket=2)
    opened = tilegauge.load(path)
    assert (opened.results[0]["later"], opened.machine["socket"]) == ({"x": [1]}, 2)


def test_tune_says_why_it_stopped_and_when_verbose_where_its_time_went(cli, monkeypatch):
    stages = [{"stage": "compiling", "seconds": 30.0}, {"stage": "timing", "seconds": 10.0}]
    tuned = tuned_model("net") | {"stopped": "More search no longer paid.", "time_spent": stages}
    tuned |= {"rewrites": [{"rule": "rewrite_3", "op": "matmul", "form": "packed"}], "checked_against": "reference"}
    tuned |= {"stock_config": "data_tiling", "stock_speedup_low": 1.5, "stock_speedup_high": 1.7}
    tuned["kernels"][0]["name"] = "rewrite_3_packed_196x256x1024"
    monkeypatch.setattr("tilegauge.api.tune.tune", lambda *_, **__: tilegauge.Result("tune", {}, {}, [tuned]))
    quiet, verbose = (cli(f"tune matmul --m 4 --n 4 --k 4 {flag}") for flag in ("", "-v"))
    assert "net: More search no longer paid." in quiet.out and " rewrite_3_packed_196x256x1024" in quiet.out
    assert verbose.out == quiet.out and "compiling" not in quiet.err
    assert re.search(r"compiling +30.0 +75.0%\ntiming +10.0 +25.0%", verbose.err)


@pytest.mark.parametrize("verb", ["bench", "tune", "profile", "compare"])
def test_an_unknown_option_is_named(verb):
    with pytest.raises(TypeError, match="unexpected keyword argument 'thread'; did you mean threads"):
        getattr(tilegauge, verb)("model.mlir", thread=2)


def test_tags_are_in_the_folder_before_the_run_ends():
    def stop_at_the_second(progress):
        if progress.problem == "second":
            raise SystemExit

    problems = [tilegauge.Matmul(m=16, n=24, k=32, name=name) for name in ("first", "second")]
    with pytest.raises(SystemExit):
        tilegauge.tune(problems, budget="1s", output="tuned", tags={"by": "me"}, on_progress=stop_at_the_second)
    assert tilegauge.load("tuned").tags == {"by": "me"}


def test_appends_at_the_same_time_lose_no_row():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: append(Path("log.csv"), result([row(f"r{n}")], **{f"t{n}": "1"})), range(24)))
    assert sorted((row["name"], row[f"t{row['name'][1:]}"]) for row in read("log.csv")) == sorted(
        (f"r{n}", "1") for n in range(24)
    )


@pytest.mark.parametrize(
    "content", ["m,n,k\n1,2,3\n", "name,status\na,ok,extra\n", 'name,status\n"a,ok\n', "status,status\n"]
)
def test_a_file_that_rows_would_not_fit_is_refused_before_any_work(cli, content, own_cache):
    Path("log.csv").write_text(content)
    outcome = cli("bench matmul --m 4 --n 4 --k 4 -o log.csv --append")
    assert outcome.status == 2 and "cannot append to log.csv" in outcome.err
    assert Path("log.csv").read_text() == content and not own_cache.exists()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--append -o x.json", "name one with -o FILE.csv"),
        ("--tag plain", "write NAME=VALUE"),
        ("-o x.pdf", "ends in .json, .csv, .md or .html"),
        ("-o no/x.html", "cannot write no/x.html"),
        ("a.json -o x.json", "holds one result"),
    ],
)
def test_bad_output_flags(cli, flags, complaint):
    outcome = cli(f"report {save('a.json', [row('x')])} {flags}")
    assert outcome.status == 2 and complaint in outcome.err


def test_without_the_extra_a_page_is_refused_before_any_work(cli, monkeypatch, own_cache):
    monkeypatch.setattr("tilegauge.report.page.find_spec", lambda name: None)
    outcome = cli("bench matmul --m 4 --n 4 --k 4 -o page.html")
    assert outcome.status == 2 and '"report" extra' in outcome.err and not own_cache.exists()


@pytest.mark.parametrize("name", ["log.csv", "page.html"])
def test_a_write_that_fails_leaves_the_old_file(cli, monkeypatch, name):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    assert cli(f"report {save('a.json', [row('old')])} -o {name}").status == 0
    old = Path(name).read_text()
    save("a.json", [row("x")])
    monkeypatch.setattr(Path, "replace", full_disk)
    outcome = cli(f"report a.json -o {name}" + " --append" * name.endswith("csv"))
    assert outcome.status == 2 and "No space left" in outcome.err
    assert Path(name).read_text() == old and len(list(Path().iterdir())) == 2


def test_names_stay_text_in_csv_the_terminal_and_a_notebook(cli):
    save("a.json", list(map(row, HOSTILE)))
    assert cli("compare a.json a.json -o c.csv --tag", "=evil=@x").status == 2
    outcome = cli("compare a.json a.json -o c.csv --tag", "+tag=@x")
    assert all(printable(name) in outcome.out for name in HOSTILE) and "\x1b" not in outcome.out
    rows = read("c.csv")
    assert len(rows) == len(HOSTILE) and rows[2]["name"] == f"'{HOSTILE[2]}" and rows[0]["'+tag"] == "'@x"
    shown = tilegauge.load("a.json")._repr_html_()
    assert set(re.findall(r"<(\w+)", shown)) == {"div", "h4", "table", "caption", "thead", "tbody", "tr", "th", "td"}
    assert all(html.escape(printable(name)) in shown for name in HOSTILE)


def test_every_kind_shows_as_a_table_in_a_notebook(measured):
    things = [tilegauge.load(measured / f"{kind}.json") for kind in ("bench", "tune", "profile", "compare")]
    for thing in (*things, tilegauge.read_capture(measured / "run.ireeprof")):
        assert re.search(r"<td[^>]*>\w*matmul_", thing._repr_html_())


def test_a_kind_without_a_page_of_its_own_still_shows_its_rows(cli):
    outcome = cli("report -o page.html --format text", save("a.json", [row("fine"), failed("broken")], "new kind"))
    assert "1 of 2 rows failed" in outcome.out and "<td>3 values are wrong</td>" in Path("page.html").read_text()


def as_github_would(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


@given(st.text("a1_*`[]()<>&|\\#-+.!~:@/ =", min_size=1, max_size=10).filter(str.strip))
def test_any_text_comes_through_markdown_as_itself(text):
    for template, tag in (("| h |\n|---|\n| {} |", "td"), ("- {}", "li"), ("### {}", "h3")):
        inside = re.search(f"<{tag}>(.*)</{tag}>", as_github_would(template.format(escaped(text))), re.S)[1]
        assert "<" not in inside and html.unescape(inside).replace("\u2060", "") == text.strip()


def test_markdown_fits_a_comment_and_mentions_nobody(cli):
    save("a.json", [row(name) for name in (*HOSTILE, *map(str, range(3000)))])
    save("b.json", [*map(row, HOSTILE), row("2999", 9e6)])
    markdown = cli("compare a.json b.json --format markdown").out
    page = as_github_would(markdown)
    assert len(markdown) < 65_536 and re.search(r"<tbody>\s*<tr>\s*<td>2999</td>", page)
    hostile = cli("report b.json --format markdown").out
    assert as_github_would(hostile).count("<tr>") == 6 and not re.search(
        "@g|http://|<img|<a ", as_github_would(hostile)
    )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "[1]", "is damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "needs a newer tilegauge"),
        (lambda text: text.replace('"flops": 10000000', '"flops": NaN'), "results[0].flops"),
        (lambda text: text.replace('"samples_ns": [', '"samples_ns": ["1", '), "samples_ns[0]"),
        (lambda text: text.replace('"name"', '"title"'), "missing required field `name`"),
    ],
)
def test_a_damaged_or_newer_file_is_named(cli, change, complaint):
    Path("bad.json").write_text(change(Path(save("a.json", [row("x")])).read_text()))
    for line in ("report a.json bad.json -o page.html", "compare a.json bad.json"):
        outcome = cli(line)
        assert (outcome.status, outcome.out) == (2, "") and "bad.json" in outcome.err and complaint in outcome.err
    assert not Path("page.html").exists()


@settings(max_examples=60)
@given(data=st.data())
def test_no_damage_gives_a_traceback(measured, tmp_path_factory, data):
    kind = data.draw(st.sampled_from(["bench", "tune", "profile", "compare", "models"]))
    path, whole = tmp_path_factory.mktemp("damage") / "bad.json", measured / f"{kind}.json"
    if kind == "models":
        whole = save(path.with_name("whole.json"), [tuned_model("net"), model("other", {"k": 1e6})], "tune")
    place = saved = json.loads(whole.read_text())
    place = data.draw(
        st.sampled_from([saved, saved["settings"], *saved["results"], *saved["results"][0].get("kernels", ())])
    )
    key = data.draw(st.sampled_from(sorted(place)))
    place[key] = copy.copy(data.draw(st.sampled_from([None, 0, "text", [], {}, [[1]], ...])))
    if place[key] is ...:
        del place[key]
    path.write_text(json.dumps(saved))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilegauge.report.files.page_html", lambda sections: "")  # its charts are still made
        assert main(["report", str(path), "--format=text", "-o", str(path.with_suffix(".html"))]) in (0, 2)
    assert main(["compare", str(whole), str(path)]) in (0, 1, 2)


def test_a_syntax_error_in_a_result_has_its_line(cli):
    Path("bad.json").write_text('{\n  "format": 1,\n  "kind": "bench",,\n}\n')
    assert "bad.json is damaged at line 3, column 19" in cli("report bad.json").err


def test_a_fault_of_ours_is_not_called_a_damaged_file(monkeypatch):
    monkeypatch.setattr("tilegauge.report.files.result_markdown", lambda _: {}["ours"])
    with pytest.raises(KeyError, match="ours"):
        main(["report", save("a.json", [row("x")]), "-o", "a.md"])
