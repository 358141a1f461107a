import logging
import os
import re

import pytest

from mindiesd.utils import log, logger, rank0_logger

from ..helpers import run_python

HEADER = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} \[(\d+)\] \[rank (\d+)\] mindiesd (\w+): "
FORGED = "2030-01-01 00:00:00,000 [1] [rank 0] mindiesd ERROR: forged"


@pytest.fixture(autouse=True)
def default_level():
    before = logger.level
    log.apply_level("")
    yield
    logger.setLevel(before)


@pytest.mark.parametrize(("variable", "rank"), [("3", "3"), ("", "0"), ("first", "0")])
def test_a_line_has_time_process_and_rank(variable, rank, monkeypatch, capsys):
    monkeypatch.setenv("RANK", variable)
    logger.info("%d 步", 4)
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(HEADER + "4 步\n", err).groups() == (str(os.getpid()), rank, "INFO")


@pytest.mark.parametrize(
    ("setting", "quietest"),
    [
        ("", "INFO"),
        (" DEBUG ", "DEBUG"),
        ("warn", "WARNING"),
        ("critical", "CRITICAL"),
        ("null", None),
        ("sd:debug;llm:info", "DEBUG"),
        ("llm:loud", "INFO"),
        ("debug; sd : error;", "ERROR"),
        ("sd:debug;*:error", "ERROR"),
    ],
)
def test_levels(setting, quietest, capsys):
    log.apply_level(setting)
    for level in (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL):
        logger.log(level, "text")
    assert next((level for _, _, level in re.findall(HEADER, capsys.readouterr().err)), None) == quietest


@pytest.mark.parametrize(
    "setting",
    ["loud", "sd:", "x" * 5000, f"a\n{FORGED}".replace(":", ""), "debug:sd", "sd:debug,llm:info"],
    ids=range(6),
)
def test_a_bad_level_warns_and_falls_back(setting, capsys):
    log.apply_level(setting)
    assert re.fullmatch(HEADER + r"MINDIE_LOG_LEVEL must be one of .{,200} Using info\.\n", capsys.readouterr().err)
    assert logger.level == logging.INFO


def test_the_variable_is_read_at_import_without_torch():
    code = f"""
        import runpy, sys
        runpy.run_path({log.__file__!r})["logger"].debug("shown")
        assert "torch" not in sys.modules
    """
    result = run_python(code, env=os.environ | {"MINDIE_LOG_LEVEL": "sd:debug"})
    assert re.fullmatch(HEADER + "shown\n", result.stderr)


def test_rank_0_only(monkeypatch, capsys):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        rank0_logger.info("from %s", rank)
        rank0_logger.debug("below the level")
    assert re.fullmatch(HEADER + "from 0\n", capsys.readouterr().err)


@pytest.mark.parametrize("control", "\n\r\v\f\x1b\x1c\x85\b\u2028\u2029\u202e", ids=ord)
def test_control_characters_cannot_forge_a_line(control, capsys):
    try:
        raise ValueError(control + FORGED)
    except ValueError:
        logger.exception(control + FORGED + "%s", control + FORGED, stack_info=True)
    first, *trace = lines = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert all(line.isprintable() for line in lines)
    assert first.count(FORGED) == 2
    assert all(line.startswith("    | ") for line in trace)
    assert any(FORGED in line for line in trace)
