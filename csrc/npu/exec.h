// EXEC_NPU_CMD(aclnnName, arguments...) runs an aclnn operator on the current stream of its tensors' device.
//
// The arguments are checked at compile time against the prototype in aclnn.h. A tensor parameter takes an at::Tensor
// (undefined means absent) or nullptr, an array an at::IntArrayRef or nullptr, a string a const char*, and a number
// exactly its own C type.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <memory>
#include <thread>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "npu/aclnn.h"
#include "npu/symbols.h"

#define EXEC_NPU_CMD(name, ...)                                                                                  \
  do {                                                                                                           \
    static const ::mindiesd::npu::EntryPoint entry_point(#name, ::mindiesd::npu::release_with(#name));           \
    ::mindiesd::npu::execute<decltype(::mindiesd::npu::cann::name##GetWorkspaceSize)>(entry_point, __VA_ARGS__); \
  } while (false)

namespace mindiesd::npu {

// The first phase has refused a call, so nothing was launched and another may be tried.
struct Refused : c10::Error {
  using c10::Error::Error;
};

// While one exists, this thread's calls wait for the task queue and then launch outside it. A launch that fails then
// raises at once, and leaves the queue working.
struct OutsideTheQueue {
  OutsideTheQueue();
  ~OutsideTheQueue();
};

// Both phases of an operator. Construction raises if CANN lacks either.
struct EntryPoint {
  EntryPoint(const char* name, const char* since);

  const char* name;
  void* prepare;
  cann::Launch* launch;
};

// Owns the descriptors and the executor of one call, until it is launched or abandoned. The launch may happen on the
// queue's thread, so it must own no tensor: freeing one there can deadlock with torch_npu's allocator.
class Call {
 public:
  explicit Call(const EntryPoint& entry);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { release(); }

  aclTensor* describe(const at::Tensor& tensor);
  aclIntArray* describe(at::IntArrayRef values);
  std::nullptr_t describe(std::nullptr_t) { return nullptr; }
  char* describe(const char* text);

  // Checks the first phase's status, and queues the second.
  static void submit(const std::shared_ptr<Call>& call, cann::Status prepared, at::Device device);

  uint64_t workspace_size = 0;
  aclOpExecutor* executor = nullptr;

 private:
  int launch(void* workspace);
  void release();

  const EntryPoint& entry_;
  const aclrtStream stream_;
  std::vector<aclTensor*> tensors_;
  std::vector<aclIntArray*> arrays_;
  std::vector<std::unique_ptr<std::string>> strings_;
  const std::thread::id caller_ = std::this_thread::get_id();
  bool released_ = false;
};

// CANN's per-thread arena for descriptors, where it has one.
struct DescriptorArena {
  DescriptorArena();
  ~DescriptorArena();
};

template <typename Parameter, typename Argument>
Parameter convert(Call& call, const Argument& argument) {
  if constexpr (std::is_arithmetic_v<Parameter>) {
    static_assert(std::is_same_v<Parameter, Argument>, "EXEC_NPU_CMD: a number must have the prototype's exact type");
    return argument;
  } else {
    static_assert(!std::is_arithmetic_v<Argument>, "EXEC_NPU_CMD: the prototype has no number here");
    return call.describe(argument);
  }
}

template <typename... Parameters, typename... Arguments, size_t... I>
cann::Status prepare(cann::Status (*function)(Parameters...), Call& call, std::index_sequence<I...>,
                     const Arguments&... arguments) {
  static_assert(sizeof...(Arguments) + 2 == sizeof...(Parameters), "EXEC_NPU_CMD: wrong number of arguments");
  return function(convert<std::tuple_element_t<I, std::tuple<Parameters...>>>(call, arguments)..., &call.workspace_size,
                  &call.executor);
}

template <typename Prototype, typename... Rest>
void execute(const EntryPoint& entry, const at::Tensor& first, const Rest&... rest) {
  const c10::DeviceGuard guard(first.device());
  const DescriptorArena arena;
  const auto call = std::make_shared<Call>(entry);
  const cann::Status status = prepare(reinterpret_cast<Prototype*>(entry.prepare), *call,
                                      std::make_index_sequence<1 + sizeof...(Rest)>{}, first, rest...);
  Call::submit(call, status, first.device());
}

// Raises if the tensor is stored in a private format such as NZ, which strides do not describe.
void check_plain_format(const at::Tensor& tensor, const char* name);

bool is_capturing_a_graph(at::Device device);

// The chip's name, such as "Ascend910B3".
std::string chip_name();

enum class Chip { kOlder, kA2OrA3, k950 };
Chip chip();

}  // namespace mindiesd::npu
