// Each token's best row of a vocabulary head, in three launches. small_head.py describes the 4-bit copy.
//
//   round    takes a token's hidden state into the copy's basis, and rounds it to 8 bits
//   scan     multiplies it with the copy, and keeps the best of every bucket of 64 rows
//   rescore  multiplies the winners of the best 32 buckets in BF16, and names the best
//
// The scan's sums are integers, so no launch setting changes a result.
#include <tile.cuh>

namespace graft::draft_head {

constexpr int kBucketRows = 64, kBucketTiles = kBucketRows / kTileRows;
constexpr int kMaxBuckets = 4096;
constexpr int kRun = 128, kHalfRun = kRun / 2;  // Columns that are rotated, and staged, together.
constexpr int kCandidates = 32;
constexpr int kMaxScanWarps = 8;
constexpr int kPerThread = 8;

struct Params {
  const bf16* x;
  const bf16* head;
  const uint8_t* codes;     // [buckets, runs, kBucketRows, kHalfRun]
  const float* row_scales;  // [buckets, kBucketRows]
  const bf16* column_scales;
  int8_t* rounded;  // [groups of tokens, half runs, kGroupTokens, kHalfRun]
  uint32_t* keys;   // [tokens, buckets]
  int64_t* out;
  int x_stride;
  int tokens;
  int depth;
  int buckets;
  int groups;  // Of 8 tokens, in one pass over the copy.
  int blocks;
  int warps;
  int stages;
};

// The least key is the best. Its top 20 bits order the scores, and an index in the rest breaks ties.
constexpr uint32_t kIndexBits = kMaxBuckets - 1, kWorstKey = ~0u;

GRAFT_DEVICE uint32_t key_of(float score, int index) {
  const uint32_t bits = __float_as_uint(score);
  return ((int(bits) < 0 ? bits : bits ^ 0x7fffffff) & ~kIndexBits) | index;
}

// Walsh-Hadamard, over the run that 16 lanes hold.
GRAFT_DEVICE void rotate(float (&values)[kPerThread]) {
#pragma unroll
  for (int distance = 1; distance < kPerThread; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (i & distance) continue;
      const float first = values[i], second = values[i + distance];
      values[i] = first + second, values[i + distance] = first - second;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kRun / kPerThread; distance *= 2) {
#pragma unroll
    for (float& own : values) {
      own = __shfl_xor_sync(kAllLanes, own, distance) + (lane_id() & distance ? -own : own);
    }
  }
}

// A block takes a token. Its scale is not kept, because it changes no row's rank.
GRAFT_KERNEL(1024, 1) graft_draft_round_kernel(const Params p) {
  using Values = Pack<kPerThread>;
  let_next_kernel_start();
  const int token = blockIdx.x, column = threadIdx.x * kPerThread % p.depth;  // Spare lanes repeat.
  const Values scales = Values::load(p.column_scales + column);
  wait_for_earlier_kernels();

  const Values x = Values::load(p.x + int64_t{token} * p.x_stride + column);
  float values[kPerThread], largest = 1e-30f;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) values[i] = x[i] * scales[i];
  rotate(values);
#pragma unroll
  for (float value : values) largest = fmaxf(largest, fabsf(value));

  float* of_warps = shared_memory<float>();
  largest = largest_of_lanes(largest);
  if (lane_id() == 0) of_warps[warp_id()] = largest;
  __syncthreads();
  const float scale = 127.0f / largest_of_lanes(of_warps[lane_id() % warp_count()]);

  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int level = rintf(fmaxf(values[i] * scale, -127.0f));  // Also of NaN.
    bytes |= uint64_t(level & 0xff) << 8 * i;
  }
  if (threadIdx.x * kPerThread >= p.depth) return;
  const int half_run = token / kGroupTokens * (p.depth / kHalfRun) + column / kHalfRun;
  const int at = (half_run * kGroupTokens + token % kGroupTokens) * kHalfRun + column % kHalfRun;
  *reinterpret_cast<uint64_t*>(p.rounded + at) = bytes;
}

