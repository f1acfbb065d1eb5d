"""The tables of a model with open sizes: each case's time, and a decoder's tokens a second."""

from collections.abc import Iterator, Mapping

from tilegauge.core.tables import ShownTable, Values, table_of
from tilegauge.core.units import format_ns, format_rate, plural
from tilegauge.records.schema import CaseRow, Generation, ProfileRow, TuneRow
from tilegauge.report import columns

MEAN_NOTE = "The model's own times are geometric means over these cases."


def _spelled(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in dims.items())


def with_sizes(case: CaseRow) -> Values:
    """A case that was made for some sizes is named after them."""
    sizes = _spelled(case["dims"])
    return {**case, "sizes": None if sizes == case["name"] else sizes}


def checked_note(row: TuneRow) -> str:
    if "checked_dims" not in row or "open_dims" not in row:
        return ""
    others = "; ".join(map(_spelled, row["checked_dims"]))
    checked = f"It was also checked at {others}." if others else "No other sizes could be checked."
    return f"The module takes any {', '.join(row['open_dims'])}. {checked}"


def _generation_notes(generation: Generation) -> Iterator[str]:
    if "first_token_ns" in generation and "prompt_tokens" in generation:
        peer_ns, prompt = generation.get("peer_first_token_ns"), plural(generation["prompt_tokens"], "token")
        peer = f"; the peer takes {format_ns(peer_ns)}" if peer_ns else ""
        yield f"The first token comes after {format_ns(generation['first_token_ns'])}, for a prompt of {prompt}{peer}."
    if "memory_gbps" in generation:
        roof = format_rate(generation["memory_gbps"])
        yield f"A step reads the weights and the cache. Memory gives {roof} GB/s."


def case_tables(row: ProfileRow | TuneRow) -> Iterator[ShownTable]:
    if cases := row.get("cases"):
        yield table_of(f"Cases of {row['name']}", columns.CASES, list(map(with_sizes, cases)), [MEAN_NOTE])
    if (generation := row.get("generation")) and generation["decoding"]:
        notes = _generation_notes(generation)
        yield table_of(f"Generation with {row['name']}", columns.DECODING, generation["decoding"], notes)
