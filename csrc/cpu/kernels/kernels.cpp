// Compiled once per instruction set; MINDIESD_KERNELS names the table that this copy defines.
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/attention.h"
#include "cpu/kernels/attention_backward.h"
#include "cpu/kernels/clusters.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/summaries.h"

namespace mindiesd::cpu {

constinit const Kernels MINDIESD_KERNELS = {
    .rows_with_float16 = run_rows<Float16>,
    .rows_with_bfloat16 = run_rows<BFloat16>,
    .attention = {FlashAttention<float, FloatProduct>::kernel(), FlashAttention<Float16, FloatProduct>::kernel(),
                  FlashAttention<BFloat16, BFloat16Product>::kernel()},
    .backward = {FlashBackward<float, FloatProduct>::kernel(), FlashBackward<Float16, FloatProduct>::kernel(),
                 FlashBackward<BFloat16, BFloat16Product>::kernel()},
    .clusters = {{project<float>, summarise<float>},
                 {project<Float16>, summarise<Float16>},
                 {project<BFloat16>, summarise<BFloat16>}},
#if defined(MINDIESD_MATRIX_UNIT)
    .needs_matrix_unit = true,
#else
    .needs_matrix_unit = false,
#endif
};

}  // namespace mindiesd::cpu
