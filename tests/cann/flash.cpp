// CANN's flash attention, behind the entry points that torch_npu's npu_fusion_attention, its gradient and
// npu_fused_infer_attention_score call. It refuses what CANN refuses, and gives NaN where CANN's result is undefined.
#include "rows.h"

namespace flash {

using Tensor = const aclTensor*;
using Array = const aclIntArray*;
using List = const aclTensorList*;
using Matrix = std::vector<Row>;

constexpr int64_t kCausalSide = 2048, kCompressedRows = 1024, kStatistics = 8;
enum SparseMode { kDefault, kWholeMask, kTopLeft, kBottomRight };

struct Settings {
  double scale;
  int64_t before, after, heads, kv_heads;
  std::string layout;
  int64_t inner_precise, mode;
};

struct Segment {
  int64_t sample, first_query, queries, first_key, keys;
};

aclTensor as_bnsd(Tensor tensor, const std::string& layout, int64_t heads) {
  require(tensor && tensor->rank() == std::ssize(layout), kInvalidArgument, "a tensor does not match the layout");
  aclTensor view = *tensor;
  view.shape = {1, 1, 1, 1};
  view.strides = {0, 0, 0, 0};
  for (size_t axis = 0; axis < layout.size(); ++axis) {
    const size_t to = std::string("BNSD").find(layout[axis] == 'T' ? 'S' : layout[axis] == 'H' ? 'D' : layout[axis]);
    require(to < 4, kInvalidArgument, "that layout is not imitated");
    view.shape[to] = tensor->shape[axis];
    view.strides[to] = tensor->strides[axis];
  }
  if (layout.find('H') != std::string::npos) {
    require(heads > 0 && view.shape[3] % heads == 0, kInvalidArgument, "bad head count");
    view.shape[1] = heads;
    view.shape[3] /= heads;
    view.strides[1] = view.shape[3] * view.strides[3];
  }
  return view;
}

// A2 and A3 copy a tile of a mask with a 16-bit gap between its rows, which counts bytes unless a row is a whole number
// of 32-byte units. It then wraps, and every row but the first comes from the wrong place.
bool is_misread(Tensor mask) {
  const int64_t bytes = mask->shape.back() * mask->item_bytes();
  return !is_ascend950() && bytes > 65535 && bytes % 32 != 0;
}

double dot(const Row& a, const Row& b) { return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0); }

void add_to(Row& sum, double factor, const Row& row) {
  for (size_t d = 0; d < sum.size(); ++d) sum[d] += factor * row[d];
}

struct Call : Settings {
  aclTensor q, k, v;
  Tensor bias, mask;
  std::vector<Segment> segments;

  Call(const Settings& settings, Tensor query, Tensor key, Tensor value, Tensor pse, Tensor atten_mask, Array q_lens,
       Array kv_lens)
      : Settings(settings), q(as_bnsd(query, layout, heads)), bias(pse), mask(atten_mask) {
    if (kv_heads == 0) kv_heads = layout.back() == 'H' ? key->shape.back() / q.shape[3] : key->shape[layout.find('N')];
    k = of_keys(key);
    v = of_keys(value);
    for (Tensor operand : {query, key, value}) {
      require_floats(operand, 3, 4);
      require(operand->dtype == q.dtype, kInvalidArgument, "mixed dtypes");
    }
    require(q.shape[1] == heads && heads <= 256 && k.shape[1] == kv_heads && heads % kv_heads == 0, kInvalidArgument,
            "bad head count");
    require(q.shape[0] == k.shape[0] && q.shape[3] == k.shape[3] && k.shape == v.shape, kInvalidArgument,
            "the operands do not match");
    require(q.shape[0] <= 1 << 21 && std::max(q.shape[2], k.shape[2]) <= 1 << 20 && q.shape[3] <= 768, kTilingFailed,
            "too large");
    find_segments(q_lens ? q_lens->values : Index(), kv_lens ? kv_lens->values : Index());
    check_masks();
  }

