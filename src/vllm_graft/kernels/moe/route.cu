// Picks each token's experts and gathers the pairs into items. A warp takes a token. One block does
// both for a small batch; a larger one chooses in a launch of its own, on many SMs.
#include <routed.cuh>

#include "moe.cuh"

namespace graft {

constexpr int kMaxRoutedTokens = 128;
constexpr int kChoosingWarps = 4;

struct RouteShared {
  int pairs_of[kMaxExperts];
  int first_item[kMaxExperts];
  int items;
};

GRAFT_DEVICE void place(Item* items, int expert, int rank, int pairs, int pair) {
  Item& item = items[rank / kGroupTokens];
  item.pairs[rank % kGroupTokens] = pair;
  if (rank % kGroupTokens == 0) {
    item.expert = expert;
    item.count = min(pairs - rank, kGroupTokens);
  }
}

// Writes the token's pair weights. Returns the local expert of this lane's pair, or -1.
template <int kPerLane>
GRAFT_DEVICE int weigh_pairs(const MoeParams& p, int token) {
  const bool real = !(p.is_padding && p.is_padding[token]);
  const float shared_logit = p.shared_logits[token];
  const Choice choice = choose<kPerLane>(p.logits + token * p.experts, p.experts, p.top_k);
  const int expert = real && lane_id() < p.top_k ? local_index(p, choice.expert) : -1;
  const bool is_shared = real && lane_id() == p.top_k;
  const float weight = expert >= 0 ? choice.weight : is_shared ? sigmoid(shared_logit) : 0.0f;
  if (lane_id() <= p.top_k) p.pair_weights[token * (p.top_k + 1) + lane_id()] = weight;
  return expert;
}

template <int kPerLane>
GRAFT_KERNEL(kChoosingWarps * kWarp, 1) graft_moe_choose_kernel(const MoeParams p) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int token = blockIdx.x * kChoosingWarps + warp_id();
  if (token >= p.tokens) return;
  const int expert = weigh_pairs<kPerLane>(p, token);
  if (lane_id() <= p.top_k) p.pair_experts[token * (p.top_k + 1) + lane_id()] = expert;
}

GRAFT_DEVICE RouteShared& start_plan(const MoeParams& p) {
  RouteShared& s = *shared_memory<RouteShared>();
#pragma unroll 1
  for (int expert = threadIdx.x; expert < p.experts; expert += blockDim.x) s.pairs_of[expert] = 0;
  if (threadIdx.x == 0) s.items = shared_items(p.tokens);
  __syncthreads();
  return s;
}

// In each turn a thread has one pair, and its local expert or -1.
template <int kTurns, class PairOf>
GRAFT_DEVICE void gather_items(const MoeParams& p, RouteShared& s, const int (&expert)[kTurns],
                               const PairOf& pair_of) {
  const int choices = p.top_k + 1;
  int rank[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    rank[turn] = expert[turn] < 0 ? -1 : atomicAdd(&s.pairs_of[expert[turn]], 1);
  }
  if (const int token = threadIdx.x; token < p.tokens) {
    place(p.plan->items(), kSharedExpert, token, p.tokens, token * choices + p.top_k);
  }
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (rank[turn] != 0) continue;
    const int items = ceil_div(s.pairs_of[expert[turn]], kGroupTokens);
    s.first_item[expert[turn]] = atomicAdd(&s.items, items);
  }
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (rank[turn] < 0) continue;
    Item* items = p.plan->items() + s.first_item[expert[turn]];
    place(items, expert[turn], rank[turn], s.pairs_of[expert[turn]], pair_of(turn));
  }
  if (threadIdx.x == 0) p.plan->count = s.items;
}

// With kPerLane 0 the choices are already made. A thread takes a pair in each turn.
template <int kPerLane>
GRAFT_KERNEL(1024, 1) graft_moe_route_kernel(const MoeParams p) {
  constexpr int kTurns = kPerLane ? 1 : kMaxRoutedTokens / kWarp;
  let_next_kernel_start();
  RouteShared& s = start_plan(p);
  wait_for_earlier_kernels();

  const int choices = p.top_k + 1;
  const auto pair_of = [&](int turn) {
    return kPerLane ? warp_id() * choices + lane_id() : turn * blockDim.x + threadIdx.x;
  };
  int expert[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if constexpr (kPerLane) {
      expert[turn] = warp_id() < p.tokens ? weigh_pairs<kPerLane>(p, warp_id()) : -1;
    } else {
      expert[turn] = pair_of(turn) < p.tokens * choices ? p.pair_experts[pair_of(turn)] : -1;
    }
  }
  gather_items(p, s, expert, pair_of);
}

