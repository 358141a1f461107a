// The gradient of block-sparse attention on the CPU: spreads pairs of tiles over ATen's threads.
//
// A pair adds to its queries' gradient and to its keys', so two threads must never hold the same tile. A KV head's
// tiles are therefore dealt out into stripes. In each round every stripe of queries meets another stripe of keys, until
// all have met. There are more stripes of queries than of keys, so the keys' sums exist in several copies, which are
// added at the end. The stripes depend only on the head's shape, and so does the order of every sum.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <cstring>

#include "cpu/isa.h"
#include "cpu/pages.h"
#include "cpu/tasks.h"
#include "cpu/tiles.h"

namespace mindiesd::cpu {
namespace {

// Heads go a few at a time, which bounds the memory. A round holds at least this many stripes per thread, so that
// waiting for its last one costs little.
constexpr int64_t kStripesPerThread = 8;

struct Gradients {
  at::Tensor query, key, value;
  at::Tensor bias{}, shares{};  // for means; the second is the sum of the weights that each query gives them
};

struct Stripes {
  // With the square root, both the work of a meeting and the number of threads at work grow with the sequence.
  Stripes(int64_t query_tiles, int64_t key_tiles) : of_keys(std::min(root(key_tiles), query_tiles)) {
    of_queries = std::min(query_tiles, ceil_div(2 * root(query_tiles), of_keys) * of_keys);
    copies = ceil_div(of_queries, of_keys);
  }

  static int64_t root(int64_t tiles) { return std::llround(std::sqrt(tiles)); }

  int64_t of_keys, of_queries, copies;
};

// For one run of samples, and for its means instead of its keys if the call has them. Every tensor is a
// [samples, heads, tokens, ...] view. KV heads are numbered through the run, sample after sample.
class RunBackward {
 public:
  RunBackward(const Attention& call, const SampleRun& run, const BlockTables::Lists& lists, const SavedResult& saved,
              const Gradients& gradients)
      : call_(call),
        kernels_(*current_instruction_set().kernels),
        kernel_(kernels_.backward[kernel_index(call.query.scalar_type())]),
        selection_(call, run, lists),
        queries_(run.q_len, call.block_q, kTileQueries),
        keys_(call.means ? selection_.means : selection_.keys),
        heads_(run.samples * call.kv_heads),
        group_(call.q_heads / call.kv_heads),
        q_len_(run.q_len),
        stripes_(group_ * queries_.count(), keys_.count()),
        wave_(std::min(heads_, ceil_div(at::get_num_threads() * kStripesPerThread, stripes_.of_queries))),
        packed_bytes_(kernel_.packed_bytes(keys_.largest(), call.head_dim)),
        sums_bytes_(kernel_.sums_bytes(keys_.largest(), call.head_dim)),
        scratch_bytes_(kernel_.scratch_bytes(call.head_dim)) {
    const auto of_queries = [&](const at::Tensor& x) { return call.queries_of(run, x); };
    const auto of_keys = [&](const at::Tensor& x) { return call.means ? x : call.keys_of(run, x); };
    query_ = with_contiguous_rows(of_queries(call.query));
    key_ = with_contiguous_rows(of_keys(call.means ? call.means.keys : call.key));
    value_ = with_contiguous_rows(of_keys(call.means ? call.means.values : call.value));
    saved_ = {with_contiguous_rows(of_queries(saved.out)), of_queries(saved.lse),
              with_contiguous_rows(of_queries(saved.grad_out)), of_queries(saved.grad_lse), saved.has_other_keys};
    gradients_ = {of_queries(gradients.query), of_keys(gradients.key), of_keys(gradients.value), gradients.bias,
                  gradients.shares};
    packed_ = byte_buffer(wave_ * keys_.count() * packed_bytes_);
    key_sums_ = byte_buffer(wave_ * keys_.count() * stripes_.copies * sums_bytes_);
    query_sums_ = byte_buffer(wave_ * group_ * q_len_ * padded_dim(call.head_dim) * sizeof(float));
    terms_ = byte_buffer(wave_ * group_ * q_len_ * sizeof(QueryTerms));
    scratch_ = byte_buffer(at::get_num_threads() * scratch_bytes_);
  }

