"""What a quantised layer asks of CANN."""

import pytest

from mindiesd import ParametersInvalid

from .. import cann
from ..helpers import has_fp8
from ..quantization.checks import INT8, MXFP8, float_layer, online, quantized_copy, refused
from ..quantization.toys import tokens

pytestmark = pytest.mark.npu


@pytest.mark.stand_in
def test_two_launches_and_no_copy_of_the_weight():
    kernels = {INT8: "aclnnDynamicQuantV2"} | ({MXFP8: "aclnnDynamicMxQuant"} if has_fp8("npu") else {})
    for algorithm, kernel in kernels.items():
        layer, x = quantized_copy(float_layer(128, 24), algorithm, "npu"), tokens(2, 3, 128).npu()
        with cann.Controls().counting() as ledger:
            layer(x)
        cast = ["_to_copy"] * (algorithm == MXFP8)  # of the bias, which CANN takes only in float32
        assert [name for name, _ in ledger.launches] == [*cast, kernel, "aclnnQuantMatmulV5"]
        assert ledger.waits == 0
        weight = cann.Controls().state()["arguments"]["x2"]
        assert (weight["storage"], weight["strides"]) == (layer.weight.codes.data_ptr(), [1, 128])
    cann.Controls().assert_no_leaks()


def test_what_the_chip_lacks_is_refused():
    with pytest.raises(ParametersInvalid, match="float16 or bfloat16 on the NPU"):
        quantized_copy(float_layer(), INT8, "npu").float()(tokens(72).npu())
    if not has_fp8("npu"):
        with pytest.raises(ParametersInvalid, match=r"at most 65535 input features on .*, got 65536"):
            quantized_copy(float_layer(65536, 2), INT8, "npu")(tokens(65536).npu())
        with refused(layer := float_layer().npu(), "W8A8_MXFP8 needs an Ascend 950"):
            online(layer, MXFP8)
        with pytest.raises(ParametersInvalid, match="W8A8_MXFP8 needs an Ascend 950"):
            quantized_copy(float_layer(), MXFP8).npu()(tokens(72).npu())
