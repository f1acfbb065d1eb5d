"""Fits prose to the terminal. What goes to a pipe or a file keeps its lines whole, so that they can be searched."""

import os
import shutil
import sys
import textwrap

from tilegauge.core.units import printable

_WIDEST_PROSE = 110


def width(stderr: bool = False) -> int | None:
    """Returns the terminal's columns, or those that $COLUMNS sets."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return shutil.get_terminal_size().columns if is_terminal or os.environ.get("COLUMNS") else None


def wrapped(text: str, columns: int | None, lead: str = "") -> str:
    """Escapes the text, and breaks it only at spaces. Later lines start under the end of `lead`."""
    if not columns:
        return lead + printable(text)
    limit, indent = min(columns, _WIDEST_PROSE), " " * len(lead)
    wrapper = textwrap.TextWrapper(limit, lead, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(printable(text)) or lead
