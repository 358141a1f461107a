// Handles, the two-phase call, and the controls that tests reach through ctypes.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "stand_in.h"

namespace {

std::recursive_mutex mutex;
std::set<const void*> live_handles;
std::map<std::string, int> countdowns;
std::string last_arguments = "null", last_launch = "null";
std::string unread_launches;
std::atomic<int> calls_awaited, milliseconds_held, misuses, open_arenas, unreleased_arenas;
std::atomic<uint64_t> next_workspace_size{4096};

bool injected_failure(const std::string& point) {
  const std::lock_guard lock(mutex);
  return countdowns[point] > 0 && --countdowns[point] == 0;
}

template <typename T>
T* track(T handle) {
  const std::lock_guard lock(mutex);
  T* tracked = new T(std::move(handle));
  live_handles.insert(tracked);
  return tracked;
}

template <typename T>
int destroy(const T* handle) {
  const std::lock_guard lock(mutex);
  if (handle && live_handles.erase(handle) == 0) return ++misuses;
  delete handle;
  return 0;
}

std::string to_json(const std::vector<int64_t>& values) {
  std::string json;
  for (const int64_t value : values) json += (json.empty() ? "" : ",") + std::to_string(value);
  return "[" + json + "]";
}

std::string to_json(const void* address) { return std::to_string(reinterpret_cast<uintptr_t>(address)); }

void check_descriptor(const aclTensor& tensor) {
  const int format = tensor.rank() == 3 ? 47 : tensor.rank() == 4 ? 0 : tensor.rank() == 5 ? 30 : 2;
  require(tensor.format == format, kInvalidArgument, "the format does not follow the rank");
  require(device_of_memory(tensor.storage, tensor.storage_elements * tensor.item_bytes()) == current_device(),
          kRuntimeError, "a tensor is not in the current device's memory");
}

void wait_if_held() {
  const int milliseconds = milliseconds_held.exchange(0);
  if (milliseconds == 0) return;
  while (calls_awaited > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

}  // namespace

Argument::Argument(const char* name, const aclTensor* tensor)
    : name(name), json("null"), handle(tensor), tensor(tensor) {
  if (!tensor) return;
  json = "{\"shape\":" + to_json(tensor->shape) + ",\"strides\":" + to_json(tensor->strides) +
         ",\"offset\":" + std::to_string(tensor->offset) + ",\"dtype\":" + std::to_string(tensor->dtype) +
         ",\"storage_elements\":" + std::to_string(tensor->storage_elements) +
         ",\"storage\":" + to_json(tensor->storage) + "}";
}

Argument::Argument(const char* name, const aclIntArray* array)
    : name(name), json(array ? to_json(array->values) : "null"), handle(array) {}

int prepare(const char* name, const std::vector<Argument>& arguments,
            const std::function<std::function<void()>()>& plan, uint64_t* workspace_size,
            aclOpExecutor** executor) try {
  const std::lock_guard lock(mutex);
  aclOpExecutor planned{name, next_workspace_size, current_device(), stream_of_core_limit(), 0, {}, {}};
  if (calls_awaited > 0) --calls_awaited;
  last_arguments = "{\"operator\":\"" + planned.name + "\"";
  for (const Argument& argument : arguments)
    last_arguments += ",\"" + std::string(argument.name) + "\":" + argument.json;
  last_arguments += ",\"times_determinism_was_set\":" + std::to_string(times_determinism_was_set()) + "}";
  for (const Argument& argument : arguments) {
    if (argument.tensor) check_descriptor(*argument.tensor);
    // CANN first makes a dense copy of a strided tensor.
    if (argument.tensor) planned.bytes_moved += argument.tensor->bytes() * (argument.tensor->is_dense() ? 1 : 3);
    if (argument.handle) planned.handles.push_back(argument.handle);
  }
  require(!injected_failure("prepare"), kTilingFailed, "injected failure");
  planned.compute = plan();
  *workspace_size = planned.workspace_size;
  *executor = track(planned);
  return 0;
} catch (const Refusal& refusal) {
  return report(refusal);
}

int launch(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor, void* stream) try {
  wait_if_held();
  const std::lock_guard lock(mutex);
  require(live_handles.contains(executor), kInternalNull, "the executor is unknown or was used before");
  const aclOpExecutor planned = *executor;
  destroy(executor);
  char thread[16] = "";
  pthread_getname_np(pthread_self(), thread, sizeof thread);
  last_launch = "{\"stream\":" + to_json(stream) + ",\"device\":" + std::to_string(current_device()) +
                ",\"workspace\":" + to_json(workspace) + ",\"core_limits\":[" + to_json(planned.core_limit) + "," +
                to_json(stream_of_core_limit()) + "],\"thread\":\"" + thread + "\"}";

  require(planned.name == name, kInvalidArgument, "the executor belongs to another operator");
  require(device_of_stream(stream) == planned.device, kRuntimeError, "the stream belongs to another device");
  require(workspace_size == planned.workspace_size, kInvalidArgument, "wrong workspace size");
  require(workspace_size == 0 || device_of_memory(workspace, workspace_size) == planned.device, kRuntimeError,
          "the workspace is not in the device's memory");
  for (const void* handle : planned.handles) require(live_handles.contains(handle), kInternalNull, "a handle is dead");
  require(!injected_failure("launch"), kRuntimeError, "injected failure");
  unread_launches += planned.name + " " + std::to_string(planned.bytes_moved) + "\n";
  if (only_counts()) return 0;
  if (workspace_size) std::memset(workspace, 0xff, workspace_size);
  planned.compute();
  return 0;
} catch (const Refusal& refusal) {
  return report(refusal);
}

extern "C" {

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype, const int64_t* strides, int64_t offset,
                           int format, const int64_t* storage_shape, uint64_t storage_rank, void* storage) {
  if (storage_rank != 1 || injected_failure("tensor")) return nullptr;
  return track(
      aclTensor{{shape, shape + rank}, {strides, strides + rank}, offset, *storage_shape, dtype, format, storage});
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t size) {
  return injected_failure("array") ? nullptr : track(aclIntArray{{values, values + size}});
}

aclTensorList* aclCreateTensorList(const aclTensor* const* tensors, uint64_t size) {
  return track(aclTensorList{{tensors, tensors + size}});
}

int aclDestroyTensorList(const aclTensorList* list) {
  if (list) std::ranges::for_each(list->tensors, destroy<aclTensor>);
  return destroy(list);
}

int aclDestroyTensor(const aclTensor* tensor) { return destroy(tensor); }
int aclDestroyIntArray(const aclIntArray* array) { return destroy(array); }
int aclDestroyAclOpExecutor(aclOpExecutor* executor) { return destroy(executor); }

int InitHugeMemThreadLocal(void*, bool) {
  ++open_arenas;
  ++unreleased_arenas;
  return 0;
}

void UnInitHugeMemThreadLocal(void*, bool) { --open_arenas; }
void ReleaseHugeMem(void*, bool) { --unreleased_arenas; }

// Makes the nth next "tensor", "array", "prepare" or "launch" fail.
void stand_in_fail(const char* point, int nth) {
  const std::lock_guard lock(mutex);
  countdowns[point] = nth;
}

// The next launch waits until that many calls have passed their first phase, and then some more.
void stand_in_hold_launch(int calls, int milliseconds) {
  calls_awaited = calls;
  milliseconds_held = milliseconds;
}

// A line for each launch since the last call: its name, and the bytes that it read and wrote.
const char* stand_in_take_launches() {
  const std::lock_guard lock(mutex);
  static std::string taken;
  taken = std::exchange(unread_launches, "");
  return taken.c_str();
}

void stand_in_set_workspace_size(uint64_t bytes) { next_workspace_size = bytes; }

const char* stand_in_state() {
  const std::lock_guard lock(mutex);
  static std::string json;
  json = "{\"arguments\":" + last_arguments + ",\"launch\":" + last_launch +
         ",\"leaks\":{\"handles\":" + std::to_string(live_handles.size()) + ",\"misuses\":" + std::to_string(misuses) +
         ",\"open_arenas\":" + std::to_string(open_arenas) +
         ",\"unreleased_arenas\":" + std::to_string(unreleased_arenas) + "}}";
  return json.c_str();
}

}  // extern "C"
