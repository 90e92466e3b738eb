// What the two prefill kernels share. A sequence goes through the recurrence in chunks of 64 tokens.
//
// With S the state before a chunk, and d(t, s) the decay from token s to token t:
//
//   U = T (V - d(t, start) K S')        T = (1 + beta_t d(t, s) k_t.k_s [s < t])^-1 beta_s
//   O = d(t, start) Q S' + P U          P = d(t, s) q_t.k_s [s <= t]
//   S = d(end, start) S + (d(end, t) U)' K
//
// prepare.cu makes Q, K, T and P, which do not depend on S, for all chunks at once. scan.cu follows
// it through each sequence while it still runs, and takes a chunk when its flag says it is ready.
#pragma once

#include <common.cuh>
#include <warpgroup.cuh>

namespace graft::prefill {

constexpr int kHead = 128, kChunk = 64;
constexpr int kTaps = 4, kHistory = kTaps - 1;
constexpr int kMaxSharing = 8;  // Value heads for one key head.

enum Flag { kMissing, kReady, kTaken };

// 64 x 64 BF16 values, as swizzled_operand() wants them.
struct Tile {
  uint4 pieces[kChunk * 8];

  GRAFT_DEVICE uint4& at(int row, int piece) { return pieces[row * 8 + (piece ^ (row & 7))]; }
};

struct KeyChunk {
  Tile queries[2], keys[2];  // Each half of the head, by token.
};

struct ValueChunk {
  Tile solve;   // T, transposed.
  Tile attend;  // P.
  float from_start[kChunk], to_end[kChunk];
};

struct Params {
  const bf16* qkvz;
  const bf16* ba;
  const bf16* conv_weight;  // [channels, 4]
  const float* a_log;
  const bf16* dt_bias;
  const bf16* norm_weight;
  bf16* conv_state;  // [slots, history, channels]
  float* state;      // [slots, value heads, V, K]
  const int* starts;
  const int* slots;
  const bool* resumes;
  const int64_t* rows;
  const int* checkpoint_offsets;
  const int* checkpoint_slots;
  const int* earlier_offsets;
  const int* earlier_slots;
  char* workspace;
  bf16* out;
  int64_t workspace_bytes;
  int64_t conv_slot_stride;
  int64_t state_slot_stride;
  int slot_count;
  int slots_stride;
  int qkvz_stride;
  int sequences;
  int chunks;  // An upper bound: tokens / 64 + sequences.
  int key_heads;
  int value_heads;
  int prepare_blocks;
  int lead;  // How many chunks prepare.cu may be ahead of the scan.
  float epsilon;

  constexpr int sharing() const { return value_heads / key_heads; }
  constexpr int channels() const { return (2 * key_heads + value_heads) * kHead; }
  constexpr bool is_real(int slot) const { return slot > 0 && slot < slot_count; }

  // The workspace holds every KeyChunk, then every ValueChunk, then a flag for each KeyChunk.
  GRAFT_DEVICE KeyChunk* key_chunk(int chunk, int head) const {
    return reinterpret_cast<KeyChunk*>(workspace) + (chunk * key_heads + head);
  }
  GRAFT_DEVICE ValueChunk* value_chunk(int chunk, int head) const {
    return reinterpret_cast<ValueChunk*>(key_chunk(chunks, 0)) + (chunk * value_heads + head);
  }
  GRAFT_DEVICE int* flag(int chunk, int head) const {
    return reinterpret_cast<int*>(value_chunk(chunks, 0)) + (chunk * key_heads + head);
  }
};

// Sequences get room for their chunks without a sum over those before them.
GRAFT_DEVICE int first_chunk_of(int sequence, int start) { return start / kChunk + sequence; }

struct Sequence {
  int first_row, length, first_chunk, slot;
  bool resumes;

  GRAFT_DEVICE Sequence(const Params& p, int index) {
    const int start = load_from_l2(p.starts + index);
    length = load_from_l2(p.starts + index + 1) - start;
    slot = load_from_l2(p.slots + index * p.slots_stride);
    resumes = load_from_l2(reinterpret_cast<const char*>(p.resumes) + index) && p.is_real(slot);
    first_row = p.rows && length > 0 ? load_from_l2(p.rows + start) : start;
    first_chunk = first_chunk_of(index, start);
  }

