// Plain row-by-row arithmetic that the stand-in's layer kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "stand_in.h"

using Index = std::vector<int64_t>;
using Row = std::vector<double>;

// Calls body(index) for every index of all axes but the last.
template <typename Body>
void for_each_row(const aclTensor& tensor, Body body) {
  Index index(tensor.rank() - 1);
  for (int64_t axis = 0; axis >= 0;) {
    body(index);
    for (axis = std::ssize(index) - 1; axis >= 0 && ++index[axis] == tensor.shape[axis]; --axis) index[axis] = 0;
  }
}

// Axes of size 1 broadcast.
inline Row read_row(const aclTensor& tensor, Index index) {
  for (size_t axis = 0; axis < index.size(); ++axis) index[axis] *= tensor.shape.at(axis) != 1;
  Row row;
  for (index.push_back(0); index.back() < tensor.shape.back(); ++index.back()) row.push_back(tensor.get(index));
  return row;
}

inline void write_row(const aclTensor* tensor, Index index, const Row& row) {
  if (!tensor) return;
  for (index.push_back(0); index.back() < std::ssize(row); ++index.back()) tensor->set(index, row[index.back()]);
}

struct Moments {
  double mean, rstd;
};

inline Moments normalise(Row& row, bool centred, double epsilon, const aclTensor* weight, const aclTensor* bias) {
  const double mean = centred ? std::accumulate(row.begin(), row.end(), 0.0) / row.size() : 0;
  double squares = 0;
  for (const double value : row) squares += (value - mean) * (value - mean);
  const double rstd = 1 / std::sqrt(squares / row.size() + epsilon);
  for (int64_t i = 0; i < std::ssize(row); ++i) {
    row[i] = (row[i] - mean) * rstd * (weight ? weight->get({i}) : 1) + (bias ? bias->get({i}) : 0);
  }
  return {mean, rstd};
}

inline Row rotate(const Row& x, const Row& cos, const Row& sin, bool interleaved) {
  Row y(x.size());
  for (size_t pair = 0; pair < x.size() / 2; ++pair) {
    const size_t a = interleaved ? 2 * pair : pair, b = interleaved ? a + 1 : a + x.size() / 2;
    y[a] = x[a] * cos[a] - x[b] * sin[a];
    y[b] = x[b] * cos[b] + x[a] * sin[b];
  }
  return y;
}

inline void require_floats(const aclTensor* x, int64_t least_rank, int64_t greatest_rank) {
  require(x, kNullArgument, "a required argument is null");
  require(x->dtype == kFloat32 || x->dtype == kFloat16 || x->dtype == kBFloat16, kInvalidArgument, "bad dtype");
  require(x->rank() >= least_rank && x->rank() <= greatest_rank, kInvalidArgument, "bad rank");
  require(std::ranges::count(x->shape, 0) == 0, kInvalidArgument, "empty tensor");
}

inline void require_like(const aclTensor* tensor, int dtype, const Index& shape, bool optional = false) {
  require(tensor || optional, kNullArgument, "a required argument is null");
  require(!tensor || tensor->dtype == dtype, kInvalidArgument, "mixed dtypes");
  require(!tensor || tensor->shape == shape, kInvalidArgument, "wrong shape");
}

inline Index with_last(Index shape, int64_t size) {
  shape.back() = size;
  return shape;
}

inline void poison(std::initializer_list<const aclTensor*> outputs) {
  for (const aclTensor* output : outputs) {
    if (output) output->poison();
  }
}
