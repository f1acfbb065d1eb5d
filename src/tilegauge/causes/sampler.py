"""Finds out where running kernels spend their time, by stopping their threads now and then with ptrace.

That needs no hardware counters, no symbols and no privilege, since the process is our own child.
"""

import ctypes
import errno
import mmap
import os
import platform
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import psutil

from tilegauge.causes.library import Library
from tilegauge.causes.module_code import KernelCode
from tilegauge.compiler.process import describe_exit, kill_group, start


class _Positions(NamedTuple):
    """Where some registers are among the general ones."""

    counter: int
    stack: int
    link: int | None


_REGISTERS = {"x86_64": _Positions(16, 19, None), "aarch64": _Positions(32, 31, 30)}
_MOST_REGISTERS = 34
_X86_FLAGS, _X86_AFTER_FAULT = 18, 1 << 16  # the processor sets the resume flag as it takes a fault
_SEIZE, _INTERRUPT, _GET_REGISTERS, _DETACH = 0x4206, 0x4207, 0x4204, 17
_ANY_THREAD, _GENERAL_REGISTERS = 0x40000000, 1
_PAUSE_S, _START_PAUSE_S = 0.0001, 0.005
_SEARCHED_STACK_BYTES = 1024
_FORBIDDEN = "this system forbids ptrace"


class SamplingPlan(NamedTuple):
    enough: Mapping[str, int]  # samples, by kernel
    duration_s: float  # at most, from the first sample in a kernel
    limit_s: float  # at most, with the program's start


class CannotSample(Exception):
    """The message says why, as a clause."""


@dataclass
class Samples:
    """Where one kernel's threads were. Each count is by the address of one of the kernel's own instructions."""

    before: Counter[int] = field(default_factory=Counter)  # it was the next to run
    in_call: Counter[int] = field(default_factory=Counter)  # in the function that it calls
    in_fault: Counter[int] = field(default_factory=Counter)  # the system was serving its page fault

    @property
    def total(self) -> int:
        return self.before.total() + self.in_call.total() + self.in_fault.total()


def sample(
    command: Sequence[str], folder: Path, kernels: Sequence[KernelCode], plan: SamplingPlan
) -> dict[str, Samples]:
    """Starts a program that runs the kernels over and over, samples it, and ends it. Raises CannotSample."""
    architectures = {kernel.library and kernel.library.architecture for kernel in kernels}
    if sys.platform != "linux" or architectures != {platform.machine()}:
        raise CannotSample("only code for the CPU of a Linux host can be sampled")
    with tempfile.TemporaryFile() as log:
        process = start(command, log, cwd=folder)
        try:
            samples = _Sampler(process, kernels).run(plan)
            status = process.poll()
        finally:
            kill_group(process)
    if not any(own.total for own in samples.values()):
        raise CannotSample(f"IREE's benchmark {describe_exit(status)}" if status else "no sample fell in a kernel")
    return samples


