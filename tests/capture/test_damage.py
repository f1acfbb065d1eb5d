"""Captures that were killed, cut, corrupted, or never were captures."""

import os
import struct
import subprocess
import time
import tracemalloc

import pytest
from capture import bundles
from capture.oracle import EXPORT, JSONL_REPORTS, VERBS, assert_same_rows, inspect, parse, rows, upstream
from hypothesis import given, settings
from hypothesis import strategies as st

from tilegauge import TilegaugeError, read_capture

pytestmark = [pytest.mark.fast, pytest.mark.filterwarnings("error")]

WHOLE = bundles.random_capture(1, chunks=0)
ENDS = bundles.record_ends(WHOLE)
EVERY_REPORT = [*JSONL_REPORTS, *((verb,) for verb in VERBS), ("export", "--format=perfetto", "-o", os.devnull)]


def unfinished(content):
    return content[:16] + bytes(8) + content[24:]


def patched(content, offset, form, value):
    changed = bytearray(content)
    struct.pack_into(form, changed, offset, value)
    return bytes(changed)


def test_a_killed_run(recorder, saved):
    command, path = recorder("killed", "task", 10**9)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and not (path.exists() and path.stat().st_size > 50_000):
            time.sleep(0.001)
        process.kill()
    content = path.read_bytes()
    trimmed = saved(content[: bundles.record_ends(content)[-1]])
    outcome = inspect("dispatch", "--format=jsonl", path)
    assert outcome.status == 0 and "incomplete" in outcome.err
    found = parse(outcome.out)
    assert found[0]["valid_host_dispatches"] > 10 and not found[0]["capture_complete"]
    assert_same_rows(found, parse(upstream("dispatch", "--format=jsonl", trimmed).out))


@settings(max_examples=40)
@given(
    size=st.integers(24, len(WHOLE) - 1) | st.sampled_from(ENDS[:-1]),
    killed=st.booleans(),
    arguments=st.sampled_from(JSONL_REPORTS),
)
def test_a_cut_capture_gives_its_whole_records(saved, size, killed, arguments):
    path = saved((unfinished(WHOLE) if killed else WHOLE)[:size])
    trimmed = saved(unfinished(WHOLE)[: max(end for end in [24, *ENDS] if end <= size)])
    outcome = inspect(*arguments, path)
    assert outcome.status == 0 and "warning: the capture is incomplete" in outcome.err
    assert_same_rows(parse(outcome.out), parse(upstream(*arguments, trimmed).out))
    assert not read_capture(path).complete


def test_zeros_after_an_interrupted_write(saved):
    path = saved(unfinished(WHOLE)[: ENDS[9]] + bytes(4096))
    assert rows("summary", path)[0]["file_records"] == 10
    assert "incomplete" in inspect(path).err


def test_a_whole_capture_gets_no_warning(recorded):
    assert inspect(recorded["task"]).err == ""


_EXTREMES = [b"\xff" * 4, b"\xff" * 8, bytes(8), b"\xff" * 7 + b"\x7f", bytes(7) + b"\x80", b"\x01\x00\x00\x00"]


@settings(max_examples=50)
@given(chance=st.randoms(use_true_random=True))
def test_corruption_gives_a_report_or_a_clear_error(saved, chance):
    content = bytearray(WHOLE)
    for _ in range(chance.choice([1, 2, 4, 8])):
        offset, junk = chance.randrange(len(WHOLE) - 8), chance.choice([*_EXTREMES, chance.randbytes(3)])
        content[offset : offset + len(junk)] = junk
    path = saved(content)
    for arguments in chance.sample(EVERY_REPORT, 5):
        assert_survives(path, arguments)


def assert_survives(path, arguments):
    outcome = inspect(*arguments, path)
    assert outcome.status == 0 or (outcome.status == 2 and outcome.err.splitlines()[-1].startswith("tilegauge: "))
    if outcome.status == 0 and arguments in JSONL_REPORTS:
        assert parse(outcome.out)


@pytest.mark.parametrize("seed", range(10))
def test_extreme_values_in_well_framed_records(saved, seed):
    path = saved(bundles.random_capture(seed, chunks=0, extremes=0.004 * 2 ** (seed % 5)))
    for arguments in EVERY_REPORT:
        assert_survives(path, arguments)
    try:
        assert read_capture(path).complete
    except TilegaugeError as error:
        assert "damaged" in str(error)


