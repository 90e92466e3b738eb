// The part of a prefill that does not depend on the state: see chunks.cuh.
//
// A warpgroup takes one chunk of one key head at a time, in the order in which scan.cu wants them.
// A block fills a multiprocessor, so the number of blocks decides how many are left for the scan.
#include "chunks.cuh"

namespace graft::prefill {

constexpr int kPrepareGroups = 3;
constexpr int kHeadStart = 8, kPatience = 64;  // In calls of back_off().
constexpr float kLog2E = 1.4426950409f;
// One token's decay, in bits. Less leaves nothing in FP32, and would only coarsen the running sum.
constexpr float kLeastDecay = -40.0f;

// A 16 x 16 FP16 matrix, over a warp. It is mma_fp16()'s a, and also the transpose of its b.
using Square = uint4;

struct alignas(1024) PrepareShared {
  KeyChunk chunk;  // Once a warp has read its queries, its results leave through their rows.
  float log_decay[kMaxSharing][kChunk], beta[kMaxSharing][kChunk];
  Square triangles[2][10][kWarp];  // Value heads take turns.
};

GRAFT_DEVICE int square_index(int row, int column) { return row * (row + 1) / 2 + column; }

GRAFT_DEVICE Square to_fp16(const float (&x)[8]) {
  return {pack_fp16(x[0], x[1]), pack_fp16(x[2], x[3]), pack_fp16(x[4], x[5]), pack_fp16(x[6], x[7])};
}

// sums += a b'
GRAFT_DEVICE void add_product(float (&sums)[8], Square a, Square b) {
  mma_fp16(reinterpret_cast<float(&)[4]>(sums[0]), a, b.x, b.z);
  mma_fp16(reinterpret_cast<float(&)[4]>(sums[4]), a, b.y, b.w);
}

GRAFT_DEVICE Square product(Square a, Square b) {
  float sums[8] = {};
  add_product(sums, a, b);
  return to_fp16(sums);
}

// The identity, with these pairs' first values just under the diagonal in the odd rows.
GRAFT_DEVICE Square with_unit_diagonal(Square lower) {
  constexpr uint32_t kOne = 0x3c00;
  const int below = lane_id() / 4 - lane_id() % 4 * 2;
  const auto word = [&](uint32_t pair) {
    return below == 0 ? kOne : below == 1 ? kOne << 16 | (pair & 0xffff) : 0;
  };
  return {word(lower.x), 0, 0, word(lower.w)};
}

// (1 - n)^-1 for a strictly lower n. The inverses X of two neighbours on the diagonal make that of
// twice their size: the corner under them is X n X. Unlike n's powers, these values stay near 1.
GRAFT_DEVICE Square invert(Square n) {
  Square x = with_unit_diagonal(n);
  const auto corners = [&](Square part) {
    return product(x, product({transpose_matrix(x.x), 0, 0, transpose_matrix(x.w)}, part));
  };
#pragma unroll
  for (int size = 2; size < 8; size *= 2) {
    const bool in_corner = (lane_id() / 4 ^ lane_id() % 4 * 2) / size == 1;
    const Square found = corners({in_corner ? n.x : 0, 0, 0, in_corner ? n.w : 0});
    if (in_corner) x.x = found.x, x.w = found.w;
  }
  x.y = corners({0, n.y, 0, 0}).y;
  return x;
}

// Conv, SiLU and unit length. Two warps make the queries, which also get their scale, and two the keys.
GRAFT_DEVICE void make_vectors(const Params& p, const Sequence& sequence, int first, int key_head,
                               KeyChunk& shared, KeyChunk& global) {
  constexpr int kTokens = 16, kStep = 4;
  const int piece = threadIdx.x % 16, is_key = warp_in_group() / 2;
  const int channel = (is_key * p.key_heads + key_head) * kHead + piece * 8;
  const float length = is_key ? 1.0f : rsqrtf(kHead);
  Tile& own = (is_key ? shared.keys : shared.queries)[piece / 8];
  Tile& published = (is_key ? global.keys : global.queries)[piece / 8];
  int row = threadIdx.x / 16 % 4 * kTokens;
  Window<kStep> window;
  window.load(p, sequence, first + row, channel);
  const Column column(p, sequence, channel);
  const Convolution convolution(p, channel);
#pragma unroll 1
  for (int left = kTokens - kStep; left >= 0; left -= kStep, row += kStep) {
    uint4 next[kStep] = {};
    if (left) {
#pragma unroll
      for (int i = 0; i < kStep; ++i) next[i] = column.load(first + row + kStep + i);
    }
#pragma unroll
    for (int token = 0; token < kStep; ++token) {
      float mixed[8], squares = 0.0f;
      convolution.apply(window.rows + token, mixed);
#pragma unroll
      for (const float value : mixed) squares += value * value;
      const float scale = length * fast_rsqrt(sum_lanes<16>(squares) + 1e-6f);
#pragma unroll
      for (float& value : mixed) value *= scale;
      const uint4 packed = to_bf16(mixed);
      own.at(row + token, piece % 8) = packed;
      published.at(row + token, piece % 8) = packed;
    }
#pragma unroll
    for (int i = 0; i < kHistory + kStep; ++i) {
      window.rows[i] = i < kHistory ? window.rows[i + kStep] : next[i - kHistory];
    }
  }
}

// One warp's work for one value head. Tokens past the sequence neither decay nor write.
GRAFT_DEVICE void make_gates(const Params& p, const Sequence& sequence, int first, int head,
                             float* log_decay, float* beta, ValueChunk& out) {
  const float rate = -kLog2E * expf(p.a_log[head]), bias = to_float(p.dt_bias[head]);
  const int own = 2 * lane_id();
  float steps[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = min(first + own + i, sequence.length - 1);
    const bf16* ba = p.ba + int64_t{sequence.first_row + token} * 2 * p.value_heads + head;
    const float b = to_float(ba[0]), a = to_float(ba[p.value_heads]) + bias;
    const bool real = token == first + own + i;
    steps[i] = real ? fmaxf(rate * softplus(a), kLeastDecay) : 0.0f;
    beta[own + i] = real ? sigmoid(b) : 0.0f;
  }
  float sum = steps[0] + steps[1];
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float before = __shfl_sync(kAllLanes, sum, max(lane_id() - distance, 0));
    if (lane_id() >= distance) sum += before;
  }
  const float sums[2] = {sum - steps[1], sum}, total = __shfl_sync(kAllLanes, sum, kWarp - 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    log_decay[own + i] = sums[i];
    out.from_start[own + i] = fast_exp2(sums[i]);
    out.to_end[own + i] = fast_exp2(total - sums[i]);
  }
}

