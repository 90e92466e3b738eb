// Picks each token's experts and gathers the pairs into items. One block; a warp takes a token.
#include "moe.cuh"

namespace graft {

constexpr int kMaxExperts = 512;
constexpr int kTokensPerWarp = 4;

struct RouteShared {
  int pairs_of[kMaxExperts];
  int first_item[kMaxExperts];
  int local_index[kMaxExperts];
  int items;
};

struct Choice {
  int expert;
  float weight;
};

// Lane c < top_k gets the c-th best expert and its share of the softmax over those chosen.
//
// A key is an expert's distance below the best logit, in fixed point, above its index. Keys are
// distinct whatever the logits hold, and the next choice is the least key past the last one.
// Distances resolve 4e-6, about the logits' own error, and saturate where the softmax is 1e-13.
template <int kPerLane>
GRAFT_DEVICE Choice choose(const float* logits, int experts, int top_k) {
  constexpr float kUnit = 1 << 18, kFarthest = 31;
  float own[kPerLane], best = -INFINITY;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarp + lane_id();
    own[i] = expert < experts ? logits[expert] : -INFINITY;
    best = fmaxf(best, own[i]);
  }
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, distance));
  }
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const uint32_t below = fminf(best - own[i], kFarthest) * kUnit;
    keys[i] = below * kMaxExperts + i * kWarp + lane_id();
  }

  uint32_t floor = 0, chosen = 0;
#pragma unroll 1
  for (int choice = 0; choice < top_k; ++choice) {
    uint32_t least = ~0u;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) least = min(least, keys[i] - floor);  // Taken keys wrap.
    const uint32_t key = floor + __reduce_min_sync(kAllLanes, least);
    if (lane_id() == choice) chosen = key;
    floor = key + 1;
  }
  const float odds = lane_id() < top_k ? expf(float(chosen / kMaxExperts) / -kUnit) : 0.0f;
  return {int(chosen % kMaxExperts), __fdividef(odds, sum_lanes(odds))};
}

GRAFT_DEVICE void place(Item* items, int expert, int rank, int pairs, int pair) {
  Item& item = items[rank / kGroupTokens];
  item.pairs[rank % kGroupTokens] = pair;
  if (rank % kGroupTokens == 0) {
    item.expert = expert;
    item.count = min(pairs - rank, kGroupTokens);
  }
}

template <int kPerLane>
GRAFT_KERNEL(1024, 1) graft_moe_route_kernel(const MoeParams p) {
  let_next_kernel_start();
  RouteShared& s = *shared_memory<RouteShared>();
#pragma unroll 1
  for (int expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
    const int local = p.expert_map ? p.expert_map[expert] : expert;
    s.local_index[expert] = local < p.local_experts ? local : -1;
    s.pairs_of[expert] = 0;
  }
  if (threadIdx.x == 0) s.items = shared_items(p.tokens);
  __syncthreads();
  wait_for_earlier_kernels();

  const int choices = p.top_k + 1;
  int expert[kTokensPerWarp], rank[kTokensPerWarp];  // A rank of -1: this lane holds no pair.
#pragma unroll
  for (int turn = 0; turn < kTokensPerWarp; ++turn) {
    const int token = turn * warp_count() + warp_id(), pair = token * choices + lane_id();
    rank[turn] = -1;
    if (token >= p.tokens) continue;
    const bool real = !(p.is_padding && p.is_padding[token]);
    const float shared_logit = p.shared_logits[token];
    const Choice choice = choose<kPerLane>(p.logits + token * p.experts, p.experts, p.top_k);
    expert[turn] = s.local_index[choice.expert];
    if (lane_id() < p.top_k) {
      const bool routed = real && expert[turn] >= 0;
      if (routed) rank[turn] = atomicAdd(&s.pairs_of[expert[turn]], 1);
      p.pair_weights[pair] = routed ? choice.weight : 0.0f;
    } else if (lane_id() == p.top_k) {
      p.pair_weights[pair] = real ? sigmoid(shared_logit) : 0.0f;
      place(p.plan->items(), kSharedExpert, token, p.tokens, pair);
    }
  }
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kTokensPerWarp; ++turn) {
    if (rank[turn] != 0) continue;
    const int items = ceil_div(s.pairs_of[expert[turn]], kGroupTokens);
    s.first_item[expert[turn]] = atomicAdd(&s.items, items);
  }
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kTokensPerWarp; ++turn) {
    if (rank[turn] < 0) continue;
    const int pair = (turn * warp_count() + warp_id()) * choices + lane_id();
    place(p.plan->items() + s.first_item[expert[turn]], expert[turn], rank[turn], s.pairs_of[expert[turn]],
          pair);
  }
  if (threadIdx.x == 0) p.plan->count = s.items;
}

const char* launch_route(const MoeParams& p, void* stream) {
  if (p.experts > kMaxExperts || p.top_k >= kWarp || p.tokens > kWarp * kTokensPerWarp) {
    return "too many experts, choices or tokens";
  }
  const auto kernel = p.experts <= 8 * kWarp ? graft_moe_route_kernel<8>
                                             : graft_moe_route_kernel<kMaxExperts / kWarp>;
  const int warps = min(max(p.tokens, 2), kWarp);
  return launch(kernel, {dim3(1), warps * kWarp, sizeof(RouteShared)}, p, stream);
}

}  // namespace graft

GRAFT_EXPORT(moe_route, graft::MoeParams, graft::launch_route)