  aclTensor of_queries(Tensor tensor) const { return as_bnsd(tensor, layout, heads); }
  aclTensor of_keys(Tensor tensor) const { return as_bnsd(tensor, layout, kv_heads); }
  aclTensor of_rows(Tensor tensor, int64_t width) const {
    const aclTensor view = as_bnsd(tensor, layout == "TND" ? "TND" : "BNSD", heads);
    require_like(&view, kFloat32, with_last(q.shape, width));
    return view;
  }

  void find_segments(const Index& q_lens, const Index& kv_lens) {
    if (layout != "TND") {
      const auto length = [](const Index& given, int64_t sample, int64_t all) {
        return given.empty() ? all : given[std::min<size_t>(sample, given.size() - 1)];
      };
      for (int64_t b = 0; b < q.shape[0]; ++b) {
        segments.push_back({b, 0, length(q_lens, b, q.shape[2]), 0, length(kv_lens, b, k.shape[2])});
      }
      return;
    }
    require(!q_lens.empty() && q_lens.size() == kv_lens.size() && q_lens.size() <= 2048, kInvalidArgument,
            "TND needs two lists of up to 2048 lengths");
    require(q_lens.back() == q.shape[2] && kv_lens.back() == k.shape[2], kTilingFailed, "lengths must be cumulative");
    for (size_t i = 0; i < q_lens.size(); ++i) {
      const int64_t first_query = i ? q_lens[i - 1] : 0, first_key = i ? kv_lens[i - 1] : 0;
      const int64_t queries = q_lens[i] - first_query, keys = kv_lens[i] - first_key;
      require(queries >= 0 && keys > 0, kTilingFailed, "a segment has no keys");
      require(mode != kBottomRight || queries <= keys, kTilingFailed, "mode 3 needs as many keys as queries");
      segments.push_back({0, first_query, queries, first_key, keys});
    }
  }

  void check_masks() const {
    const int64_t batch = q.shape[0], queries = q.shape[2], keys = k.shape[2];
    const auto is_one_of = [](Tensor tensor, std::initializer_list<Index> shapes) {
      return std::ranges::count(shapes, tensor->shape) > 0;
    };
    if (bias) {
      require(bias->dtype == q.dtype &&
                  is_one_of(bias, {{batch, heads, queries, keys}, {1, heads, queries, keys}, {batch, heads, 1, keys}}),
              kInvalidArgument, "bad pse");
      require(bias->shape[2] <= kCompressedRows || queries == keys, kTilingFailed, "a long pse must be square");
    }
    if (!mask) return;
    require(mask->dtype == kBool || mask->dtype == kUint8, kInvalidArgument, "atten_mask must be bool or uint8");
    require(mode <= kBottomRight, kInvalidArgument, "that sparse_mode is not imitated");
    require(
        mode >= kTopLeft
            ? is_one_of(mask, {{kCausalSide, kCausalSide}})
            : is_one_of(
                  mask,
                  {{batch, heads, queries, keys}, {batch, 1, queries, keys}, {1, 1, queries, keys}, {queries, keys}}),
        kInvalidArgument, "bad atten_mask");
  }

  Matrix read(const aclTensor& tensor, const Segment& s, int64_t kv_head) const {
    Matrix rows;
    for (int64_t j = 0; j < s.keys; ++j) rows.push_back(read_row(tensor, {s.sample, kv_head, s.first_key + j}));
    return rows;
  }

  // Of query `i` of a segment.
  Row scores(const Row& query, const Matrix& keys, const Segment& s, int64_t head, int64_t i) const {
    const Row added = bias ? read_row(*bias, {s.sample, head, i}) : Row(s.keys);
    const bool is_causal = mask && mode >= kTopLeft, is_banded = mask && mode == kDefault;
    const Row hidden =
        mask && !is_causal ? read_row(*mask, mask->rank() == 2 ? Index{i} : Index{s.sample, head, i}) : Row(s.keys);
    const int64_t diagonal = i + (mode == kBottomRight ? s.keys - s.queries : 0);
    const bool misread = i > 0 && ((bias && bias->shape[2] > 1 && is_misread(bias)) || (mask && is_misread(mask)));
    Row row(s.keys);
    for (int64_t j = 0; j < s.keys; ++j) {
      // A tile of -inf has no maximum to subtract.
      row[j] = misread || std::isinf(added[j]) ? NAN : (dot(query, keys[j]) + added[j]) * scale;
      // The triangle serves any length, as tiles near its diagonal.
      const int64_t middle = kCausalSide / 2, column = std::clamp(middle + j - diagonal, int64_t{0}, kCausalSide - 1);
      const bool is_outside = is_banded && (j < i - before || j > i + after);
      if (is_causal ? mask->get({middle, column}) != 0 : hidden[j] != 0 || is_outside) row[j] = -INFINITY;
    }
    return row;
  }

