"""Where things may be imported from."""

import re

import pytest

from mindiesd import _torch

from .helpers import ROOT

PACKAGE = ROOT / "mindiesd"


def files_that_match(pattern):
    return {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())}


def test_private_names_of_torch_have_one_home():
    assert files_that_match(r"\btorch(\.\w+)*\._[a-zA-Z]|\._schema\b") == {"_torch.py"}


def test_the_private_modules_of_ops_stay_there():
    assert files_that_match(r"\.ops\._\w+ import|\.ops import _") == set()


@pytest.mark.parametrize("name", _torch.PRIVATE_NAMES)
def test_this_torch_has_the_private_name(name):
    assert getattr(_torch, name) is not None
