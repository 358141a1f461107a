// aclnnRainFusionAttention, aclnnBlockSparseAttention and its gradient. They refuse what CANN refuses, and give NaN
// wherever CANN's result is undefined.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "rows.h"

namespace {

bool lacks_float32_softmax;  // as the 950 does in some releases

int64_t blocks_in(int64_t tokens, int64_t block) { return (tokens + block - 1) / block; }

struct Problem {
  aclTensor query, key, value, out;
  bool packed;
  std::vector<int64_t> q_lens = {}, kv_lens = {};
  int64_t block_q = 0, block_kv = 0;
  double scale = 0;
  bool rounds_scores = false;  // the product, the scale and the score are each held in the operands' dtype
  const aclTensor *q_scale = nullptr, *k_scale = nullptr, *v_scale = nullptr;  // of FP8 operands

  int64_t heads() const { return query.shape[1]; }
  int64_t dim() const { return query.shape.back(); }

  // Tokens are counted within the sample.
  Index index_of(const std::vector<int64_t>& lengths, int64_t sample, int64_t head, int64_t token) const {
    if (!packed) return {sample, head, token};
    return {std::accumulate(lengths.begin(), lengths.begin() + sample, token), head};
  }

  std::vector<double> read(const aclTensor& tensor, const std::vector<int64_t>& lengths, int64_t sample, int64_t head,
                           int64_t token) const {
    return read_row(tensor, index_of(lengths, sample, head, token));
  }

  void write(const aclTensor& tensor, const std::vector<int64_t>& lengths, int64_t sample, int64_t head, int64_t token,
             const Row& row) const {
    write_row(&tensor, index_of(lengths, sample, head, token), row);
  }

  static Row scaled(Row row, const aclTensor* scales, int64_t sample, int64_t head, int64_t block) {
    const double factor = scales ? scales->get({sample, head, block, 0}) : 1;
    for (double& channel : row) channel *= factor;
    return row;
  }

  double held(double x) const { return rounds_scores ? rounded_to(query.dtype, x) : x; }

  void attend_block(int64_t sample, int64_t head, int64_t block, const std::vector<int64_t>& selected,
                    const aclTensor* lse) const {
    std::vector<std::vector<double>> keys, values;
    const int64_t kv_head = head / (heads() / key.shape[1]);
    for (const int64_t j : selected) {
      for (int64_t token = j * block_kv; token < std::min((j + 1) * block_kv, kv_lens[sample]); ++token) {
        keys.push_back(scaled(read(key, kv_lens, sample, kv_head, token), k_scale, sample, kv_head, j));
        values.push_back(scaled(read(value, kv_lens, sample, kv_head, token), v_scale, sample, kv_head, j));
      }
    }
    require(!keys.empty() || !is_ascend950(), kRuntimeError, "the 950 hangs on a row that has no keys");
    if (keys.empty()) return;
    for (int64_t token = block * block_q; token < std::min((block + 1) * block_q, q_lens[sample]); ++token) {
      const auto q = scaled(read(query, q_lens, sample, head, token), q_scale, sample, head, block);
      std::vector<double> scores, mixed(dim());
      for (const auto& k : keys) {
        scores.push_back(held(held(scale) * held(std::transform_reduce(q.begin(), q.end(), k.begin(), 0.0))));
      }
      const double top = std::ranges::max(scores);
      double total = 0;
      for (size_t i = 0; i < scores.size(); ++i) {
        const double weight = std::exp(scores[i] - top);
        total += weight;
        for (size_t d = 0; d < mixed.size(); ++d) mixed[d] += weight * values[i][d];
      }
      for (double& channel : mixed) channel /= total;
      write(out, q_lens, sample, head, token, mixed);
      if (lse) write(*lse, q_lens, sample, head, token, {top + std::log(total)});
    }
  }

