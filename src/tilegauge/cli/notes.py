"""Messages on standard error."""

import sys

from tilegauge.core import terminal
from tilegauge.core.units import printable


def note(text: str, command: str = "") -> None:
    """A `command` that goes with the text gets a line of its own, unbroken, so that it can be copied."""
    print(terminal.wrapped(text, terminal.width(stderr=True)), file=sys.stderr)
    if command:
        print(f"  {printable(command)}", file=sys.stderr)