class _Sampler:
    def __init__(self, process: subprocess.Popen[bytes], kernels: Sequence[KernelCode]) -> None:
        self._process, self._kernels = process, kernels
        self._samples = {kernel.name: Samples() for kernel in kernels}
        self._unplaced = {kernel.library for kernel in kernels if kernel.library}
        self._pid = 0  # of the process that has loaded the kernels: the one that we started, or a launcher's child
        # By address in that process: a kernel's samples, and the address in its library.
        self._instructions: dict[int, tuple[Samples, int]] = {}
        self._calls: dict[int, tuple[Samples, int]] = {}  # by the address to which each returns
        self._callees: set[int] = set()
        self._last_registers: dict[int, tuple[int, ...]] = {}  # by thread

    def run(self, plan: SamplingPlan) -> dict[str, Samples]:
        deadline = time.monotonic() + plan.limit_s
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
                if self._unplaced:
                    self._find_libraries()
                for thread in _running_threads(self._pid) if self._pid else ():
                    self._sample(thread)
            totals = {name: samples.total for name, samples in self._samples.items()}
            if all(total >= plan.enough[name] for name, total in totals.items()):
                break
            if any(totals.values()):
                deadline = min(deadline, time.monotonic() + plan.duration_s)
            time.sleep(_PAUSE_S if self._pid else _START_PAUSE_S)
        return self._samples

    def _find_libraries(self) -> None:
        """IREE's loader copies a library into memory that no file backs, so it is known by its bytes."""
        started = psutil.Process(self._process.pid)
        for pid in (process.pid for process in (started, *started.children(recursive=True))):
            for first_page, library in product(_executable_pages(pid), list(self._unplaced)):
                address = first_page + library.code_address % mmap.PAGESIZE
                if _read(pid, address, len(library.code)) == library.code:
                    self._pid = pid
                    self._place(library, address - library.code_address)

    def _place(self, library: Library, shift: int) -> None:
        """Notes that the process has the library `shift` bytes above its own addresses."""
        self._unplaced.discard(library)
        for kernel in (kernel for kernel in self._kernels if kernel.library is library):
            own = self._samples[kernel.name]
            self._instructions |= {one.address + shift: (own, one.address) for one in kernel.instructions}
            calls = [(one, after) for one, after in pairwise(kernel.instructions) if one.work == "call"]
            self._calls |= {after.address + shift: (own, call.address) for call, after in calls}
            self._callees |= {one.address + shift for callee in kernel.callees.values() for one in callee}

    def _sample(self, thread: int) -> None:
        with _stopped(thread) as registers:
            # A thread that has had no turn at a core since its last stop must not be counted twice.
            if not registers or registers == self._last_registers.get(thread):
                return
            self._last_registers[thread] = registers
            counter = registers[_REGISTERS[platform.machine()].counter]
            if counter in self._instructions:
                samples, address = self._instructions[counter]
                has_faulted = platform.machine() == "x86_64" and registers[_X86_FLAGS] & _X86_AFTER_FAULT
                (samples.in_fault if has_faulted else samples.before)[address] += 1
            elif counter in self._callees and (call := self._caller(registers)):
                samples, address = call
                samples.in_call[address] += 1

    def _caller(self, registers: Sequence[int]) -> tuple[Samples, int] | None:
        """Looks in the link register, and then up the stack, for an address that returns into a kernel."""
        positions = _REGISTERS[platform.machine()]
        stack = _read(self._pid, registers[positions.stack], _SEARCHED_STACK_BYTES)
        words = [registers[positions.link]] if positions.link else []
        words += struct.unpack_from(f"<{len(stack) // 8}Q", stack)
        return next((self._calls[word] for word in words if word in self._calls), None)


def _running_threads(pid: int) -> list[int]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(task.name) for task in tasks if (task / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")]


def _executable_pages(pid: int) -> list[int]:
    """Returns the start of each span of code in a process."""
    try:
        spans = [line.split() for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines()]
    except PermissionError:
        raise CannotSample(_FORBIDDEN) from None
    return [int(span[0].partition(b"-")[0], 16) for span in spans if span[1].startswith(b"r-x")]


def _read(pid: int, address: int, size: int) -> bytes:
    """Returns the bytes of a process' memory from an address on, as far as it has any."""
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except PermissionError:
        raise CannotSample(_FORBIDDEN) from None
    except (OSError, OverflowError):
        return b""


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> bool:
    """Returns False if the thread has ended."""
    if _libc().ptrace(*map(ctypes.c_long, (request, thread, address, data))) == 0:
        return True
    if ctypes.get_errno() != errno.ESRCH:
        raise CannotSample(_FORBIDDEN)
    return False


@contextmanager
def _stopped(thread: int) -> Iterator[tuple[int, ...]]:
    """Holds a thread still, and gives its general registers: none, if it has ended."""
    is_interrupted = _ptrace(_SEIZE, thread) and _ptrace(_INTERRUPT, thread)
    status = os.waitpid(thread, _ANY_THREAD)[1] if is_interrupted else 0
    if not os.WIFSTOPPED(status):
        yield ()
        return
    try:
        registers = (ctypes.c_uint64 * _MOST_REGISTERS)()
        place = (ctypes.c_uint64 * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
        _ptrace(_GET_REGISTERS, thread, _GENERAL_REGISTERS, ctypes.addressof(place))
        yield tuple(registers)
    finally:
        is_our_stop = status >> 16  # otherwise a signal came first, which the thread must still get
        _ptrace(_DETACH, thread, 0, 0 if is_our_stop else os.WSTOPSIG(status))
