"""Our JSONL against that of the installed iree-profile, row by row and field by field."""

import copy
import random

import pytest
from capture import bundles
from capture.oracle import (
    CHOOSING,
    EXPORT,
    JSONL_REPORTS,
    PER_DISPATCH,
    assert_agree,
    assert_same_rows,
    parse,
    report,
    rows,
    upstream,
)

from tilegauge.capture import layout


def assert_all_agree(path, without_command=False):
    for arguments in JSONL_REPORTS:
        if without_command and arguments[0] == "command" and upstream(*arguments, path).status != 0:
            report(*arguments, path)
        else:
            assert_agree(path, *arguments)


@pytest.mark.parametrize("name", ["task", "sync", "dropped"])
def test_recorded_captures(recorded, name):
    assert_all_agree(recorded[name], without_command=name != "task")


def test_sample_captures(shared):
    paths = [path for path in sorted(shared.glob("captures/*.ireeprof")) if path.stem != "damaged_killed"]
    assert len(paths) >= 26
    for path in paths:
        assert_all_agree(path, without_command="_sync_" in path.name)


def test_killed_sample_reads_as_its_whole_records_do_upstream(shared, saved):
    path = shared / "captures/damaged_killed.ireeprof"
    content = path.read_bytes()
    trimmed = saved(content[: bundles.record_ends(content)[-1]])
    assert upstream("summary", path).status != 0
    for arguments in JSONL_REPORTS:
        assert_same_rows(parse(report(*arguments, path)), parse(upstream(*arguments, trimmed).out))


@pytest.mark.parametrize("seed", range(8))
def test_written_bundles_with_every_family(saved, seed):
    path = saved(bundles.random_capture(seed))
    found = {row["content_type"] for row in rows("cat", path, kind="record")}
    assert found >= {layout.content_type(family) for family in layout.FAMILIES}
    assert_all_agree(path)


@pytest.mark.parametrize("verb", CHOOSING)
def test_filters_and_ids(saved, verb):
    path = saved(bundles.random_capture(100))
    patterns = ["", "m*mul_?", "conv[0]", "*executable*", "*alloc*", "dispatch", "pool_*", "SQ1", "waves0", "nothing"]
    choices = [[f"--filter={pattern}"] for pattern in patterns] + [[f"--id={number}"] for number in (0, 1, 2, 999)]
    events = ["--dispatch_events"] if verb in PER_DISPATCH else ["--counter_samples"] if verb == "counter" else []
    for flags in [*choices, ["--id=2", "--filter=*a*", *events], ["--id=1", *events], ["--id=-7"]]:
        assert_agree(path, verb, "--format=jsonl", *flags)


@pytest.mark.parametrize("seed", range(3))
def test_long_memory_histories(saved, seed):
    generator = bundles.Generator(seed)
    families = ["memory_events", "queue_device_events"] * 3
    chunks = [bundles.chunk(family, *(generator.event(family) for _ in range(400))) for family in families]
    path = saved(bundles.capture(*generator.metadata(), *generator.clocks(), *chunks))
    assert any(row["device_lifetime_time_ns_available"] for row in rows("memory", path, kind="memory_allocation"))
    assert_agree(path, "memory", "--format=jsonl")


def test_means_that_fall_on_a_rounding_tie(saved):
    chance = random.Random(0)
    durations = [[chance.randrange(100, 9000) for _ in range(80)] for _ in range(40)]
    assert sum(sum(group) % 2 for group in durations) > 10  # an odd total over 80 ends in ...5 at the fourth decimal
    spans = [bundles.host_span(10, 10 + ns, kernel) for kernel, group in enumerate(durations) for ns in group]
    names = [f"kernel{number}" for number in range(40)]
    path = saved(bundles.capture(bundles.catalogue(*names), bundles.of("host_execution_events", *spans)))
    assert_agree(path, "dispatch", "--format=jsonl")
    assert_agree(path, "explain", "--format=jsonl")


@pytest.mark.parametrize("extras", [(8, 8, 8, 8), (0, 8, 0, 16), (0, 152, 0, 0)])
def test_records_lengthened_by_a_newer_minor_version(saved, extras):
    family = "host_execution_events"
    spans = [bundles.record(family, b"\xff" * extra, **bundles.host_span(5, 9 + extra, 0)) for extra in extras]
    content = bytearray(bundles.capture(bundles.catalogue("kernel"), bundles.chunk(family, *spans)))
    content[6] = 99
    path = saved(content)
    assert rows("dispatch", path, kind="host_dispatch_group")[0]["count"] == 4
    for arguments in (EXPORT, ("summary", "--format=jsonl"), ("explain", "--format=jsonl")):
        assert_agree(path, *arguments)


def test_a_file_large_enough_to_be_walked_in_stretches(saved):
    """Its opaque chunks hold whole records, so that some stretches begin at a header that is not in the chain."""
    chance = random.Random(1)
    decoy = bundles.of("host_execution_events", bundles.host_span(1, 10**9, 0))
    spans = [bundles.record("host_execution_events", **bundles.host_span(n, 3 * n, 0)) for n in range(40)]
    chunks = []
    for _ in range(1500):
        chunks.append(bundles.chunk("host_execution_events", *spans[: chance.randrange(40)]))
        chunks.append(bundles.chunk("opaque", decoy * chance.randrange(30), bytes(chance.randrange(3000))))
    path = saved(bundles.capture(bundles.catalogue("kernel"), *chunks))
    assert path.stat().st_size > 12e6
    for verb in ("summary", "dispatch", "explain", "cat"):
        assert_agree(path, verb, "--format=jsonl")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda found: found.pop(),
        lambda found: found.reverse(),
        lambda found: found[1].pop("key"),
        lambda found: found[1].update(key=found[1].pop("key")),
        lambda found: found[1].update(avg_ns=found[1]["avg_ns"] + 0.001),
        lambda found: found[1].update(count=float(found[1]["count"])),
    ],
)
def test_the_comparison_can_fail(recorded, spoil):
    theirs = parse(upstream("dispatch", "--format=jsonl", recorded["task"]).out)
    ours = copy.deepcopy(theirs)
    spoil(ours)
    with pytest.raises(AssertionError):
        assert_same_rows(ours, theirs)
