// Spreads uneven tasks over ATen's threads, and lets Ctrl-C stop them.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace mindiesd::cpu {

// Python runs its handlers only between its own instructions, so call an empty Python function. It raises what they do.
inline void run_signal_handlers_if_due() {
  using Clock = std::chrono::steady_clock;
  constexpr auto kInterval = std::chrono::milliseconds(200);
  thread_local Clock::time_point last = Clock::now();
  if (Clock::now() - last < kInterval) return;
  last = Clock::now();
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("mindiesd_internal::run_signal_handlers", "");
  constexpr auto kKey = c10::DispatchKey::CompositeExplicitAutograd;
  // Past the dispatcher's modes and its profiler, which should not see a call that depends on the clock.
  if (torch::jit::Stack none; op.hasKernelForDispatchKey(kKey))
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &none);
}

// Calls `work(worker, task)` for the tasks in order, and `finish()` once on each worker. Workers are numbered below
// at::get_num_threads().
template <typename Work, typename Finish = void (*)()>
void share_out(int64_t tasks, Work work, Finish finish = [] {}) {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int64_t> next{0};
  at::parallel_for(0, std::min<int64_t>(at::get_num_threads(), tasks), 1, [&](int64_t worker, int64_t) {
    const auto stop_the_others = c10::make_scope_exit([&] {
      next = tasks;
      finish();
    });
    for (int64_t task = next++; task < tasks; task = next++) {
      work(worker, task);
      if (std::this_thread::get_id() == caller) run_signal_handlers_if_due();
    }
  });
}

}  // namespace mindiesd::cpu
