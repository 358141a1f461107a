"""What reaches CANN, on which stream and device, and what is left behind."""

import faulthandler
import os

import pytest
import torch

from mindiesd.cli.info import collect
from mindiesd.testing import RECORDS, rotary
from mindiesd.testing.attention import BLOCK_SPARSE, CASES, RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import Draw, find_operator, to_device

from .. import cann
from ..helpers import check_against_reference

pytestmark = pytest.mark.npu
HAS_QUEUE = os.environ.get("TASK_QUEUE_ENABLE") != "0"
rainfusion = torch.ops.mindie.rainfusionattention_mindie_sd


@pytest.fixture
def controls():
    controls = cann.Controls()
    yield controls
    controls.set_workspace_size(4096)
    torch.npu.synchronize()
    controls.assert_no_leaks()


@pytest.fixture
def arguments():
    return AttentionCase().with_tables(torch.float16)


def test_a_second_stream(arguments):
    with torch.npu.stream(torch.npu.Stream()):
        check_against_reference(RAINFUSION, arguments, "npu")
        check_against_reference(BLOCK_SPARSE, AttentionCase().with_mask(torch.float16), "npu")


def test_a_second_device(arguments):
    if torch.npu.device_count() < 2:
        pytest.skip("one NPU only")
    check_against_reference(RAINFUSION, arguments, "npu:1")
    assert torch.npu.current_device() == 0
    with pytest.raises(RuntimeError, match="key must be on query's device, npu:1, got npu:0"):
        rainfusion(**to_device(arguments, "npu:1") | {"key": arguments["key"].to("npu:0")})


def test_a_private_format_is_refused(arguments):
    import torch_npu

    torch.npu.config.allow_internal_format = True
    try:
        key = torch_npu.empty_with_format(arguments["key"].shape, dtype=torch.float16, device="npu", acl_format=29)
    finally:
        torch.npu.config.allow_internal_format = False
    with pytest.raises(RuntimeError, match="key must be in a plain NPU format, got private format 29"):
        rainfusion(**to_device(arguments, "npu") | {"key": key})


def test_info_reports_a_working_npu():
    report = collect()["npu"]
    assert report["status"] == "works"
    assert report["aclnnRainFusionAttention"].endswith(".so")


