"""Tells which field a column's title names, and which one its writer may have meant."""

import re
from difflib import SequenceMatcher
from functools import cache
from unicodedata import normalize

from tilegauge.frontends.ops.fields import FIELDS, fields_of, parse_field

COLUMNS = {name.replace("_", ""): name for name in ("op", *FIELDS)}
_CLOSE = 0.75  # of two spellings, by difflib's ratio
# What other tools and papers call a field.
_OTHER_TITLES = {
    "batch": r"bs|mb|n",
    "dtype": r"(data|in|input|element)?_?d?type|precision",
    "result_dtype": r"(out|output|acc)_?d?type|d?type_?out.*",
    "layout": r".*format",
    "epilogue": r"act(ivation)?|bias|relu|gelu|post_?ops?",
    "trans_a": r"a_?t|transposed?|layout|.*(trans.*(a|lhs)|(a|lhs)_?trans.*)",
    "trans_b": r"b_?t|.*(trans.*(b|rhs)|(b|rhs)_?trans.*)",
    "in_w": r"w|width",
    "kernel_w": r"s|filter_?w.*",
    "stride_h": r"u",
    "stride_w": r"v",
}
_NO_FIELD = re.compile(r"[^b]atch|.*_(norm|time|[num]?s|notes?|names?|id|index)")  # however like one it is spelt
_SIZES = re.compile(r"[\[(]?\d[\dx, ]*[])]?|same|valid|nt|t[nt]")  # or BLAS's letters for transposed operands
TYPE_NAME = re.compile(r"(b?f|fp|tf|float|[sui]|u?int)\d\w*|double|bool")
_CHOICE = re.compile(rf"{TYPE_NAME.pattern}|n[cdhw]{{2,4}}|.*(bias|relu|gelu|requantize).*|1|true|yes")


def column_of(title: str) -> str:
    """Returns the field that a title spells, in any case and with any gaps; or else the title in snake case."""
    words = re.findall(r"[^\W_]+", normalize("NFKC", title).lower())
    return COLUMNS.get("".join(words), "_".join(words))


def meant_field(column: str, cell: str, op: str) -> str | None:
    """Returns the op's field that another column looks like, if its cell could be a value of that field."""
    return next((field for field in _fields_like(column, op) if _is_value(field, cell)), None)


@cache
def _fields_like(column: str, op: str) -> list[str]:
    """Returns the likeliest first. Another op's field is no misspelling, though it may be another name."""
    fields = [name for name in fields_of(op) if name != "name"]
    named = [field for field in fields if re.fullmatch(_OTHER_TITLES.get(field, field), column)]
    if column in COLUMNS.values() or _NO_FIELD.fullmatch(column):
        return named
    likeness = {field: SequenceMatcher(None, column, field).ratio() for field in fields}
    near = [field for field in fields if likeness[field] >= _CLOSE or _is_form_of(column, field)]
    return named + sorted(near, key=lambda field: -likeness[field])


def _is_form_of(column: str, field: str) -> bool:
    """As `padding`, `num_groups`, `dil` and `ph` are."""
    stem = re.sub(r"_[dhw]$", "", field)
    is_longer = len(stem) > 2 and f"_{stem}" in f"_{column}"
    is_shorter = len(column) > 2 and "_" not in stem and stem.startswith(column)
    return is_longer or is_shorter or column.replace("_", "") == "".join(word[0] for word in field.split("_"))


def _is_value(field: str, cell: str) -> bool:
    try:
        value = parse_field(field, cell)
    except ValueError:
        return bool(_SIZES.fullmatch(cell.strip().lower()))
    return not isinstance(value, str) or bool(_CHOICE.fullmatch(value))