  GRAFT_DEVICE int chunks() const { return ceil_div(length, kChunk); }
};

GRAFT_DEVICE uint4 load_piece(const void* address) {
  return load_from_l2(static_cast<const uint4*>(address));
}

// One place in each of a sequence's rows. Past the sequence's end, its last token stands in.
class Column {
 public:
  GRAFT_DEVICE Column(const Params& p, const Sequence& sequence, int channel)
      : first_(p.qkvz + int64_t{sequence.first_row} * p.qkvz_stride + channel),
        row_bytes_(p.qkvz_stride * sizeof(bf16)),
        last_(sequence.length - 1) {}

  GRAFT_DEVICE uint4 load(int token) const { return load_piece(at(token)); }
  GRAFT_DEVICE void prefetch(int token) const { prefetch_line(at(token)); }

 private:
  GRAFT_DEVICE const char* at(int token) const {
    return reinterpret_cast<const char*>(first_) + int64_t{min(token, last_)} * row_bytes_;
  }

  const bf16* first_;
  int row_bytes_, last_;
};

GRAFT_DEVICE float element(uint4 piece, int i) {
  const uint32_t pair = i < 2 ? piece.x : i < 4 ? piece.y : i < 6 ? piece.z : piece.w;
  return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
}

GRAFT_DEVICE uint4 to_bf16(const float* x) {
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

GRAFT_DEVICE float silu_of_twice(float half) { return half + half * fast_tanh(half); }

// Eight channels of kTokens tokens, behind the three before them.
template <int kTokens>
struct Window {
  uint4 rows[kHistory + kTokens];

  GRAFT_DEVICE void load(const Params& p, const Sequence& sequence, int first, int channel) {
    const Column column(p, sequence, channel);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) rows[kHistory + i] = column.load(first + i);
    if (first >= kHistory) {
#pragma unroll
      for (int i = 0; i < kHistory; ++i) rows[i] = column.load(first - kHistory + i);
      return;
    }
    const bf16* history = p.conv_state + sequence.slot * p.conv_slot_stride + channel;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      if (first + i >= kHistory) rows[i] = column.load(first - kHistory + i);
      else rows[i] = sequence.resumes ? load_piece(history + (first + i) * p.channels()) : uint4{};
    }
  }
};

// The conv and SiLU of eight channels.
class Convolution {
 public:
  GRAFT_DEVICE Convolution(const Params& p, int channel) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint4 taps = load_piece(p.conv_weight + (channel + 2 * pair) * kTaps);
#pragma unroll
      for (int i = 0; i < 8; ++i) halves_[2 * pair + i / kTaps][i % kTaps] = 0.5f * element(taps, i);
    }
  }

  // `rows` ends with the token.
  GRAFT_DEVICE void apply(const uint4* rows, float (&mixed)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float half = halves_[i][0] * element(rows[0], i);
#pragma unroll
      for (int tap = 1; tap < kTaps; ++tap) half += halves_[i][tap] * element(rows[tap], i);
      mixed[i] = silu_of_twice(half);
    }
  }

 private:
  float halves_[8][kTaps];
};

// The shuffle tells the compiler that all lanes agree.
GRAFT_DEVICE int warpgroup_id() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0); }

// A warp has 16 rows of a product's sums, in blocks of 16 columns with 8 values in each lane.
GRAFT_DEVICE int warp_in_group() { return warp_id() % 4; }
GRAFT_DEVICE int row_of(int i) { return warp_in_group() * 16 + i / 2 % 2 * 8 + lane_id() / 4; }
GRAFT_DEVICE int column_of(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// Gives each of a lane's 32 sums its column's value.
GRAFT_DEVICE float for_column(const float* values, int i) {
  const float2 pair = *reinterpret_cast<const float2*>(values + column_of(i & ~1));
  return i % 2 ? pair.y : pair.x;
}

// Adds a[64 x 64] times a tile to the running batch. A row of the tile is a column of the sums, or
// with kDepthRows a depth.
template <bool kDepthRows>
GRAFT_DEVICE void multiply(float (&sums)[32], const uint4* a, const Tile& tile, bool accumulate) {
  const uint64_t b = swizzled_operand(&tile);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma_bf16<kDepthRows>(sums, a[step], b + step * (kDepthRows ? 16 * 8 : 2), accumulate || step);
  }
}

// Starts a batch for a[64 x 128] times each token's query or key, or for one half of that depth.
GRAFT_DEVICE void start_dots(float (&sums)[32], const uint4 (&a)[8], const Tile (&halves)[2],
                             int first = 0, int end = 2) {
  begin_products();
#pragma unroll
  for (int half = first; half < end; ++half) multiply<false>(sums, a + 4 * half, halves[half], half);
  commit_products();
}

const char* launch_prepare(const Params& p, void* stream);

}  // namespace graft::prefill
