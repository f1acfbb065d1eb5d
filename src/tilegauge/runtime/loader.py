"""Calls a delivered module by the names of its inputs. With the files that it imports, this is a folder's model.py."""

import json
import os
import re
import threading
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from tilegauge.core.cpu_features import missing_features, this_architecture
from tilegauge.runtime.host_arrays import CopiedArrays, SharedArrays, abandon
from tilegauge.runtime.worker.feeding import Feeder
from tilegauge.runtime.worker.placement import LoadedModule
from tilegauge.runtime.worker.runtime import (
    GPU_DRIVERS,
    HalDevice,
    Refusal,
    bindings,
    mapped,
    parameter_indices,
    refusal_reason,
    runtime_release,
)

MANIFEST_FORMAT = 2  # 1 had no number, and 0 stands for a folder without a manifest


class Unsupported(RuntimeError):
    """This machine, or its release of IREE, cannot run the module."""


class _Instance:
    """What a model or a session holds in one process. A forked child needs its own, since it lacks IREE's threads."""

    def __init__(self, lock: Any) -> None:
        self.lock = lock  # IREE's context takes one call at a time
        self.feeder: Any = None  # has a session's fed-back inputs
        self.types: list[tuple[Any, Any]] | None = None  # the shape and type of each input of the last call
        self.route: Any = None  # for such inputs
        self.arrays: Any = None
        self.module: Any = None  # freed last


def _release_instances(instances: dict[int, _Instance], owns_lock: bool) -> None:
    """Runs when a model or a session is dropped, or else as the interpreter exits."""
    for process, instance in list(instances.items()):
        if process != os.getpid():
            abandon(instance)
        elif owns_lock:
            instance.lock.acquire()  # a daemon thread that came back from IREE after this would abort the process


