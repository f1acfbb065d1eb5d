"""How rows stand to their peers: the same work in BLAS, or in the model's own framework."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import TypeAlias

from tilegauge.core.units import few, format_ns, plural
from tilegauge.records.schema import BenchRow, ProfileRow
from tilegauge.report.account import Figure, stopped

Raced: TypeAlias = BenchRow | ProfileRow
FRAMEWORKS = {"onnxruntime": "ONNX Runtime", "pytorch": "PyTorch", "jax": "JAX", "litert": "LiteRT"}


def peer_name(row: Raced) -> str:
    framework, space, where = row.get("peer", "the peer").partition(" ")
    return FRAMEWORKS.get(framework, framework) + space + where


def peer_word(rows: Sequence[Raced]) -> str:
    return "CPU peer" if any(row.get("peer", "").endswith("(CPU)") for row in rows) else "peer"


def peer_figure(rows: Sequence[Raced]) -> list[Figure]:
    """Returns one figure, or none if no row was timed beside a peer."""
    if not (raced := [row for row in rows if row.get("peer_percent")]):
        return []
    peers = " and ".join(dict.fromkeys(map(peer_name, raced)))
    mean = geometric_mean(filter(None, (row.get("peer_percent") for row in raced)))
    counted = f", in {len(raced):,} of {len(rows):,}" if rows[1:] else ""
    return [Figure(f"Of the {peer_word(raced)}'s speed", f"{mean:.0f}%", peers + counted)]


def peer_speed(rows: Sequence[Raced]) -> Iterator[str]:
    raced = [row for row in rows if row.get("peer_percent")]
    if raced and rows[1:]:
        over = f"{len(raced):,} of {plural(len(rows), 'problem')}"
        if len(raced) < len(rows):
            over += f" ({few([row['name'] for row in raced], 5)})"
        yield f"Geometric mean share of the {peer_word(raced)}'s speed: {peer_figure(raced)[0].value}, over {over}."
    elif raced:
        (row,) = raced
        share, low, high = peer_figure(raced)[0].value, row.get("peer_percent_low"), row.get("peer_percent_high")
        if low and high and round(low) != round(high):
            share += f" ({low:.0f}% to {high:.0f}%)"
        own_ns, peer_ns = row.get("beside_peer_ns", row["median_ns"]), row.get("peer_median_ns")
        if own_ns and peer_ns:
            times = f"{peer_name(row)} takes {format_ns(peer_ns)} and IREE {format_ns(own_ns)}"
            yield f"Timed in alternation, {times}: IREE has {share} of its speed."
        else:
            yield f"Timed in alternation, IREE has {share} of {peer_name(row)}'s speed."


def peer_gaps(rows: Sequence[Raced]) -> Iterator[str]:
    def of(found: Sequence[Raced]) -> str:
        return f" for {few([row['name'] for row in found], 5)}" if rows[1:] else ""

    if crowded := [row for row in rows if "peer_median_ns" in row and row.get("peer_percent") is None]:
        yield f"{peer_name(crowded[0])} ran{of(crowded)}, but the host was too busy for a fair race."
    failures: dict[str, list[Raced]] = {}
    for row in rows:
        if "peer_reason" in row:
            failures.setdefault(row["peer_reason"], []).append(row)
    for reason, own in list(failures.items())[:3]:
        yield stopped(f"{peer_name(own[0])} failed{of(own)}: {reason}")
