// A tile is 16 weight rows. It is copied to shared memory one segment of its depth at a time, and
// warps multiply slices of that with groups of 8 tokens.
//
// Weights take the tensor core's M side. A dot product does not care about the order of its terms,
// so each lane reads 16 consecutive bytes and pairs them with the same stretch of the activations.
// FP8 weights are widened exactly to BF16; activations are never quantised.
#pragma once

#include <common.cuh>

namespace graft {

constexpr int kTileRows = 16, kHalfRows = 8;
constexpr int kGroupTokens = 8;
constexpr int kTileOutputs = kTileRows * kGroupTokens;
constexpr int kScaleBlock = 128;

// A weight format is the bytes of one value.
constexpr int kFp8 = 1, kBf16 = 2;

// Row-major weights: FP8 with one scale per 128 x 128 block, or BF16 with none.
struct Matrix {
  const uint8_t* values;
  const float* scales;
};

// Two runs of 8 rows, of which the first `rows` exist. The others give garbage sums.
struct Tile {
  Matrix matrix;
  int upper, lower;
  int row_bytes;
  bool read_again;
  int rows = kTileRows;
};

// Room in shared memory for one segment of a tile.
template <int kBytes>
struct alignas(128) Stage {
  static constexpr int kSegment = kBytes;

  uint8_t values[kTileRows * kSegment];
  float scales[2][kSegment / kScaleBlock];
  CopyBarrier filled;

  // The bytes of each row in the segment at `start`. They are also the distance between rows here.
  static GRAFT_DEVICE int length(int row_bytes, int start) {
    return min(row_bytes - start, kSegment);
  }

  // Called by one whole warp.
  GRAFT_DEVICE void fetch(const Tile& tile, int start) {
    const int bytes = length(tile.row_bytes, start), lane = lane_id();
    const int run = bytes == tile.row_bytes ? kHalfRows : 1;  // Rows that one copy can take.
    if (lane == 0) filled.expect(tile.rows * bytes);
    if (const int row = lane * run; row < tile.rows) {
      const int64_t source = row < kHalfRows ? tile.upper + row : tile.lower + row - kHalfRows;
      filled.copy_weights(values + row * bytes, tile.matrix.values + source * tile.row_bytes + start,
                          min(run, tile.rows - row) * bytes, tile.read_again);
    }
    const int half = lane % 2, block = lane / 2;
    if (tile.matrix.scales && block * kScaleBlock < bytes) {
      const int scale_row = (half ? tile.lower : tile.upper) / kScaleBlock;
      const int at = scale_row * (tile.row_bytes / kScaleBlock) + start / kScaleBlock + block;
      filled.copy_word(&scales[half][block], tile.matrix.scales + at);
    }
    filled.arrive_after_words();
  }
};

// A lane holds parts of tile rows lane_row() and lane_row() + 8, and of token lane_row().
GRAFT_DEVICE int lane_row() { return lane_id() / 4; }

// The activations for one warp's slice of a segment: up to kBytes of each weight row.
template <int kFormat, int kBytes, int kGroups>
class Slice {
 public:
  // `tokens` holds this lane's token of each group. `start` and `bytes` measure weight rows.
  GRAFT_DEVICE void load(const bf16* const (&tokens)[kGroups], int start, int bytes) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece / 2 * kBlockBytes >= bytes) break;
#pragma unroll
      for (int i = 0; i < kGroups * kLoads; ++i) {
        const bf16* first = tokens[i / kLoads] + unsigned(start + lane_offset()) / kFormat;
        inputs_[piece][i % kLoads][i / kLoads] =
            reinterpret_cast<const uint4*>(first + piece * kPieceBytes / kFormat)[i % kLoads];
      }
    }
  }

  // Adds the product with the slice at `offset` of a segment of this length.
  template <class Staged>
  GRAFT_DEVICE void multiply(const Staged& stage, int length, int offset,
                             float (&sums)[kGroups][4]) const {
    if (offset + kBytes <= length) {
      multiply_blocks(stage, length, offset, kBytes, sums);  // No branches, so blocks interleave.
    } else {
      multiply_blocks(stage, length, offset, min(length - offset, kBytes - kBlockBytes), sums);
    }
  }

 private:
  static constexpr int kPieceBytes = 64, kBlockBytes = 2 * kPieceBytes;
  static constexpr int kPieces = kBytes / kPieceBytes;
  static constexpr int kLoads = 2 / kFormat;  // Of activations, for one load of weights.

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
  static GRAFT_DEVICE void multiply_eight(uint4 first, uint4 second, const uint4 (&x)[kGroups],
                                          float (&sums)[kGroups][4]) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      mma_bf16(sums[group], first, x[group].x, x[group].y);
      mma_bf16(sums[group], second, x[group].z, x[group].w);
    }
  }

  template <class Staged>
  GRAFT_DEVICE void multiply_blocks(const Staged& stage, int length, int offset, int bytes,
                                    float (&sums)[kGroups][4]) const {
    const uint8_t* upper = stage.values + lane_row() * length + offset + lane_offset();
    const uint8_t* lower = upper + kHalfRows * length;
#pragma unroll
    for (int block = 0; block < kPieces / 2; ++block) {
      if (block * kBlockBytes >= bytes) break;
      float unscaled[kGroups][4] = {};
#pragma unroll
      for (int piece = 2 * block; piece < 2 * block + 2; ++piece) {
        const uint4 u = *reinterpret_cast<const uint4*>(upper + piece * kPieceBytes);
        const uint4 l = *reinterpret_cast<const uint4*>(lower + piece * kPieceBytes);
        if constexpr (kFormat == kFp8) {
          multiply_eight(widen_rows(u.x, l.x), widen_rows(u.y, l.y), inputs_[piece][0], unscaled);
          multiply_eight(widen_rows(u.z, l.z), widen_rows(u.w, l.w), inputs_[piece][1], unscaled);
        } else {
          multiply_eight({u.x, l.x, u.y, l.y}, {u.z, l.z, u.w, l.w}, inputs_[piece][0], sums);
        }
      }
      if constexpr (kFormat == kFp8) {
#pragma unroll
        for (int i = 0; i < kGroups * 4; ++i) {
          const float scale = stage.scales[i % 4 / 2][unsigned(offset) / kScaleBlock + block];
          sums[i / 4][i % 4] += scale * unscaled[i / 4][i % 4];
        }
      }
    }
  }

  uint4 inputs_[kPieces][kLoads][kGroups];
};

// A lane's four sums are those of tokens sum_token(0) and sum_token(1), in its two rows.
GRAFT_DEVICE int sum_token(int which) { return lane_id() % 4 * 2 + which; }

GRAFT_DEVICE void store_token_sums(const float (&sums)[4], int which, float* tile_rows) {
  tile_rows[lane_row()] = sums[which];
  tile_rows[lane_row() + kHalfRows] = sums[which + 2];
}

}  // namespace graft
