"""Lets notebooks show a record."""

from typing import Any


class ShownInNotebooks:
    def _repr_html_(self: Any) -> str:
        # A notebook asks the object itself, so this one import points up the layers. It runs only there.
        from tilegauge.report.notebook import record_html

        return record_html(self)