template <int kPerLane>
const char* launch_route_for(const MoeParams& p, void* stream) {
  Grid grid = {dim3(1), max(p.tokens, 2) * kWarp, sizeof(RouteShared)};
  if (p.tokens <= kWarp) return launch(graft_moe_route_kernel<kPerLane>, grid, p, stream);
  const Grid choosing = {dim3(ceil_div(p.tokens, kChoosingWarps)), kChoosingWarps * kWarp, 0};
  const char* error = launch(graft_moe_choose_kernel<kPerLane>, choosing, p, stream);
  grid.threads = kWarp * kWarp;
  return error ? error : launch(graft_moe_route_kernel<0>, grid, p, stream);
}

const char* check_sizes(const MoeParams& p) {
  const bool fits = p.experts <= kMaxExperts && p.top_k < kWarp && p.tokens <= kMaxRoutedTokens;
  return fits ? nullptr : "too many experts, choices or tokens";
}

const char* launch_route(const MoeParams& p, void* stream) {
  if (const char* error = check_sizes(p)) return error;
  return p.experts <= 8 * kWarp ? launch_route_for<8>(p, stream)
                                : launch_route_for<kMaxExperts / kWarp>(p, stream);
}

// `block` has no shared expert, whose pairs keep their places with no weight.
struct RoutedParams {
  MoeParams block;
  Routed routed;
};

// Eight FP8 values become BF16 in block.x.
GRAFT_DEVICE void widen_tokens(const RoutedParams& r, int at) {
  const uint64_t bytes = *reinterpret_cast<const uint64_t*>(r.routed.values + at);
  const float scale = r.routed.scales[at / kScaleBlock];
  Pack<8> wide;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t code = bytes >> 8 * i;
    const float value = __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f;
    wide.values[i] = round_to_bf16(value * scale);
  }
  wide.store(const_cast<bf16*>(r.block.x) + at);
}

// The first block makes the plan, with a warp for a token in each turn. Any others widen the tokens.
GRAFT_KERNEL(1024, 1) graft_moe_routed_kernel(const RoutedParams r) {
  constexpr int kTurns = kMaxRoutedTokens / kWarp;
  const MoeParams& p = r.block;
  let_next_kernel_start();
  RouteShared& s = start_plan(p);
  wait_for_earlier_kernels();
  if (blockIdx.x > 0) {
    const int at = ((blockIdx.x - 1) * blockDim.x + threadIdx.x) * 8;
    if (at < p.tokens * p.hidden) widen_tokens(r, at);
    return;
  }
  const auto token_of = [&](int turn) { return turn * warp_count() + warp_id(); };
  const auto pair_of = [&](int turn) { return token_of(turn) * (p.top_k + 1) + lane_id(); };
  int expert[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    expert[turn] = -1;
    if (token_of(turn) >= p.tokens) continue;
    const Choice choice = given_choice(p, r.routed, token_of(turn));
    expert[turn] = choice.expert;
    if (lane_id() <= p.top_k) p.pair_weights[pair_of(turn)] = choice.weight;
  }
  gather_items(p, s, expert, pair_of);
}

const char* launch_routed(const RoutedParams& r, void* stream) {
  const MoeParams& p = r.block;
  if (const char* error = check_sizes(p)) return error;
  const int threads = min(max(p.tokens, 8), kWarp) * kWarp;
  const int widening = r.routed.values ? ceil_div(p.tokens * p.hidden, 8 * threads) : 0;
  const Grid grid = {dim3(1 + widening), threads, sizeof(RouteShared)};
  const char* error = launch(graft_moe_routed_kernel, grid, r, stream);
  if (!error) error = launch_up(p, stream);
  return error ? error : launch_down(p, stream);
}

}  // namespace graft

GRAFT_EXPORT(moe_route, graft::MoeParams, graft::launch_route)
GRAFT_EXPORT(moe_routed, graft::RoutedParams, graft::launch_routed)
