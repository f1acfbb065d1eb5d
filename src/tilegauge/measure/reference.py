"""A fixed piece of work that no compiler under test has touched. Its time tells how fast the machine is just now."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# Saved runs are compared by this work's time, so it must never change. BLAS keeps a matmul this small on one thread.
_SIZE = 48
_PRODUCTS = 64
_TURN_NS = 3_000_000


class Reference:
    """Keeps as many cores busy as the runtime does."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._matrix = np.ones((_SIZE, _SIZE), np.float32)
        self._results = [np.ones((_PRODUCTS, _SIZE, _SIZE), np.float32) for _ in range(threads)]

    def close(self) -> None:
        self._pool.shutdown()

    def measure(self) -> int:
        """The time of one piece on one thread. It goes by the wall clock, so a core that others hold shows too."""
        start = time.perf_counter_ns()

        def work(result: np.ndarray) -> int:
            count = 0
            while time.perf_counter_ns() - start < _TURN_NS:
                np.matmul(np.broadcast_to(self._matrix, result.shape), self._matrix, out=result)
                count += 1
            return count

        pieces = sum(self._pool.map(work, self._results))
        return round((time.perf_counter_ns() - start) * len(self._results) / max(1, pieces))
