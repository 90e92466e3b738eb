// One warp's choice of a token's experts.
#pragma once

#include <common.cuh>

namespace graft {

constexpr int kMaxExperts = 512;

struct Choice {
  int expert;
  float weight;
};

// Lane c < top_k gets the c-th best expert and its share of the softmax over those chosen.
//
// A key is an expert's distance below the best logit, in fixed point, above its index. Keys are
// distinct whatever the logits hold, and the next choice is the least key past the last one.
// Distances resolve 4e-6, about the logits' own error, and saturate where the softmax is 1e-13.
template <int kPerLane, class Logits>
GRAFT_DEVICE Choice choose(Logits logits, int experts, int top_k) {
  constexpr float kUnit = 1 << 18, kFarthest = 31;
  float own[kPerLane], best = -INFINITY;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarp + lane_id();
    own[i] = expert < experts ? logits[expert] : -INFINITY;
    best = fmaxf(best, own[i]);
  }
  best = largest_of_lanes(best);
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

// The expert's index on this rank, or -1.
template <class Params>
GRAFT_DEVICE int local_index(const Params& p, int expert) {
  const int local = p.expert_map ? p.expert_map[expert] : expert;
  return local < p.local_experts ? local : -1;
}

}  // namespace graft
