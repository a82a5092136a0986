// Where a step's tokens stand in their sequences and in the cache, as in kernels/metadata.py.
#pragma once

#include <cstdint>

// One layer's part of every block.
struct LayerCache {
  char* memory;
  int64_t stride, bytes;  // from one block to the next, and in each
  int64_t table;

  char* block(int64_t number) const { return memory + number * stride; }
};

// A step, as the layers of one block table see it.
struct Batch {
  int64_t rows, sequences, table_size, block_size;  // the block size is a multiple of 16
  const int64_t *positions, *slots, *row_starts, *block_tables;
  const int64_t* lora_slots;  // may be null, as may all that follow
  const int64_t *last_keys, *rotary_shifts;
  const int64_t *state_blocks, *state_reads, *state_writes;  // a negative state is none
  int64_t blocks_in_a_state;
};
