// Spreads uneven tasks over ATen's threads, and lets Ctrl-C stop them.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "ops/interrupt.h"

namespace mindiesd::cpu {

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
