import os
import pty
import subprocess
import sys

import pytest
from capture import bundles
from capture.oracle import EXPORT, inspect, report, rows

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


def test_a_failed_export_leaves_the_old_file(saved, tmp_path):
    output = tmp_path / "old.jsonl"
    output.write_text("old")
    damaged = saved(bundles.capture(bundles.chunk("memory_events", b"short")))
    assert inspect("export", damaged, "-o", output).status == 2
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(output, "old")]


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
        ("export PATH --output PATH", "names the capture itself"),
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
