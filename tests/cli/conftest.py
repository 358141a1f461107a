import json
import sys

import pytest
from typer.testing import CliRunner

from mindiesd.cli import app


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDIESD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys.modules["mindiesd.cli.bench"], "reuse_freed_memory", lambda: None)  # it cannot be undone


@pytest.fixture
def mindiesd():
    def invoke(*arguments, code=0):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return invoke
