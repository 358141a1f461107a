// Compiled once per instruction set; MINDIESD_KERNELS names the table that this copy defines.
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/attention.h"

namespace mindiesd::cpu {

constinit const Kernels MINDIESD_KERNELS = {
    .attention = {FlashAttention<float, FloatProduct>::kernel(), FlashAttention<Float16, FloatProduct>::kernel(),
                  FlashAttention<BFloat16, BFloat16Product>::kernel()},
#if defined(MINDIESD_MATRIX_UNIT)
    .needs_matrix_unit = true,
#else
    .needs_matrix_unit = false,
#endif
};

}  // namespace mindiesd::cpu
