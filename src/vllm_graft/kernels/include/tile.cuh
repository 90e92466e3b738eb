// One warp's product of 16 weight rows with groups of 8 tokens.
//
// Weights take the tensor core's M side and go straight from global memory to registers. A dot
// product does not care about the order of its terms, so each lane reads 16 consecutive bytes and
// pairs them with the same stretch of the activations. FP8 weights are widened exactly to BF16;
// activations are never quantised.
#pragma once

#include <common.cuh>

namespace graft {

constexpr int kTileRows = 16;
constexpr int kGroupTokens = 8;
constexpr int kTileOutputs = kTileRows * kGroupTokens;
constexpr int kScaleBlock = 128;

// Row-major weights: FP8 with one scale per 128 x 128 block, or BF16 with none.
struct Matrix {
  const uint8_t* values;
  const float* scales;
};

// A lane holds parts of tile rows lane_row() and lane_row() + 8, and of token lane_row().
GRAFT_DEVICE int lane_row() { return lane_id() / 4; }

// kChunk is the depth that one load() covers. It divides the matrix's depth.
template <int kBytes, int kDepth>
class Tile {
 public:
  static constexpr int kValueBytes = kBytes, kChunk = kDepth;

  // `upper` and `lower` are this lane's two rows of the matrix.
  GRAFT_DEVICE Tile(Matrix matrix, int upper, int lower, int depth)
      : upper_(matrix.values + int64_t{upper} * depth * kValueBytes + lane_offset()),
        to_lower_((lower - upper) * depth * kValueBytes),
        scales_(matrix.scales),
        scale_row_{int(unsigned(upper) / kScaleBlock * (unsigned(depth) / kScaleBlock)),
                   int(unsigned(lower) / kScaleBlock * (unsigned(depth) / kScaleBlock))} {}

  GRAFT_DEVICE void load(unsigned start) {
    const uint8_t* upper = upper_ + start * kValueBytes;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      weights_[piece][0] = load_weights(upper + piece * kPieceBytes);
      weights_[piece][1] = load_weights(upper + to_lower_ + piece * kPieceBytes);
    }
    // Each of a row's four lanes fetches one of the chunk's scales.
    const int block = lane_id() / 2 % kBlocks;
    if (kFp8) scale_ = scales_[(lane_id() % 2 ? scale_row_[1] : scale_row_[0]) + start / kScaleBlock + block];
  }

  // Adds the chunks at start, start + step, ... before `end`. The first one is already loaded.
  // `inputs` holds this lane's token of each group.
  template <int kGroups>
  GRAFT_DEVICE void accumulate(const bf16* const (&inputs)[kGroups], int start, int step, int end,
                               float (&sums)[kGroups][4]) {
#pragma unroll 1
    do {
      multiply(inputs, start + lane_offset() / kValueBytes, sums);
      start += step;
      if (start < end) load(start);
    } while (start < end);
  }

 private:
  static constexpr bool kFp8 = kValueBytes == 1;
  static constexpr int kPieceBytes = 64, kPieceDepth = kPieceBytes / kValueBytes;
  static constexpr int kPieces = kChunk / kPieceDepth, kBlocks = kChunk / kScaleBlock;

  static GRAFT_DEVICE int lane_offset() { return lane_id() % 4 * 16; }

  // Moves two E4M3 bytes' sign, exponent and mantissa to their BF16 places, then corrects the bias.
  static GRAFT_DEVICE uint32_t widen(uint32_t word, uint32_t selector) {
    constexpr uint32_t kTwoTo120 = 0x7b807b80;
    return multiply_bf16_pairs((permute_bytes(word, selector) << 4) & 0x87f087f0, kTwoTo120);
  }

  static GRAFT_DEVICE uint4 widen_rows(uint32_t upper, uint32_t lower) {
    constexpr uint32_t kFirstPair = 0x9180, kSecondPair = 0xb3a2;
    return {widen(upper, kFirstPair), widen(lower, kFirstPair), widen(upper, kSecondPair),
            widen(lower, kSecondPair)};
  }

