"""Makes a decoder's calls as a session does: through the module's `step`, on a cache that has room to spare."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from tilegauge.core.cache_layout import CacheLayout
from tilegauge.core.cases import Array, Case


class Steps:
    """Turns the cases of one model into those of its `step`. A case always gives the same one, which is loaded once."""

    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        self.made: WeakKeyDictionary[Case, Case] = WeakKeyDictionary()

    def case(self, case: Case) -> Case:
        """The room beyond the cache's tokens holds NaN, so that a read of it shows."""
        if case not in self.made:
            inputs, shapes = list(case.inputs), self._layout.with_spare_room(case.shapes)
            for _, at, axis in self._layout.tensors:
                room = np.full(shapes[at], 0 if inputs[at].dtype.kind in "iub" else np.nan, inputs[at].dtype)
                _first_rows(room, axis, inputs[at].shape[axis])[...] = inputs[at]
                inputs[at] = room
            past = np.array(self._layout.length_of(case.shapes), np.int64)
            self.made[case] = replace(case, inputs=(*inputs, past), scalars=case.scalars | {len(inputs)})
        return self.made[case]

    def outputs(self, case: Case, outputs: list[Array]) -> list[Array]:
        """Returns what `step` gave for the case as `main` gives it."""
        total, cut = self._layout.length_of(case.shapes) + self._layout.new_of(case.shapes), list(outputs)
        for at, _, axis in self._layout.tensors:
            cut[at] = np.ascontiguousarray(_first_rows(outputs[at], axis, total))
        return cut


def _first_rows(array: Array, axis: int, count: int) -> Array:
    return array[(*[slice(None)] * axis, slice(count))]