  double weight(double score, double top, double total) const {
    return top == -INFINITY && inner_precise == 2 ? 0 : std::exp(score - top) / total;
  }

  // Calls `keep(row, largest score, sum)` for each query.
  template <typename Keep>
  void forward(const aclTensor& out, Keep keep) const {
    for (const Segment& s : segments) {
      for (int64_t kv_head = 0, head = 0; kv_head < kv_heads; ++kv_head) {
        const Matrix keys = read(k, s, kv_head), values = read(v, s, kv_head);
        for (; head < (kv_head + 1) * heads / kv_heads; ++head) {
          for (int64_t i = 0; i < s.queries; ++i) {
            const Index index{s.sample, head, s.first_query + i};
            Row row = scores(read_row(q, index), keys, s, head, i), mixed(q.shape[3]);
            const double top = std::ranges::max(row);
            double total = 0;
            for (double& score : row) total += score = weight(score, top, 1);
            for (int64_t j = 0; j < s.keys; ++j) add_to(mixed, total ? row[j] / total : 0, values[j]);
            write_row(&out, index, mixed);
            keep(index, top, total);
          }
        }
      }
    }
  }

  // Like the real kernel, it trusts the output and the statistics that it is given.
  void backward(const aclTensor& upstream, const aclTensor& out, const aclTensor& maxima, const aclTensor& sums,
                const aclTensor& grad_q, const aclTensor& grad_k, const aclTensor& grad_v) const {
    for (const Segment& s : segments) {
      for (int64_t kv_head = 0, head = 0; kv_head < kv_heads; ++kv_head) {
        const Matrix keys = read(k, s, kv_head), values = read(v, s, kv_head);
        Matrix dk(s.keys, Row(q.shape[3])), dv = dk;
        for (; head < (kv_head + 1) * heads / kv_heads; ++head) {
          for (int64_t i = 0; i < s.queries; ++i) {
            const Index index{s.sample, head, s.first_query + i};
            const Row query = read_row(q, index), dy = read_row(upstream, index), row = scores(query, keys, s, head, i);
            const Row top = read_row(maxima, index), total = read_row(sums, index);
            const double mean = dot(dy, read_row(out, index));
            Row dq(q.shape[3]);
            for (int64_t j = 0; j < s.keys; ++j) {
              // The kernel rounds each score to float32, as it did when it found their maximum.
              const double p = weight(static_cast<float>(row[j]), top[j % kStatistics], total[j % kStatistics]);
              const double slope = p * (dot(dy, values[j]) - mean) * scale;
              add_to(dq, slope, keys[j]);
              add_to(dk[j], slope, query);
              add_to(dv[j], p, dy);
            }
            write_row(&grad_q, index, dq);
          }
        }
        for (int64_t j = 0; j < s.keys; ++j) {
          write_row(&grad_k, {s.sample, kv_head, s.first_key + j}, dk[j]);
          write_row(&grad_v, {s.sample, kv_head, s.first_key + j}, dv[j]);
        }
      }
    }
  }
};

// torch_npu gives some outputs the strides of their inputs, and CANN copies its results into those.
void poison_dense(std::initializer_list<Tensor> outputs) {
  for (Tensor output : outputs) {
    if (output && output->is_dense()) output->poison();
  }
}

#define OPERANDS Tensor query, Tensor key, Tensor value
#define MASKS Tensor pse, Tensor dropMask, Tensor, Tensor attenMask
#define SAVED Tensor maxima, Tensor sums, Tensor, Tensor out
#define LENGTHS Array qLens, Array kvLens
#define WINDOW double scale, double, int64_t before, int64_t after, int64_t heads, char *layout
#define MODES int64_t innerPrecise, int64_t sparseMode
#define GRADIENTS Tensor dq, Tensor dk, Tensor dv
#define PLANNED uint64_t *workspaceSize, aclOpExecutor **executor
#define SETTINGS(kvHeads) \
  Settings { scale, before, after, heads, kvHeads, layout, innerPrecise, sparseMode }

