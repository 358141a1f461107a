// aclnnRotaryPositionEmbedding and aclnnNormRopeConcat.
#include "rows.h"

namespace {

bool has_a_unit_axis(const aclTensor& x) { return std::count(x.shape.begin(), x.shape.end() - 1, 1) > 0; }

// Whether A2 and A3 take these tables for x, read in any of their layouts.
bool a2_takes(const aclTensor& x, const Index& table, bool interleaved) {
  const int64_t d = x.shape.back(), bytes = x.dtype == kFloat32 ? 4 : 2;
  if (d >= 896) return false;
  if (x.rank() == 3)
    return x.shape[1] < 1000 && (table == Index{x.shape[0], 1, d} || (!interleaved && table == x.shape));
  if (table == Index{1, 1, 1, d} && interleaved && !has_a_unit_axis(x)) return false;
  for (const std::string layout : {"BNS", "BSN", "SBN"}) {
    const int64_t b = x.shape[layout.find('B')], n = x.shape[layout.find('N')], s = x.shape[layout.find('S')];
    Index shared{1, 1, 1, d};
    shared[layout.find('S')] = s;
    Index per_sample = shared;
    per_sample[layout.find('B')] = b;
    const bool bnsd_fits = layout != "BNS" || (d / 2 * bytes % 32 == 0 ? b * n <= 8 * s : d >= 80);
    const bool half_fits =
        b < 1000 && n < 1000 && bnsd_fits && (table == shared || table == per_sample || table == x.shape);
    if (interleaved ? b * n < 1000 && table == shared : half_fits) return true;
  }
  return false;
}

struct Stream {
  const aclTensor *x, *weight, *bias, *mean, *rstd;
  int64_t norm;

  int64_t tokens() const { return x ? x->shape[1] : 0; }

  void check(const aclTensor& query) const {
    require(norm >= 0 && norm <= 4, kTilingFailed, "that norm type is not compiled");
    if (!x) return;
    require_floats(x, 4, 4);
    require_like(x, query.dtype, {query.shape[0], tokens(), query.shape[2], query.shape[3]});
    require_like(weight, query.dtype, {query.shape[3]}, norm != 2 && norm != 4);
    require_like(bias, query.dtype, {query.shape[3]}, norm != 2);
    for (const aclTensor* statistic : {mean, rstd}) require_like(statistic, kFloat32, with_last(x->shape, 1), true);
  }
};

}  // namespace

extern "C" int aclnnRotaryPositionEmbeddingGetWorkspaceSize(const aclTensor* x, const aclTensor* cos,
                                                            const aclTensor* sin, int64_t mode, aclTensor* out,
                                                            uint64_t* size, aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require_floats(x, 3, 4);
    require_floats(cos, x->rank(), x->rank());
    for (const aclTensor* table : {cos, sin}) require_like(table, x->dtype, with_last(cos->shape, x->shape.back()));
    require_like(out, x->dtype, x->shape);
    require((mode == 0 || mode == 1) && x->shape.back() % 2 == 0, kTilingFailed, "bad mode or width");
    require(is_ascend950() ? x->shape.back() <= 1024 : a2_takes(*x, cos->shape, mode == 1), kTilingFailed,
            "unsupported shapes");
    return [=] {
      out->poison();
      // Tiling leaves the row count unset.
      if (!is_ascend950() && cos->shape == Index{1, 1, 1, x->shape.back()} && !has_a_unit_axis(*x)) return;
      for_each_row(*x, [&](const Index& i) {
        write_row(out, i, rotate(read_row(*x, i), read_row(*cos, i), read_row(*sin, i), mode == 1));
      });
    };
  };
  return prepare("aclnnRotaryPositionEmbedding", {ARG(x), ARG(cos), ARG(sin), ARG(mode), ARG(out)}, plan, size,
                 executor);
}
DEFINE_LAUNCH(aclnnRotaryPositionEmbedding)

using T = const aclTensor*;