// 8 rows or tokens, by 64 bytes. A lane's word is its part of two products' operands.
using Piece = uint4[kWarp];

// One run of a bucket.
struct alignas(128) Run {
  Piece pieces[kBucketTiles][2];
};

// The scan's shared memory starts with this. The tokens follow, and then each warp's ring of runs.
struct alignas(128) Barriers {
  static constexpr int kMaxStages = 15;
  CopyBarrier tokens, stages[kMaxScanWarps][kMaxStages];
};

// One warp's way through its buckets. It waits for no other warp.
class Ring {
 public:
  GRAFT_DEVICE Ring(const Params& p, Run* stages, CopyBarrier* filled)
      : p_(p), stages_(stages), filled_(filled), bucket_(first_bucket()) {}

  // Neighbours go to different blocks, so that the last round is spread over all of them.
  static GRAFT_DEVICE int first_bucket() { return warp_id() * gridDim.x + blockIdx.x; }
  static GRAFT_DEVICE int bucket_step() { return warp_count() * gridDim.x; }

  GRAFT_DEVICE void fetch(int stage) {
    if (bucket_ >= p_.buckets) return;
    const int runs = p_.depth / kRun;
    if (lane_id() == 0) {
      const uint8_t* from = p_.codes + (bucket_ * runs + run_) * sizeof(Run);
      filled_[stage].expect(sizeof(Run));
      filled_[stage].copy_weights(stages_ + stage, from, sizeof(Run), false);
    }
    filled_[stage].arrive_after_words();
    if (++run_ == runs) run_ = 0, bucket_ += bucket_step();
  }

  GRAFT_DEVICE const Run& take() const {
    filled_[stage_].wait(round_);
    return stages_[stage_];
  }

  GRAFT_DEVICE void give_back() {
    __syncwarp();
    fetch(stage_);
    if (++stage_ == p_.stages) stage_ = 0, ++round_;
  }

 private:
  const Params& p_;
  Run* const stages_;
  CopyBarrier* const filled_;
  int bucket_, run_ = 0;  // The next to be fetched.
  int stage_ = 0, round_ = 0;
};

// Four signed codes c, from the high or the low halves of these bytes, as the bytes 16 c + 8.
GRAFT_DEVICE uint32_t widen(uint32_t codes, int half) {
  return (codes << 4 * half & 0xf0f0f0f0) | 0x08080808;
}

// `tokens` starts at this run of the first group, and each group has `group_pieces`.
template <int kGroups>
GRAFT_DEVICE void multiply(const Run& run, const Piece* tokens, int group_pieces,
                           int (&sums)[kGroups][kBucketTiles][4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4 first[kBucketTiles], second[kBucketTiles];
#pragma unroll
    for (int tile = 0; tile < kBucketTiles; ++tile) {
      const uint4 u = run.pieces[tile][0][lane_id()], l = run.pieces[tile][1][lane_id()];
      first[tile] = {widen(u.x, half), widen(l.x, half), widen(u.y, half), widen(l.y, half)};
      second[tile] = {widen(u.z, half), widen(l.z, half), widen(u.w, half), widen(l.w, half)};
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint4 x = tokens[group * group_pieces + half][lane_id()];
#pragma unroll
      for (int tile = 0; tile < kBucketTiles; ++tile) {
        mma_int8(sums[group][tile], first[tile], x.x, x.y);
        mma_int8(sums[group][tile], second[tile], x.z, x.w);
      }
    }
  }
}

// The bucket's best key for this lane's token sum_token(which).
GRAFT_DEVICE uint32_t best_key(const int (&sums)[kBucketTiles][4], int which,
                               const float (&scales)[2 * kBucketTiles]) {
  uint32_t key = kWorstKey;
#pragma unroll
  for (int i = 0; i < 2 * kBucketTiles; ++i) {
    const float score = float(sums[i / 2][i % 2 * 2 + which]) * scales[i];
    key = min(key, key_of(score, i * kHalfRows + lane_row()));
  }
#pragma unroll
  for (int distance = 4; distance < kWarp; distance *= 2) {
    key = min(key, __shfl_xor_sync(kAllLanes, key, distance));
  }
  return key;
}