  void compute() const {
    for (int64_t first = 0; first < heads_; first += wave_) {
      // Calls `work(worker, head, number)` for `count` numbers in each head of the wave.
      const auto for_each = [&](int64_t count, auto work) {
        const auto task = [&](int64_t worker, int64_t i) { work(worker, first + i / count, i % count); };
        share_out(std::min(wave_, heads_ - first) * count, task, [&] { release_matrix_unit(kernels_); });
      };
      const int64_t query_tiles = group_ * queries_.count();
      for_each(keys_.count(), [&](int64_t, int64_t head, int64_t tile) { start_keys(head, tile); });
      for_each(query_tiles, [&](int64_t worker, int64_t head, int64_t tile) { start_queries(worker, head, tile); });
      for (int64_t round = 0; round < stripes_.of_keys; ++round) {
        for_each(stripes_.of_queries, [&](int64_t worker, int64_t head, int64_t stripe) {
          meet(worker, head, stripe, (stripe + round) % stripes_.of_keys);
        });
      }
      for_each(keys_.count(), [&](int64_t, int64_t head, int64_t tile) { write_keys(head, tile); });
      for_each(query_tiles, [&](int64_t, int64_t head, int64_t tile) { write_queries(head, tile); });
    }
  }

 private:
  // Query tiles are numbered through the query heads that share `head`.
  KeyTiles::Row row_of(int64_t head, int64_t tile) const {
    return {head / call_.kv_heads, head % call_.kv_heads * group_ + tile / queries_.count(),
            queries_[tile % queries_.count()].block};
  }

  Rows query_rows(const at::Tensor& view, int64_t head, int64_t tile) const {
    const KeyTiles::Row row = row_of(head, tile);
    return rows_from(view, row.sample, row.head, queries_[tile % queries_.count()].first);
  }

  Rows key_rows(const at::Tensor& view, int64_t head, int64_t tile) const {
    return rows_from(view, head / call_.kv_heads, head % call_.kv_heads, keys_[tile].first);
  }

  static uint8_t* bytes_of(const at::Tensor& buffer) { return buffer.data_ptr<uint8_t>(); }

  uint8_t* packed(int64_t head, int64_t tile) const {
    return bytes_of(packed_) + (head % wave_ * keys_.count() + tile) * packed_bytes_;
  }

  uint8_t* key_sums(int64_t head, int64_t tile, int64_t copy = 0) const {
    return bytes_of(key_sums_) + ((head % wave_ * keys_.count() + tile) * stripes_.copies + copy) * sums_bytes_;
  }

  GradientTile gradient_tile(int64_t head, int64_t tile) const {
    const Tiling::Tile own = queries_[tile % queries_.count()];
    const int64_t first = (head % wave_ * group_ + tile / queries_.count()) * q_len_ + own.first;
    return {.query = query_rows(query_, head, tile),
            .out = query_rows(saved_.out, head, tile),
            .grad_out = query_rows(saved_.grad_out, head, tile),
            .grad_query = query_rows(gradients_.query, head, tile),
            .lse = query_rows(saved_.lse, head, tile),
            .grad_lse = query_rows(saved_.grad_lse, head, tile),
            .terms = reinterpret_cast<QueryTerms*>(bytes_of(terms_)) + first,
            .sums = reinterpret_cast<float*>(bytes_of(query_sums_)) + first * padded_dim(call_.head_dim),
            .queries = own.size,
            .head_dim = static_cast<int>(call_.head_dim),
            .scale = static_cast<float>(call_.scale),
            .has_other_keys = saved_.has_other_keys};
  }

  // Of the tiles that a row attends to, those in one of `stripes` stripes. They may point into `bias`.
  std::vector<KeyTile> select(int64_t head, int64_t query_tile, int64_t stripe, int64_t stripes, int64_t copy,
                              std::vector<float>& bias) const {
    std::vector<KeyTile> selected;
    const auto take = [&](int64_t tile, const float* own_bias = nullptr) {
      if (tile % stripes != stripe) return;
      selected.push_back({packed(head, tile), keys_[tile].size, own_bias, key_sums(head, tile, copy)});
    };
    const KeyTiles::Row row = row_of(head, query_tile);
    call_.means ? selection_.select_means(row, bias, take) : selection_.select_keys(row, take);
    return selected;
  }