extern "C" int aclnnNormRopeConcatGetWorkspaceSize(T q, T k, T v, T eq, T ek, T ev, T qWeight, T qBias, T kWeight,
                                                   T kBias, T eqWeight, T eqBias, T ekWeight, T ekBias, T sin, T cos,
                                                   int64_t normType, int64_t addedType, int64_t ropeType, int64_t order,
                                                   double eps, bool training, T qOut, T kOut, T vOut, T qMean, T qRstd,
                                                   T kMean, T kRstd, T eqMean, T eqRstd, T ekMean, T ekRstd,
                                                   uint64_t* size, aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require_floats(q, 4, 4);
    require(k && v, kNullArgument, "a required argument is null");
    const int64_t d = q->shape[3];
    require(d % 2 == 0 && d <= 1024, kTilingFailed, "bad head size");
    const std::vector<Stream> streams{
        {q, qWeight, qBias, qMean, qRstd, normType}, {eq, eqWeight, eqBias, eqMean, eqRstd, addedType},
        {k, kWeight, kBias, kMean, kRstd, normType}, {ek, ekWeight, ekBias, ekMean, ekRstd, addedType},
        {v, nullptr, nullptr, nullptr, nullptr, 0},  {ev, nullptr, nullptr, nullptr, nullptr, 0}};
    const std::vector<T> outputs{qOut, kOut, vOut};
    for (size_t i = 0; i < 6; ++i) {
      streams[i].check(*q);
      require_like(outputs[i / 2], q->dtype,
                   {q->shape[0], q->shape[2], streams[i].tokens() + streams[i ^ 1].tokens(), d});
    }
    if (ropeType != 0) {
      require_floats(sin, 2, 2);
      require(sin->shape[0] <= std::min(qOut->shape[2], kOut->shape[2]), kTilingFailed, "the tables are too long");
      for (T table : {sin, cos}) require_like(table, q->dtype, {sin->shape[0], d});
    }
    return [=] {
      require(!is_cann_8_5() || std::max(normType, addedType) <= 2, kNoKernel, "no kernel has this tiling key");
      // CANN 8.5 makes dense copies of the queries and keys only.
      for (T dense : {v, ev, qWeight, qBias, kWeight, kBias, eqWeight, eqBias, ekWeight, ekBias, sin, cos}) {
        require(!dense || dense->is_dense(), kRuntimeError, "a strided input was read as if it were dense");
      }
      poison({qOut, kOut, vOut, qMean, qRstd, kMean, kRstd, eqMean, eqRstd, ekMean, ekRstd});
      for (size_t i = 0; i < 6; ++i) {
        const Stream& s = streams[i];
        if (!s.x) continue;
        const int64_t first = int64_t(i % 2) == order ? 0 : streams[i ^ 1].tokens();
        for_each_row(*s.x, [&](const Index& index) {
          Row row = read_row(*s.x, index);
          if (s.norm != 0) {
            const Moments moments =
                normalise(row, s.norm <= 2, eps, s.norm % 2 ? nullptr : s.weight, s.norm == 2 ? s.bias : nullptr);
            write_row(training && s.norm <= 2 ? s.mean : nullptr, index, {moments.mean});
            write_row(training && s.norm <= 2 ? s.rstd : nullptr, index, {moments.rstd});
          }
          const int64_t position = first + index[1];
          if (i < 4 && ropeType != 0 && position < sin->shape[0]) {
            row = rotate(row, read_row(*cos, {position}), read_row(*sin, {position}), ropeType == 1);
          }
          write_row(outputs[i / 2], {index[0], index[2], position}, row);
        });
      }
    };
  };
  return prepare("aclnnNormRopeConcat",
                 {ARG(q),     ARG(k),       ARG(v),      ARG(eq),       ARG(ek),     ARG(ev),       ARG(qWeight),
                  ARG(qBias), ARG(kWeight), ARG(kBias),  ARG(eqWeight), ARG(eqBias), ARG(ekWeight), ARG(ekBias),
                  ARG(sin),   ARG(cos),     ARG(qOut),   ARG(kOut),     ARG(vOut),   ARG(qMean),    ARG(qRstd),
                  ARG(kMean), ARG(kRstd),   ARG(eqMean), ARG(eqRstd),   ARG(ekMean), ARG(ekRstd)},
                 plan, size, executor);
}
DEFINE_LAUNCH(aclnnNormRopeConcat)
