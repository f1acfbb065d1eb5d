import csv
import io
import json
import os
import pty
import subprocess
import sys
import tracemalloc

import pytest
from capture import bundles
from capture.oracle import EXPORT, JSONL_REPORTS, inspect, report, rows

pytestmark = pytest.mark.fast

COMMAND = [sys.executable, "-m", "tilegauge", "inspect"]


@pytest.fixture(scope="module")
def path(saved):
    spans = bundles.record("host_execution_events", **bundles.host_span(1, 5, 0)) * 500
    return saved(bundles.capture(bundles.catalogue("größe"), bundles.chunk("host_execution_events", spans)))


def test_flags_go_anywhere(path):
    expected = report("dispatch", "--format=jsonl", "--dispatch_events", path)
    assert report("--format=jsonl", "--dispatch_events", "dispatch", path) == expected
    assert report("dispatch", path, "--format", "jsonl", "--dispatch_events=true") == expected
    assert report("--format=jsonl", "dispatch", path, "--dispatch_events=false") != expected


def test_defaults(path):
    assert report(path) == report("explain", "--format=text", "--filter=*", "--id=-1", "--output=-", path)
    assert report("export", path) == report(*EXPORT, path)


def test_output_goes_to_a_file(path, tmp_path):
    assert report("dispatch", path, "--output", tmp_path / "report.txt") == ""
    assert (tmp_path / "report.txt").read_text(encoding="utf-8") == report("dispatch", path)