  // select(sample, head, block, table row) lists the key blocks. None leaves the rows unwritten.
  template <typename Select>
  void run(const aclTensor* lse, Select select) const {
    out.poison();
    if (lse) lse->poison();
    for (int64_t sample = 0, row = 0; sample < std::ssize(q_lens); ++sample) {
      for (int64_t block = 0; block < blocks_in(q_lens[sample], block_q); ++block, ++row) {
        for (int64_t head = 0; head < heads(); ++head) {
          attend_block(sample, head, block, select(sample, head, block, row), lse);
        }
      }
    }
  }
};

std::vector<int64_t> checked_lengths(const aclIntArray* given, const aclTensor& tensor, bool packed) {
  if (packed) {
    require(given && !given->values.empty(), kTilingFailed, "TND needs both length lists");
    require(std::accumulate(given->values.begin(), given->values.end(), int64_t{0}) == tensor.shape[0], kTilingFailed,
            "the lengths do not sum to the tokens");
    return given->values;
  }
  if (!given || std::ssize(given->values) != tensor.shape[0]) return std::vector(tensor.shape[0], tensor.shape[2]);
  require(std::ranges::max(given->values) <= tensor.shape[2], kTilingFailed, "a length exceeds S");
  return given->values;
}

Problem checked_problem(const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* out,
                        const std::vector<int64_t>& block, const aclIntArray* q_lens, const aclIntArray* kv_lens,
                        const char* q_layout, const char* kv_layout, int64_t kv_heads, double scale, int64_t precise,
                        bool is_fp8 = false) {
  require(query && key && value && out && q_layout && kv_layout, kNullArgument, "a required argument is null");
  const std::string layout = q_layout;
  require((layout == "TND" || layout == "BNSD") && layout == kv_layout, kInvalidArgument, "bad layouts");
  require(out->dtype == kFloat16 || out->dtype == kBFloat16, kInvalidArgument, "bad dtype");
  for (const aclTensor* tensor : {query, key, value, out}) {
    require(tensor->dtype == (is_fp8 && tensor != out ? int{kFloat8E4M3} : out->dtype), kInvalidArgument,
            "mixed dtypes");
    require(tensor->rank() == std::ssize(layout), kInternalNull, "wrong rank");
    require(tensor->shape.back() == query->shape.back(), kInternalNull, "head sizes differ");
    require(std::ranges::min(tensor->shape) > 0, kTilingFailed, "empty tensor");
  }
  require(out->shape == query->shape, kInternalNull, "wrong output shape");
  require(kv_heads == key->shape[1] && query->shape[1] % kv_heads == 0, kInternalNull, "wrong numKeyValueHeads");
  require(query->shape.back() == 64 || query->shape.back() == 128, kTilingFailed, "D must be 64 or 128");
  require(block.size() >= 2 && block[0] > 0 && block[1] > 0, kInvalidArgument, "bad blockShape");
  require(block[1] % (is_ascend950() ? 16 : 128) == 0, kTilingFailed, "bad KV block size");
  const bool takes_0 = !is_ascend950() || (!is_fp8 && !lacks_float32_softmax);
  require(precise == 0     ? takes_0
          : is_ascend950() ? precise == 4
                           : precise == 1 && query->dtype == kFloat16,
          kTilingFailed, "bad innerPrecise");
  Problem problem{*query, *key, *value, *out, layout == "TND"};
  problem.q_lens = checked_lengths(q_lens, *query, problem.packed);
  problem.kv_lens = checked_lengths(kv_lens, *key, problem.packed);
  require(problem.q_lens.size() == problem.kv_lens.size(), kTilingFailed, "the length lists differ in size");
  problem.rounds_scores = precise != 0 && !is_fp8;
  problem.block_q = block[0];
  problem.block_kv = block[1];
  problem.scale = static_cast<float>(scale);
  return problem;
}

std::vector<int64_t> listed_blocks(const Problem& problem, const aclTensor& indices, const aclTensor& counts,
                                   int64_t sample, int64_t head, int64_t row) {
  const int64_t count = counts.get({row, head}), keys = problem.kv_lens[sample];
  std::vector<int64_t> selected;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t block = indices.get({row, head, i});
    const bool misplaced_short_block = (block + 1) * problem.block_kv > keys && i != count - 1;
    require(block >= 0 && block < blocks_in(keys, problem.block_kv), kRuntimeError, "out-of-bounds access");
    if (misplaced_short_block) return {};
    selected.push_back(block);
  }
  return selected;
}

}  // namespace

extern "C" void stand_in_lack_float32_softmax(bool on) { lacks_float32_softmax = on; }

extern "C" int aclnnRainFusionAttentionGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* selectIdx,
    const aclTensor* selectNumIdx, const aclIntArray* blockShape, const aclTensor* attenMask, const aclIntArray* qLens,
    const aclIntArray* kvLens, const aclTensor* blockTable, char* qLayout, char* kvLayout, int64_t kvHeads,
    int64_t maskType, double scale, int64_t innerPrecise, int64_t blockSize, const aclTensor* out, const aclTensor* lse,
    uint64_t* workspaceSize, aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require(!is_ascend950(), kNoKernel, "this chip has no RainFusionAttention");
    require(selectIdx && selectNumIdx && blockShape, kNullArgument, "a required argument is null");
    require(selectIdx->dtype == kInt64 && selectNumIdx->dtype == kInt64, kInvalidArgument, "tables must be int64");
    require(!blockTable && maskType != 3, kNoKernel, "that variant is not compiled");
    const Problem problem = checked_problem(query, key, value, out, blockShape->values, qLens, kvLens, qLayout,
                                            kvLayout, kvHeads, scale, innerPrecise);
    const int64_t group = problem.heads() / kvHeads;
    require(group < 128 && 128 % group == 0, kTilingFailed, "unsupported head ratio");
    return [=] {
      problem.run(nullptr, [&](int64_t sample, int64_t head, int64_t, int64_t row) {
        return listed_blocks(problem, *selectIdx, *selectNumIdx, sample, head, row);
      });
    };
  };
  return prepare("aclnnRainFusionAttention",
                 {ARG(query), ARG(key), ARG(value), ARG(selectIdx), ARG(selectNumIdx), ARG(blockShape), ARG(attenMask),
                  ARG(qLens), ARG(kvLens), ARG(blockTable), ARG(qLayout), ARG(kvLayout), ARG(kvHeads), ARG(maskType),
                  ARG(scale), ARG(innerPrecise), ARG(blockSize), ARG(out), ARG(lse)},
                 plan, workspaceSize, executor);
}
DEFINE_LAUNCH(aclnnRainFusionAttention)

// CANN 8.5 lacks the rest.
namespace {

void check_mask_shape(const Problem& problem, const aclTensor& mask) {
  const int64_t queries = problem.packed ? std::ranges::max(problem.q_lens) : problem.query.shape[2];
  const int64_t keys = problem.packed ? std::ranges::max(problem.kv_lens) : problem.key.shape[2];
  require(mask.shape == std::vector<int64_t>{std::ssize(problem.q_lens), problem.heads(),
                                             blocks_in(queries, problem.block_q), blocks_in(keys, problem.block_kv)},
          kTilingFailed, "wrong mask shape");
}

struct Gradients {
  aclTensor upstream, lse, mask, query, key, value;
};

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

// Like the real kernel, it trusts the output and the log-sum-exp that it is given.
void differentiate(const Problem& p, const Gradients& g, int64_t sample, int64_t kv_head) {
  const int64_t keys = p.kv_lens[sample], group = p.heads() / p.key.shape[1];
  std::vector<std::vector<double>> k, v, dk(keys, std::vector<double>(p.dim())), dv = dk;
  for (int64_t j = 0; j < keys; ++j) {
    k.push_back(p.read(p.key, p.kv_lens, sample, kv_head, j));
    v.push_back(p.read(p.value, p.kv_lens, sample, kv_head, j));
  }
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    for (int64_t i = 0; i < p.q_lens[sample]; ++i) {
      const auto row = [&](const aclTensor& tensor) { return p.read(tensor, p.q_lens, sample, head, i); };
      const auto q = row(p.query), upstream = row(g.upstream);
      const double lse = row(g.lse)[0], mean = dot(upstream, row(p.out));
      std::vector<double> dq(p.dim());
      for (int64_t first = 0; first < keys; first += p.block_kv) {
        if (g.mask.get({sample, head, i / p.block_q, first / p.block_kv}) == 0) continue;
        for (int64_t j = first; j < std::min(first + p.block_kv, keys); ++j) {
          const double weight = std::exp(p.scale * dot(q, k[j]) - lse);
          const double slope = weight * (dot(upstream, v[j]) - mean) * p.scale;
          for (size_t d = 0; d < dq.size(); ++d) dq[d] += slope * k[j][d];
          for (size_t d = 0; d < dq.size(); ++d) dk[j][d] += slope * q[d];
          for (size_t d = 0; d < dq.size(); ++d) dv[j][d] += weight * upstream[d];
        }
      }
      p.write(g.query, p.q_lens, sample, head, i, dq);
    }
  }
  for (int64_t j = 0; j < keys; ++j) {
    p.write(g.key, p.kv_lens, sample, kv_head, j, dk[j]);
    p.write(g.value, p.kv_lens, sample, kv_head, j, dv[j]);
  }
}

