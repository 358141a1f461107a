// Lets Ctrl-C stop a long call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <chrono>

namespace mindiesd {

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

}  // namespace mindiesd
