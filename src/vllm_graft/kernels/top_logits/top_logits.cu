// The logits that can be among a request's top k, and -inf for nearly all others, in four launches.
//
//   levels   rounds a token's hidden state to 16 bits, and measures it
//   bounds   multiplies that with the 8-bit copy, which bounds each logit from both sides
//   floor    finds a value that k logits are sure to reach after their penalties
//   rescore  multiplies the BF16 rows that may reach any token's floor
//
// Rescoring adds in the linear kernel's order, and so gives its bits. It reads no row twice: if
// every row survives, it is one pass over the head.
#include <stream.cuh>

#include "bounds.cuh"

namespace graft::top_logits {

constexpr int kFloorThreads = 512;

// A block takes a token, and a thread the best of its buckets' winners. Those are different rows, so
// the k-th of their lower bounds is a floor. With too few of them it is NaN, which all rows pass.
GRAFT_KERNEL(kFloorThreads, 2) graft_floor_kernel(const Params p) {
  let_next_kernel_start();
  const sampling::Params& tables = p.tables;
  const int token = blockIdx.x;
  const sampling::Settings s = settings_of(tables, token, slot_of(tables, token));
  int* drafts = shared_memory<int>();
  if (int(threadIdx.x) < s.earlier_drafts) {
    drafts[threadIdx.x] = input_token(tables, token - threadIdx.x);
  }
  __syncthreads();
  wait_for_earlier_kernels();

  uint32_t winners[kMaxBuckets / kFloorThreads], best = 0;
  int row = 0;
#pragma unroll
  for (int i = 0; i < kMaxBuckets / kFloorThreads; ++i) {
    const int bucket = i * kFloorThreads + threadIdx.x;
    winners[i] = bucket < p.buckets ? p.winners[token * p.buckets + bucket] : 0;
  }
#pragma unroll
  for (int i = 0; i < kMaxBuckets / kFloorThreads; ++i) {
    const int own = p.row_of(i * kFloorThreads + threadIdx.x, member_of(winners[i]));
    if (winners[i] > best) best = winners[i], row = own;
  }

  uint32_t reached = 0;
  if (best && row < tables.vocabulary && !s.raises_logits()) {
    const float lower = lower_of(best);
    const float value = s.has_penalties() ? s.penalised(tables, drafts, lower, row) : lower;
    // The sampling kernel may round a penalty in another way.
    const float sure = value - 0x1p-18f * (fabsf(lower) + fabsf(value));
    reached = sampling::ordered(fmaxf(sure, -INFINITY));
  }
  uint32_t floor = 0;
#pragma unroll 1
  for (uint32_t bit = 1u << 31; bit >> 14; bit >>= 1) {
    if (__syncthreads_count(reached >= (floor | bit)) >= s.top_k) floor |= bit;
  }
  if (threadIdx.x == 0) p.floors[token] = sampling::unordered(floor);
}

constexpr int kRescoreStages = 2;
constexpr int kBucketThreads = kBucketRows / kPack;
constexpr int kRescoreBuckets = kStreamThreads / kBucketThreads;  // The most that a block takes.

template <int kGroups>
struct Rescoring {
  StreamStage stages[kRescoreStages];
  Totals<kGroups> totals[2];
  int rows[kRescoreBuckets * kBucketRows];
  int count;

  // The order of the list varies, and changes no sum.
  GRAFT_DEVICE void list_survivors(const Params& p) {
    const int bucket = threadIdx.x / kBucketThreads * gridDim.x + blockIdx.x;
    const int first = threadIdx.x % kBucketThreads * kPack;
    if (bucket >= p.buckets) return;
    uint32_t survivors = 0;
#pragma unroll 4
    for (int token = 0; token < p.tokens(); ++token) {
      const Values uppers = Values::load(p.uppers_of(token, bucket) + first);
      const float floor = p.floors[token];
#pragma unroll
      for (int i = 0; i < kPack; ++i) survivors |= uint32_t{!(uppers[i] < floor)} << i;
    }
#pragma unroll 1
    for (; survivors; survivors &= survivors - 1) {
      const int row = p.row_of(bucket, first + __ffs(survivors) - 1);
      if (row < p.tables.vocabulary) rows[atomicAdd(&count, 1)] = row;
    }
  }

  // Called by one whole warp. The rows that a last tile lacks give garbage sums.
  GRAFT_DEVICE void fetch(const Params& p, StreamStage& stage, int first, int start) {
    const int row_bytes = p.depth * kBf16, bytes = StreamStage::length(row_bytes, start);
    const int present = min(count - first, kTileRows);
    if (lane_id() == 0) stage.filled.expect(present * bytes);
    if (lane_id() < present) {
      const bf16* from = p.head + int64_t{rows[first + lane_id()]} * p.depth + start / kBf16;
      stage.filled.copy_weights(stage.values + lane_id() * bytes, from, bytes, false);
    }
    stage.filled.arrive_after_words();
  }

