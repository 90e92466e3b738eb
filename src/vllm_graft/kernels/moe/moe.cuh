// What the MoE block's kernels hand to each other: route, then up, then down.
//
// Each token has top_k + 1 choices, the last being the shared expert. Choice c of token t is
// "pair" t * (top_k + 1) + c. An item is one expert with up to 8 of the pairs that chose it.
// A pair's result does not depend on its item or its place there, and a token's pairs are summed
// in order of choice, so the output is the same however the items fall.
#pragma once

#include <choose.cuh>
#include <tile.cuh>

namespace graft {

constexpr int kSharedExpert = -1;

struct Item {
  int16_t expert;  // Local index, or kSharedExpert.
  int16_t count;
  int16_t pairs[kGroupTokens];

  // The pair in this lane's column of the product. Spare columns repeat the last one.
  GRAFT_DEVICE int lane_pair() const { return pairs[min(lane_row(), count - 1)]; }
};

// It is followed by its items. The shared expert's come first and hold every token, padded or not.
struct Plan {
  int count;

  GRAFT_DEVICE Item* items() { return reinterpret_cast<Item*>(this + 1); }
};

constexpr int plan_bytes(int max_items) { return sizeof(Plan) + max_items * sizeof(Item); }
constexpr int shared_items(int tokens) { return ceil_div(tokens, kGroupTokens); }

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
  Plan* plan;
  float* pair_weights;  // Zero for a pair that is in no item.
  int* pair_experts;    // Local index, or -1. Only large batches use it.
  bf16* activations;    // [pairs, width]
  bf16* out;
  int guessed_bytes;
  int x_stride;
  int tokens;
  int hidden;
  int width;
  int shared_width;    // At most `width`, as expert parallelism shards only this one. May be 0.
  int up_before_gate;  // The order of a routed expert's two halves.
  int interleaved;     // Whether they alternate in runs of 32 rows.
  int experts;
  int local_experts;
  int top_k;
  int max_items;
  int up_blocks;
  int up_stages;
  int up_copies_plan;
  int down_warps;
  int folds_choice;  // For one token: there is no route kernel, and each block plans for itself.

  GRAFT_DEVICE int width_of(int expert) const {
    return expert == kSharedExpert ? shared_width : width;
  }
};

// The whole block copies what the route kernel wrote into shared memory.
GRAFT_DEVICE void copy_routing(void* to, const void* from, int bytes) {
#pragma unroll 4
  for (int word = threadIdx.x; word < bytes / 4; word += blockDim.x) {
    static_cast<int*>(to)[word] = load_from_l2(static_cast<const int*>(from) + word);
  }
}

template <class T>
struct InL2 {
  const T* values;
  GRAFT_DEVICE T operator[](int i) const { return load_from_l2(values + i); }
};

// One warp plans for a batch of one token, and returns the weight of this lane's pair.
GRAFT_DEVICE float plan_one_token(const MoeParams& p, Plan& plan) {
  const InL2<float> logits = {p.logits};
  const float shared_logit = load_from_l2(p.shared_logits);
  const bool real = !(p.is_padding && load_from_l2(reinterpret_cast<const uint8_t*>(p.is_padding)));
  const Choice choice = p.experts <= 8 * kWarp
                            ? choose<8>(logits, p.experts, p.top_k)
                            : choose<kMaxExperts / kWarp>(logits, p.experts, p.top_k);
  const int expert = real && lane_id() < p.top_k ? local_index(p, choice.expert) : -1;
  const bool is_routed = expert >= 0, is_shared = lane_id() == p.top_k;
  const uint32_t routed = __ballot_sync(kAllLanes, is_routed);
  if (is_routed || is_shared) {
    Item& item = plan.items()[is_shared ? 0 : 1 + __popc(routed & ((1u << lane_id()) - 1))];
    item.expert = is_shared ? kSharedExpert : expert;
    item.count = 1, item.pairs[0] = lane_id();
  }
  if (is_shared) plan.count = 1 + __popc(routed);
  return is_routed ? choice.weight : is_shared && real ? sigmoid(shared_logit) : 0.0f;
}

const char* launch_up(const MoeParams& p, void* stream);
const char* launch_down(const MoeParams& p, void* stream);

}  // namespace graft
