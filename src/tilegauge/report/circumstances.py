"""What a result was measured on, and what about that run a reader must be warned of."""

from tilegauge.core.units import plural
from tilegauge.records.result import Result
from tilegauge.records.schema import time_ns

# Under this, waking a second thread takes a good part of the call, and one busy core is no fault.
_THREADS_MATTER_NS = 1_000_000
_CROWDED = (
    "the host is busy: other programs held the cores, so times are too long, and shares of a roof or of a peer's speed "
    "are withheld; run it again when they are done"
)


def warnings(result: Result) -> list[str]:
    if result.summary:
        return list(result.summary.get("warnings", ()))
    if any(row.get("crowded") for row in result.results):
        return [_CROWDED]
    threads = result.settings.get("threads") or 1
    long = [row for row in result.results if time_ns(row) > _THREADS_MATTER_NS]
    idle = [row for row in long if row.get("cores_used", threads) < 1.15]
    if threads > 1 and idle and result.settings.get("target", "cpu") == "cpu":
        others = f", as did {len(idle) - 1} more" if idle[1:] else ""
        return [f"{idle[0]['name']} ({idle[0]['config']}) kept only one core busy with {threads} threads{others}"]
    return []


def cautions(result: Result) -> list[str]:
    """Returns the warnings as sentences, for a document that is read without the terminal's."""
    found = ["the run was interrupted, so it may lack rows"] if result.interrupted else []
    return [f"Warning: {text}." for text in (*found, *warnings(result))]


def circumstances(result: Result) -> list[str]:
    """Says when and on what the result was measured. A page gets passed around, so the host is not named."""
    machine, settings = result.machine, result.settings
    versions = dict.fromkeys(filter(None, (machine.get("iree_compiler"), machine.get("iree_runtime"))))
    threads = settings.get("threads")
    facts: list[object] = [
        result.created and f"{result.created[:16].replace('T', ' ')} UTC",
        machine.get("cpu"),
        machine.get("arch"),
        settings.get("target") != "cpu" and settings.get("target"),
    ]
    facts += [threads and plural(threads, "thread"), versions and f"IREE {', runtime '.join(versions)}"]
    facts += [settings.get("cold") and "cold caches", *(settings.get("compile_flags") or ())]
    facts += [f"{key}={value}" for key, value in result.tags.items()]
    return [str(fact) for fact in facts if fact]