void take_scales(Problem& problem, const aclTensor* q_scale, const aclTensor* k_scale, const aclTensor* v_scale) {
  require(is_ascend950(), kNoKernel, "this chip has no FP8");
  require(!problem.packed && problem.block_kv % 256 == 0, kTilingFailed, "FP8 needs BNSD and key blocks of 256");
  const auto shape_for = [](const aclTensor& x, int64_t block) {
    return Index{x.shape[0], x.shape[1], blocks_in(x.shape[2], block), 1};
  };
  require_like(problem.q_scale = q_scale, kFloat32, shape_for(problem.query, problem.block_q));
  require_like(problem.k_scale = k_scale, kFloat32, shape_for(problem.key, problem.block_kv));
  require_like(problem.v_scale = v_scale, kFloat32, shape_for(problem.key, problem.block_kv));
}

// Both versions. The second adds the scales.
int prepare_masked(const char* name, const aclTensor* query, const aclTensor* key, const aclTensor* value,
                   const aclTensor* mask, const aclTensor* attenMask, const aclIntArray* blockShape,
                   const aclIntArray* qLens, const aclIntArray* kvLens, const aclTensor* blockTable,
                   const aclTensor* qScale, const aclTensor* kScale, const aclTensor* vScale, char* qLayout,
                   char* kvLayout, int64_t kvHeads, int64_t maskType, double scale, int64_t innerPrecise,
                   int64_t blockSize, int64_t preTokens, int64_t nextTokens, int64_t lseFlag, aclTensor* out,
                   aclTensor* lse, uint64_t* workspaceSize, aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require(mask && mask->dtype == kInt8, kInvalidArgument, "the mask must be int8");
    require(!blockShape || blockShape->values.size() == 2, kInvalidArgument, "blockShape needs two elements");
    require(!attenMask && !blockTable && maskType == 0 && blockSize == 0 && preTokens == INT32_MAX &&
                nextTokens == INT32_MAX,
            kInvalidArgument, "a reserved argument is set");
    require(!qLens == !kvLens && (!qLens || (!qLens->values.empty() && !kvLens->values.empty())), kTilingFailed,
            "lengths must be both given or both null");
    const bool is_fp8 = qScale || kScale || vScale;
    Problem problem =
        checked_problem(query, key, value, out, blockShape ? blockShape->values : std::vector<int64_t>{128, 128}, qLens,
                        kvLens, qLayout, kvLayout, kvHeads, scale, innerPrecise, is_fp8);
    if (is_fp8) take_scales(problem, qScale, kScale, vScale);
    check_mask_shape(problem, *mask);
    auto lse_shape = query->shape;
    lse_shape.back() = 1;
    require(lseFlag == 0 ? !lse : lseFlag == 1 && lse && lse->dtype == kFloat32 && lse->shape == lse_shape,
            kInvalidArgument, "softmaxLse does not match its flag");
    return [=] {
      problem.run(lse, [&](int64_t sample, int64_t head, int64_t block, int64_t) {
        std::vector<int64_t> selected;
        for (int64_t j = 0; j < mask->shape[3]; ++j) {
          if (mask->get({sample, head, block, j}) == 1) selected.push_back(j);
        }
        return selected;
      });
    };
  };
  return prepare(
      name,
      {ARG(query), ARG(key), ARG(value), ARG(mask), ARG(blockShape), ARG(qLens), ARG(kvLens), ARG(kvHeads), ARG(scale),
       ARG(innerPrecise), ARG(lseFlag), ARG(out), ARG(lse), ARG(qScale), ARG(kScale), ARG(vScale)},
      plan, workspaceSize, executor);
}

}  // namespace

extern "C" int aclnnBlockSparseAttentionGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* mask,
    const aclTensor* attenMask, const aclIntArray* blockShape, const aclIntArray* qLens, const aclIntArray* kvLens,
    const aclTensor* blockTable, char* qLayout, char* kvLayout, int64_t kvHeads, int64_t maskType, double scale,
    int64_t innerPrecise, int64_t blockSize, int64_t preTokens, int64_t nextTokens, int64_t lseFlag, aclTensor* out,
    aclTensor* lse, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return prepare_masked("aclnnBlockSparseAttention", query, key, value, mask, attenMask, blockShape, qLens, kvLens,
                        blockTable, nullptr, nullptr, nullptr, qLayout, kvLayout, kvHeads, maskType, scale,
                        innerPrecise, blockSize, preTokens, nextTokens, lseFlag, out, lse, workspaceSize, executor);
}
DEFINE_LAUNCH(aclnnBlockSparseAttention)

