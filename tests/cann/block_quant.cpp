// aclnnDynamicBlockQuant, for FP8.
#include "rows.h"

namespace {

void quantise_tile(const aclTensor& x, const aclTensor& y, const aclTensor& scales, const Index& tile, int64_t rows,
                   int64_t columns) {
  const auto each = [&](auto body) {
    for (int64_t i = tile[1] * rows; i < std::min((tile[1] + 1) * rows, x.shape[1]); ++i) {
      for (int64_t j = tile[2] * columns; j < std::min((tile[2] + 1) * columns, x.shape[2]); ++j) body(i, j);
    }
  };
  float largest = 0;
  each([&](int64_t i, int64_t j) {
    const float size = std::abs(x.get({tile[0], i, j}));
    if (size > largest || std::isnan(size)) largest = size;  // so one NaN becomes its whole tile's scale
  });
  const float scale = largest / 448;
  scales.set(tile, scale);
  each([&](int64_t i, int64_t j) {
    const float value = x.get({tile[0], i, j});
    y.set({tile[0], i, j}, scale == 0 ? value : std::clamp(value / scale, -448.0f, 448.0f));
  });
}

}  // namespace

extern "C" int aclnnDynamicBlockQuantGetWorkspaceSize(const aclTensor* x, double minScale, char* roundMode,
                                                      int64_t dstType, int64_t rowBlockSize, int64_t colBlockSize,
                                                      const aclTensor* y, const aclTensor* scale,
                                                      uint64_t* workspaceSize, aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require_floats(x, 3, 3);
    require(x->dtype != kFloat32, kInvalidArgument, "bad dtype");
    require(is_ascend950() && dstType == kFloat8E4M3, kInvalidArgument, "this chip has no such dstType");
    require(minScale == 0 && roundMode && std::string(roundMode) == "rint", kInvalidArgument, "bad rounding");
    require(rowBlockSize == 128 || rowBlockSize == 256 || rowBlockSize == 512, kTilingFailed, "bad rowBlockSize");
    require(colBlockSize == 128, kTilingFailed, "bad colBlockSize");
    require_like(y, kFloat8E4M3, x->shape);
    require_like(scale, kFloat32,
                 {x->shape[0], (x->shape[1] - 1) / rowBlockSize + 1, (x->shape[2] - 1) / colBlockSize + 1});
    return [=] {
      poison({y, scale});
      for_each_row(*scale, [&](const Index& row) {
        for (int64_t column = 0; column < scale->shape[2]; ++column) {
          quantise_tile(*x, *y, *scale, {row[0], row[1], column}, rowBlockSize, colBlockSize);
        }
      });
    };
  };
  return prepare("aclnnDynamicBlockQuant",
                 {ARG(x), ARG(dstType), ARG(rowBlockSize), ARG(colBlockSize), ARG(y), ARG(scale)}, plan, workspaceSize,
                 executor);
}
DEFINE_LAUNCH(aclnnDynamicBlockQuant)
