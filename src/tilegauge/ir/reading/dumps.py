"""Reads the IR that a compiler dumped, which may be of an older release than the bindings."""

import re
from pathlib import Path

from tilegauge.core.files import read_whole
from tilegauge.ir.ops import Op, UnreadableIr, parse

_MOVED = re.compile(r"custom op '([\w.]+)' inherent attribute '(\w+)' cannot be parsed from attr-dict")


def parse_dump(path: Path) -> Op:
    """Returns the module, to be read and never compiled: an op may lack an attribute that has since got a syntax."""
    content = read_whole(path)
    while True:
        try:
            return parse(content)
        except UnreadableIr as error:
            if not (moved := _MOVED.search(str(error))):
                raise
            op, attribute = (re.escape(name).encode() for name in moved.groups())
            content, count = re.subn(rb"(\b%b\b.*?[{ ])(%b\b)" % (op, attribute), rb"\1old.\2", content)
            if not count:
                raise
