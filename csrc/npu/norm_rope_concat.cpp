#include "ops/norm_rope_concat.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <atomic>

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
  if (call.cos.defined()) {
    const int64_t most_rows = std::min(call.outputs[0].size(2), call.outputs[1].size(2));
    if (call.cos.numel() == 0 || call.cos.size(0) > most_rows) return false;
  }
  return chip() != Chip::kOlder && query.size(3) % 2 == 0 && query.size(3) <= 1024;
}

void launch(const NormRopeConcat& call) {
  const auto& [q, k, v] = call.main;
  const auto& [eq, ek, ev] = call.encoder;
  const OneDtype cast(
      {q.x, q.weight, q.bias, k.weight, k.bias, eq.weight, eq.bias, ek.weight, ek.bias, call.sin, call.cos});
  // CANN 8.5 would read a strided value, weight or table as if it were dense.
  const auto in = [&](const at::Tensor& tensor) { return tensor.defined() ? cast.input(tensor).contiguous() : tensor; };
  const at::Tensor out[] = {cast.output(call.outputs[0]), cast.output(call.outputs[1]), cast.output(call.outputs[2])};
  EXEC_NPU_CMD(aclnnNormRopeConcat, in(q.x), in(k.x), in(v.x), in(eq.x), in(ek.x), in(ev.x), in(q.weight), in(q.bias),
               in(k.weight), in(k.bias), in(eq.weight), in(eq.bias), in(ek.weight), in(ek.bias), in(call.sin),
               in(call.cos), q.norm_type, eq.x.defined() || ek.x.defined() ? eq.norm_type : int64_t{0}, call.rope_type,
               call.concat_order, call.eps, call.is_training, out[0], out[1], out[2], q.mean, q.rstd, k.mean, k.rstd,
               eq.mean, eq.rstd, ek.mean, ek.rstd);
  for (size_t i = 0; i < 3; ++i) cast.deliver(out[i], call.outputs[i]);
}

// CANN 8.5 accepts the RMS types and fails only at the launch, which would stop the task queue. No document says which
// release first has them, so a small call is tried outside the queue. Returns what went wrong, or "".
std::string try_an_rms_norm(at::Device device) try {
  const at::Tensor x = at::arange(2 * 2 * 64, at::kFloat).view({1, 2, 2, 64}).div(64);
  const at::Tensor expected = x.div(x.square().mean(-1, true).sqrt()).transpose(1, 2);
  const at::Tensor given = x.to(at::kHalf).to(device), weight = at::ones({64}, at::kHalf).to(device);
  const auto result = [&] { return at::empty(x.sizes(), given.options()); };
  const auto statistic = [&] { return at::empty({1, 2, 2, 1}, given.options().dtype(at::kFloat)); };
  const auto part = [&] {
    return NormRopeConcat::Part{given, weight, {}, statistic(), statistic(), NormRopeConcat::kAffineRmsNorm};
  };
  const NormRopeConcat call{{{part(), part(), {given}}}, {}, {}, {}, 0, 0, 1e-6, false, {result(), result(), result()}};
  const OutsideTheQueue outside;
  launch(call);
  return at::allclose(call.outputs[0].cpu().to(at::kFloat), expected, 0, 0.01) ? "" : "its result is not an RMS norm";
} catch (const c10::OutOfMemoryError&) {
  throw;
} catch (const c10::Error& error) {
  return error.msg();
}

bool has_rms_types(at::Device device) {
  static std::atomic<bool> is_known = false, has_them = false;
  if (is_known || is_capturing_a_graph(device)) return has_them;  // the trial waits for the device
  const std::string problem = try_an_rms_norm(device);
  has_them = problem.empty();
  is_known = true;
  if (!problem.empty()) {
    TORCH_WARN_ONCE(
        "mindiesd: composing norm_rope_concat from other operators, because this CANN lacks its RMS types: ", problem);
  }
  return problem.empty();
}

bool run_whole(const NormRopeConcat& call) {
  const auto& [q, k, v] = call.main;
  const auto& [eq, ek, ev] = call.encoder;
  if (!cann_can_run(call)) return false;
  if (std::max(q.norm_type, eq.norm_type) >= NormRopeConcat::kRmsNorm && !has_rms_types(q.x.device())) return false;
  launch(call);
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
