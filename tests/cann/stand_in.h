// A host-memory stand-in for CANN, for tests only. It shares no code with the product.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

constexpr int kNullArgument = 161001, kInvalidArgument = 161002, kRuntimeError = 361001;
constexpr int kTilingFailed = 561002, kNoKernel = 561003, kInternalNull = 561103;
enum DataType { kFloat32 = 0, kFloat16 = 1, kInt8 = 2, kUint8 = 4, kInt64 = 9, kBool = 12, kBFloat16 = 27 };
enum SmallFloatType { kFloat8E4M3 = 36, kFloat8E8M0 = 37 };

struct aclTensor {
  std::vector<int64_t> shape, strides;
  int64_t offset, storage_elements;
  int dtype, format;
  void* storage;

  int64_t rank() const { return shape.size(); }
  int64_t item_bytes() const;
  int64_t bytes() const;
  bool is_dense() const;
  // Both throw on an index outside the tensor.
  double get(std::span<const int64_t> index) const;
  void set(std::span<const int64_t> index, double value) const;
  double get(std::initializer_list<int64_t> index) const { return get(std::span(index)); }
  void set(std::initializer_list<int64_t> index, double value) const { set(std::span(index), value); }
  void poison() const;
};

double rounded_to(int dtype, double value);  // a 16-bit one

struct aclIntArray {
  std::vector<int64_t> values;
};

struct aclTensorList {
  std::vector<const aclTensor*> tensors;
};

struct aclOpExecutor {
  std::string name;
  uint64_t workspace_size;
  int device;
  const void* core_limit;
  int64_t bytes_moved;
  std::vector<const void*> handles;  // must still be alive at launch
  std::function<void()> compute;
};

struct Refusal {
  int status;
  std::string message;
};

inline void require(bool condition, int status, const char* message) {
  if (!condition) throw Refusal{status, message};
}

// runtime.cpp
bool is_ascend950();
bool is_cann_8_5();
int times_determinism_was_set();
bool only_counts();  // nothing is computed and no device memory is touched, so that sizes can be a real model's
const void* stream_of_core_limit();  // the stream whose core limit this thread has taken on
int current_device();
int device_of_memory(const void* address, size_t bytes);  // -1 unless inside one device allocation
int device_of_stream(const void* stream);
int report(const Refusal& refusal);  // keeps the message for aclGetRecentErrMsg, and returns the status

// descriptors.cpp: the first phase. `plan` validates the arguments and returns the work of the second.
struct Argument {
  const char* name;
  std::string json;
  const void* handle = nullptr;
  const aclTensor* tensor = nullptr;

  Argument(const char* name, const aclTensor* tensor);
  Argument(const char* name, const aclIntArray* array);
  Argument(const char* name, const char* text) : name(name), json(text ? '"' + std::string(text) + '"' : "null") {}
  Argument(const char* name, int64_t number) : name(name), json(std::to_string(number)) {}
  Argument(const char* name, double number) : name(name), json(std::to_string(number)) {}
};
#define ARG(name) Argument(#name, name)

int prepare(const char* name, const std::vector<Argument>& arguments,
            const std::function<std::function<void()>()>& plan, uint64_t* workspace_size, aclOpExecutor** executor);
int launch(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor, void* stream);

#define DEFINE_LAUNCH(name)                                                                    \
  extern "C" int name(void* workspace, uint64_t size, aclOpExecutor* executor, void* stream) { \
    return launch(#name, workspace, size, executor, stream);                                   \
  }
