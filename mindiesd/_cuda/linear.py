"""The products of quantised layers on CUDA."""

import torch
from torch import Tensor

from .._linear import int8, mxfp8, tiled_scales
from .._torch import scaled_mm, without_autocast
from . import support


def linear_int8(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    if support.why_not_triton(x.device) or not (x.numel() and weight.numel()):
        return int8.through_cublas(x, weight, weight_scale, bias)
    from .kernels.linear import multiply_in_int8

    bias = None if bias is None else bias.contiguous()
    return multiply_in_int8(x.contiguous(), weight.contiguous(), weight_scale.contiguous(), bias)


def linear_mxfp8(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    has_kernel = (support.capability(x.device) or 0) >= 100 and not support.why_not_triton(x.device)  # Blackwell
    fits = x.shape[1] % 128 == len(weight) % 16 == 0
    with without_autocast():
        if not (has_kernel and x.dtype == torch.bfloat16 and fits and x.numel() and len(weight)):
            return mxfp8.by_dequantizing(x, weight, weight_scale, bias)
        from .kernels.linear import round_to_mxfp8

        # Another stream might not wait for the tiles, and a graph would not see them change.
        keeps = not x.is_cuda or torch.cuda.current_stream(x.device) == torch.cuda.default_stream(x.device)
        earlier = tiled_scales.find(weight_scale) if keeps else None
        codes, *scales = round_to_mxfp8(x.contiguous(), weight_scale.contiguous(), earlier)
        if keeps:
            tiled_scales.keep(weight_scale, scales[1])
        bias = None if bias is None else bias.to(x.dtype).contiguous()  # cuBLAS gets only its address
        return scaled_mm(codes, weight.contiguous().view(codes.dtype).T, *scales, bias=bias, out_dtype=x.dtype)


_library = torch.library.Library("mindiesd_internal", "IMPL")
_library.impl("linear_int8", linear_int8, "CUDA")
_library.impl("linear_mxfp8", linear_mxfp8, "CUDA")
