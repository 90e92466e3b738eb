// One block's way through its tiles. A ring of stages keeps copies in flight while the block's
// warps, which split each segment's depth, multiply what has arrived.
//
// `Work` describes the block's tiles by their index:
//   Tile tile(index)
//   const bf16* token(index, group)    this lane's row of activations
//   void finish(index, Totals)         takes the sums
//   bool new_tokens(index)             whether they differ from those of the tile before
#pragma once

#include <tile.cuh>

namespace graft {

constexpr int kStreamWarps = 8, kStreamThreads = kStreamWarps * kWarp;
constexpr int kStreamSlice = 256;
using StreamStage = Stage<kStreamWarps * kStreamSlice>;

template <int kGroups>
struct Totals {
  float partial[kStreamWarps][kGroups * kGroupTokens][kTileRows];

  GRAFT_DEVICE float at(int token, int row) const {
    float total = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kStreamWarps; ++warp) total += partial[warp][token][row];
    return total;
  }
};

template <int kGroups>
constexpr int stream_shared_bytes(int stages) {
  return 2 * sizeof(Totals<kGroups>) + stages * sizeof(StreamStage);
}

template <int kFormat, int kGroups, class Work>
class Stream {
 public:
  GRAFT_DEVICE Stream(const Work& work, int depth, int stages)
      : work_(work), row_bytes_(depth * kFormat), stages_(stages), free_stages_(stages) {
    if (threadIdx.x < stages) stage(threadIdx.x).filled.init();
    __syncthreads();
  }

  // Fills the free stages from the first `tiles` tiles.
  GRAFT_DEVICE void fetch(int tiles) {
    if (warp_id() != kStreamWarps - 1) return;  // The first warps have finish() to do.
#pragma unroll 1
    for (; free_stages_ > 0 && fetched_.tile < tiles; --free_stages_, advance(fetched_)) {
      stage(fetched_.stage).fetch(work_.tile(fetched_.tile), fetched_.start);
    }
  }

  GRAFT_DEVICE void run(int tiles) {
    if (tiles == 0) return;
    const int offset = warp_id() * kStreamSlice;
    Slice<kFormat, kStreamSlice, kGroups> slice;
    const auto load_slice = [&](const Position& at) {
      const bf16* tokens[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) tokens[group] = work_.token(at.tile, group);
      slice.load(tokens, at.start + offset, row_bytes_ - at.start - offset);
    };
    const bool has_segments = row_bytes_ > StreamStage::kSegment;

    Position next;
    float sums[kGroups][4] = {};
    load_slice(next);
#pragma unroll 1
    while (next.tile < tiles) {
      const Position now = next;
      advance(next);
      stage(now.stage).filled.wait(now.round);
      slice.multiply(stage(now.stage), StreamStage::length(row_bytes_, now.start), offset, sums);
      if (next.tile < tiles && (has_segments || work_.new_tokens(next.tile))) load_slice(next);

      // Totals alternate, so that one barrier a step both frees the stage and publishes the sums.
      Totals<kGroups>& totals = shared_memory<Totals<kGroups>>()[now.tile % 2];
      const bool tile_is_done = next.tile != now.tile;
      if (tile_is_done) move_sums(sums, totals);
      __syncthreads();
      ++free_stages_;
      fetch(tiles);
      if (tile_is_done) work_.finish(now.tile, totals);
    }
  }

 private:
  struct Position {
    int tile = 0, start = 0, stage = 0, round = 0;
  };

  GRAFT_DEVICE void advance(Position& at) const {
    at.start += StreamStage::kSegment;
    if (at.start >= row_bytes_) at.start = 0, ++at.tile;
    if (++at.stage == stages_) at.stage = 0, ++at.round;
  }

  static GRAFT_DEVICE StreamStage& stage(int index) {
    return reinterpret_cast<StreamStage*>(shared_memory<Totals<kGroups>>() + 2)[index];
  }

  static GRAFT_DEVICE void move_sums(float (&sums)[kGroups][4], Totals<kGroups>& totals) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int group = i / 2, which = i % 2;
      store_token_sums(sums[group], which,
                       totals.partial[warp_id()][group * kGroupTokens + sum_token(which)]);
      sums[group][which] = sums[group][which + 2] = 0.0f;
    }
  }

  const Work& work_;
  const int row_bytes_, stages_;
  int free_stages_;
  Position fetched_;
};

}  // namespace graft
