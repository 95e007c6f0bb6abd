"""Where the tests' data lives."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from clawfleet.engine.release.profile import find_package

ROOT = Path(__file__).parents[1]
GOLDEN = Path(os.environ.get("CLAWFLEET_GOLDEN") or ROOT / "tests" / "golden")
RELEASE = Path(os.environ.get("HUMANCLAW_BENCH_HOME") or ROOT.parent / "shared" / "release")

needs_release = pytest.mark.skipif(not (RELEASE / "resources").is_dir(), reason="the release's data is absent")
RELEASE_CODE = find_package(RELEASE)
needs_release_code = pytest.mark.skipif(RELEASE_CODE is None, reason="the release's code is absent")


def needs_habitat(test):
    absent = not (find_spec("habitat_sim") and (RELEASE / "resources").is_dir())
    return pytest.mark.habitat(pytest.mark.skipif(absent, reason="habitat-sim or the release's body is absent")(test))


def protocol_cases(name):
    """Parametrises a test's `case` over every case of one protocol file."""

    def floats(value):
        return float(value["$float"]) if value.keys() == {"$float"} else value

    cases = json.loads((GOLDEN / "protocol" / f"{name}.json").read_bytes(), object_hook=floats)["cases"]
    return pytest.mark.parametrize("case", [pytest.param(c, id=c["id"], marks=pytest.mark.golden) for c in cases])


def close(expected):
    """`expected`, with its floats compared to 1e-9 and all else exactly."""
    if isinstance(expected, dict):
        return {key: close(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [close(value) for value in expected]
    if isinstance(expected, float):
        return pytest.approx(expected, rel=1e-9, abs=1e-9, nan_ok=True)
    return expected