  GRAFT_DEVICE void store(const Params& p, const Totals<kGroups>& sums, int first) const {
    const int own = threadIdx.x % kTileRows;
    if (first + own >= count) return;
#pragma unroll 1
    for (int token = threadIdx.x / kTileRows; token < p.tokens(); token += kStreamThreads / kTileRows) {
      p.out[token * p.tables.row_stride + rows[first + own]] = round_to_bf16(sums.at(token, own));
    }
  }
};

// A turn is one segment of a tile of survivors. Totals alternate, so that one barrier a turn both
// frees the stage and publishes the sums.
template <int kGroups>
GRAFT_KERNEL(kStreamThreads, 2) graft_rescore_kernel(const Params p) {
  let_next_kernel_start();
  Rescoring<kGroups>& shared = *shared_memory<Rescoring<kGroups>>();
  if (threadIdx.x < kRescoreStages) shared.stages[threadIdx.x].filled.init();
  if (threadIdx.x == 0) shared.count = 0;
  const bf16* tokens[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    tokens[group] = p.x + int64_t{min(group * kGroupTokens + lane_row(), p.tokens() - 1)} * p.x_stride;
  }
  __syncthreads();
  wait_for_earlier_kernels();
  shared.list_survivors(p);
  __syncthreads();

  const int row_bytes = p.depth * kBf16, segments = ceil_div(row_bytes, StreamStage::kSegment);
  const int turns = ceil_div(shared.count, kTileRows) * segments, offset = warp_id() * kStreamSlice;
  const auto fetch = [&](int turn) {
    if (warp_id() != kStreamWarps - 1 || turn >= turns) return;
    shared.fetch(p, shared.stages[turn % kRescoreStages], turn / segments * kTileRows,
                 turn % segments * StreamStage::kSegment);
  };
#pragma unroll 1
  for (int turn = 0; turn < kRescoreStages; ++turn) fetch(turn);

  float sums[kGroups][4] = {};
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    const int tile = turn / segments, start = turn % segments * StreamStage::kSegment;
    const bool is_last = start + StreamStage::kSegment >= row_bytes;
    StreamStage& stage = shared.stages[turn % kRescoreStages];
    Totals<kGroups>& totals = shared.totals[tile % 2];
    Slice<kBf16, kStreamSlice, kGroups> slice;
    slice.load(tokens, start + offset, row_bytes - start - offset);
    stage.filled.wait(turn / kRescoreStages);
    slice.multiply(stage, StreamStage::length(row_bytes, start), offset, sums);
    if (is_last) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int group = i / 2, which = i % 2, token = group * kGroupTokens + sum_token(which);
        store_token_sums(sums[group], which, totals.partial[warp_id()][token]);
        sums[group][which] = sums[group][which + 2] = 0.0f;
      }
    }
    __syncthreads();
    fetch(turn + kRescoreStages);
    if (is_last) shared.store(p, totals, tile * kTileRows);
  }
}

template <int kGroups>
const char* launch_rescore(const Params& p, void* stream) {
  const dim3 blocks(max(p.rescore_blocks, ceil_div(p.buckets, kRescoreBuckets)));
  return launch(graft_rescore_kernel<kGroups>, {blocks, kStreamThreads, sizeof(Rescoring<kGroups>)},
                p, stream);
}

const char* launch_top_logits(const Params& p, void* stream) {
  const auto bounds = p.groups == 1   ? graft_bounds_kernel<1>
                      : p.groups == 2 ? graft_bounds_kernel<2>
                      : p.groups == 3 ? graft_bounds_kernel<3>
                      : p.groups == 4 ? graft_bounds_kernel<4>
                      : p.groups == 6 ? graft_bounds_kernel<6>
                      : p.groups == 8 ? graft_bounds_kernel<8>
                                      : nullptr;
  if (!bounds) return "a pass takes 1 to 4, 6 or 8 groups of tokens";
  const int tokens = p.tables.rows;
  const int scan_bytes = sizeof(ScanBarriers) + p.groups * kGroupTokens * p.depth +
                         p.warps * p.stages * sizeof(BucketRun);
  const Grid levels = {dim3(tokens), ceil_div(p.depth, kPack * kWarp) * kWarp,
                       kOffers * kWarp * sizeof(float)};
  const Grid scan = {dim3(p.scan_blocks), p.warps * kWarp, scan_bytes};
  const Grid floor = {dim3(tokens), kFloorThreads, kWarp * sizeof(int)};
  const char* error = launch(graft_levels_kernel, levels, p, stream);
  if (!error) error = launch(bounds, scan, p, stream);
  if (!error) error = launch(graft_floor_kernel, floor, p, stream);
  if (error) return error;
  if (tokens > 2 * kGroupTokens) return launch_rescore<4>(p, stream);
  return tokens <= kGroupTokens ? launch_rescore<1>(p, stream) : launch_rescore<2>(p, stream);
}

}  // namespace graft::top_logits

GRAFT_EXPORT(top_logits, graft::top_logits::Params, graft::top_logits::launch_top_logits)
