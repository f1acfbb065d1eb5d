"""What a test does when something optional that it needs is missing."""

import os

import pytest


def require(present, what):
    """Skips the test. `.ci/run` installs everything, so there it fails instead."""
    if not present:
        (pytest.fail if os.environ.get("TILEGAUGE_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")
