"""Makes a trial smaller while it keeps its outcome. Each attempt costs a build, so their number is bounded."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from fuzzing.feeds import Feed
from fuzzing.graph import pruned
from fuzzing.nodes import Refused, Session, port
from fuzzing.trial import Trial

_MOST_BUILDS = 12


def shrunk(examiner, trial, outcome, most_builds=_MOST_BUILDS):
    """Returns the smallest trial that was found to end in the same way, and its own outcome."""
    trial, tried = replace(trial, feeds=[feed for feed in trial.feeds if feed.label == outcome.feed][:1]), set()
    while True:
        for smaller in _smaller_trials(examiner, trial):
            key = smaller.model.SerializeToString()
            if key in tried or not _runs(smaller):
                continue
            if len(tried) == most_builds:
                return trial, outcome
            tried.add(key)
            if (own := examiner.examine(smaller)).kind == outcome.kind:
                trial, outcome = smaller, own
                break
        else:
            return trial, outcome


def _runs(trial):
    with suppress(Refused):
        session = Session(trial.model)
        return all(session.run(case) for case in trial.cases)
    return False


def _smaller_trials(examiner, trial):
    """Yields the trial with fewer nodes, the fewest first, and then with fewer attributes and optional inputs."""
    graph = trial.model.graph
    cases = [examiner.values(trial, case) for case in trial.cases]
    feeds = [replace(feed, arrays=examiner.values(trial, feed.arrays)) for feed in trial.feeds]
    made = [name for node in graph.node for name in node.output if name]
    outputs = [output.name for output in graph.output]
    ends = [_ending_at(trial.model, name, cases[0][name]) for name in made if [name] != outputs]
    known = [name for name in made if name not in outputs and all(name in feed.arrays for feed in feeds)]
    starts = [
        _starting_at(trial.model, name, [case[name] for case in cases]) for name in known if _is_data(cases[0][name])
    ]
    models = sorted(map(pruned, [*ends, *starts]), key=lambda model: len(model.graph.node))
    for model in [*models, *map(pruned, _plainer_models(trial.model))]:
        names = [value.name for value in model.graph.input]
        if names and _is_smaller(model, trial.model):
            own_feeds = [Feed(feed.label, _only(feed.arrays, names), feed.may_raise) for feed in feeds]
            yield Trial(model, [_only(case, names) for case in cases], own_feeds)


def _only(arrays, names):
    return {name: arrays[name] for name in names}


def _is_data(array):
    """A shape that became an input would make another kind of graph."""
    return array.dtype != np.int64 or array.ndim > 1


def _is_smaller(model, other):
    def size(graph):
        return (
            len(graph.node),
            len(graph.output),
            sum(len(node.attribute) + len(list(filter(None, node.input))) for node in graph.node),
        )

    return size(model.graph) < size(other.graph)


def _copy(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def _ending_at(model, name, array):
    model = _copy(model)
    del model.graph.output[:]
    model.graph.output.append(port(name, array.dtype, [None] * array.ndim))
    return model


def _starting_at(model, name, arrays):
    model, sizes = _copy(model), zip(*(array.shape for array in arrays), strict=True)
    shape = [own[0] if len(set(own)) == 1 else f"{name}_{axis}" for axis, own in enumerate(sizes)]
    model.graph.input.append(port(name, arrays[0].dtype, shape))
    return model


def _plainer_models(model):
    for number, node in enumerate(model.graph.node):
        for at in range(len(node.attribute)):
            if node.attribute[at].name != "kernel_shape":
                del (plainer := _copy(model)).graph.node[number].attribute[at]
                yield plainer
        for at in (at for at in range(2, len(node.input)) if node.input[at]):
            (plainer := _copy(model)).graph.node[number].input[at] = ""
            with suppress(onnx.checker.ValidationError):
                onnx.checker.check_model(plainer)
                yield plainer
