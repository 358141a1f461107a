#include "ops/norm_rope_concat.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

#include "ops/limits.h"

namespace mindiesd {
namespace {

using Call = NormRopeConcat;
using Optional = const OptionalTensor&;

int64_t tokens_of(const Call::Part& part) { return part.x.defined() ? part.x.size(1) : 0; }

at::Tensor slice_of(const at::Tensor& tensor, int64_t dim, int64_t start, int64_t count) {
  return count == tensor.size(dim) ? tensor : tensor.slice(dim, start, start + count);
}

// `like` gives the batch size, heads and head size, and the tokens too for a value.
void check_stream(const at::Tensor& x, const char* name, const at::Tensor& query, std::array<int64_t, 4> like) {
  check_alike(x, name, query, "query");
  bool matches = x.dim() == 4;
  for (int64_t dim = 0; matches && dim < 4; ++dim) matches = like[dim] < 0 || x.size(dim) == like[dim];
  CHECK_ARGUMENT(matches, name, " must have shape [B, S, N, D] = ", at::IntArrayRef(like), " (-1 is any size), got ",
                 x.sizes());
  check_elements(x.sym_sizes(), name);
  check_elements(x.sym_sizes().slice(0, 3), name);  // its statistics, which are not empty when the head size is 0
}

void check_streams(const Call& call) {
  const at::Tensor &query = call.main[Call::kQuery].x, &key = call.main[Call::kKey].x;
  const at::Tensor &extra_key = call.encoder[Call::kKey].x, &extra_value = call.encoder[Call::kValue].x;
  check_activation(query, "query");
  check_stream(query, "query", query, {-1, -1, -1, -1});
  const int64_t batch = query.size(0), width = query.size(3);
  check_stream(key, "key", query, {batch, -1, -1, width});
  check_stream(call.main[Call::kValue].x, "value", query, {batch, key.size(1), key.size(2), width});
  if (const at::Tensor& extra_query = call.encoder[Call::kQuery].x; extra_query.defined()) {
    check_stream(extra_query, "encoder_query", query, {batch, -1, query.size(2), width});
  }
  CHECK_ARGUMENT(extra_key.defined() == extra_value.defined(), "encoder_key and encoder_value must be given together");
  if (!extra_key.defined()) return;
  check_stream(extra_key, "encoder_key", query, {batch, -1, key.size(2), width});
  check_stream(extra_value, "encoder_value", query, {batch, extra_key.size(1), key.size(2), width});
}

at::Tensor required_parameter(Optional given, const std::string& name, const at::Tensor& x) {
  const at::Tensor tensor = or_undefined(given);
  CHECK_ARGUMENT(tensor.defined(), name, " must be given for this norm type, got None");
  check_parameter(tensor, name.c_str(), x, "query");
  CHECK_ARGUMENT(tensor.sizes() == at::IntArrayRef(x.size(3)), name, " must have shape [", x.size(3), "], got ",
                 tensor.sizes());
  return tensor;
}

// Statistics are zero unless they are computed.
void set_norm(Call::Part& part, int64_t type, Optional weight, Optional bias, const std::string& name,
              const at::Tensor& query) {
  const auto shape =
      part.x.defined() ? c10::DimVector{part.x.size(0), part.x.size(1), part.x.size(2), 1} : c10::DimVector{1};
  for (at::Tensor* statistic : {&part.mean, &part.rstd}) {
    *statistic = at::empty(shape, query.options().dtype(at::kFloat));
    // Eight dispatches to zero_ would cost more than the rest of a small call.
    if (!query.is_cpu()) {
      statistic->zero_();
    } else if (statistic->numel() > 0) {
      std::memset(statistic->data_ptr(), 0, statistic->nbytes());
    }
  }
  part.norm_type = type;
  if (!part.x.defined()) return;
  if (type == Call::kAffineLayerNorm || type == Call::kAffineRmsNorm) {
    part.weight = required_parameter(weight, name + "_weight", part.x);
  } else if (or_undefined(weight).defined()) {
    TORCH_WARN_ONCE("norm_rope_concat ignores ", name, "_weight, because only norm types 2 and 4 have a weight");
  }
  if (type == Call::kAffineLayerNorm) {
    part.bias = required_parameter(bias, name + "_bias", part.x);
  } else if (or_undefined(bias).defined()) {
    TORCH_WARN_ONCE("norm_rope_concat ignores ", name, "_bias, because only norm type 2 has a bias");
  }
}

void set_tables(Call& call, Optional sin, Optional cos) {
  const at::Tensor& query = call.main[Call::kQuery].x;
  const int64_t width = query.size(3), longest = std::max(call.outputs[0].size(2), call.outputs[1].size(2));
  CHECK_ARGUMENT(width % 2 == 0, "query's head size must be even to rotate, got ", width);
  call.sin = or_undefined(sin);
  call.cos = or_undefined(cos);
  CHECK_ARGUMENT(call.sin.defined() && call.cos.defined(), "rope_sin and rope_cos must be given for rope_type ",
                 call.rope_type);
  check_parameter(call.sin, "rope_sin", query, "query");
  check_parameter(call.cos, "rope_cos", query, "query");
  CHECK_ARGUMENT(call.sin.dim() == 2 && call.sin.size(1) == width && call.sin.size(0) <= longest,
                 "rope_sin must have shape [R, ", width, "] with R at most ", longest, ", got ", call.sin.sizes());
  CHECK_ARGUMENT(call.cos.sizes() == call.sin.sizes(), "rope_cos must have rope_sin's shape, ", call.sin.sizes(),
                 ", got ", call.cos.sizes());
}

struct NormRopeConcatOperator : RowOperator {
  NormRopeConcatOperator(RunRows run_rows, RunWhole run_whole) : RowOperator(run_rows), run_whole(run_whole) {}
  RunWhole run_whole;