def _one(family, tail=b"", **fields):
    return bundles.capture(bundles.chunk(family, bundles.record(family, tail, **fields)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"record_type": "schema", "format": "ireeperf-jsonl"}', "is not an .ireeprof capture"),
        (b"x", "is not an .ireeprof capture"),
        (WHOLE[:10], "ends inside its file header"),
        (patched(WHOLE, 4, "<H", 2), "format version 2.6"),
        (patched(WHOLE, 12, "<I", 1), "with flags 0x1"),
        (patched(WHOLE, 8, "<I", 0), "impossible length"),
        (patched(WHOLE, 8, "<I", 2**32 - 1), "impossible length"),
        (patched(WHOLE, 16, "<Q", 5), "impossible length"),
        (patched(WHOLE, 16, "<Q", 2**63), "impossible length"),
        *((patched(WHOLE, ENDS[2], "<Q", length), f"byte {ENDS[2]} has an impossible") for length in (0, 105, 2**63)),
        *((patched(unfinished(WHOLE), ENDS[2], "<Q", length), "impossible length") for length in (0, 2**30)),
        (
            unfinished(WHOLE)[: ENDS[0]] + bundles.chunk("x", record_length=2**60 + 142, payload_length=2**60),
            "impossible",
        ),
        (patched(WHOLE, ENDS[2] + 8, "<Q", 2**64 - 1), "impossible length"),
        (patched(WHOLE, ENDS[2] + 102, "<H", 1), "has flags"),
        (_one("host_execution_events", record_length=0), "one of its host execution events"),
        (_one("host_execution_events", record_length=2**32 - 1), "impossible length"),
        (bundles.capture(bundles.chunk("queues", b"\x18\0")), "impossible length"),
        (_one("executable_functions", name_length=2**32 - 1), "impossible length"),
        (_one("counter_samples", sample_value_count=2**32 - 1), "impossible length"),
        (_one("executable_traces", b"data", data_length=2**64 - 1), "impossible length"),
        (_one("host_execution_events", **bundles.host_span(0, 2**63 - 1, 0)), "impossible total"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(saved, content, message):
    path = saved(content)
    outcome = inspect("summary", path)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and message in outcome.err
    with pytest.raises(TilegaugeError, match=message):
        read_capture(path)


def test_paths_that_are_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    messages = {
        tmp_path / "missing": "No such file",
        tmp_path: "not a regular file",
        tmp_path / "pipe": "not a regular",
    }
    for path, message in messages.items():
        outcome = inspect(path)
        assert outcome.status == 2 and message in outcome.err


def test_unknown_chunks_are_skipped_and_counted(saved):
    spans = bundles.of("host_execution_events", bundles.host_span(1, 4, 0))
    # The name of the second is as long as that of the spans' family.
    unknown = bundles.chunk("novel", b"abc") + bundles.chunk("host_execution_evenz_", b"abc")
    path = saved(bundles.capture(bundles.catalogue("kernel"), unknown, spans))
    assert "skipped unknown content (chunks: 2," in inspect(path).err
    summary = rows("summary", path)[0]
    assert (summary["unknown_chunks"], summary["host_dispatch_ns"]) == (2, 3)


def test_bytes_after_the_end_are_reported(saved):
    assert f"{len(WHOLE):,} bytes after the end" in inspect(saved(WHOLE + WHOLE)).err


def test_missing_metadata_leaves_ids_for_names(saved):
    path = saved(bundles.capture(bundles.of("host_execution_events", bundles.host_span(1, 4, 7))))
    assert upstream("dispatch", path).status != 0
    assert [row["key"] for row in rows("executable", path)[1:]] == ["device0/executable1#7"]
    for arguments in EVERY_REPORT:
        assert inspect(*arguments, path).status == 0


def test_counters_cannot_multiply_a_small_file(saved):
    counters = ({"counter_set_id": 1, "counter_ordinal": number} for number in range(2000))
    samples = bundles.record("counter_samples", counter_set_id=1) * 2000
    outcome = inspect(
        "counter", saved(bundles.capture(bundles.of("counters", *counters), bundles.chunk("counter_samples", samples)))
    )
    assert outcome.status == 2 and "claim more values" in outcome.err


def test_metric_names_cannot_multiply_a_small_file(saved):
    described = bundles.of("device_metric_descriptors", {"name": "m" * 10**5})
    sample = bundles.of("device_metric_samples", {"value_count": 5000, "tail": bytes(24 * 5000)})
    outcome = inspect("export", saved(bundles.capture(described, sample)))
    assert outcome.status == 2 and "impossible length" in outcome.err


def test_a_long_name_is_not_held_once_for_each_row(saved):
    spans = bundles.record("host_execution_events", **bundles.host_span(1, 2, 0)) * 600
    path = saved(bundles.capture(bundles.catalogue("k" * 10**6), bundles.chunk("host_execution_events", spans)))
    tracemalloc.start()
    try:
        assert inspect(*EXPORT, "-o", os.devnull, path).status == 0
        assert tracemalloc.get_traced_memory()[1] < 150e6  # the output is 600 MB
    finally:
        tracemalloc.stop()