// This lane's part in loading or storing a square of its warp's rows.
GRAFT_DEVICE uint4* square_in(Tile& tile, int column) {
  return &tile.at(warp_in_group() * 16 + lane_id() % 16, 2 * column + lane_id() / 16);
}

GRAFT_DEVICE void copy_own_rows(Tile& to, const Tile& from) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int piece = (warp_in_group() * 4 + i) * kWarp + lane_id();
    to.pieces[piece] = from.pieces[piece];
  }
}

// Makes a warp's rows of P, and its squares of the triangle whose inverse is T: those left of the
// diagonal with their sign changed, and that on the diagonal inverted.
GRAFT_DEVICE void apply_decay(const float (&key_dots)[32], const float (&query_dots)[32],
                              const float* log_decay, const float* beta, Tile& attend,
                              Square (*triangle)[kWarp]) {
  const int own = warp_in_group();
  const float row_decay[2] = {log_decay[row_of(0)], log_decay[row_of(2)]};
  const float row_beta[2] = {beta[row_of(0)], beta[row_of(2)]};
  Square diagonal = {};
#pragma unroll
  for (int column = 0; column < 4; ++column) {
    uint4 packed = {};
    if (column <= own) {
      float lower[8], attention[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = column * 8 + i, distance = row_of(at) - column_of(at);
        const float decay = fast_exp2(row_decay[i / 2 % 2] - for_column(log_decay, at));
        attention[i] = distance >= 0 ? decay * query_dots[at] : 0.0f;
        lower[i] = distance > 0 ? -row_beta[i / 2 % 2] * decay * key_dots[at] : 0.0f;
      }
      packed = to_bf16(attention);
      diagonal = to_fp16(lower);
      if (column < own) triangle[square_index(own, column)][lane_id()] = diagonal;
    }
    store_matrices(square_in(attend, column), packed);
  }
  triangle[square_index(own, own)][lane_id()] = invert(diagonal);
}

// A warp makes 16 columns of T by forward substitution, and stores them as rows.
GRAFT_DEVICE void substitute(const Square (*triangle)[kWarp], const float* beta, Tile& solve) {
  const int own = warp_in_group();
  const float row_beta[2] = {beta[row_of(0)], beta[row_of(2)]};
  Square solved[4] = {};
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    float values[8] = {};
    if (row >= own) {
      float sums[8] = {};
#pragma unroll
      for (int above = 0; above < row; ++above) {
        if (above < own) continue;
        add_product(sums, solved[above], triangle[square_index(row, above)][lane_id()]);
      }
      const Square right_side = row == own ? with_unit_diagonal({}) : to_fp16(sums);
      add_product(values, right_side, triangle[square_index(row, row)][lane_id()]);
      solved[row] = to_fp16(values);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= row_beta[i / 2 % 2];
    }
    store_matrices(square_in(solve, row), to_bf16(values));
  }
}

GRAFT_DEVICE void dot_with_keys(float (&dots)[32], Tile (&vectors)[2], const Tile (&keys)[2]) {
  uint4 rows[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) rows[i] = load_matrices(square_in(vectors[i / 4], i % 4));
  settle(rows);
  start_dots(dots, rows, keys);
  finish_products();
  settle(dots);
}