  static Layer layer_of(const Call::Part& part, bool rotates) {
    if (part.norm_type == Call::kNoNorm) return rotates ? Layer::kRope : Layer::kCopy;
    if (rotates) return Layer::kCombined;
    return part.has_layer_norm() ? Layer::kLayerNorm : Layer::kRmsNorm;
  }

  // Writes a part to `out` from position `first` on. The tables may end anywhere within it.
  void run_part(const Call& call, const Call::Part& part, const at::Tensor& out, int64_t first, bool rotates) const {
    const int64_t tokens = tokens_of(part);
    const int64_t rotated =
        rotates && call.cos.defined() ? std::clamp<int64_t>(call.cos.size(0) - first, 0, tokens) : 0;
    const bool is_layer = part.has_layer_norm();
    for (const auto& [start, count] : {std::pair{int64_t{0}, rotated}, std::pair{rotated, tokens - rotated}}) {
      if (count == 0) continue;
      RowProgram program{.layer = layer_of(part, start < rotated),
                         .x = slice_of(part.x, 1, start, count),
                         .out = slice_of(out, 2, first + start, count).transpose(1, 2),
                         .norm = is_layer                          ? Norm::kLayer
                                 : part.norm_type == Call::kNoNorm ? Norm::kNone
                                                                   : Norm::kRms,
                         .epsilon = call.eps,
                         .weight = part.weight,
                         .bias = part.bias};
      if (start < rotated) {
        program.rotation = call.rope_type == 1 ? Rotation::kInterleave : Rotation::kHalf;
        program.cos = slice_of(call.cos, 0, first, count).unsqueeze(1);
        program.sin = slice_of(call.sin, 0, first, count).unsqueeze(1);
      }
      if (is_layer && call.is_training) {
        program.mean = part.mean.narrow(1, start, count);
        program.rstd = part.rstd.narrow(1, start, count);
      }
      run(program);
    }
  }

  using T = at::Tensor;
  std::tuple<T, T, T, T, T, T, T, T, T, T, T> operator()(
      const T& query, const T& key, const T& value, Optional encoder_query, Optional encoder_key,
      Optional encoder_value, Optional query_weight, Optional query_bias, Optional key_weight, Optional key_bias,
      Optional added_query_weight, Optional added_query_bias, Optional added_key_weight, Optional added_key_bias,
      Optional sin, Optional cos, int64_t norm_type, int64_t added_type, int64_t rope_type, int64_t concat_order,
      double eps, bool is_training) {
    check_between(norm_type, "norm_type", Call::kNoNorm, Call::kAffineRmsNorm);
    check_between(added_type, "norm_added_type", Call::kNoNorm, Call::kAffineRmsNorm);
    check_between(rope_type, "rope_type", 0, 2);
    check_between(concat_order, "concat_order", 0, 1);
    check_epsilon(eps, "eps");
    Call call{{{{query}, {key}, {value}}},
              {{{or_undefined(encoder_query)}, {or_undefined(encoder_key)}, {or_undefined(encoder_value)}}},
              {},
              {},
              rope_type,
              concat_order,
              eps,
              is_training,
              {}};
    auto &main = call.main, &encoder = call.encoder;
    auto& outputs = call.outputs;
    check_streams(call);
    set_norm(main[0], norm_type, query_weight, query_bias, "norm_query", query);
    set_norm(main[1], norm_type, key_weight, key_bias, "norm_key", query);
    set_norm(encoder[0], added_type, added_query_weight, added_query_bias, "norm_added_query", query);
    set_norm(encoder[1], added_type, added_key_weight, added_key_bias, "norm_added_key", query);
    for (size_t i = 0; i < 3; ++i) {
      const int64_t tokens = tokens_of(main[i]) + tokens_of(encoder[i]);
      outputs[i] = at::empty({query.size(0), main[i].x.size(2), tokens, query.size(3)}, query.options());
    }
    if (rope_type != 0) {
      set_tables(call, sin, cos);
    } else if (or_undefined(sin).defined() || or_undefined(cos).defined()) {
      TORCH_WARN_ONCE("norm_rope_concat ignores rope_sin and rope_cos, because rope_type is 0");
    }

    if (!run_whole || !run_whole(call)) {
      for (size_t i = 0; i < 3; ++i) {
        run_part(call, main[i], outputs[i], concat_order == 0 ? 0 : tokens_of(encoder[i]), i != Call::kValue);
        run_part(call, encoder[i], outputs[i], concat_order == 0 ? tokens_of(main[i]) : 0, i != Call::kValue);
      }
    }
    return {outputs[0],   outputs[1],      outputs[2],      main[0].mean,    main[0].rstd,   main[1].mean,
            main[1].rstd, encoder[0].mean, encoder[0].rstd, encoder[1].mean, encoder[1].rstd};
  }
};

}  // namespace

void bind_norm_rope_concat(torch::Library& library, RunRows run_rows, RunWhole run_whole) {
  library.impl("norm_rope_concat", NormRopeConcatOperator(run_rows, run_whole));
}

}  // namespace mindiesd
