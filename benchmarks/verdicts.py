"""How far the verdicts can be trusted, on seeded small ONNX graphs.

Runs `profile --peer` on each. One that is `ok` is then run by stock IREE's tools on fresh inputs, and must agree with
ONNX Runtime. A traceback or an undeserved `ok` makes the benchmark fail.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from random_graphs import judge

from tilegauge.runtime.runner import Runner

ROOFS = {"gflops": 1, "cache_gbps": 1, "memory_gbps": 1}


def one(seed):
    """No time matters here, so graphs run side by side, and are timed only briefly."""
    brief = patch.multiple("tilegauge.api.experiments", _PEER_ROUNDS=1, _PEER_TURN_NS=1)
    with tempfile.TemporaryDirectory() as folder, brief, patch.object(Runner, "roofs", lambda _: dict(ROOFS)):
        os.environ["TILEGAUGE_LOCK_DIR"] = folder
        return judge(seed, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    seeds, counts = range(args.first_seed, args.first_seed + args.graphs), Counter()
    with ProcessPoolExecutor(os.cpu_count() + 1) as pool:
        for seed, (ops, status, reason, is_undeserved) in zip(seeds, pool.map(one, seeds), strict=True):
            counts["undeserved ok" if is_undeserved else status] += 1
            if is_undeserved or status != "ok":
                print(f"{seed} {ops}: {'UNDESERVED ' if is_undeserved else ''}{status} {reason[:200]}", flush=True)
    print(f"\n{dict(counts)}")
    sys.exit(bool(counts["undeserved ok"]))


if __name__ == "__main__":
    main()