  void start_keys(int64_t head, int64_t tile) const {
    kernel_.pack(key_rows(key_, head, tile), key_rows(value_, head, tile), keys_[tile].size, call_.head_dim,
                 packed(head, tile));
    std::memset(key_sums(head, tile), 0, stripes_.copies * sums_bytes_);
  }

  void start_queries(int64_t worker, int64_t head, int64_t tile) const {
    std::vector<float> bias;
    const std::vector<KeyTile> all = select(head, tile, 0, 1, 0, bias);
    kernel_.start(gradient_tile(head, tile), all.data(), all.size(), bytes_of(scratch_) + worker * scratch_bytes_,
                  aten_matrix_unit);
  }

  void meet(int64_t worker, int64_t head, int64_t query_stripe, int64_t key_stripe) const {
    std::vector<float> bias;
    for (int64_t tile = query_stripe; tile < group_ * queries_.count(); tile += stripes_.of_queries) {
      const auto keys = select(head, tile, key_stripe, stripes_.of_keys, query_stripe / stripes_.of_keys, bias);
      if (keys.empty()) continue;
      kernel_.accumulate(gradient_tile(head, tile), keys.data(), keys.size(),
                         bytes_of(scratch_) + worker * scratch_bytes_, aten_matrix_unit);
    }
  }

  void write_keys(int64_t head, int64_t tile) const {
    kernel_.write_keys(
        {.sums = key_sums(head, tile),
         .copies = stripes_.copies,
         .copy_bytes = sums_bytes_,
         .grad_key = key_rows(gradients_.key, head, tile),
         .grad_value = key_rows(gradients_.value, head, tile),
         .grad_bias = call_.means ? static_cast<float*>(key_rows(gradients_.bias, head, tile).data) : nullptr,
         .keys = keys_[tile].size,
         .head_dim = static_cast<int>(call_.head_dim),
         .scale = static_cast<float>(call_.scale)});
  }

  void write_queries(int64_t head, int64_t tile) const {
    const GradientTile own = gradient_tile(head, tile);
    kernel_.write_queries(own);
    if (!call_.means) return;
    auto* shares = static_cast<float*>(query_rows(gradients_.shares, head, tile).data);
    for (int q = 0; q < own.queries; ++q) shares[q] = own.terms[q].share;
  }

