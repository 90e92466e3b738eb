// A state kept as a checkpoint and a ring of the tokens since, in the pages of vLLM's ReplaySSM.
//
// A row of the ring holds a token's key k, its solved update d, and the logarithm G of all decay
// from the checkpoint to that token. After the rows 0 to n, the state is
//
//   exp(G[n]) checkpoint + sum over j of exp(G[n] - G[j]) d[j] k[j]'.
//
// With drafts, vLLM moves each slot's cursor once it knows which tokens were accepted. Without
// them the rows start at 0, and each head keeps their count in place of its last row's G.
#pragma once

#include "step.cuh"

namespace graft::ring {

constexpr int kMaxWindow = kWarp;  // A lane holds a row's G.

struct Cursor {
  int start, count;
};

struct Ring {
  float* updates;  // [slots, value heads, rows, V]
  float* keys;     // [slots, key heads, rows, K]
  float* logs;     // [slots, value heads, rows]
  int* cursors;    // [slots, 2], or null without drafts.
  int64_t updates_stride, keys_stride, logs_stride, cursors_stride;
  int rows;
  int window;  // The most rows that are live at once.

  GRAFT_DEVICE float* update(int slot, int head, int row) const {
    return updates + slot * updates_stride + (head * rows + row) * kHead;
  }
  GRAFT_DEVICE float* key(int slot, int key_head, int row) const {
    return keys + slot * keys_stride + (key_head * rows + row) * kHead;
  }
  GRAFT_DEVICE float* log(int slot, int head, int row) const {
    return logs + slot * logs_stride + head * rows + row;
  }
  GRAFT_DEVICE float* own_count(int slot, int head) const { return log(slot, head, rows - 1); }
  GRAFT_DEVICE int wrapped(int row) const { return row < rows ? row : row - rows; }

  // It lies within the ring even in a page that no prompt has written, as in a warm-up.
  GRAFT_DEVICE Cursor cursor(int slot, int head) const {
    if (!cursors) return {0, int(fminf(fmaxf(load_from_l2(own_count(slot, head)), 0.0f), window))};
    const int* pair = cursors + slot * cursors_stride;
    return {min(max(load_from_l2(pair), 0), rows - 1), min(max(load_from_l2(pair + 1), 0), window)};
  }
};

struct Row {
  const float *key, *update;
};

// Takes the checkpoint through so many rows, and returns the last one's G. Lane j gives row j's.
template <class RowAt>
GRAFT_DEVICE float replay(State& state, int count, float own_log, RowAt row_at) {
  if (count == 0) return 0.0f;
  const float last = __shfl_sync(kAllLanes, own_log, count - 1);
  const float own_weight = expf(last - own_log);
  state.scale(expf(last));
#pragma unroll 1
  for (int j = 0; j < count; ++j) {
    const Row row = row_at(j);
    state.add(row.key, row.update, __shfl_sync(kAllLanes, own_weight, j));
  }
  return last;
}

}  // namespace graft::ring