GRAFT_DEVICE void prepare_chunk(const Params& p, const Sequence& sequence, int chunk, int key_head,
                                PrepareShared& s) {
  const int first = (chunk - sequence.first_chunk) * kChunk, first_head = key_head * p.sharing();
  const int own = __shfl_sync(kAllLanes, warp_in_group(), 0);
  for (int i = (own + 3) % 4; i < p.sharing(); i += 4) {  // Warp 0 is busiest later.
    make_gates(p, sequence, first, first_head + i, s.log_decay[i], s.beta[i],
               *p.value_chunk(chunk, first_head + i));
  }
  make_vectors(p, sequence, first, key_head, s.chunk, *p.key_chunk(chunk, key_head));
  show_stores_to_products();
  sync_warpgroup();

  float key_dots[32], query_dots[32];
  dot_with_keys(key_dots, s.chunk.keys, s.chunk.keys);
  dot_with_keys(query_dots, s.chunk.queries, s.chunk.keys);
  __syncwarp();
#pragma unroll 1
  for (int i = 0; i < p.sharing(); ++i) {
    ValueChunk& out = *p.value_chunk(chunk, first_head + i);
    apply_decay(key_dots, query_dots, s.log_decay[i], s.beta[i], s.chunk.queries[0],
                s.triangles[i % 2]);
    copy_own_rows(out.attend, s.chunk.queries[0]);
    sync_warpgroup();
    substitute(s.triangles[i % 2], s.beta[i], s.chunk.queries[1]);
    copy_own_rows(out.solve, s.chunk.queries[1]);
  }
  sync_warpgroup();
  if (threadIdx.x % kWarpgroup == kWarpgroup - 1) release_flag(p.flag(chunk, key_head), kReady);
}

GRAFT_DEVICE void prefetch_chunk(const Params& p, const Sequence& sequence, int chunk, int key_head) {
  const int thread = threadIdx.x % kWarpgroup, first = (chunk - sequence.first_chunk) * kChunk;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Column column(p, sequence, (i / 2 * p.key_heads + key_head) * kHead + thread % 4 * 32);
    column.prefetch(first + i % 2 * 32 + thread / 4);
  }
}

// Results that came much too early would leave L2 before the scan reads them. Only a scan that has
// begun is waited for, and not for long: a block that has yet to start has not reset its flags.
GRAFT_DEVICE void keep_pace(const Params& p, const Sequence& sequence, int chunk, int key_head) {
  const auto is_taken = [&](int which) {
    return __shfl_sync(kAllLanes, peek_flag(p.flag(which, key_head)), 0) == kTaken;
  };
  if (chunk - p.lead < sequence.first_chunk) return;
#pragma unroll 1
  for (int i = 0; i < kPatience && !is_taken(chunk - p.lead) && is_taken(sequence.first_chunk); ++i) {
    back_off();
  }
}

// The last sequence, from this one on, whose room starts at or before the chunk.
GRAFT_DEVICE int find_sequence(const Params& p, int index, int chunk) {
  for (int passed = kWarp; passed == kWarp; index += passed) {
    const int next = index + 1 + lane_id();
    const bool begun = next < p.sequences && first_chunk_of(next, p.starts[next]) <= chunk;
    passed = __popc(__ballot_sync(kAllLanes, begun));
  }
  return index;
}

GRAFT_KERNEL(kPrepareGroups * kWarpgroup, 1) graft_gated_delta_prepare_kernel(const Params p) {
  const int tasks = p.chunks * p.key_heads, group = warpgroup_id();
  // The scan starts only when the flags are reset and all earlier kernels have finished.
  wait_for_earlier_kernels();
  for (int task = blockIdx.x + threadIdx.x * gridDim.x; task < tasks; task += blockDim.x * gridDim.x) {
    *p.flag(0, task) = kMissing;
  }
  __threadfence();
  __syncthreads();
  let_next_kernel_start();

  const int stride = gridDim.x * kPrepareGroups;
  // With the multiprocessor to itself, the first warpgroup gives the scan its first chunks sooner.
  for (int i = 0; i < kHeadStart * group; ++i) back_off();
  int index = 0;
  Sequence sequence(p, index);
  for (int task = blockIdx.x + group * gridDim.x; task < tasks; task += stride) {
    const int chunk = task / p.key_heads;
    if (chunk >= sequence.first_chunk + sequence.chunks()) {
      index = find_sequence(p, index, chunk);
      sequence = Sequence(p, index);
      if (chunk >= sequence.first_chunk + sequence.chunks()) continue;
    }
    const int key_head = task % p.key_heads;
    keep_pace(p, sequence, chunk, key_head);
    prefetch_chunk(p, sequence, chunk, key_head);
    prepare_chunk(p, sequence, chunk, key_head, shared_tiles<PrepareShared>()[group]);
  }
}

const char* launch_prepare(const Params& p, void* stream) {
  const Grid grid = {dim3(p.prepare_blocks), kPrepareGroups * kWarpgroup,
                     kPrepareGroups * sizeof(PrepareShared), 2};  // Leaves the scan whole pairs.
  return launch(graft_gated_delta_prepare_kernel, grid, p, stream);
}

}  // namespace graft::prefill
