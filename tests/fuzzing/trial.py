"""A model with the cases that its build sees and the feeds that it does not, and the random one of each seed."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from fuzzing.feeds import Feed, feeds_for
from fuzzing.graph import Graph, Unfit
from fuzzing.nodes import Refused, Session
from fuzzing.steps import EPILOGUES, OPENINGS

_ATTEMPTS = 500
_PRINTED_ELEMENTS = 12


@dataclass(frozen=True)
class Trial:
    model: onnx.ModelProto
    cases: list[dict]
    feeds: list[Feed]

    @property
    def ops(self):
        return " ".join(node.op_type for node in self.model.graph.node)

    def text(self):
        """Returns the graph in ONNX's text form, without the values of its larger constants."""
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        constants = list(model.graph.initializer)
        del model.graph.initializer[:]
        for one in constants:
            if np.prod(one.dims) <= _PRINTED_ELEMENTS:
                model.graph.initializer.append(one)
            else:
                model.graph.value_info.append(onnx.helper.make_tensor_value_info(one.name, one.data_type, one.dims))
        shapes = "; ".join(" ".join(f"{name}{list(x.shape)}" for name, x in case.items()) for case in self.cases)
        return f"{onnx.printer.to_text(model)}\n# built for {shapes}"

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("*.npz"):
            stale.unlink()
        onnx.save(self.model, folder / "model.onnx")
        for number, case in enumerate(self.cases):
            np.savez(folder / f"case{number}.npz", **case)
        for number, feed in enumerate(self.feeds):
            np.savez(folder / f"feed{number}.npz", **feed.arrays)

    @classmethod
    def load(cls, folder):
        cases = [dict(np.load(path)) for path in sorted(Path(folder).glob("case*.npz"))]
        feeds = [Feed(path.stem, dict(np.load(path))) for path in sorted(Path(folder).glob("feed*.npz"))]
        return cls(onnx.load(Path(folder, "model.onnx")), cases, feeds)


def random_trial(seed, variant=0):
    """Returns a graph that ONNX Runtime runs. Another `variant` is for when the first has crashed ONNX Runtime."""
    rng = np.random.default_rng([seed, variant])
    opening = OPENINGS[seed % len(OPENINGS)]
    for _ in range(_ATTEMPTS):
        with suppress(Unfit, Refused):
            graph = _after(Graph(rng), opening)
            for _ in range(graph.pick(0, 0, 1, 1, 2, 3)):
                graph = _extended(graph)
            return _finished(graph)
    raise RuntimeError(f"ONNX Runtime runs nothing that `{opening.__name__}` makes")


def _after(graph, step):
    later = graph.copy()
    if graph.last and graph.chance(0.1):
        later.outputs.append(graph.last)
    later.last = step(later)
    return later


def _extended(graph):
    steps = EPILOGUES if graph.chance(0.65) else OPENINGS
    for _ in range(20):
        with suppress(Unfit, Refused):
            return _after(graph, graph.pick(*steps))
    return graph


def _finished(graph):
    model = graph.model()
    names = [value.name for value in model.graph.input]
    cases = [{name: case[name] for name in names} for case in graph.cases[: 2 if graph.sizes else 1]]
    session = Session(model)
    for case in cases:
        session.run(case)
    return Trial(model, cases, feeds_for(graph, names))
