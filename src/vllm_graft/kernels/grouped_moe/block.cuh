// What the large-batch MoE block's kernels hand to each other: logits, choose, up, down, then sum.
//
// Choice c of token t is "pair" c * tokens + t, and the shared expert is choice top_k. Each expert
// has a list of its pairs, in no fixed order. All other buffers are indexed by pair, and a token's
// pairs are summed in order of choice, so the output is the same however the lists fall.
#pragma once

#include <choose.cuh>

#include "product.cuh"

namespace graft::grouped {

// FP8 rows, with a scale for every 128 values.
struct Quantized {
  uint8_t* values;
  float* scales;
};

// The largest size in a group becomes FP8's largest, as in vLLM's own quantisation.
struct GroupScale {
  float scale, inverse;

  static GRAFT_DEVICE GroupScale of(float largest) {
    const float scale = fmaxf(largest, 1e-10f) * (1.0f / 448);
    return {scale, __fdividef(1.0f, scale)};
  }

  GRAFT_DEVICE uint32_t pack(float a, float b, float c, float d) const {
    return pack_fp8(a * inverse, b * inverse) | pack_fp8(c * inverse, d * inverse) << 16;
  }
};

// Each has a sector of its own, because atomics on one sector take turns.
struct alignas(32) Counter {
  unsigned count;
};

enum { kUpClaims, kDownClaims, kFirstList };

struct Params {
  const bf16* x;
  const bf16* router;
  const bf16* shared_gate;
  const int* expert_map;   // Global to local index, -1 for other ranks' experts. May be null.
  const bool* is_padding;  // May be null.
  Matrix up, shared_up, down, shared_down;
  bf16* out;
  Counter* counters;      // The claims, then the length of each list.
  int* lists;             // [local experts, tokens]
  float* pair_weights;    // Zero for a pair that adds nothing.
  Quantized inputs;       // [tokens, hidden]
  Quantized activations;  // [pairs, width]
  float* logits;          // [parts, tokens, padded experts]. The parts add up.
  bf16* results;          // [routed pairs, hidden], in the order of a thread's Sums. May be `logits`.
  int x_stride;
  int tokens;
  int hidden;
  int width;
  int shared_width;    // At most `width`: expert parallelism shards only the shared expert.
  int up_before_gate;  // The order of a routed expert's two halves.
  int experts;
  int local_experts;
  int top_k;
  int parts;
  int multiprocessors;
};

// Cuts all tokens into tiles, each of which makes `across` units. Tiles are as short as keeps the
// units to the fewest rounds over the multiprocessors.
struct TokenTiles {
  int across, rows, units;

  TokenTiles(const Params& p, int across) : across(across) {
    const int rounds = ceil_div(ceil_div(p.tokens, kUnitRows) * across, p.multiprocessors);
    const int tiles = rounds * p.multiprocessors / across;
    rows = ceil_div(ceil_div(p.tokens, tiles), kWarpRows) * kWarpRows;
    units = ceil_div(p.tokens, rows) * across;
  }

  GRAFT_DEVICE Unit unit(unsigned index, int tokens, int steps) const {
    const int first = index / across * rows;
    return {0, first, min(tokens - first, rows), int16_t(index % across), int16_t(steps)};
  }
};

// Cuts the experts' lists into tiles. The fetching warpgroup keeps it behind the ring.
struct ListTiles {
  int lengths[kMaxExperts];
  int starts[kMaxExperts + 1];

  static GRAFT_DEVICE ListTiles& get() { return *reinterpret_cast<ListTiles*>(&ring() + 1); }
  GRAFT_DEVICE int count() const { return starts[kMaxExperts]; }
  GRAFT_DEVICE bool has_several(int expert) const { return lengths[expert] > kUnitRows; }

  GRAFT_DEVICE void build(const Params& p) {
    constexpr int kEach = kMaxExperts / kWarp;
#pragma unroll
    for (int i = 0; i < kMaxExperts / kWarpgroup; ++i) {
      const int expert = i * kWarpgroup + threadIdx.x;
      const Counter* counter = p.counters + kFirstList + expert;
      lengths[expert] = expert < p.local_experts ? load_from_l2(&counter->count) : 0;
    }
    sync_warpgroup();
    if (warp_id() == 0) {
      const int first = lane_id() * kEach;
      int own = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) own += ceil_div(lengths[first + i], kUnitRows);
      int end = own;
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int before = __shfl_sync(kAllLanes, end, max(lane_id() - distance, 0));
        if (lane_id() >= distance) end += before;
      }
      if (lane_id() == kWarp - 1) starts[kMaxExperts] = end;
#pragma unroll
      for (int i = kEach - 1; i >= 0; --i) {
        starts[first + i] = end -= ceil_div(lengths[first + i], kUnitRows);
      }
    }
    sync_warpgroup();
  }

  // Each tile makes `across` units, and the units of one expert are neighbours.
  GRAFT_DEVICE Unit unit(unsigned index, int across, int steps) const {
    const int tile = index / across;
    if (tile >= count()) return {};
    int expert = 0;
#pragma unroll
    for (int stride = kMaxExperts / 2; stride > 0; stride /= 2) {
      if (starts[expert + stride] <= tile) expert += stride;
    }
    const int first = (tile - starts[expert]) * kUnitRows;
    const int rows = min(lengths[expert] - first, kUnitRows);
    return {expert, first, rows, int16_t(index % across), int16_t(steps)};
  }
};

GRAFT_DEVICE int listed_pair(const Params& p, const Unit& unit, int row) {
  return p.lists[int64_t{unit.group} * p.tokens + unit.first + row];
}

template <class Work>
const char* launch_products(void (*kernel)(Work), const Work& work, int units, void* stream) {
  const dim3 blocks(min(units, work.p.multiprocessors));
  return launch(kernel, {blocks, kProductThreads, sizeof(Ring) + sizeof(ListTiles)}, work, stream);
}

const char* launch_routing(const Params& p, void* stream);
const char* launch_up(const Params& p, void* stream);
const char* launch_down(const Params& p, void* stream);

}  // namespace graft::grouped
