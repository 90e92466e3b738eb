// What the MoE block's three kernels hand to each other: route, then up, then down.
//
// Each token has top_k + 1 choices, the last being the shared expert. Choice c of token t is
// "pair" t * (top_k + 1) + c. An item is one expert with up to 8 of the pairs that chose it.
// A pair's result does not depend on its item or its place there, and a token's pairs are summed
// in order of choice, so the output is the same however the items fall.
#pragma once

#include <tile.cuh>

namespace graft {

constexpr int kSharedExpert = -1;

struct Item {
  int expert;  // Local index, or kSharedExpert.
  int count;   // Zero in the unused items, which come last.
  int pairs[kGroupTokens];
};

// One projection of every expert. The routed experts' matrices lie one after another.
struct Experts {
  Matrix routed, shared;

  GRAFT_DEVICE Matrix matrix(int expert) const { return expert == kSharedExpert ? shared : routed; }
  static GRAFT_DEVICE int first_row(int expert, int rows) { return max(expert, 0) * rows; }
};

struct MoeParams {
  const bf16* x;
  const float* logits;         // [tokens, experts]
  const float* shared_logits;  // [tokens]
  const int* expert_map;       // Global to local index, -1 for other ranks' experts. May be null.
  const bool* is_padding;      // May be null.
  Experts up, down;
  Item* items;
  float* pair_weights;  // Zero for a pair that is in no item.
  bf16* activations;    // [pairs, width]
  bf16* out;
  Upcoming while_routing, while_summing;
  int x_stride;
  int tokens;
  int hidden;
  int width;
  int shared_width;  // At most `width`: expert parallelism shards only the shared expert.
  int up_before_gate;  // The order of a routed expert's two halves.
  int experts;
  int local_experts;
  int top_k;
  int max_items;
  int up_warps;
  int up_items;
  int prefetch_down;
  int down_warps;
  int down_splits;

  GRAFT_DEVICE int width_of(int expert) const { return expert == kSharedExpert ? shared_width : width; }
};

// The shared expert's items come first and hold every token, padded or not.
constexpr int shared_items(int tokens) { return ceil_div(tokens, kGroupTokens); }

}  // namespace graft
