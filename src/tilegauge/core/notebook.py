"""Lets notebooks show a record, without the record's layer importing the layer that draws."""

from collections.abc import Callable
from typing import ClassVar


class ShownInNotebooks:
    draw_html: ClassVar[Callable[[object], str]]  # the package's `__init__` supplies it

    def _repr_html_(self) -> str:
        return ShownInNotebooks.draw_html(self)