int prepare_forward(const char* name, OPERANDS, Tensor pse, Tensor dropMask, Tensor attenMask, LENGTHS,
                    const Settings& settings, Tensor maxima, Tensor sums, Tensor out, PLANNED) {
  const auto plan = [&]() -> std::function<void()> {
    require(!dropMask, kInvalidArgument, "dropout is not imitated");
    const Call call(settings, query, key, value, pse, attenMask, qLens, kvLens);
    require_like(out, query->dtype, query->shape);
    const aclTensor tops = call.of_rows(maxima, kStatistics), totals = call.of_rows(sums, kStatistics);
    return [=] {
      poison_dense({out, maxima, sums});
      call.forward(call.of_queries(out), [&](const Index& row, double top, double total) {
        write_row(&tops, row, Row(kStatistics, top));
        write_row(&totals, row, Row(kStatistics, total));
      });
    };
  };
  return prepare(name, {ARG(query), ARG(key), ARG(value), ARG(pse), ARG(attenMask), ARG(maxima), ARG(sums), ARG(out)},
                 plan, workspaceSize, executor);
}

// CANN computes no gradient for the bias.
int prepare_backward(const char* name, OPERANDS, Tensor dy, Tensor pse, Tensor dropMask, Tensor attenMask, LENGTHS,
                     const Settings& settings, Tensor maxima, Tensor sums, Tensor out, GRADIENTS, PLANNED) {
  const auto plan = [&]() -> std::function<void()> {
    require(!dropMask, kInvalidArgument, "dropout is not imitated");
    const Call call(settings, query, key, value, pse, attenMask, qLens, kvLens);
    for (Tensor tensor : {dy, out, dq}) require_like(tensor, query->dtype, query->shape);
    for (Tensor tensor : {dk, dv}) require_like(tensor, query->dtype, key->shape);
    const aclTensor tops = call.of_rows(maxima, kStatistics), totals = call.of_rows(sums, kStatistics);
    return [=] {
      poison_dense({dq, dk, dv});
      call.backward(call.of_queries(dy), call.of_queries(out), tops, totals, call.of_queries(dq), call.of_keys(dk),
                    call.of_keys(dv));
    };
  };
  return prepare(name,
                 {ARG(query), ARG(key), ARG(value), ARG(dy), ARG(pse), ARG(attenMask), ARG(maxima), ARG(sums), ARG(out),
                  ARG(dq), ARG(dk), ARG(dv)},
                 plan, workspaceSize, executor);
}

// Without a bias, quantisation, a paged cache or a shared prefix.
int prepare_inference(const char* name, Tensor query, List keys, List values, Tensor attenMask, LENGTHS,
                      std::initializer_list<const void*> others, Settings settings, Tensor lse, Tensor out, PLANNED) {
  const Tensor key = keys->tensors.at(0), value = values->tensors.at(0);
  const auto plan = [&]() -> std::function<void()> {
    require(std::ranges::count(others, nullptr) == std::ssize(others), kInvalidArgument, "that input is not imitated");
    require(query->dtype != kFloat32, kInvalidArgument, "bad dtype");
    const std::string out_layout = settings.layout.substr(settings.layout.find('_') + 1);  // as in "BNSD_BSND"
    settings.layout = settings.layout.substr(0, settings.layout.find('_'));
    if (settings.kv_heads == 0) settings.kv_heads = settings.heads;
    const Call call(settings, query, key, value, nullptr, attenMask, qLens, kvLens);
    const aclTensor result = as_bnsd(out, out_layout, call.heads), sums = lse ? call.of_rows(lse, 1) : aclTensor();
    require_like(&result, query->dtype, call.q.shape);
    return [=] {
      poison_dense({out, lse});
      call.forward(result, [&](const Index& row, double top, double total) {
        if (lse) write_row(&sums, row, {top + std::log(total)});
      });
    };
  };
  return prepare(name, {ARG(query), ARG(key), ARG(value), ARG(attenMask), ARG(out), ARG(lse)}, plan, workspaceSize,
                 executor);
}

