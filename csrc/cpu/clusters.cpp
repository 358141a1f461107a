// Orders tokens by halving them again and again. mindiesd/sparse/clustered/clusters.py defines the operator.
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "cpu/clusters.h"
#include "cpu/isa.h"
#include "cpu/operands.h"
#include "cpu/tasks.h"

namespace mindiesd::cpu {
namespace {

struct Cut {
  int64_t start, middle, stop;
};

// Level after level: first between blocks, then between the groups of each block. Cuts that part nothing are left out.
std::vector<std::vector<Cut>> plan_cuts(int64_t tokens, int64_t block, int64_t group) {
  std::vector<std::vector<Cut>> levels;
  const auto add_levels = [&](int64_t span, int64_t unit) {
    const int64_t units = ceil_div(std::min(span, tokens), unit);
    for (int64_t parts = 2; parts < 2 * units; parts *= 2) {
      std::vector<Cut>& cuts = levels.emplace_back();
      for (int64_t first = 0; first < tokens; first += span) {
        const auto bound = [&](int64_t i) {
          return std::min(first + std::min(i * units / parts * unit, span), tokens);
        };
        for (int64_t i = 0; i < parts; i += 2) {
          const Cut cut{bound(i), bound(i + 1), bound(i + 2)};
          if (cut.start < cut.middle && cut.middle < cut.stop) cuts.push_back(cut);
        }
      }
    }
  };
  add_levels(tokens, block);
  add_levels(block, group);
  return levels;
}

// Rounds of quickselect without branches, which std::nth_element mispredicts. It then finishes, in bounded time.
float nth_lowest(std::vector<float> values, int64_t rank) {
  float *first = values.data(), *last = first + values.size(), *const wanted = first + rank;
  for (int round = 0; round < 32 && last - first > 4; ++round) {
    float* middle = first;
    for (float pivot = *wanted, *at = first; at < last; ++at) {
      const float value = std::exchange(*at, *middle);
      *middle = value;
      middle += value < pivot;
    }
    if (middle == first) break;
    (wanted < middle ? last : first) = middle;
  }
  std::nth_element(first, wanted, last);
  return *wanted;
}

// Moves the `left` lowest tokens to the front. Both halves keep their order, and ties go to the earlier token.
void partition(int32_t* tokens, std::vector<float>& places, int64_t left) {
  std::ranges::replace_if(places, [](float place) { return !std::isfinite(place); }, 0.0f);
  const float threshold = nth_lowest(places, left);
  int64_t ties = left - std::ranges::count_if(places, [&](float place) { return place < threshold; });
  const std::vector<int32_t> before(tokens, tokens + places.size());
  int32_t *low = tokens, *high = tokens + left;
  for (size_t i = 0; i < places.size(); ++i) {
    const bool is_low = places[i] < threshold || (places[i] == threshold && ties-- > 0);
    *(is_low ? low : high) = before[i];
    low += is_low;
    high += !is_low;
  }
}

at::Tensor cluster_tokens(const at::Tensor& given, const at::Tensor& members, int64_t block, int64_t group) {
  check_clustered(given, block, group);
  check_between(given.size(3), "the number of features", kFeatures, kFeatures);
  const int64_t samples = given.size(0), heads = given.size(1), count = members.numel();
  CHECK_ARGUMENT(members.dim() == 1 && members.ge(0).logical_and(members.lt(given.size(2))).all().item<bool>(),
                 "members must list tokens of the features");

  const at::Tensor features = with_contiguous_rows(given);
  const at::Tensor order = at::empty({samples, heads, count}, at::kInt).copy_(members);
  int32_t* const orders = order.data_ptr<int32_t>();
  const ClusterKernel& kernel = current_instruction_set().kernels->clusters[kernel_index(features.scalar_type())];
  for (const std::vector<Cut>& cuts : plan_cuts(count, block, group)) {
    share_out(samples * heads * cuts.size(), [&](int64_t, int64_t task) {
      const int64_t head = task / cuts.size();
      const Cut& cut = cuts[task % cuts.size()];
      int32_t* const tokens = orders + head * count + cut.start;
      std::vector<float> places(cut.stop - cut.start);
      kernel.project(rows_from(features, head / heads, head % heads, 0), tokens, places.size(), places.data());
      partition(tokens, places, cut.middle - cut.start);
    });
  }
  return order.to(at::kLong);
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, CPU, m) { m.impl("cluster_tokens", cluster_tokens); }

}  // namespace mindiesd::cpu
