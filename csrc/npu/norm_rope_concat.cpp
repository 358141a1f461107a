#include "ops/norm_rope_concat.h"

#include "npu/exec.h"
#include "npu/layers.h"

namespace mindiesd::npu {
namespace {

bool cann_can_run(const NormRopeConcat& call) {
  const at::Tensor& query = call.main[0].x;
  for (const auto* stream : {&call.main, &call.encoder}) {
    for (const auto& part : *stream) {
      if (part.x.defined() && (part.x.numel() == 0 || part.x.size(2) != query.size(2))) return false;
    }
  }
  const bool empty_tables = call.cos.defined() && call.cos.numel() == 0;
  return chip() != Chip::kOlder && query.size(3) % 2 == 0 && query.size(3) <= 1024 && !empty_tables;
}

bool run_whole(const NormRopeConcat& call) {
  if (!cann_can_run(call)) return false;
  const auto& [q, k, v] = call.main;
  const auto& [eq, ek, ev] = call.encoder;
  const OneDtype cast(
      {q.x, q.weight, q.bias, k.weight, k.bias, eq.weight, eq.bias, ek.weight, ek.bias, call.sin, call.cos});
  const auto in = [&](const at::Tensor& tensor) { return cast.input(tensor); };
  const at::Tensor out[] = {cast.output(call.outputs[0]), cast.output(call.outputs[1]), cast.output(call.outputs[2])};
  try {
    EXEC_NPU_CMD(aclnnNormRopeConcat, in(q.x), in(k.x), in(v.x), in(eq.x), in(ek.x), in(ev.x), in(q.weight), in(q.bias),
                 in(k.weight), in(k.bias), in(eq.weight), in(eq.bias), in(ek.weight), in(ek.bias), in(call.sin),
                 in(call.cos), q.norm_type, eq.x.defined() || ek.x.defined() ? eq.norm_type : int64_t{0},
                 call.rope_type, call.concat_order, call.eps, call.is_training, out[0], out[1], out[2], q.mean, q.rstd,
                 k.mean, k.rstd, eq.mean, eq.rstd, ek.mean, ek.rstd);
  } catch (const CallRefused& refusal) {
    // Older releases of CANN lack the RMS types, and which was the first to have them is not documented.
    if (std::max(q.norm_type, eq.norm_type) < NormRopeConcat::kRmsNorm) throw;
    TORCH_WARN_ONCE("mindiesd: composing norm_rope_concat from other operators, because ", refusal.msg());
    return false;
  }
  for (size_t i = 0; i < 3; ++i) cast.deliver(out[i], call.outputs[i]);
  // CANN writes statistics only when training a layer norm. What it leaves in the others is not documented.
  for (const auto* part : {&q, &k, &eq, &ek}) {
    if (call.is_training && part->has_layer_norm() && part->x.defined()) continue;
    part->mean.zero_();
    part->rstd.zero_();
  }
  return true;
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd, PrivateUse1, m) { bind_norm_rope_concat(m, run_rows, run_whole); }

}  // namespace mindiesd::npu
