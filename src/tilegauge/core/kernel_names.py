"""The short name by which people see and choose a kernel. Result files keep the full name."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.units import few

_FROM_IREE = re.compile(r"(?P<function>.+?)(?:\$async)?_dispatch_(?P<rest>\d+(?:_.+)?)")
# The number, the op and the shape. The element types follow.
_UP_TO_SHAPE = re.compile(r"(?:rewrite_)?\d+(?:_[a-z\d]+)+?_(?:\d+|D)(?:x(?:\d+|D))*(?=$|[_x])")


def _spellings(name: str) -> list[str]:
    """Returns the ways to name a kernel, from the shortest to the full name."""
    function, rest = "", name
    if parts := _FROM_IREE.fullmatch(name):
        function, rest = parts["function"], parts["rest"]
    if rest.isdecimal() and function:
        rest = f"dispatch_{rest}"
    short = found[0] if (found := _UP_TO_SHAPE.match(rest)) else rest
    return [short, f"{function}_{short}" if function else name, name]


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each dispatch's full name to its number, op and shape, such as `17_matmul_128x384x1536`.

    Kernels that would share a short name get their function's name in front, or else keep their full names. Apart from
    that, a short name does not depend on the others. A name in another form is left as it is.
    """
    spellings = {name: _spellings(name) for name in names}
    while True:
        uses = Counter(own[0] for own in spellings.values())
        clashing = [own for own in spellings.values() if uses[own[0]] > 1 and own[1:]]
        if not clashing:
            return {name: own[0] for name, own in spellings.items()}
        for own in clashing:
            del own[0]


def with_short_names(text: str, short: Mapping[str, str]) -> str:
    """Replaces the full names in a sentence by the short ones that `short_names` gave."""
    return re.sub(r"[\w$]+(?:[.-][\w$]+)*", lambda word: short.get(word[0], word[0]), text)


def matching_kernels(nodes_by_name: Mapping[str, Sequence[str]], pattern: str) -> list[str]:
    """Returns the kernels whose full or short name fits the pattern, or else those with a node whose name does."""
    short = short_names(nodes_by_name)

    def matches(word: str) -> bool:
        return word == pattern or fnmatchcase(word.lower(), pattern.lower())

    found = [name for name in nodes_by_name if matches(name) or matches(short[name])]
    found = found or [name for name, nodes in nodes_by_name.items() if any(map(matches, nodes))]
    if not found:
        known = few(list(short.values()), 8) or "none"
        raise TilegaugeError(f"no kernel or node matches {pattern!r}; the kernels are: {known}")
    return found
