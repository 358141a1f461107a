// Which key blocks each query block attends to.
#pragma once

#include "ops/attention.h"

namespace mindiesd {

constexpr int64_t kMaxPairs = int64_t{1} << 32;  // of blocks, over all samples and heads
// A mask's key blocks are sorted as float32 numbers.
constexpr int64_t kMaxMaskColumns = int64_t{1} << 24;

// A checked selection. It keeps the form that it came in, and a device asks for the one that it needs. Conversions
// never wait for the device.
class BlockTables {
 public:
  struct Lists {
    at::Tensor indices;  // [table_rows, q_heads, width], int32 or int64
    at::Tensor counts;   // [table_rows, q_heads]
  };

  static BlockTables of_lists(const Attention& call, const at::Tensor& indices, const at::Tensor& counts);
  static BlockTables of_mask(const Attention& call, const OptionalTensor& mask);  // absent means dense

  // As the internal operators take it: lists if there are counts.
  static BlockTables of(const Attention& call, const OptionalTensor& blocks, const OptionalTensor& counts);

  bool has_lists() const { return lists_.indices.defined(); }
  Lists lists() const;
  at::Tensor bad_rows(
      const SampleRun& run) const;  // of lists: [samples, heads, q_blocks], true for a value out of range
  at::Tensor mask() const;          // boolean [samples, q_heads, q_blocks, kv_blocks]; entries out of range are skipped

 private:
  explicit BlockTables(const Attention& call) : call_(call) {}

  const Attention& call_;
  Lists lists_;
  at::Tensor mask_;
};

// The run's own blocks of a mask: [samples, heads, q_blocks, kv_blocks].
at::Tensor blocks_of(const SampleRun& run, const at::Tensor& mask);

}  // namespace mindiesd
