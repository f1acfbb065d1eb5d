"""Builds ONNX's own node tests, calls each delivered folder, and counts the right answers.

The exit status is 1 if a folder gives a wrong answer, or if too few of the tests that ONNX Runtime passes are passed.
"""

import argparse
import os
import queue
import re
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from conformance import LEAST_PASSED, Status, in_groups, node_tests, outcomes, passes_in_onnx_runtime
from differential import LONGEST_GRAPH_S, examiner
from fuzzing.child import Child
from tables import Table, markdown

COLUMNS = ["Node tests", "Count", "Passed", "Refused", "Disputed", "Wrong", "Ops refused:"]


def examine(scratch, group):
    return outcomes(group, examiner(scratch).caller)


def examined(tests):
    """Returns each test's status and reason, by name."""
    idle, jobs = queue.SimpleQueue(), len(os.sched_getaffinity(0))

    def in_idle_process(group):
        process = idle.get()
        try:
            return process.call(examine, scratch, group)
        finally:
            idle.put(process)

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack, ThreadPoolExecutor(jobs) as pool:
        for _ in range(jobs):
            idle.put(stack.enter_context(Child(LONGEST_GRAPH_S)))
        groups = sorted(in_groups(tests), key=len, reverse=True)
        return {name: outcome for found in pool.map(in_idle_process, groups) for name, outcome in found.items()}


def row(label, tests, found):
    by_status = defaultdict(list)
    for test in tests:
        by_status[found[test.name][0]].append(test)
    originals = (node_tests()[test.name.partition("_expanded")[0]] for test in by_status[Status.REFUSED])
    ops = ", ".join(sorted({test.model.graph.node[0].op_type for test in originals}))
    passed = f"{len(by_status[Status.PASSED]):,} ({len(by_status[Status.PASSED]) / max(len(tests), 1):.1%})"
    return [
        label,
        f"{len(tests):,}",
        passed,
        *(str(len(by_status[one])) for one in (Status.REFUSED, Status.DISPUTED, Status.WRONG)),
        ops,
    ]


def rows(pattern=""):
    tests = [test for name, test in node_tests().items() if re.search(pattern, name)]
    counted = [test for test in tests if passes_in_onnx_runtime(test)]
    counted_names = {test.name for test in counted}
    others = [test for test in tests if test.name not in counted_names]
    found = examined(counted) | examined(others)
    for name, (status, reason) in sorted(found.items()):
        if status != Status.PASSED:
            print(f"{name}: {status}: {reason[:300]}", file=sys.stderr)
    table = [
        row("That ONNX Runtime passes", counted, found),
        row("Those of them without strings", [test for test in counted if not test.has_strings], found),
        row("That it does not pass", others, found),
    ]
    passed = sum(found[test.name][0] == Status.PASSED for test in counted)
    if passed < LEAST_PASSED * len(counted) or any(status == Status.WRONG for status, _ in found.values()):
        sys.exit(f"{markdown(COLUMNS, table)}\nAn answer was wrong, or under {LEAST_PASSED:.0%} were passed.")
    return table


TABLES = {"node_tests": Table(COLUMNS, {"tests": rows})}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    print(markdown(COLUMNS, rows(parser.parse_args().pattern)))
