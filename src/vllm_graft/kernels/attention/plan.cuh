// How a step's keys are shared out. A request's first tile holds its new tokens, and the others hold
// its cached ones. A split is a run of one request's tiles, which one block takes for each key head.
//
// Lengths are known only on the device, so every warp of both kernels works out the same plan.
// A plan has a lane for each request, so a larger batch is cut into bands, each with its own splits.
#pragma once

#include <rotary.cuh>
#include <warpgroup.cuh>

namespace graft::attention {

constexpr int kMaxNewTokens = 4;  // Of one request.

struct Params {
  Rotary rotary;
  const bf16* qkv;       // Each query head is followed by its gate. Then the keys, and the values.
  bf16* cache;           // A row is one head's key and value for one token.
  const int* starts;     // [requests + 1]: each request's first row of qkv.
  const int* lengths;    // [requests], with the new tokens.
  const int* pages;      // [requests, pages_per_request]
  const int64_t* slots;  // [tokens]: where in the cache each goes, or negative for nowhere.
  float* means;          // [bands, key heads, queries, splits, 256]: each split's own attention.
  float* logs;           // [bands, key heads, queries, splits]: log2 of its sum of weights.
  bf16* out;
  int64_t page_stride, head_stride;
  int row_stride, qkv_stride, pages_stride;
  int page_rows, page_count, pages_per_request;
  int tokens, requests, band_requests, max_tokens;
  int key_heads, group;  // So many query heads share a key head.
  int splits, tile_keys, least_tiles, stages, sharers;
  int read_early;  // Whether earlier kernels leave all but qkv alone.
  float scale;

  // A request's queries for one key head are counted by token, then by head.
  GRAFT_DEVICE int partial(int band, int key_head, int query, int split) const {
    return ((band * key_heads + key_head) * max_tokens * group + query) * splits + split;
  }

  GRAFT_DEVICE int band_of(int token) const {
    int band = 0;
    for (int first = band_requests; first < requests; first += band_requests) {
      band += starts[first] <= token;
    }
    return band;
  }

  // Of a token's query head. Its gate follows.
  GRAFT_DEVICE const bf16* query_of(int token, int head) const {
    return qkv + int64_t{token} * qkv_stride + 2 * head * kHeadWidth;
  }
};

struct Request {
  int first_token, tokens, cached, tiles, first_split, splits;

  GRAFT_DEVICE Request of_lane(int lane) const {
    const auto get = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    return {get(first_token), get(tokens), get(cached), get(tiles), get(first_split), get(splits)};
  }
};

GRAFT_DEVICE int sum_through_own_lane(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int lower = __shfl_sync(kAllLanes, value, max(lane_id() - distance, 0));
    if (lane_id() >= distance) value += lower;
  }
  return value;
}

// Lane r gets the band's request r. One without tokens gets no split, and others theirs by length.
GRAFT_DEVICE Request plan(const Params& p, int band) {
  Request own = {};
  const int index = band * p.band_requests + lane_id();
  if (lane_id() < p.band_requests && index < p.requests) {
    own.first_token = min(max(p.starts[index], 0), p.tokens);
    own.tokens = min(max(min(p.starts[index + 1], p.tokens), own.first_token) - own.first_token,
                     p.max_tokens);
    own.cached = min(max(p.lengths[index], own.tokens) - own.tokens, p.pages_per_request * p.page_rows);
    own.tiles = own.tokens ? 1 + ceil_div(own.cached, p.tile_keys) : 0;
  }
  const int tiles = __shfl_sync(kAllLanes, sum_through_own_lane(own.tiles), kWarp - 1);
  // Rounding up costs each request less than one split, so this many are left to divide by.
  const int room = p.splits + 1 - __popc(__ballot_sync(kAllLanes, own.tiles > 0));
  own.splits = ceil_div(own.tiles, max(ceil_div(tiles, room), p.least_tiles));
  own.first_split = sum_through_own_lane(own.splits) - own.splits;
  return own;
}

// The first lane for which this holds, or -1.
GRAFT_DEVICE int first_lane_where(bool holds) { return __ffs(__ballot_sync(kAllLanes, holds)) - 1; }

}  // namespace graft::attention
