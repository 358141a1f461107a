// Copies tokens into a method's order, or back, on the CPU. mindiesd/_attention/reorder.py defines the operator.
#include <torch/library.h>

#include <cstring>

#include "cpu/operands.h"
#include "cpu/pages.h"
#include "cpu/tasks.h"
#include "ops/check.h"

namespace mindiesd::cpu {
namespace {

constexpr int64_t kTokensPerTask = 1024;

at::Tensor reorder(const at::Tensor& given, const at::Tensor& source, bool undo, bool tokens_first) {
  CHECK_ARGUMENT(given.dim() == 4, "x must have 4 dimensions, got shape ", given.sizes());
  const int64_t samples = given.size(0), heads = given.size(1), tokens = given.size(2), dim = given.size(3);
  const at::Tensor out = tokens_first ? at::empty({samples, tokens, heads, dim}, given.options()).transpose(1, 2)
                                      : at::empty(given.sizes(), given.options());
  if (out.numel() == 0) return out;
  CHECK_ARGUMENT(source.scalar_type() == at::kInt &&
                     (source.sizes().equals({tokens}) || source.sizes().equals({samples, heads, tokens})),
                 "source must hold an int32 for each token, got shape ", source.sizes());
  ask_for_huge_pages(out);

  const at::Tensor x = with_contiguous_rows(given), order = source.expand({samples, heads, tokens});
  const int64_t item = x.element_size(), tasks_per_head = ceil_div(tokens, kTokensPerTask);
  share_out(samples * heads * tasks_per_head, [&](int64_t, int64_t task) {
    const int64_t sample = task / tasks_per_head / heads, head = task / tasks_per_head % heads;
    const int64_t first = task % tasks_per_head * kTokensPerTask;
    const Rows from = rows_from(x, sample, head, 0), to = rows_from(out, sample, head, 0);
    const Rows positions = rows_from(order, sample, head, 0);
    for (int64_t token = first; token < std::min(tokens, first + kTokensPerTask); ++token) {
      const int64_t position = static_cast<const int32_t*>(positions.data)[token * positions.stride];
      CHECK_ARGUMENT(0 <= position && position < tokens, "source must list tokens of x, got ", position);
      std::memcpy(static_cast<char*>(to.data) + (undo ? position : token) * to.stride * item,
                  static_cast<const char*>(from.data) + (undo ? token : position) * from.stride * item, dim * item);
    }
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, CPU, m) { m.impl("reorder", reorder); }

}  // namespace mindiesd::cpu
