// The kernels of the quantised linear layers, with the limits that CANN's manual gives them.
#include "rows.h"

namespace {

constexpr int64_t kMxGroup = 32, kMxGroupSizes = 4295032864;

double largest_magnitude(std::span<const double> values) {
  double largest = 0;
  for (const double value : values) largest = std::isnan(value) ? value : std::max(largest, std::abs(value));
  return largest;
}

void require_half_matrix(const aclTensor* x) {
  require_floats(x, 2, 2);
  require(x->dtype != kFloat32, kInvalidArgument, "float32 is not taken");
}

// Whether it is dense, or a dense tensor with its first two axes swapped. Nothing else is taken.
void require_dense_or_swapped(const aclTensor* tensor, bool swapped) {
  aclTensor original = *tensor;
  if (swapped) std::swap(original.shape[0], original.shape[1]), std::swap(original.strides[0], original.strides[1]);
  require(original.is_dense(), kInvalidArgument, "a factor or its scale has the wrong strides");
}

int64_t mx_pairs(int64_t size) { return (size + 2 * kMxGroup - 1) / (2 * kMxGroup); }

}  // namespace

extern "C" int aclnnDynamicQuantV2GetWorkspaceSize(const aclTensor* x, const aclTensor* smoothScales,
                                                   const aclTensor* groupIndex, int64_t dstType, const aclTensor* y,
                                                   const aclTensor* scale, const aclTensor* offset, uint64_t* size,
                                                   aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require_half_matrix(x);
    require(!smoothScales && !groupIndex && !offset && dstType == kInt8, kInvalidArgument,
            "only plain int8 is modelled");
    require_like(y, kInt8, x->shape);
    require_like(scale, kFloat32, {x->shape[0]});
    return [=] {
      poison({y, scale});
      for_each_row(*x, [&](const Index& index) {
        Row row = read_row(*x, index);
        const float step = static_cast<float>(largest_magnitude(row)) / 127;
        for (double& value : row) value = static_cast<float>(value) / step;
        write_row(y, index, row);
        scale->set(index, step);
      });
    };
  };
  return prepare("aclnnDynamicQuantV2", {ARG(x), ARG(dstType), ARG(y), ARG(scale)}, plan, size, executor);
}
DEFINE_LAUNCH(aclnnDynamicQuantV2)

extern "C" int aclnnDynamicMxQuantGetWorkspaceSize(const aclTensor* x, int64_t axis, char* roundMode, int64_t dstType,
                                                   int64_t blocksize, int64_t scaleAlg, const aclTensor* y,
                                                   const aclTensor* scale, uint64_t* size, aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require(is_ascend950(), kRuntimeError, "this chip has no FP8");
    require_half_matrix(x);
    require(!roundMode || std::string(roundMode) == "rint", kInvalidArgument, "FP8 is rounded only to nearest even");
    require((axis == -1 || axis == 1) && dstType == kFloat8E4M3 && blocksize == kMxGroup && scaleAlg == 0,
            kInvalidArgument, "only standard MXFP8 along the last axis is modelled");
    require_like(y, kFloat8E4M3, x->shape);
    require_like(scale, kFloat8E8M0, {x->shape[0], mx_pairs(x->shape[1]), 2});
    return [=] {
      poison({y, scale});
      for_each_row(*x, [&](const Index& index) {
        Row row = read_row(*x, index);
        row.resize(scale->shape[1] * 2 * kMxGroup);
        for (int64_t group = 0; group < scale->shape[1] * 2; ++group) {
          const auto values = std::span(row).subspan(group * kMxGroup, kMxGroup);
          scale->set({index[0], group / 2, group % 2}, largest_magnitude(values) / 256);
          const double step = scale->get({index[0], group / 2, group % 2});
          for (double& value : values) value = std::clamp(value / step, -448.0, 448.0);
        }
        row.resize(x->shape[1]);
        write_row(y, index, row);
      });
    };
  };
  return prepare("aclnnDynamicMxQuant", {ARG(x), ARG(axis), ARG(dstType), ARG(y), ARG(scale)}, plan, size, executor);
}
DEFINE_LAUNCH(aclnnDynamicMxQuant)

extern "C" int aclnnQuantMatmulV5GetWorkspaceSize(const aclTensor* x1, const aclTensor* x2, const aclTensor* x1Scale,
                                                  const aclTensor* x2Scale, const aclTensor* yScale,
                                                  const aclTensor* x1Offset, const aclTensor* x2Offset,
                                                  const aclTensor* yOffset, const aclTensor* bias, bool transposeX1,
                                                  bool transposeX2, int64_t groupSize, aclTensor* out, uint64_t* size,
                                                  aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require(x1 && x2, kNullArgument, "a factor is null");
    require(!yScale && !x1Offset && !x2Offset && !yOffset, kInvalidArgument, "these inputs take no offset or yScale");
    require(!transposeX1 && !transposeX2 && x1->rank() == 2, kInvalidArgument, "only views of matrices are modelled");
    require_half_matrix(out);
    const int64_t m = out->shape[0], n = out->shape[1], k = x1->shape[1];
    const bool is_mx = x1->dtype == kFloat8E4M3;
    require(k > 0, kInvalidArgument, "empty tensor");
    require(k <= 65535 || is_ascend950(), kTilingFailed, "too many input features");
    require(!is_mx || is_ascend950(), kInvalidArgument, "this chip has no FP8");
    require(groupSize == (is_mx ? kMxGroupSizes : 0), kInvalidArgument, "bad groupSize");
    require_like(x1, is_mx ? int{kFloat8E4M3} : kInt8, {m, k});
    require_like(x2, x1->dtype, {k, n});
    require_like(x1Scale, is_mx ? int{kFloat8E8M0} : kFloat32, is_mx ? Index{m, mx_pairs(k), 2} : Index{m});
    require_like(x2Scale, x1Scale->dtype, is_mx ? Index{mx_pairs(k), n, 2} : Index{n});
    require_like(bias, !is_mx && bias && bias->dtype == out->dtype ? int{out->dtype} : kFloat32, {n}, true);
    require(!bias || bias->is_dense(), kInvalidArgument, "the bias is not contiguous");
    require_dense_or_swapped(x1, false);
    require_dense_or_swapped(x2, !x2->is_dense());
    if (is_mx && !x2->is_dense()) require_dense_or_swapped(x2Scale, true);
    return [=] {
      out->poison();
      std::vector<Row> columns(n, Row(k));
      for (int64_t j = 0; j < n; ++j) {
        for (int64_t i = 0; i < k; ++i) {
          const int64_t group = i / kMxGroup;
          columns[j][i] = x2->get({i, j}) * (is_mx ? x2Scale->get({group / 2, j, group % 2}) : x2Scale->get({j}));
        }
      }
      for_each_row(*x1, [&](const Index& index) {
        Row row = read_row(*x1, index);
        for (int64_t i = 0; i < k; ++i) {
          row[i] *= is_mx ? x1Scale->get({index[0], i / kMxGroup / 2, i / kMxGroup % 2}) : x1Scale->get(index);
        }
        for (int64_t j = 0; j < n; ++j) {
          out->set({index[0], j},
                   std::inner_product(row.begin(), row.end(), columns[j].begin(), bias ? bias->get({j}) : 0.0));
        }
      });
    };
  };
  return prepare("aclnnQuantMatmulV5",
                 {ARG(x1), ARG(x2), ARG(x1Scale), ARG(x2Scale), ARG(bias), ARG(groupSize), ARG(out)}, plan, size,
                 executor);
}
DEFINE_LAUNCH(aclnnQuantMatmulV5)
