import pytest

from ..helpers import has_fp8
from .checks import INT8, MXFP8


def pytest_generate_tests(metafunc):
    if "served" in metafunc.fixturenames:
        metafunc.parametrize("served", [INT8, MXFP8])


def pytest_collection_modifyitems(items):
    """`served` is each algorithm that the test's device has. tests/npu checks that the NPU refuses the others."""

    def is_served(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return given.get("served") != MXFP8 or has_fp8(given["device"])

    items[:] = filter(is_served, items)


@pytest.fixture
def log(capsys):
    return lambda: capsys.readouterr().err