  // Eight of this lane's values in each row, against eight of each group's activations.
  template <int kGroups>
  static GRAFT_DEVICE void multiply_eight(uint4 first, uint4 second,
                                          const bf16* const (&inputs)[kGroups], int offset,
                                          float (&sums)[kGroups][4]) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint4 x = *reinterpret_cast<const uint4*>(inputs[group] + offset);
      mma_bf16(sums[group], first, x.x, x.y);
      mma_bf16(sums[group], second, x.z, x.w);
    }
  }

  template <int kGroups>
  GRAFT_DEVICE void multiply(const bf16* const (&tokens)[kGroups], int start,
                             float (&sums)[kGroups][4]) const {
    const bf16* inputs[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) inputs[group] = tokens[group] + start;

    if constexpr (!kFp8) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint4 u = weights_[piece][0], l = weights_[piece][1];
        multiply_eight({u.x, l.x, u.y, l.y}, {u.z, l.z, u.w, l.w}, inputs, piece * kPieceDepth, sums);
      }
    } else {
      // The pieces' first halves go first: their loads bring all of the activations into L1 at once.
      float unscaled[kBlocks][kGroups][4] = {};
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint4 u = weights_[piece][0], l = weights_[piece][1];
        multiply_eight(widen_rows(u.x, l.x), widen_rows(u.y, l.y), inputs, piece * kPieceDepth,
                       unscaled[piece / 2]);
      }
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint4 u = weights_[piece][0], l = weights_[piece][1];
        multiply_eight(widen_rows(u.z, l.z), widen_rows(u.w, l.w), inputs, piece * kPieceDepth + 8,
                       unscaled[piece / 2]);
      }
#pragma unroll
      for (int holder = 0; holder < 2 * kBlocks; ++holder) {
        const float scale = __shfl_sync(kAllLanes, scale_, holder, 4);
#pragma unroll
        for (int i = 0; i < 2 * kGroups; ++i) {
          const int group = i / 2, sum = holder % 2 * 2 + i % 2;
          sums[group][sum] += scale * unscaled[holder / 2][group][sum];
        }
      }
    }
  }

  const uint8_t* upper_;
  int to_lower_;
  const float* scales_;
  int scale_row_[2];
  uint4 weights_[kPieces][2];
  float scale_;
};

using Bf16Tile = Tile<2, 128>;
using Fp8Tile = Tile<1, 256>;
using ShortFp8Tile = Tile<1, 128>;  // For the thin down projections of tensor-parallel shards.

#ifndef GRAFT_THREADS
#define GRAFT_THREADS 768
#endif
// Bounding blocks at this size holds a thread to 80 registers.
constexpr int kMaxTileThreads = GRAFT_THREADS;

// A lane's four sums are those of tokens sum_token(0) and sum_token(1), in its two rows.
GRAFT_DEVICE int sum_token(int which) { return lane_id() % 4 * 2 + which; }

GRAFT_DEVICE void store_token_sums(const float (&sums)[4], int which, float* tile_rows) {
  tile_rows[lane_row()] = sums[which];
  tile_rows[lane_row() + 8] = sums[which + 2];
}

// Writes a warp's sums as [token][row].
GRAFT_DEVICE void store_sums(const float (&sums)[4], float* outputs) {
  store_token_sums(sums, 0, outputs + sum_token(0) * kTileRows);
  store_token_sums(sums, 1, outputs + sum_token(1) * kTileRows);
}

// Adds up one output over the block's warps, always in the same order.
GRAFT_DEVICE float sum_warps(const float* first, int stride) {
  float total = 0.0f;
#pragma unroll 4
  for (int warp = 0; warp < warp_count(); ++warp) total += first[warp * stride];
  return total;
}

}  // namespace graft