@pytest.mark.stand_in
class TestInsideCann:
    @pytest.mark.parametrize("record", [r for r in RECORDS if "aclnn" in r.npu], ids=lambda record: record.name)
    def test_the_fused_kernel_is_what_runs(self, record, controls):
        find_operator(record.operators[0])(**to_device(record.samples[0].make(torch.bfloat16), "npu"))
        assert record.npu.startswith(f"`{controls.state()['arguments']['operator']}`")

    @pytest.mark.parametrize("name", ["bsnd_interleaved_float32_tables", "packed", "slice_with_expanded_tables"])
    def test_the_rope_of_real_models_is_fused(self, name, controls):
        (sample,) = (sample for sample in rotary.RECORDS[0].samples if sample.name == name)
        torch.ops.mindiesd.fast_gelu(torch.ones(1).npu())
        torch.ops.mindiesd.rope(**to_device(sample.make(torch.bfloat16), "npu"))
        assert controls.state()["arguments"]["operator"] == "aclnnRotaryPositionEmbedding"

    def test_rms_types_are_fused_once_a_trial_has_passed(self, controls):
        arguments = to_device(rotary.RECORDS[1].samples[1].make(torch.float16), "npu")
        assert arguments["norm_type"] > 2
        for _ in range(2):
            torch.npu.synchronize()
            controls.take_launches()
            torch.ops.mindiesd.norm_rope_concat(**arguments)
        torch.npu.synchronize()
        assert [name for name, _ in controls.take_launches()] == ["aclnnNormRopeConcat"]

    @pytest.mark.parametrize("mode", [0, 1])
    @pytest.mark.parametrize("shape", [(2, 3, 4, 64), (5, 3, 64)])
    def test_rope_with_a_single_table_row(self, shape, mode, controls):
        draw, row = Draw(torch.float16), (1,) * (len(shape) - 1) + (64,)
        arguments = {"query": draw(*shape), "key": draw(*row), "value": draw(*row), "mode": mode}
        controls.take_launches()
        check_against_reference(rotary.RECORDS[0], arguments, "npu")
        assert [name for name, _ in controls.take_launches()] == ["aclnnRotaryPositionEmbedding"]

    def test_views_arrive_unchanged(self, controls):
        arguments = to_device(CASES["fused_qkv"].with_tables(torch.float16), "npu")
        rainfusion(**arguments)
        seen = controls.state()["arguments"]
        for name in ("query", "key", "value"):
            tensor = arguments[name]
            assert not tensor.is_contiguous()
            assert seen[name] == {
                "shape": list(tensor.shape),
                "strides": list(tensor.stride()),
                "offset": tensor.storage_offset(),
                "dtype": 1,
                "storage_elements": tensor.untyped_storage().nbytes() // tensor.element_size(),
                "storage": tensor.untyped_storage().data_ptr(),
            }
        assert (seen["qLens"], seen["kvLens"], seen["blockShape"], seen["scale"]) == ([300], [300], [128, 128], 0.125)
        assert seen["lse"] is seen["attenMask"] is seen["blockTable"] is None

    def test_the_default_precision_does_not_overflow(self, controls):
        arguments = AttentionCase(magnitude=200).with_tables(torch.float16)
        del arguments["inner_precise"]
        assert rainfusion(**to_device(arguments, "npu"))[0].isfinite().all()
        assert controls.state()["arguments"]["innerPrecise"] == 0

    def test_torchs_deterministic_setting_is_applied_before_each_call(self, controls):
        x, seen = torch.ones(8).npu(), []
        for _ in range(2):
            torch.ops.mindiesd.fast_gelu(x)
            seen.append(controls.state()["arguments"]["times_determinism_was_set"])
        assert seen[1] == seen[0] + 1

    @pytest.mark.parametrize("index", [0, 1])
    def test_the_launch_uses_the_tensors_device_its_current_stream_and_the_queue(self, index, arguments, controls):
        stream = torch.npu.Stream(index)
        on_device = to_device(arguments, f"npu:{index}")
        with torch.npu.stream(stream), torch.npu.device(1 - index):
            rainfusion(**on_device)
        stream.synchronize()
        launch = controls.state()["launch"]
        assert (launch["stream"], launch["device"]) == (stream.npu_stream, index)
        assert (launch["thread"] == "acl_thread") == HAS_QUEUE

    def test_both_phases_keep_to_the_streams_core_limit(self, controls):
        stream, x = torch.npu.Stream(), torch.ones(8).npu()
        torch.npu.set_stream_limit(stream, vector_num=4)
        with torch.npu.stream(stream):
            torch.ops.mindiesd.fast_gelu(x)
        stream.synchronize()
        assert controls.state()["launch"]["core_limits"] == [stream.npu_stream] * 2

    def test_waiting_calls_share_one_workspace(self, controls):
        x = torch.ones(8).npu()
        controls.set_workspace_size(16 << 20)
        controls.hold_launch(20 if HAS_QUEUE else 0, 1)
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        for _ in range(20):
            torch.ops.mindiesd.fast_gelu(x)
        assert torch.npu.max_memory_allocated() - before < 32 << 20

    def test_freeing_while_the_queue_is_full_does_not_deadlock(self, controls, capfd):
        """Each freed tensor queues an event with the allocator locked, and the queue has 4,096 places."""
        x, other_stream = torch.ones(8).npu(), torch.npu.Stream()
        shared = [torch.empty(8, device="npu") for _ in range(300)]
        for tensor in shared:
            tensor.record_stream(other_stream)
        controls.hold_launch(3950 if HAS_QUEUE else 0, 300)
        controls.take_launches()
        with capfd.disabled():
            terminal = os.dup(2)
        faulthandler.dump_traceback_later(60, exit=True, file=terminal)  # a deadlock holds the GIL
        try:
            for _ in range(3950):
                torch.ops.mindiesd.fast_gelu(x)
            shared.clear()
            torch.npu.synchronize()
        finally:
            faulthandler.cancel_dump_traceback_later()
            os.close(terminal)
        assert len(controls.take_launches()) == 3950

    @pytest.mark.parametrize("size", [0, 32 << 20])
    def test_the_workspace_lives_only_until_the_launch(self, size, arguments, controls):
        controls.set_workspace_size(size)
        on_device = to_device(arguments, "npu")
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        rainfusion(**on_device)
        torch.npu.synchronize()
        assert (controls.state()["launch"]["workspace"] == 0) == (size == 0)
        assert torch.npu.max_memory_allocated() >= before + size
        assert torch.npu.memory_allocated() == before

    @pytest.mark.parametrize(
        ("point", "nth", "message"),
        [
            ("tensor", 1, "aclCreateTensor failed"),
            ("tensor", 6, "aclCreateTensor failed"),
            ("array", 2, "aclCreateIntArray failed"),
            ("prepare", 1, "GetWorkspaceSize failed with status 561002: stand-in: injected failure"),
        ],
    )
    def test_a_failure_before_the_launch_raises_at_once(self, point, nth, message, arguments, controls):
        controls.fail(point, nth)
        with pytest.raises(RuntimeError, match=message):
            rainfusion(**to_device(arguments, "npu"))
        controls.assert_no_leaks()
        check_against_reference(RAINFUSION, arguments, "npu")

    def test_no_memory_for_the_workspace_frees_the_executor(self, arguments, controls):
        controls.set_workspace_size(1 << 40)
        with pytest.raises(RuntimeError, match="out of memory"):
            rainfusion(**to_device(arguments, "npu"))
        controls.assert_no_leaks()

    @pytest.mark.last  # torch_npu's queue runs nothing more after a failure
    def test_a_failed_launch_is_reported_and_leaks_nothing(self, arguments, capfd):
        controls, on_device = cann.Controls(), to_device(arguments, "npu")
        controls.fail("launch")
        with pytest.raises(RuntimeError) as caught:
            rainfusion(**on_device)
            torch.npu.synchronize()
        controls.assert_no_leaks()
        report = "".join([str(caught.value), *capfd.readouterr()])
        assert "aclnnRainFusionAttention failed with status 361001: stand-in: injected failure" in report
