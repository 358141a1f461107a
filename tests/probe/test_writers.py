"""A dump has one writer."""

import os

import pytest
import torch

from mindiesd import ParametersInvalid, probe
from mindiesd.probe.dump import Writer

from .tools import calls, compare, dump, network, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_a_forked_worker_stays_out_of_the_dump_and_can_make_its_own(tmp_path):
    model, x, child = network(), sample(), None
    try:
        with probe.record(model, tmp_path / "parent", tensors=True):
            child = os.fork()
            if child == 0:
                torch.set_num_threads(1)
                model(2 * x)
                dump(tmp_path / "child", model, x)
            else:
                os.waitpid(child, 0)
                model(x)
    finally:
        if child == 0:
            os._exit(0)
    alone = dump(tmp_path / "alone", model, x, tensors=True)
    assert (tmp_path / "parent/rank0/calls.jsonl").read_text() == (alone / "rank0/calls.jsonl").read_text()
    assert compare(alone, tmp_path / "child")["agree"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_writer_is_refused_and_destroys_nothing(overwrite, tmp_path):
    model, x = network(), sample()
    with probe.record(model, tmp_path, operators=False):
        model(x)
        with pytest.raises(ParametersInvalid, match="another process is recording there"):
            Writer(tmp_path, 0, operators=True, overwrite=overwrite)
    assert len(calls(tmp_path)) == 4
    assert len(calls(dump(tmp_path, torch.neg, x, overwrite=True))) == 2