#define FORWARD(name, qLens, kvLens, ...)                                                                          \
  extern "C" int name##GetWorkspaceSize(OPERANDS, MASKS, __VA_ARGS__, SAVED, PLANNED) {                            \
    return prepare_forward(#name, query, key, value, pse, dropMask, attenMask, qLens, kvLens, SETTINGS(0), maxima, \
                           sums, out, workspaceSize, executor);                                                    \
  }                                                                                                                \
  DEFINE_LAUNCH(name)

#define BACKWARD(name, qLens, kvLens, ...)                                                                      \
  extern "C" int name##GetWorkspaceSize(OPERANDS, Tensor dy, MASKS, SAVED, __VA_ARGS__, PLANNED) {              \
    return prepare_backward(#name, query, key, value, dy, pse, dropMask, attenMask, qLens, kvLens, SETTINGS(0), \
                            maxima, sums, out, dq, dk, dv, workspaceSize, executor);                            \
  }                                                                                                             \
  DEFINE_LAUNCH(name)

#define FOUR Tensor, Tensor, Tensor, Tensor
#define INFERENCE(name, ...)                                                                                          \
  extern "C" int name##GetWorkspaceSize(Tensor query, List keys, List values, Tensor pse, Tensor attenMask, LENGTHS,  \
                                        Tensor scale1, Tensor, Tensor, Tensor scale2, Tensor, Tensor antiquant,       \
                                        Tensor, Tensor blockTable, Tensor qPadding, Tensor kvPadding, FOUR,           \
                                        Tensor prefix, Tensor, Array, __VA_ARGS__, Tensor out, Tensor lse, PLANNED) { \
    return prepare_inference(#name, query, keys, values, attenMask, qLens, kvLens,                                    \
                             {pse, scale1, scale2, antiquant, blockTable, qPadding, kvPadding, prefix},               \
                             SETTINGS(kvHeads), lseFlag ? lse : nullptr, out, workspaceSize, executor);               \
  }                                                                                                                   \
  DEFINE_LAUNCH(name)
#define INFERENCE_SETTINGS                                                                                       \
  int64_t heads, double scale, int64_t before, int64_t after, char *layout, int64_t kvHeads, int64_t sparseMode, \
      int64_t innerPrecise, int64_t, int64_t, bool lseFlag, int64_t, int64_t

// A2 and A3.
FORWARD(aclnnFlashAttentionScore, nullptr, nullptr, Array, WINDOW, MODES)
FORWARD(aclnnFlashAttentionVarLenScore, qLens, kvLens, Array, LENGTHS, WINDOW, MODES)
BACKWARD(aclnnFlashAttentionScoreGrad, nullptr, nullptr, Array, WINDOW, MODES, GRADIENTS, Tensor)
BACKWARD(aclnnFlashAttentionUnpaddingScoreGrad, qLens, kvLens, Array, LENGTHS, WINDOW, MODES, GRADIENTS, Tensor)
INFERENCE(aclnnFusedInferAttentionScoreV2, INFERENCE_SETTINGS)
INFERENCE(aclnnFusedInferAttentionScoreV3, Tensor, Tensor, Tensor, INFERENCE_SETTINGS)

// The 950.
FORWARD(aclnnFlashAttentionScoreV4, qLens, kvLens, FOUR, Tensor, Tensor, Array, LENGTHS, Array, Array, WINDOW, MODES,
        int64_t, int64_t, char*, int64_t, int64_t)
BACKWARD(aclnnFlashAttentionScoreGradV4, qLens, kvLens, FOUR, FOUR, Array, LENGTHS, Array, Array, WINDOW, char*, MODES,
         int64_t, int64_t, int64_t, int64_t, GRADIENTS, FOUR)
INFERENCE(aclnnFusedInferAttentionScoreV5, Tensor, Tensor, Tensor, FOUR, INFERENCE_SETTINGS, int64_t, int64_t)

}  // namespace flash