  const Attention& call_;
  const Kernels& kernels_;
  const BackwardKernel& kernel_;
  const KeyTiles selection_;
  const Tiling queries_, keys_;
  const int64_t heads_, group_, q_len_;
  const Stripes stripes_;
  const int64_t wave_, packed_bytes_, sums_bytes_, scratch_bytes_;
  at::Tensor query_, key_, value_;
  SavedResult saved_;
  Gradients gradients_;
  at::Tensor packed_, key_sums_, query_sums_, terms_, scratch_;
};

bool has_pairs(const Attention& call, const SampleRun& run) {
  return call.q_heads > 0 && run.q_len > 0 && run.kv_len > 0;
}

// The kernel writes no padding row, and nothing for a sample that lacks queries or keys.
at::Tensor allocate_gradient(const Attention& call, const at::Tensor& x) {
  const bool is_all_written = std::ranges::all_of(call.runs, [&](const SampleRun& run) {
    return has_pairs(call, run) && (call.packed || (run.q_len == call.query.size(2) && run.kv_len == call.key.size(2)));
  });
  const at::Tensor gradient = at::empty(x.sizes(), x.options());
  ask_for_huge_pages(gradient);
  return is_all_written ? gradient : gradient.zero_();
}

void find_gradients(const Attention& call, const BlockTables& tables, const SavedResult& saved,
                    const Gradients& gradients) {
  const BlockTables::Lists lists = narrow_lists(tables);
  for (const SampleRun& run : call.runs) {
    if (has_pairs(call, run)) RunBackward(call, run, lists, saved, gradients).compute();
  }
}

// Returns the slope's gradient. `query @ slope` is added to every mean value, which raises the gradients of all of a
// query's weights alike, as its log-sum-exp's gradient does.
at::Tensor find_gradients_with_slope(const Attention& call, const BlockTables& tables, SavedResult saved,
                                     const at::Tensor& slope, const Gradients& gradients) {
  // Calls `work(its part of any tensor, query, upstream)` for one head at a time, which stays in the cache.
  const auto for_each_head = [&](auto work) {
    for (int64_t i = 0; i < call.query.size(0) * call.q_heads; ++i) {
      const auto own = [&](const at::Tensor& x) {
        return x[i / call.q_heads][i % call.q_heads * x.size(1) / call.q_heads];
      };
      work(own, own(call.query).to(at::kFloat).contiguous(), own(saved.grad_out).to(at::kFloat).contiguous());
      run_signal_handlers_if_due();
    }
  };
  const at::Tensor pulls = at::empty(call.query.sizes(), at::kFloat), grad_slope = at::zeros(slope.sizes(), at::kFloat);
  saved.grad_lse = saved.grad_lse.clone(at::MemoryFormat::Contiguous);
  for_each_head([&](const auto& own, const at::Tensor& query, const at::Tensor& upstream) {
    own(pulls).addmm_(upstream, own(slope).to(at::kFloat).contiguous().t(), /*beta=*/0);
    own(saved.grad_lse).add_(own(pulls).mul(query).sum(1));
  });
  find_gradients(call, tables, saved, gradients);
  for_each_head([&](const auto& own, const at::Tensor& query, const at::Tensor& upstream) {
    const at::Tensor shares = own(gradients.shares).unsqueeze(1);
    own(gradients.query).copy_(own(pulls).mul_(shares).add_(own(gradients.query)));
    own(grad_slope).addmm_(query.t(), upstream.mul(shares));
  });
  return grad_slope.to(slope.scalar_type());
}

// The CPU's log-sum-exp is valid whether or not it was asked for, and the kernel finds a NaN one again.
std::tuple<at::Tensor, at::Tensor, at::Tensor> attend_backward(
    const at::Tensor& grad_out, const at::Tensor& grad_lse, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& out, const at::Tensor& lse, const OptionalTensor& blocks,
    const OptionalTensor& counts, at::IntArrayRef block_shape, at::OptionalIntArrayRef q_lens,
    at::OptionalIntArrayRef kv_lens, double scale, bool /*asked_for_lse*/, bool has_means) {
  const Attention call = check_step(query, key, value, block_shape, q_lens, kv_lens, scale);
  const SavedResult saved{out, lse, grad_out, grad_lse, has_means};
  check_saved_result(call, saved);
  const BlockTables tables = BlockTables::of(call, blocks, counts);
  const Gradients found{allocate_gradient(call, query), allocate_gradient(call, key), allocate_gradient(call, value)};
  find_gradients(call, tables, saved, found);
  return {found.query, found.key, found.value};
}

std::vector<at::Tensor> means_backward(const at::Tensor& grad_out, const at::Tensor& grad_lse, const at::Tensor& out,
                                       const at::Tensor& lse, const at::Tensor& query, const at::Tensor& key,
                                       const at::Tensor& blocks, const OptionalTensor& counts,
                                       const at::Tensor& key_means, const at::Tensor& value_means,
                                       const at::Tensor& bias, const OptionalTensor& slope, int64_t block,
                                       int64_t group, double scale) {
  CHECK_ARGUMENT(query.dim() == 4, "query must have 4 dimensions, got shape ", query.sizes());
  Attention call = check_step(query, key, key, {block, block}, {}, {}, scale);
  call.means = {key_means, value_means, bias, in_dtype_of(query, slope), group};
  check_means(call);
  const SavedResult saved{out, lse, grad_out, grad_lse, /*has_other_keys=*/true};
  check_saved_result(call, saved);
  const BlockTables tables = BlockTables::of(call, blocks, counts);
  const Gradients found{allocate_gradient(call, query), allocate_gradient(call, key_means),
                        allocate_gradient(call, value_means), allocate_gradient(call, bias),
                        allocate_gradient(call, lse)};
  std::vector<at::Tensor> results{found.query, found.key, found.value, found.bias};
  if (slope) {
    results.push_back(find_gradients_with_slope(call, tables, saved, *slope, found));
  } else {
    find_gradients(call, tables, saved, found);
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, CPU, m) {
  m.impl("attend_backward", attend_backward);
  m.impl("means_backward", means_backward);
}

}  // namespace mindiesd::cpu
