// Tokens that arrive with their experts chosen, as they do from other ranks.
#pragma once

#include <choose.cuh>

namespace graft {

struct Routed {
  const int* experts;    // [tokens, top_k] global indices. Any that is out of range is no choice.
  const float* weights;  // [tokens, top_k]
  uint8_t* values;       // [tokens, hidden] in FP8, or null if the tokens are BF16.
  float* scales;         // One for every 128 values.
  int index_words;       // 2 if the indices have 64 bits, of which the low ones are read.
};

// Called by a whole warp. Lane c < top_k gets choice c as a local index, or -1 and no weight.
// Logits that are NaN may make a router repeat an expert. Its first choice then has all its weight.
template <class Params>
GRAFT_DEVICE Choice given_choice(const Params& p, const Routed& routed, int token) {
  const int64_t at = int64_t{token} * p.top_k + min(lane_id(), p.top_k - 1);
  const unsigned global = routed.experts[at * routed.index_words];
  const float weight = routed.weights[at];
  const int expert = global < unsigned(p.experts) ? local_index(p, global) : -1;
  bool counts = expert >= 0 && lane_id() < p.top_k;
  float total = 0.0f;
#pragma unroll 1
  for (int choice = 0; choice < p.top_k; ++choice) {
    const bool same = __shfl_sync(kAllLanes, expert, choice) == expert;
    const float other = __shfl_sync(kAllLanes, weight, choice);
    if (same) total += other, counts &= choice >= lane_id();
  }
  return {counts ? expert : -1, counts ? total : 0.0f};
}

}  // namespace graft
