// Devices, memory, streams and events: as much of libascendcl as torch_npu needs. All work is done at once.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "stand_in.h"

namespace {

constexpr int kDevices = 2, kNoContext = 107002, kUnjoinedStream = 107025, kOutOfMemory = 207001;
constexpr size_t kDeviceBytes = size_t{8} << 30;

struct Allocation {
  size_t bytes;
  int device;
};

thread_local int device = -1;
thread_local std::string recent_message;
thread_local const void* limiting_stream;
bool is_only_counting, is_capturing;
std::atomic<int> deterministic_settings;
int contexts[kDevices];
std::mutex allocations_mutex;
// Never destroyed: torch_npu frees memory while the process exits.
auto& allocations = *new std::map<const char*, Allocation>;

// A stream that waits for a captured event becomes part of the capture, and must be joined again before it ends.
std::mutex streams_mutex;
auto& recording_streams = *new std::map<const void*, const void*>;
auto& unjoined_streams = *new std::set<const void*>;
const void* captured_stream;

void* aligned(size_t bytes) { return std::aligned_alloc(512, (bytes / 512 + 1) * 512); }

int new_handle(void** handle) {
  *handle = new int(device);
  return 0;
}

}  // namespace

int times_determinism_was_set() { return deterministic_settings; }
bool only_counts() { return is_only_counting; }
const void* stream_of_core_limit() { return limiting_stream; }
int current_device() { return device; }
int device_of_stream(const void* stream) { return stream ? *static_cast<const int*>(stream) : -1; }

int device_of_memory(const void* address, size_t bytes) {
  const std::lock_guard lock(allocations_mutex);
  auto found = allocations.upper_bound(static_cast<const char*>(address));
  if (found == allocations.begin()) return -1;
  --found;
  return static_cast<const char*>(address) + bytes <= found->first + found->second.bytes ? found->second.device : -1;
}

int report(const Refusal& refusal) {
  recent_message = "stand-in: " + refusal.message;
  return refusal.status;
}

#define SUCCEEDS(name) \
  int name() { return 0; }

extern "C" {

const char* aclrtGetSocName() {
  const char* name = std::getenv("STAND_IN_CHIP");
  return name ? name : "Ascend910B3";
}

const char* aclGetRecentErrMsg() { return recent_message.c_str(); }

int aclrtGetDeviceCount(uint32_t* count) {
  *count = kDevices;
  return 0;
}

int aclrtSetDevice(int id) {
  if (id < 0 || id >= kDevices) return report({kInvalidArgument, "no such device"});
  device = id;
  return 0;
}

int aclrtGetDevice(int* id) {
  if (device < 0) return kNoContext;
  *id = device;
  return 0;
}

int aclrtGetCurrentContext(void** context) {
  if (device < 0) return kNoContext;
  *context = &contexts[device];
  return 0;
}

int aclrtSetCurrentContext(void* context) { return aclrtSetDevice(static_cast<int*>(context) - contexts); }

int aclrtMalloc(void** address, size_t bytes, int) {
  if (bytes > kDeviceBytes) return report({kOutOfMemory, "out of device memory"});
  *address = aligned(bytes);
  if (!only_counts()) std::memset(*address, 0xff, bytes);  // NaN in every floating-point type
  const std::lock_guard lock(allocations_mutex);
  allocations[static_cast<char*>(*address)] = {bytes, device};
  return 0;
}

int aclrtMallocAlign32(void** address, size_t bytes, int policy) { return aclrtMalloc(address, bytes, policy); }

int aclrtFree(void* address) {
  const std::lock_guard lock(allocations_mutex);
  allocations.erase(static_cast<char*>(address));
  std::free(address);
  return 0;
}

int aclrtMallocHost(void** address, size_t bytes) {
  *address = aligned(bytes);
  return 0;
}

int aclrtFreeHost(void* address) {
  std::free(address);
  return 0;
}

int aclrtMemcpy(void* target, size_t capacity, const void* source, size_t bytes, int) {
  if (bytes > capacity) return report({kInvalidArgument, "the copy exceeds its destination"});
  std::memmove(target, source, bytes);
  return 0;
}

int aclrtMemcpyAsync(void* target, size_t capacity, const void* source, size_t bytes, int kind, void*) {
  return aclrtMemcpy(target, capacity, source, bytes, kind);
}

int aclrtCreateStream(void** stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(void** stream, uint32_t, uint32_t) { return new_handle(stream); }
int aclrtCreateEventWithFlag(void** event, uint32_t) { return new_handle(event); }
int aclrtCreateEventExWithFlag(void** event, uint32_t) { return new_handle(event); }

int aclrtQueryEventStatus(void*, int* status) {
  *status = 1;  // complete
  return 0;
}

int aclrtGetSysParamOpt(int, int64_t* value) {
  *value = 0;
  return 0;
}

int aclrtCtxSetSysParamOpt(int option, int64_t) {
  deterministic_settings += option == 0;
  return 0;
}

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  *free = *total = kDeviceBytes;
  return 0;
}

int aclGetDeviceCapability(uint32_t, int, int64_t* value) {
  *value = 20;
  return 0;
}

int aclrtUseStreamResInCurrentThread(void* stream) {
  limiting_stream = stream;
  return 0;
}

int aclmdlRICaptureGetInfo(void*, int* status, void**) {
  *status = is_capturing;
  return 0;
}

int aclrtRecordEvent(void* event, void* stream) {
  const std::lock_guard lock(streams_mutex);
  if (is_capturing) recording_streams[event] = stream;
  if (is_capturing && !captured_stream) captured_stream = stream;
  return 0;
}

int aclrtStreamWaitEvent(void* stream, void* event) {
  const std::lock_guard lock(streams_mutex);
  if (!recording_streams.contains(event)) return 0;
  unjoined_streams.erase(recording_streams[event]);
  if (stream != captured_stream) unjoined_streams.insert(stream);
  return 0;
}

void stand_in_only_count(bool on) { is_only_counting = on; }

// Returns the status with which CANN would end the capture.
int stand_in_pretend_to_capture(bool on) {
  const std::lock_guard lock(streams_mutex);
  is_capturing = on;
  captured_stream = nullptr;
  recording_streams.clear();
  return std::exchange(unjoined_streams, {}).empty() ? 0 : kUnjoinedStream;
}

SUCCEEDS(aclrtSetStreamResLimit)
SUCCEEDS(aclrtResetStreamResLimit)
SUCCEEDS(aclInit)
SUCCEEDS(aclFinalize)
SUCCEEDS(aclAppLog)
SUCCEEDS(aclSetCompileopt)
SUCCEEDS(aclrtSetDeviceSatMode)
SUCCEEDS(aclrtSetStreamOverflowSwitch)
SUCCEEDS(aclrtSetOpExecuteTimeOut)
SUCCEEDS(aclrtResetDevice)
SUCCEEDS(aclrtSynchronizeStream)
SUCCEEDS(aclrtSynchronizeStreamWithTimeout)
SUCCEEDS(aclrtSynchronizeDeviceWithTimeout)
SUCCEEDS(aclrtSynchronizeEvent)
SUCCEEDS(aclrtResetEvent)
SUCCEEDS(aclrtDestroyStream)
SUCCEEDS(aclrtDestroyStreamForce)
SUCCEEDS(aclrtDestroyEvent)

}  // extern "C"

bool is_ascend950() { return std::string(aclrtGetSocName()).starts_with("Ascend950"); }

bool is_cann_8_5() {
  const char* release = std::getenv("STAND_IN_CANN");
  return release && std::string(release) == "8.5";
}