OUTPUTS = {
    "x.txt": ("queue", "text"),
    "x.jsonl": ("cat", "jsonl"),
    "x.CSV": ("executable", "csv"),
    "all.jsonl": ("export", "ireeperf-jsonl"),
    "x.pftrace": ("export", "perfetto"),
    "x.html": ("explain", "html"),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_file_is_what_its_name_says_and_replaces_only_its_own_kind(path, tmp_path, name):
    (verb, form), output, told = OUTPUTS[name], tmp_path / name, tmp_path / "told"
    report(verb, path, "-o", output), report(verb, path, f"--format={form}", "-o", told)
    assert output.read_bytes()[:200] == told.read_bytes()[:200]
    output.unlink(), output.write_bytes(told.read_bytes())  # as a copy, or an earlier release, leaves it
    output.chmod(0o640)
    assert report(verb, path, "-o", output) == "" and output.stat().st_mode & 0o777 == 0o640
    for theirs in (b"todo: keep these notes", b'{"type":"cat"}\n', path.read_bytes()):
        output.unlink(), output.write_bytes(theirs)
        assert (inspect(verb, path, "-o", output).status, output.read_bytes()) == (2, theirs)


@pytest.mark.parametrize("arguments", [own for own in JSONL_REPORTS if own[0] != "export"], ids=" ".join)
def test_csv_has_the_values_of_the_jsonl(saved, arguments):
    path = saved(bundles.random_capture(3))
    arguments = [*arguments, "--id=1"] if arguments[0] in ("explain", "dispatch") else arguments
    lines = [json.loads(line) for line in report(*arguments, path).splitlines()]
    as_csv = [word.replace("--format=jsonl", "--format=csv") for word in arguments]
    table = csv.DictReader(io.StringIO(report(*as_csv, path, "--tag", "type=5%,x"), newline=""))
    nested = {key for line in lines for key, value in line.items() if isinstance(value, list | dict)}
    assert set(table.fieldnames) == {"tag_type"} | {key for line in lines for key in line} - nested
    for line, row in zip(lines, table, strict=True):
        assert row.pop("tag_type") == "5%,x"
        for key, cell in row.items():
            value = line.get(key)
            assert float(cell) == value if isinstance(value, float) else cell == ("" if value is None else str(value))


def test_csv_is_appended_under_another_header_and_stays_text(saved, tmp_path):
    name, output = '=a,"b"\n;%s', tmp_path / "all.csv"
    path = saved(
        bundles.capture(bundles.catalogue(name), bundles.of("host_execution_events", bundles.host_span(1, 5, 0)))
    )
    output.write_bytes(b"name;status;mine\r\nold;ok;x\r\n")
    report("dispatch", path, "--dispatch_events", "-o", output, "--append")
    old, event, _ = csv.DictReader(io.StringIO(output.read_bytes().decode(), newline=""), delimiter=";")
    assert (old["mine"], old["key"], event["key"], event["duration_ns"]) == ("x", "", f"'{name}", "4")


def test_csv_holds_no_more_rows_at_a_time_than_jsonl(saved, tmp_path):
    spans = bundles.record("host_execution_events", **bundles.host_span(1, 5, 0)) * 30_000
    path, peaks = saved(bundles.capture(bundles.catalogue("a"), bundles.chunk("host_execution_events", spans))), {}
    for suffix in ("csv", "jsonl", "csv"):  # the first pays for the imports
        tracemalloc.start()
        report("dispatch", path, "--dispatch_events", "-o", tmp_path / f"x.{suffix}")
        peaks[suffix] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks["csv"] < 2 * peaks["jsonl"]


def test_a_failed_export_leaves_the_old_file(path, saved, tmp_path):
    output = tmp_path / "old.jsonl"
    report("export", path, "-o", output)
    damaged = saved(bundles.capture(bundles.chunk("memory_events", b"short")))
    assert "is damaged" in inspect("export", damaged, "-o", output).err
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(output, report("export", path))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("att PATH --rocm_library_path=/opt/rocm", "use `iree-profile att`"),
        ("", "give the path of a capture"),
        ("summary", "give the path of a capture"),
        ("sumary PATH", "'sumary' is not a verb"),
        ("summary PATH PATH", "one capture at a time"),
        ("summary PATH --format=perfetto", "choose text or jsonl"),
        ("export PATH --format=text", "choose ireeperf-jsonl or perfetto"),
        ("summary PATH --filter=x", "`summary` does not take --filter"),
        ("cat PATH --id=0", "`cat` does not take --id"),
        ("dispatch PATH --counter_samples", "it is for counter"),
        ("dispatch PATH --dispatch_events", "needs --format=jsonl"),
        ("dispatch PATH --id=first", "invalid int value"),
        ("PATH -o x.json", "no format 'json', which the name x.json asks for"),
        ("PATH -o x.pftrace", "no format 'perfetto'"),
        ("export PATH -o x.csv", "no format 'csv'"),
        ("export PATH --output PATH", "would overwrite"),
        ("export PATH --output PATH/below", "cannot write"),
    ],
)
def test_bad_usage(path, arguments, message):
    outcome = inspect(*(word.replace("PATH", str(path)) for word in arguments.split()))
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


def test_help_lists_the_verbs_without_loading_numpy():
    code = "import sys; from tilegauge.cli.main import main; main(['inspect', '-h']); sys.exit('numpy' in sys.modules)"
    assert (
        "statistics" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_names_survive_json_and_an_ascii_terminal(path):
    assert rows("dispatch", path)[1]["key"] == "größe"
    done = subprocess.run(
        [*COMMAND, path], capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert rb"gr\xf6\xdfe" in done.stdout


def test_a_closed_pipe_is_quiet(path):
    with subprocess.Popen([*COMMAND, "export", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_trace_goes_to_a_pipe_but_not_to_a_terminal(path, tmp_path):
    command = [*COMMAND, "export", "--format=perfetto", path]
    report("export", "--format=perfetto", path, "-o", tmp_path / "trace")
    assert subprocess.run(command, capture_output=True, check=True).stdout == (tmp_path / "trace").read_bytes()
    controller, terminal = pty.openpty()
    with os.fdopen(controller), os.fdopen(terminal) as stdout:
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, check=False, timeout=60)
    assert done.returncode == 2 and b"--output=FILE" in done.stderr
