"""Why kernels are slow, and for the one that was asked for, its hot loop and the remedies that were tried."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from tilegauge.core.tables import ShownTable, table_of
from tilegauge.core.units import format_interval, plural
from tilegauge.records.causes import Cause, HotLoop, Remedy
from tilegauge.records.schema import Breakdown, DispatchRow
from tilegauge.report import columns
from tilegauge.report.account import Exhibit, Fact, Facts, Listing, stopped

_NOTICEABLE_GAIN = 1.05


def cause_exhibits(row: Breakdown, title: str = "Why it is slow", most: int | None = None) -> Iterator[Exhibit]:
    """Spells out the causes of the `most` first kernels that have any, and of one that was asked for."""
    examined = [kernel for kernel in row.get("kernels", ()) if "causes" in kernel]
    slow = list(filter(_causes, examined))
    spelt = [kernel for kernel in slow if kernel in slow[:most] or _was_asked_for(kernel)]
    facts = [Fact("The call", [cause["message"] for cause in row["causes"]])] if row.get("causes") else []
    facts += [Fact(_label(kernel), [cause["message"] for cause in _causes(kernel)]) for kernel in spelt]
    if kinds := Counter(_causes(kernel)[0]["kind"] for kernel in slow if kernel not in spelt):
        counts = ", ".join(f"{kind.replace('_', ' ')} in {count}" for kind, count in kinds.most_common())
        sentence = f"First causes: {counts}. The JSON and the page's table have all."
        facts.append(Fact(plural(kinds.total(), "more kernel"), [sentence]))
    if fine := [kernel["name"] for kernel in examined if not _causes(kernel)]:
        facts.append(Fact("No cause found", [f"{', '.join(fine)}."]))
    if facts:
        yield Facts(title, facts)
    for kernel in filter(_was_asked_for, examined):
        yield from _in_depth(kernel)


def cause_tables(row: Breakdown, most: int) -> Iterator[ShownTable]:
    """Gives a table of all causes, if `cause_exhibits` does not spell them all out."""
    slow = list(filter(_causes, row.get("kernels", ())))
    if slow[most:]:
        lines = [{**cause, "name": kernel["name"]} for kernel in slow for cause in _causes(kernel)]
        yield table_of("Causes", columns.CAUSES, lines, in_terminal=0)


def _causes(kernel: DispatchRow) -> list[Cause]:
    return kernel.get("causes", [])


def _was_asked_for(kernel: DispatchRow) -> bool:
    return "remedies" in kernel or "listing" in kernel.get("hot_loop", {})


def _label(kernel: DispatchRow) -> str:
    asides = [f"{kernel['share']:.0%}"] if "share" in kernel else []
    if kernel.get("causes_from") == "assembly":
        asides.append("read from its assembly")
    return f"{kernel['name']} ({', '.join(asides)})" if asides else kernel["name"]


def _in_depth(kernel: DispatchRow) -> Iterator[Exhibit]:
    loop = kernel.get("hot_loop")
    sentences = {
        "Pipeline": [kernel["pipeline"]] if kernel.get("pipeline") else [],
        "Tiles": [f"{level}: {'x'.join(map(str, sizes))}" for level, sizes in kernel.get("tiles", {}).items()],
        "Workgroups": [f"{kernel['workgroups']:,}"] if kernel.get("workgroups") else [],
        "Hot loop": list(_loop_sentences(loop)) if loop else [],
        "Remedies": [stopped(kernel["remedies_reason"])] if "remedies_reason" in kernel else [],
    }
    yield Facts(f"Kernel {kernel['name']}", [Fact(label, own) for label, own in sentences.items() if own])
    if kernel.get("remedies"):
        yield _remedy_table(kernel["name"], kernel["remedies"])
    if loop and loop.get("listing"):
        shares = [f"{line['share']:.1%}" if line["share"] else "" for line in loop["listing"]]
        width = max(map(len, shares))
        lines = [
            f"{share:>{width}}  {line['instruction']}" for share, line in zip(shares, loop["listing"], strict=True)
        ]
        yield Listing(f"Hot loop of {kernel['name']}{', with the share of samples' if width else ''}", lines)


def _loop_sentences(loop: HotLoop) -> Iterator[str]:
    yield stopped(loop["summary"])
    cycles = f", and {loop['cycles']:.3g} cycles an iteration by llvm-mca" if "cycles" in loop else ""
    yield f"It takes {loop['share']:.0%} of the kernel's time{cycles}."


def _remedy_table(name: str, remedies: Sequence[Remedy]) -> ShownTable:
    lines = [
        {
            **remedy,
            "range": format_interval(remedy.get("speedup_low"), remedy.get("speedup_high")),
            "rounding": "changes" if remedy["changes_rounding"] else "same",
            "flags": shlex.join(remedy["flags"]),
        }
        for remedy in remedies
    ]
    return table_of(f"Remedies for {name}", columns.REMEDIES, lines, ["Each was tried on this kernel alone."])


def best_remedies(kernels: Sequence[DispatchRow]) -> Iterator[str]:
    """Gives a sentence for each kernel on which remedies were tried."""
    for kernel in (kernel for kernel in kernels if kernel.get("remedies")):
        right = [remedy for remedy in kernel.get("remedies", ()) if remedy["status"] == "ok"]
        gains = [remedy for remedy in right if remedy.get("speedup_low", remedy["speedup"] or 0) > _NOTICEABLE_GAIN]
        if not gains:
            yield f"No remedy that was tried made {kernel['name']} clearly faster with checked answers."
            continue
        best = max(gains, key=lambda remedy: remedy["speedup"] or 0)
        what = f"Try `{shlex.join(best['flags'])}`" if best["flags"] else best["description"]
        if what.startswith(("Tile", "Rewrite")):
            what += ", through `tilegauge tune`"
        rounding = ", and changes its rounding" if best["changes_rounding"] else ""
        yield f"{what}: it makes {kernel['name']} {best['speedup']:.2f}x as fast{rounding}."