extern "C" int aclnnBlockSparseAttentionV2GetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* mask,
    const aclTensor* attenMask, const aclIntArray* blockShape, const aclIntArray* qLens, const aclIntArray* kvLens,
    const aclTensor* blockTable, const aclTensor* qScale, const aclTensor* kScale, const aclTensor* vScale,
    char* qLayout, char* kvLayout, int64_t kvHeads, int64_t maskType, double scale, int64_t innerPrecise,
    int64_t blockSize, int64_t preTokens, int64_t nextTokens, int64_t lseFlag, aclTensor* out, aclTensor* lse,
    uint64_t* workspaceSize, aclOpExecutor** executor) {
  return prepare_masked("aclnnBlockSparseAttentionV2", query, key, value, mask, attenMask, blockShape, qLens, kvLens,
                        blockTable, qScale, kScale, vScale, qLayout, kvLayout, kvHeads, maskType, scale, innerPrecise,
                        blockSize, preTokens, nextTokens, lseFlag, out, lse, workspaceSize, executor);
}
DEFINE_LAUNCH(aclnnBlockSparseAttentionV2)

extern "C" int aclnnBlockSparseAttentionGradGetWorkspaceSize(
    const aclTensor* dout, const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* out,
    const aclTensor* lse, const aclTensor* mask, const aclTensor* attenMask, const aclIntArray* blockShape,
    const aclIntArray* qLens, const aclIntArray* kvLens, char* qLayout, char* kvLayout, int64_t kvHeads,
    int64_t maskType, double scale, int64_t preTokens, int64_t nextTokens, aclTensor* dq, aclTensor* dk, aclTensor* dv,
    uint64_t* workspaceSize, aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require(dout && lse && mask && blockShape && dq && dk && dv, kNullArgument, "a required argument is null");
    require(mask->dtype == kBool || mask->dtype == kUint8, kInvalidArgument, "the mask must be bool or uint8");
    require(!attenMask && maskType == 0 && preTokens == INT32_MAX && nextTokens == INT32_MAX, kInvalidArgument,
            "a reserved argument is set");
    const bool ignores_lengths = is_ascend950() && query->rank() == 4;
    const Problem problem =
        checked_problem(query, key, value, out, blockShape->values, ignores_lengths ? nullptr : qLens,
                        ignores_lengths ? nullptr : kvLens, qLayout, kvLayout, kvHeads, scale, is_ascend950() ? 4 : 0);
    require(problem.dim() == 128, kTilingFailed, "D must be 128");
    require(is_ascend950() || problem.heads() == kvHeads, kTilingFailed, "this chip takes no grouped heads");
    const size_t tokens = problem.packed ? 0 : 2;
    require(!is_ascend950() || query->shape[tokens] == key->shape[tokens], kTilingFailed, "the lengths must be equal");
    require(query->bytes() / 2 < int64_t{1} << (is_ascend950() ? 31 : 32), kTilingFailed, "the workspace overflows");
    check_mask_shape(problem, *mask);
    require_like(lse, kFloat32, with_last(query->shape, 1));
    require_like(dout, query->dtype, query->shape);
    require_like(dq, query->dtype, query->shape);
    for (const aclTensor* tensor : {dk, dv}) require_like(tensor, query->dtype, key->shape);
    return [=] {
      poison({dq, dk, dv});
      for (int64_t sample = 0; sample < std::ssize(problem.q_lens); ++sample) {
        for (int64_t head = 0; head < kvHeads; ++head) {
          differentiate(problem, {*dout, *lse, *mask, *dq, *dk, *dv}, sample, head);
        }
      }
    };
  };
  return prepare("aclnnBlockSparseAttentionGrad",
                 {ARG(dout), ARG(query), ARG(key), ARG(value), ARG(out), ARG(lse), ARG(mask), ARG(blockShape),
                  ARG(qLens), ARG(kvLens), ARG(kvHeads), ARG(scale), ARG(dq), ARG(dk), ARG(dv)},
                 plan, workspaceSize, executor);
}
DEFINE_LAUNCH(aclnnBlockSparseAttentionGrad)
