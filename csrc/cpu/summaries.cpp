// Summarises the groups of keys on the CPU. mindiesd/sparse/clustered/summaries.py defines the operator.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "cpu/clusters.h"
#include "cpu/isa.h"
#include "cpu/operands.h"
#include "cpu/tasks.h"

namespace mindiesd::cpu {
namespace {

// Each task sums a covariance of its own, and they are added in order, so that the thread count changes nothing.
constexpr int64_t kGroupsPerTask = 64;
constexpr double kMostLengths = 8;

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor> summarise_groups(
    const at::Tensor& given_key, const at::Tensor& given_value, const at::Tensor& given_metric,
    const at::Tensor& lengths, int64_t free_keys, int64_t block, int64_t group, double scale) {
  check_clustered(given_key, block, group);
  check_alike(given_value, "value", given_key, "key");
  CHECK_ARGUMENT(given_value.sizes() == given_key.sizes(), "value must have key's shape, got ", given_value.sizes());
  const at::Tensor key = with_contiguous_rows(given_key), value = with_contiguous_rows(given_value);
  const int64_t samples = key.size(0), heads = key.size(1), tokens = key.size(2), dim = key.size(3),
                width = padded_dim(dim);
  CHECK_ARGUMENT(given_metric.scalar_type() == at::kFloat && given_metric.sizes().equals({samples, heads, dim, dim}),
                 "metric must hold a float32 square of the head size for each head, got shape ", given_metric.sizes());
  CHECK_ARGUMENT(lengths.dim() == 3 && lengths.size(0) == samples && lengths.size(1) == heads,
                 "lengths must hold a row for each head, got shape ", lengths.sizes());
  check_between(free_keys, "free_keys", 1, tokens);
  const int64_t per_block = ceil_div(block, group),
                groups = tokens / block * per_block + ceil_div(tokens % block, group);
  const int64_t tasks_per_head = ceil_div(groups, kGroupsPerTask);

  const at::Tensor folded = given_metric.triu().add_(given_metric.tril(-1).mT());  // the same quadratic form
  const at::Tensor metric =
      at::constant_pad_nd(folded, {0, width - dim, 0, width - dim}).clone(at::MemoryFormat::Contiguous);
  const auto means = [&] { return at::empty({samples, heads, groups, dim}, key.options()); };
  const auto numbers = [&] { return at::empty({samples, heads, groups}, at::kFloat); };
  const at::Tensor key_means = means(), value_means = means(), bias = numbers(), harm = numbers();
  const at::Tensor shares = at::zeros({samples, heads, tasks_per_head, width, width}, at::kFloat);
  const int64_t scratch_bytes = sizeof(float) * 2 * kMaxGroup * kMaxHeadDim;
  const at::Tensor scratch = byte_buffer(at::get_num_threads() * scratch_bytes);
  uint8_t* const scratch_data = scratch.data_ptr<uint8_t>();
  const ClusterKernel& kernel = current_instruction_set().kernels->clusters[kernel_index(key.scalar_type())];

  share_out(samples * heads * tasks_per_head, [&](int64_t worker, int64_t task) {
    const int64_t sample = task / tasks_per_head / heads, head = task / tasks_per_head % heads,
                  part = task % tasks_per_head;
    const auto floats = [&](const at::Tensor& x, int64_t row) {
      return static_cast<float*>(rows_from(x, sample, head, row).data);
    };
    for (int64_t g = part * kGroupsPerTask; g < std::min(groups, (part + 1) * kGroupsPerTask); ++g) {
      const int64_t offset = g % per_block * group, first = g / per_block * block + offset;
      const int64_t keys = std::min({group, block - offset, tokens - first});
      kernel.summarise({.key = rows_from(key, sample, head, first),
                        .value = rows_from(value, sample, head, first),
                        .keys = static_cast<int>(keys),
                        .free_keys = static_cast<int>(std::clamp<int64_t>(free_keys - first, 0, keys)),
                        .dim = static_cast<int>(dim),
                        .metric = floats(metric, 0),
                        .scale = static_cast<float>(scale),
                        .key_mean = rows_from(key_means, sample, head, g).data,
                        .value_mean = rows_from(value_means, sample, head, g).data,
                        .bias = floats(bias, g),
                        .harm = floats(harm, g),
                        .covariance = floats(shares, part)},
                       scratch_data + worker * scratch_bytes);
    }
  });
  const at::Tensor slope = at::zeros({samples, heads, dim, dim}, at::kFloat);
  for (const at::Tensor& share : shares.narrow(3, 0, dim).narrow(4, 0, dim).unbind(2)) slope.add_(share);
  const at::Tensor usual = given_metric.diagonal(0, 2, 3).sum(2).sqrt();
  const at::Tensor limit = usual.mul(kMostLengths).div(lengths.amax(2)).nan_to_num(1).clamp_max(1);
  return {key_means, value_means, bias, harm, slope.mul_(scale / free_keys).mul_(limit.view({samples, heads, 1, 1}))};
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, CPU, m) { m.impl("summarise_groups", summarise_groups); }

}  // namespace mindiesd::cpu
