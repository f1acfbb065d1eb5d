"""The options that all verbs share, once they are checked and have their defaults."""

import inspect
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from platformdirs import user_cache_path

from tilegauge.core.errors import TilegaugeError, one_of
from tilegauge.core.files import require_posix
from tilegauge.core.flags import expanded
from tilegauge.core.machine import Machine, usable_cores
from tilegauge.core.releases import Iree, find_iree
from tilegauge.core.units import parse_seconds

T = TypeVar("T")

MAX_THREADS = 256  # IREE's limit for one task executor
MAX_LAUNCHES = 10_000
MODEL_TIMEOUT = "10m"  # compiling a model takes much longer than compiling a kernel
FUNCTION_OPTIONS = ("function", "inputs", "expected_outputs", "rtol", "atol")  # how to call and check the user's own
_PRECISION_CHOICES = ("f32", "bf16")
DRIVERS = {"cpu": "local-task", "vulkan": "vulkan", "cuda": "cuda", "rocm": "hip", "torq": "torq"}  # by target
TARGET_OF_DRIVER = {driver: target for target, driver in DRIVERS.items()}


def from_options(cls: type[T], options: Mapping[str, object]) -> T:
    """Builds a dataclass from the options that name its fields. None stands for a field's default."""
    return cls(**{name: options[name] for name in inspect.signature(cls).parameters if options.get(name) is not None})


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    return Path(chosen or os.environ.get("TILEGAUGE_CACHE_DIR") or user_cache_path("tilegauge")).expanduser().absolute()


@dataclass(frozen=True)
class Settings:
    target: str = "cpu"
    arch: str | None = None
    threads: int = field(default_factory=lambda: min(usable_cores(), MAX_THREADS))
    compile_jobs: int = field(default_factory=usable_cores)
    compile_flags: Sequence[str] = ()
    peer: bool = False
    cold: bool = False
    timeout: float | str = 120.0  # for one compile or one call
    fresh: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    python: str | None = None  # the command for the interpreter that runs modules
    iree: str | os.PathLike[str] | None = None  # a release's number, a virtual environment or a build folder
    iree_bin_dir: str | os.PathLike[str] | None = None
    launches: int | None = None  # of each kernel in one timed call; by default the target chooses
    cluster: str | None = None  # a Dask scheduler's address, or `local`
    insecure_cluster: bool = False  # a cluster off loopback may do without TLS
    precision: str = "f32"  # the coarsest type that a program's products in f32 may be made in
    no_triton: bool = False  # on CUDA, only IREE's own code is tried
    threads_given: bool = True  # otherwise they follow the cores of the machine that measures

    def __post_init__(self) -> None:
        require_posix()
        if self.target not in DRIVERS:
            raise TilegaugeError(f"target must be {one_of(self.target, DRIVERS)}")
        if self.precision not in _PRECISION_CHOICES:
            raise TilegaugeError(f"precision must be {one_of(self.precision, _PRECISION_CHOICES)}")
        if self.launches is not None and not 1 <= self.launches <= MAX_LAUNCHES:
            raise TilegaugeError(f"launches must be between 1 and {MAX_LAUNCHES}, not {self.launches}")
        if self.iree is not None and self.iree_bin_dir is not None:
            raise TilegaugeError("--iree and --iree-bin-dir both name an IREE; leave one out")
        if self.iree_bin_dir is not None and not os.path.isdir(self.iree_bin_dir):
            raise TilegaugeError(f"--iree-bin-dir: there is no folder {os.fspath(self.iree_bin_dir)}")
        if self.cold and (not self.on_cpu or self.tools or (self.launches or 1) > 1):
            raise TilegaugeError("--cold works only on the CPU, and without --iree-bin-dir or --launches")
        if not 1 <= self.threads <= MAX_THREADS:
            raise TilegaugeError(f"threads must be between 1 and {MAX_THREADS}, not {self.threads}")
        if self.compile_jobs < 1:
            raise TilegaugeError(f"compile jobs must be 1 or more, not {self.compile_jobs}")
        if isinstance(self.compile_flags, str) or any("\n" in flag for flag in self.compile_flags):
            raise TilegaugeError("compile flags must be a list, with one flag on one line in each item")
        object.__setattr__(self, "compile_flags", tuple(expanded(self.compile_flags)))
        parse_seconds(self.timeout, "timeout")

    @classmethod
    def of(cls, options: Mapping[str, object]) -> Self:
        """Takes its own fields from a verb's options."""
        return from_options(cls, {**options, "threads_given": options.get("threads") is not None})

    @classmethod
    def for_models(cls, options: Mapping[str, object]) -> Self:
        return cls.of({**options, "timeout": options.get("timeout") or MODEL_TIMEOUT})

    def on(self, machine: Machine) -> Self:
        """Returns the settings for the machine that measures, whose cores give the default number of threads."""
        return self if self.threads_given else replace(self, threads=min(machine.cores, MAX_THREADS))

    @property
    def timeout_s(self) -> float:
        return parse_seconds(self.timeout, "timeout")

    @property
    def cache(self) -> Path:
        return cache_folder(self.cache_dir)

    @property
    def driver(self) -> str:
        return DRIVERS[self.target]

    @property
    def on_cpu(self) -> bool:
        """Whether modules run on the host's own cores, so that its threads and caches matter."""
        return self.driver.startswith("local")

    @cached_property
    def named_iree(self) -> Iree:
        """What `iree` stands for. A release is installed when it is first asked for."""
        return Iree("") if self.iree is None else find_iree(self.iree, self.cache)

    @property
    def interpreter(self) -> list[str] | None:
        return split_words(self.python, "--python") or list(self.named_iree.python) or None

    @property
    def bin_dir(self) -> Path | None:
        return self.named_iree.bin_dir if self.iree_bin_dir is None else Path(self.iree_bin_dir).absolute()

    @property
    def tools(self) -> Path | None:
        """The folder whose programs run modules. An interpreter, if one is named, comes first."""
        has_runners = self.iree_bin_dir is not None or self.named_iree.has_runners
        return self.bin_dir if has_runners and not self.interpreter else None


def split_words(text: str | Sequence[str] | None, what: str) -> list[str]:
    """Splits text into words as a shell would. A list of words is taken as it is."""
    try:
        return shlex.split(text) if isinstance(text, str) else list(text or ())
    except ValueError as error:
        raise TilegaugeError(f"{what}: {str(error).lower()} in {text!r}") from None
