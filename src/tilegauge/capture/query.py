"""What a report is asked for: the name filter and the id."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from tilegauge.capture.columns import Array


class Query(NamedTuple):
    pattern: str = "*"  # `*` and `?` are wildcards
    id: int = -1  # negative for any
    each_event: bool = False  # a row for each dispatch or counter sample

    @property
    def filters_names(self) -> bool:
        return self.pattern not in ("", "*")

    @property
    def chooses(self) -> bool:
        """Whether some records may be left out."""
        return self.filters_names or self.id >= 0

    def matches(self, names: Array) -> Array:
        if not self.filters_names:
            return np.ones(len(names), dtype=bool)
        listed, pattern = names.tolist(), self.pattern.replace("[", "[[]")
        verdicts = {name: fnmatchcase(name, pattern) for name in set(listed)}
        return np.fromiter(map(verdicts.__getitem__, listed), dtype=bool, count=len(listed))

    def has_id(self, table: Mapping[str, Array], columns: str) -> Array:
        """The rows that hold the id in any of these columns."""
        found: Array = np.logical_or.reduce([table[name] == self.id for name in columns.split()])
        return found | (self.id < 0)
