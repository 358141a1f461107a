// The interface of the Hopper attention kernel. Only binding.cpp includes a torch header.
#pragma once

#include <cstdint>

namespace mindiesd::hopper {

constexpr int kTile = 128;  // queries, and keys, per step

// [samples, heads, tokens or blocks, channels or entries], with strides in elements.
struct View {
  void* data;
  int64_t strides[4];
};

struct Table {
  View view;
  bool is_int64;
};

// Samples of equal lengths. The head size is 64 or 128, and the scale is positive. Query, key and value have
// contiguous channels, and addresses and strides that are multiples of 16 bytes.
struct Problem {
  View query, key, value, out, lse;
  Table indices, counts;
  int samples, heads, kv_heads, q_len, kv_len, head_dim, width;
  int tiles_per_q_block, tiles_per_kv_block;
  float scale;
  bool is_bfloat16, may_have_bad_rows;
};

int64_t workspace_bytes(const Problem& problem);

// Returns null, or what went wrong. It only queues work, so it can be captured in a graph.
const char* launch(const Problem& problem, void* workspace, int device, void* stream);

}  // namespace mindiesd::hopper
