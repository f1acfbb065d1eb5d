"""What we leave in the IR, to find an op again once the compiler has worked on it."""

from __future__ import annotations

import re

STEP_ATTRIBUTE = "tilegauge.step"
LIFTED = "lifted"  # the step of a dispatch that stands alone
REWRITES_FILE = "rewrites.mlir"
REWRITE_MARK = "tilegauge.rewrite:"


def step_attribute(step: str) -> str:
    return f'{STEP_ATTRIBUTE} = "{step}"'


def marks(location: str) -> list[str]:
    """The names of the rewrites that wrote an op."""
    return re.findall(rf'"{REWRITE_MARK}(\w+)"', location)
