// The two forms of a block selection, index tables and a dense mask. Conversions never synchronise with the host.
#pragma once

#include "ops/attention.h"

namespace mindiesd {

bool index_checks_requested();  // MINDIESD_CHECK_INDICES

// Reads the tables on the host and raises on a count or index out of range. On the NPU it also raises on rows that
// are not strictly ascending, which CANN mishandles.
void check_table_values(const Attention& call, const BlockTables& tables);

// The run's own blocks of a mask: [samples, heads, q_blocks, kv_blocks].
at::Tensor blocks_of(const SampleRun& run, const at::Tensor& mask);

BlockTables tables_from_mask(const Attention& call, const at::Tensor& mask);
at::Tensor mask_from_tables(const Attention& call, const BlockTables& tables);  // skips entries out of range

}  // namespace mindiesd
