#include "npu/exec.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include <iostream>

#include "npu/symbols.h"
#include "ops/check.h"

// Null where CANN lacks the function.
#define CANN_OPTIONAL(name)                                                                   \
  [] {                                                                                        \
    static const auto function = reinterpret_cast<decltype(&cann::name)>(find_symbol(#name)); \
    return function;                                                                          \
  }()

#define CANN_REQUIRED(name)                                                                             \
  [] {                                                                                                  \
    static const auto function = reinterpret_cast<decltype(&cann::name)>(require_symbol(#name, "8.0")); \
    return function;                                                                                    \
  }()

#define RUNTIME_OPTIONAL(name)                                                                   \
  [] {                                                                                           \
    static const auto function = reinterpret_cast<decltype(&cann::name)>(runtime_symbol(#name)); \
    return function;                                                                             \
  }()

// Weak, because older releases of torch_npu do not export them.
namespace c10_npu {
[[gnu::weak]] uint32_t GetDeterministicLevel();
}
namespace at_npu::native {
[[gnu::weak]] void ApplyDeterministicLevel(int64_t level, bool is_deterministic, bool is_aclnn);
}

namespace mindiesd::npu {
namespace {

thread_local bool is_outside_the_queue = false;

void* require_symbol(const std::string& name, const char* since) {
  void* address = find_symbol(name);
  TORCH_CHECK(address, name, " was not found (", searched_libraries(), "). It needs CANN ", since,
              " or later with its operator package, and CANN's set_env.sh sourced");
  return address;
}

// For functions of the runtime library, which torch_npu has already loaded.
void* runtime_symbol(const char* name) {
  static void* const runtime = dlopen("libascendcl.so", RTLD_LAZY);
  return runtime ? dlsym(runtime, name) : nullptr;
}

// Tiling and launching read the limit on cores from their own thread.
void adopt_core_limit(aclrtStream stream) {
  if (const auto adopt = RUNTIME_OPTIONAL(aclrtUseStreamResInCurrentThread)) adopt(stream);
}

const char* runtime_text(const char* function_name) {
  const auto function = reinterpret_cast<const char* (*)()>(runtime_symbol(function_name));
  return function ? function() : nullptr;
}

// The message is per thread, so read it on the thread that failed.
std::string describe_failure(const std::string& function, cann::Status status) {
  const char* message = runtime_text("aclGetRecentErrMsg");
  return c10::str(function, " failed with status ", status, ": ", message ? message : "CANN gave no message");
}

aclDataType acl_dtype(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return ACL_FLOAT;
    case at::kHalf:
      return ACL_FLOAT16;
    case at::kBFloat16:
      return ACL_BF16;
    case at::kChar:
      return ACL_INT8;
    case at::kBool:
      return ACL_BOOL;
    case at::kLong:
      return ACL_INT64;
    // By number, because older headers lack these names.
    case at::kFloat8_e4m3fn:
      return static_cast<aclDataType>(36);
    case at::kFloat8_e8m0fnu:
      return static_cast<aclDataType>(37);
    default:
      TORCH_CHECK(false, "no aclnn operator of mindiesd takes ", type, " tensors");
  }
}

aclFormat format_for_rank(int64_t rank) {
  return rank == 3 ? ACL_FORMAT_NCL : rank == 4 ? ACL_FORMAT_NCHW : rank == 5 ? ACL_FORMAT_NCDHW : ACL_FORMAT_ND;
}

}  // namespace

EntryPoint::EntryPoint(const char* name, const char* since)
    : name(name),
      prepare(require_symbol(std::string(name) + "GetWorkspaceSize", since)),
      launch(reinterpret_cast<cann::Launch*>(require_symbol(name, since))) {}

DescriptorArena::DescriptorArena() {
  if (const auto open = CANN_OPTIONAL(InitHugeMemThreadLocal)) open(nullptr, false);
}

DescriptorArena::~DescriptorArena() {
  if (const auto close = CANN_OPTIONAL(UnInitHugeMemThreadLocal)) close(nullptr, false);
}

OutsideTheQueue::OutsideTheQueue() { is_outside_the_queue = true; }
OutsideTheQueue::~OutsideTheQueue() { is_outside_the_queue = false; }

// stream(true) drains the task queue. Other calls keep their order by going through it.
Call::Call(const EntryPoint& entry)
    : entry_(entry), stream_(c10_npu::getCurrentNPUStream().stream(is_outside_the_queue)) {
  if (c10_npu::check_enqueue_need_use(stream_)) adopt_core_limit(stream_);
  if (at_npu::native::ApplyDeterministicLevel && c10_npu::GetDeterministicLevel) {
    at_npu::native::ApplyDeterministicLevel(c10_npu::GetDeterministicLevel(),
                                            at::globalContext().deterministicAlgorithms(), /*is_aclnn=*/true);
  }
}

aclTensor* Call::describe(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  check_plain_format(tensor, "an input");
  const int64_t storage_elements = tensor.storage().nbytes() / tensor.element_size();
  aclTensor*& handle = tensors_.emplace_back();
  handle =
      CANN_REQUIRED(aclCreateTensor)(tensor.sizes().data(), tensor.dim(), acl_dtype(tensor.scalar_type()),
                                     tensor.strides().data(), tensor.storage_offset(), format_for_rank(tensor.dim()),
                                     &storage_elements, 1, const_cast<void*>(tensor.storage().data()));
  TORCH_CHECK(handle, "aclCreateTensor failed for an argument of ", entry_.name);
  return handle;
}

aclIntArray* Call::describe(at::IntArrayRef values) {
  aclIntArray*& handle = arrays_.emplace_back();
  handle = CANN_REQUIRED(aclCreateIntArray)(values.data(), values.size());
  TORCH_CHECK(handle, "aclCreateIntArray failed for an argument of ", entry_.name);
  return handle;
}

char* Call::describe(const char* text) { return strings_.emplace_back(std::make_unique<std::string>(text))->data(); }

void Call::submit(const std::shared_ptr<Call>& call, cann::Status prepared, at::Device device) {
  if (prepared != 0) {
    throw Refused({__func__, __FILE__, __LINE__},
                  describe_failure(std::string(call->entry_.name) + "GetWorkspaceSize", prepared));
  }
  // It is freed on this thread as soon as the launch is queued. The allocator reuses it only for later work on the
  // same stream.
  at::Tensor workspace;
  if (call->workspace_size > 0) {
    workspace = at::empty({static_cast<int64_t>(call->workspace_size)}, at::device(device).dtype(at::kByte));
  }
  void* const address = workspace.defined() ? workspace.data_ptr() : nullptr;
  if (is_outside_the_queue) {
    call->launch(address);
    return;
  }
  at_npu::native::OpCommand::RunOpApi(call->entry_.name, [call, address] {
    if (c10_npu::check_dequeue_need_use(call->stream_)) adopt_core_limit(call->stream_);
    return call->launch(address);
  });
}

int Call::launch(void* workspace) {
  // The queue keeps its copy of the closure long after this.
  const auto release_now = c10::make_scope_exit([this] { release(); });
  TORCH_CHECK(!released_, entry_.name, " cannot be launched twice");
  const cann::Status status = entry_.launch(workspace, workspace_size, std::exchange(executor, nullptr), stream_);
  if (status == 0) return 0;
  const std::string message = describe_failure(entry_.name, status);
  // On the queue's thread torch_npu swallows the exception, and later raises one that only points to the output.
  if (std::this_thread::get_id() != caller_) std::cerr << "mindiesd: " << message << std::endl;
  TORCH_CHECK(false, message);
}

void Call::release() {
  if (std::exchange(released_, true)) return;
  // A launch consumes its executor, so one that remains was abandoned between the phases.
  if (const auto destroy = CANN_OPTIONAL(aclDestroyAclOpExecutor); destroy && executor) destroy(executor);
  for (aclTensor* tensor : tensors_) {
    if (const auto destroy = CANN_OPTIONAL(aclDestroyTensor); destroy && tensor) destroy(tensor);
  }
  for (aclIntArray* array : arrays_) {
    if (const auto destroy = CANN_OPTIONAL(aclDestroyIntArray); destroy && array) destroy(array);
  }
  if (const auto release_arena = CANN_OPTIONAL(ReleaseHugeMem)) release_arena(nullptr, false);
}

void check_plain_format(const at::Tensor& tensor, const char* name) {
  const int64_t format = at_npu::native::get_npu_format(tensor);
  CHECK_ARGUMENT(format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW || format == ACL_FORMAT_NHWC ||
                     format == ACL_FORMAT_NCL || format == ACL_FORMAT_NCDHW,
                 name, " must be in a plain NPU format, got private format ", format,
                 "; convert it with torch_npu.npu_format_cast(tensor, 2)");
}

bool is_capturing_a_graph(at::Device device) {
  const auto ask = RUNTIME_OPTIONAL(aclmdlRICaptureGetInfo);
  int status = 0;
  void* model = nullptr;
  return ask && ask(c10_npu::getCurrentNPUStream(device.index()).stream(false), &status, &model) == 0 && status != 0;
}

std::string chip_name() {
  const char* name = runtime_text("aclrtGetSocName");
  TORCH_CHECK(name, "CANN does not know the chip's name");
  return name;
}

Chip chip() {
  static const Chip family = [name = chip_name()] {
    if (name.starts_with("Ascend950") || name.starts_with("Ascend910_95")) return Chip::k950;  // its name in CANN 8.5
    // The first generation's "Ascend910B" has no number after it.
    const bool is_a2 = name.starts_with("Ascend910B") && name != "Ascend910B";
    return is_a2 || name.starts_with("Ascend910_93") ? Chip::kA2OrA3 : Chip::kOlder;
  }();
  return family;
}

}  // namespace mindiesd::npu