class _Callable(ABC):
    """What a model and its sessions have in common: calls by name, one at a time, and a state that a fork leaves."""

    def __init__(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]], owns_lock: bool) -> None:
        self.inputs, self.outputs = inputs, outputs
        # A number that is no tensor is converted to its type.
        self._number_types = {port["name"]: port["dtype"] if port["shape"] is None else None for port in inputs}
        self._output_types = [(port["name"], np.dtype(port["dtype"])) for port in outputs]
        self._instances: dict[int, _Instance] = {}  # by the process
        self._state_holder: _Instance | None = None  # the one whose state a call has changed
        weakref.finalize(self, _release_instances, self._instances, owns_lock)

    def _instance(self) -> _Instance:
        return self._instances.get(os.getpid()) or self._instances.setdefault(os.getpid(), _Instance(self._lock()))

    @abstractmethod
    def _lock(self) -> Any:
        """Returns the lock for the calls of this process."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def _run(self, instance: _Instance, inputs: dict[str, Any]) -> dict[str, Any]: ...

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        """Raises ValueError for inputs that the model does not allow. Nothing has then changed."""
        if inputs.keys() != self._number_types.keys():
            raise ValueError(f"the inputs are {', '.join(self._number_types)}; not {', '.join(inputs) or 'none'}")
        instance = self._instance()
        with instance.lock:
            if self._state_holder not in (None, instance):
                raise RuntimeError("the state of earlier calls stays in the parent of this process; call reset() first")
            if not instance.module:
                self.reset()
            try:
                return self._run(instance, inputs)
            except Refusal as refusal:
                reason = refusal_reason(str(refusal))
        # From out here, it holds nothing of the device's.
        raise ValueError(_with_shapes(reason, {name: np.shape(inputs[name]) for name in self._number_types}))


class Model(_Callable):
    """Takes NumPy arrays by the names of the inputs, and returns a dictionary of them by the names of the outputs.

    A model's state, if it has one, lasts from call to call. An input that it changes is changed in the caller's array.
    Any thread may call it, and so may a forked child. In one process the calls take turns.
    """

    def __init__(self, folder: Path, manifest: dict[str, Any], threads: int | None = None) -> None:
        self.threads = threads or manifest["threads"]
        if not isinstance(self.threads, int | np.integer) or not 1 <= self.threads <= 256:
            raise ValueError(f"threads must be between 1 and 256, not {self.threads!r}")
        _refuse_if_unable(manifest)
        if any(port["dtype"] not in np.sctypeDict for port in (*manifest["inputs"], *manifest["outputs"])):
            import ml_dtypes  # noqa: F401 - it comes with IREE's runtime, and gives NumPy such types as bfloat16
        super().__init__(manifest["inputs"], manifest["outputs"], owns_lock=True)
        self._manifest = manifest
        bindings().disable_leak_checker()  # it would report what a child leaves alone
        try:
            # The files are opened once, so a child gets this model even if the folder has been replaced since.
            self._mapping = mapped(folder / "tuned.vmfb")
            self._parameters = parameter_indices(
                [(scope, str(folder / path)) for scope, path in manifest["parameters"]]
            )
            self.reset()
        except (RuntimeError, ValueError, LookupError) as error:
            cause = str(error).partition("\n")[0]
            message = f"IREE {runtime_release()} cannot load this module from {manifest['iree']} ({cause})"
            raise Unsupported(message) from error

    def _lock(self) -> Any:
        return threading.RLock()

    def reset(self) -> None:
        """Gives the model the state that it had when it was loaded."""
        instance, manifest = self._instance(), self._manifest
        with instance.lock:
            self._state_holder = None
            if instance.module:
                instance.module.reset()
                return
            if len(self._instances) > 1 and manifest["driver"].startswith(GPU_DRIVERS):
                raise Unsupported("a GPU's driver does not outlive a fork; load the model after the fork, not before")
            module = LoadedModule(HalDevice(manifest["driver"], self.threads), self._mapping, self._parameters)
            is_packed = any(port["dtype"].endswith("int4") for port in (*self.inputs, *self.outputs))
            needs_copies = is_packed or manifest["has_state"] or manifest["changed_inputs"]
            shares_memory = module.device.can_import and not needs_copies
            instance.arrays = SharedArrays(module) if shares_memory else CopiedArrays(module)
            instance.module = module

    def session(self, /, **first: Any) -> "Session":
        """Returns a callable with a state of its own, which shares this model's threads.

        `first` has inputs that stay on the device: what a fed-back one starts as, or one that is the same in all calls.
        """
        return Session(self, self._manifest, first)

    def _run(self, instance: _Instance, inputs: dict[str, Any]) -> dict[str, Any]:
        """A tiny model feels every line here, so what the last call has checked is not checked again."""
        manifest, module, exchange = self._manifest, instance.module, instance.arrays
        arrays, types, items = [], [], []
        for name, number_type in self._number_types.items():
            array = np.asarray(inputs[name], number_type)
            arrays.append(array)
            types.append((array.shape, array.dtype))
        if types != instance.types:
            _require_types(self.inputs, types)
            shapes = [array.shape for array in arrays]
            instance.route = module.route(manifest["function"], shapes, not manifest["has_state"])
            instance.types = types
        for name in manifest["changed_inputs"]:
            _require_own_memory(name, inputs)
        for at, number_type in enumerate(self._number_types.values()):
            items.append(arrays[at].item() if number_type else exchange.item(at, arrays[at]))
        results = module.device.items(module.call(instance.route, items))
        if manifest["has_state"]:
            self._state_holder = instance
        for name in manifest["changed_inputs"]:
            inputs[name][...] = exchange.array(items[list(self._number_types).index(name)], inputs[name].dtype)
        outputs: dict[str, Any] = exchange.outputs(results, self._output_types)
        return outputs


class Session(_Callable):
    """Calls a model, and keeps its state and its fed-back outputs on the device from one call to the next.

    The fed-back inputs and outputs are not among its own. They start as zeros, and empty if they can grow, unless
    `first` has them. Any other input in `first` is not its own either, and stays as it is.
    """

    def __init__(self, model: Model, manifest: dict[str, Any], first: dict[str, Any]) -> None:
        self._model, self._manifest, ports = model, manifest, model.inputs
        names, self._fed = [port["name"] for port in ports], sorted({input for _, input in manifest["fed_back"]})
        if unknown := [name for name in first if name not in names or name in manifest["changed_inputs"]]:
            raise ValueError(f"a session cannot start with {unknown[0]}, which is no input that the model only reads")
        # Copies, since `reset` needs them as they are now.
        self._first = {names.index(name): _as_input(ports[names.index(name)], x).copy() for name, x in first.items()}
        _require_types([ports[at] for at in self._first], [(x.shape, x.dtype) for x in self._first.values()])
        self._own_inputs = [at for at in range(len(ports)) if at not in (*self._fed, *self._first)]
        # Of inputs that are declared alike and have been in a call, one stands for all.
        alike = {str(ports[at]["shape"]): at for at in reversed([*self._fed, *self._first])}
        self._kept_inputs = sorted(alike.values())
        module = self._shared_module()
        passed_on = Feeder(module, manifest["function"], manifest["fed_back"], manifest["has_state"]).passed_on
        hidden = {output for output, input in (*manifest["fed_back"], *passed_on) if input not in self._own_inputs}
        self._own_outputs = [at for at in range(len(model.outputs)) if at not in hidden]
        inputs, outputs = [ports[at] for at in self._own_inputs], [model.outputs[at] for at in self._own_outputs]
        super().__init__(inputs, outputs, owns_lock=False)
        self.reset()

    def _lock(self) -> Any:
        return self._model._instance().lock

    def _shared_module(self) -> Any:
        shared = self._model._instance()
        with shared.lock:
            if not shared.module:
                self._model.reset()
            return shared.module

    def reset(self) -> None:
        """Gives the session the state that it began with."""
        instance, manifest = self._instance(), self._manifest
        with instance.lock:
            module = self._shared_module().with_own_state() if manifest["has_state"] else self._shared_module()
            instance.feeder = Feeder(module, manifest["function"], manifest["fed_back"], manifest["has_state"])
            # An output that is fed back may be one of the inputs, so no call can reuse another's memory.
            instance.arrays, instance.module = CopiedArrays(module), module
            self._state_holder = None

    def _run(self, instance: _Instance, inputs: dict[str, Any]) -> dict[str, Any]:
        manifest, feeder, exchange, ports = self._manifest, instance.feeder, instance.arrays, self._model.inputs
        arrays = {at: _as_input(ports[at], inputs[ports[at]["name"]]) for at in self._own_inputs}
        types = {at: (array.shape, array.dtype) for at, array in arrays.items()}
        # What the session holds comes first, so that an error names an input of this call.
        if feeder.has_started:
            types = {at: (feeder.shape_of(at), ports[at]["dtype"]) for at in self._kept_inputs} | types
        else:
            arrays |= self._first
            types = {at: (array.shape, array.dtype) for at, array in self._first.items()} | types
        sizes = _require_types([ports[at] for at in types], list(types.values()))
        for at in () if feeder.has_started else set(self._fed) - set(arrays):
            shape = [sizes.get(size, 0) if isinstance(size, str) else size for size in ports[at]["shape"] or ()]
            arrays[at] = np.zeros(shape, ports[at]["dtype"])
        changed = {at: ports[at]["name"] for at in self._own_inputs if ports[at]["name"] in manifest["changed_inputs"]}
        for name in changed.values():
            _require_own_memory(name, inputs)
        given = {at: x.item() if ports[at]["shape"] is None else exchange.item(at, x) for at, x in arrays.items()}
        results = feeder.call(given)
        if self._fed or self._first or manifest["has_state"]:
            self._state_holder = instance
        for at, name in changed.items():
            inputs[name][...] = exchange.array(given[at], inputs[name].dtype)
        outputs: dict[str, Any] = exchange.outputs([results[at] for at in self._own_outputs], self._output_types)
        return outputs


def _as_input(port: dict[str, Any], value: Any) -> Any:
    """A number that is no tensor is converted to its type."""
    return np.asarray(value, port["dtype"] if port["shape"] is None else None)


def _refuse_if_unable(manifest: dict[str, Any]) -> None:
    rebuild = "`tilegauge build FOLDER --arch NAME` makes one for it"
    if manifest["architecture"] not in (None, this_architecture()):
        raise Unsupported(f"the module is for {manifest['architecture']}, and this is {this_architecture()}; {rebuild}")
    if missing := missing_features(manifest["cpu_features"]):
        raise Unsupported(f"the module needs a CPU with {', '.join(missing)}, which this one lacks; {rebuild}")
    runtime, compiler = (re.match(r"(\d+)\.(\d+)", release) for release in (runtime_release(), manifest["iree"]))
    if runtime and compiler and list(map(int, runtime.groups())) < list(map(int, compiler.groups())):
        raise Unsupported(
            f"the module is from IREE {manifest['iree']}, and this runtime is {runtime.string}; upgrade it"
        )


def _require_types(ports: list[dict[str, Any]], types: list[tuple[Any, Any]]) -> dict[str, int]:
    """Checks the shape and the type that each port is given, and returns the value of each open size."""
    sizes: dict[str, int] = {}
    for port, (own_shape, dtype) in zip(ports, types, strict=True):
        shape = port["shape"] or []
        wanted = [
            sizes.setdefault(size, own) if isinstance(size, str) else size
            for size, own in zip(shape, own_shape, strict=False)
        ]
        if dtype != port["dtype"] or len(own_shape) != len(shape) or list(own_shape) != wanted:
            spelled = ", ".join(f"{size}={sizes[size]}" if size in sizes else str(size) for size in shape)
            given = f"{dtype} of shape {list(own_shape)}"
            raise ValueError(f"{port['name']} must be {port['dtype']} of shape [{spelled}], and is {given}")
    return sizes


def _require_own_memory(name: str, inputs: dict[str, Any]) -> None:
    array = inputs[name]
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise ValueError(f"the model changes {name}, so that must be a NumPy array that can be written to")
    if shared := [other for other in inputs if other != name and np.shares_memory(array, inputs[other])]:
        raise ValueError(f"the model changes {name}, so that must not share its memory with {shared[0]}")


def _with_shapes(reason: str, shapes: dict[str, Any]) -> str:
    named = [name for name in shapes if re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", reason)]
    return f"{reason}; the shapes are {', '.join(f'{name} {list(shapes[name])}' for name in named or shapes)}"


def load(threads: int | None = None) -> Model:
    """Loads the module beside this file, by default with the threads that it was tuned for.

    Raises Unsupported if it cannot run here.
    """
    folder = Path(__file__).resolve().parent
    manifest = json.loads((folder / "manifest.json").read_bytes())
    if (found := manifest.get("format", 1)) != MANIFEST_FORMAT:
        raise Unsupported(f"manifest.json has format {found}, and this model.py reads format {MANIFEST_FORMAT}")
    return Model(folder, manifest, threads)