template <int kGroups>
GRAFT_KERNEL(kMaxScanWarps * kWarp, 1) graft_draft_scan_kernel(const Params p) {
  let_next_kernel_start();
  const int group_pieces = p.depth / kHalfRun, token_bytes = kGroups * kGroupTokens * p.depth;
  Barriers& barriers = *shared_memory<Barriers>();
  Piece* tokens = reinterpret_cast<Piece*>(&barriers + 1);
  Run* stages = reinterpret_cast<Run*>(tokens + kGroups * group_pieces);
  if (threadIdx.x == 0) barriers.tokens.init();
  if (lane_id() < p.stages) barriers.stages[warp_id()][lane_id()].init();
  __syncthreads();

  Ring ring(p, stages + warp_id() * p.stages, barriers.stages[warp_id()]);
#pragma unroll 1
  for (int stage = 0; stage < p.stages; ++stage) ring.fetch(stage);
  wait_for_earlier_kernels();
  if (threadIdx.x == 0) {
    barriers.tokens.expect(token_bytes);
    barriers.tokens.copy_weights(tokens, p.rounded + blockIdx.y * token_bytes, token_bytes, true);
  }
  if (warp_id() == 0) barriers.tokens.arrive_after_words();
  barriers.tokens.wait(0);

#pragma unroll 1
  for (int bucket = Ring::first_bucket(); bucket < p.buckets; bucket += Ring::bucket_step()) {
    float scales[2 * kBucketTiles];
#pragma unroll
    for (int i = 0; i < 2 * kBucketTiles; ++i) {
      scales[i] = p.row_scales[bucket * kBucketRows + i * kHalfRows + lane_row()];
    }
    int sums[kGroups][kBucketTiles][4] = {};
#pragma unroll 1
    for (int piece = 0; piece < group_pieces; piece += 2) {
      multiply(ring.take(), tokens + piece, group_pieces, sums);
      ring.give_back();
    }
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const uint32_t key = best_key(sums[i / 2], i % 2, scales);
      const int token = (blockIdx.y * kGroups + i / 2) * kGroupTokens + sum_token(i % 2);
      if (lane_row() == 0 && token < p.tokens) p.keys[token * p.buckets + bucket] = key;
    }
  }
}

constexpr int kRescoreWarps = 16, kRescoreThreads = kRescoreWarps * kWarp;

struct Finals {
  uint32_t least[kRescoreWarps][kWarp];
  uint32_t contenders[kMaxBuckets];
  int count;
  uint32_t rows[kCandidates];
  float logits[kCandidates];
};

// Lists the keys, with their buckets for indices, that may be among the kCandidates least. The
// buckets fall into as many classes, so the greatest of the classes' least keys is a bound.
GRAFT_DEVICE void list_contenders(const uint32_t* of_buckets, int buckets, Finals& finals) {
  static_assert(kCandidates == kWarp, "a lane has a class");
  uint32_t keys[kMaxBuckets / kRescoreThreads], least = kWorstKey;
#pragma unroll
  for (int i = 0; i < kMaxBuckets / kRescoreThreads; ++i) {
    const int bucket = i * kRescoreThreads + threadIdx.x;
    keys[i] = ((bucket < buckets ? of_buckets[bucket] : kWorstKey) & ~kIndexBits) | bucket;
    least = min(least, keys[i]);
  }
  finals.least[warp_id()][lane_id()] = least;
  if (threadIdx.x == 0) finals.count = 0;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kRescoreWarps; ++warp) least = min(least, finals.least[warp][lane_id()]);
  const uint32_t bound = __reduce_max_sync(kAllLanes, least);
#pragma unroll
  for (uint32_t key : keys) {
    if (key <= bound) finals.contenders[atomicAdd(&finals.count, 1)] = key;
  }
  __syncthreads();
}

GRAFT_DEVICE float exact_logit(const bf16* row, const bf16* x, int depth) {
  using Values = Pack<kPerThread>;
  constexpr int kInFlight = 4, kStep = kWarp * kPerThread;
  float sum = 0.0f;
#pragma unroll 1
  for (int start = lane_id() * kPerThread; start < depth; start += kInFlight * kStep) {
    Values weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      weights[i] = Values::load(row + min(start + i * kStep, depth - kPerThread));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Values inputs = Values::load(x + min(start + i * kStep, depth - kPerThread));
      float part = 0.0f;
#pragma unroll
      for (int j = 0; j < kPerThread; ++j) part += weights[i][j] * inputs[j];
      sum += start + i * kStep < depth ? part : 0.0f;
    }
  }
  return to_float(round_to_bf16(sum_lanes(sum)));
}

// A block takes a token. As in vLLM, NaN counts as -inf, and among equal logits the lower row wins.
GRAFT_KERNEL(kRescoreThreads, 2) graft_draft_rescore_kernel(const Params p) {
  let_next_kernel_start();
  Finals& finals = *shared_memory<Finals>();
  const uint32_t* of_buckets = p.keys + blockIdx.x * p.buckets;
  wait_for_earlier_kernels();

  list_contenders(of_buckets, p.buckets, finals);
#pragma unroll 1
  for (int i = threadIdx.x; i < finals.count; i += kRescoreThreads) {
    const uint32_t key = finals.contenders[i];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < finals.count; ++other) rank += finals.contenders[other] < key;
    if (rank >= kCandidates) continue;
    const int bucket = min(int(key & kIndexBits), p.buckets - 1);  // A small head has too few.
    const int row = finals.rows[rank] = (of_buckets[bucket] & kIndexBits) * p.buckets + bucket;
    prefetch_to_l2(p.head + int64_t{row} * p.depth, p.depth * sizeof(bf16));
  }
  __syncthreads();

#pragma unroll 1
  for (int i = warp_id(); i < kCandidates; i += kRescoreWarps) {
    const float logit = exact_logit(p.head + int64_t{finals.rows[i]} * p.depth,
                                    p.x + int64_t{blockIdx.x} * p.x_stride, p.depth);
    if (lane_id() == 0) finals.logits[i] = fmaxf(logit, -INFINITY);
  }
  __syncthreads();

  if (warp_id() != 0) return;
  const bool is_best = finals.logits[lane_id()] == largest_of_lanes(finals.logits[lane_id()]);
  const uint32_t best = __reduce_min_sync(kAllLanes, is_best ? finals.rows[lane_id()] : kWorstKey);
  if (lane_id() == 0) p.out[blockIdx.x] = best;
}

const char* launch_draft_head(const Params& p, void* stream) {
  const auto scan = p.groups == 1   ? graft_draft_scan_kernel<1>
                    : p.groups == 2 ? graft_draft_scan_kernel<2>
                    : p.groups == 4 ? graft_draft_scan_kernel<4>
                    : p.groups == 8 ? graft_draft_scan_kernel<8>
                                    : nullptr;
  if (!scan) return "a pass takes 1, 2, 4 or 8 groups of tokens";
  const int pass_tokens = p.groups * kGroupTokens;
  const int scan_bytes = sizeof(Barriers) + pass_tokens * p.depth + p.warps * p.stages * sizeof(Run);
  const Grid rounding = {dim3(p.tokens), ceil_div(p.depth, kPerThread * kWarp) * kWarp,
                         kWarp * sizeof(float)};
  const Grid scanning = {dim3(p.blocks, ceil_div(p.tokens, pass_tokens)), p.warps * kWarp, scan_bytes};
  const Grid rescoring = {dim3(p.tokens), kRescoreThreads, sizeof(Finals)};
  const char* error = launch(graft_draft_round_kernel, rounding, p, stream);
  if (!error) error = launch(scan, scanning, p, stream);
  return error ? error : launch(graft_draft_rescore_kernel, rescoring, p, stream);
}

}  // namespace graft::draft_head

GRAFT_EXPORT(draft_head, graft::draft_head::Params, graft::draft_head::launch_draft_head)
