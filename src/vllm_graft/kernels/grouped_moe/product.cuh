// The loop behind every product of the block. A unit of work is up to 128 gathered token rows
// times two boxes of 128 weight rows. One warpgroup fetches, 128 bytes of depth to a stage, and
// runs ahead into the next unit. Two others multiply 64 tokens each. The `Work` supplies:
//
//   kFormat                   kFp8, whose sums are scaled after each stage, or kBf16
//   steps()                   the stages that a unit takes
//   prepare()                 waits for earlier kernels; gives the fetching threads `tiles`
//   claims()                  counts the units that blocks have taken; null if they take turns
//   unit(tiles, index)        past the last, one with no rows
//   operands(unit)
//   source(unit, row)         the row of `tokens` to gather
//   target(unit, row)         what finish() is told about the row
//   finish(unit, targets, sums)   by each warp that has rows; a target is -1 for no row
//
// A row's sums depend on nothing else in its unit, so the grouping of rows changes no result.
#pragma once

#include <operands.cuh>
#include <tile.cuh>

namespace graft::grouped {

constexpr int kUnitRows = 128, kGroupRows = 64, kWarpRows = 16;
constexpr int kBoxRows = TensorMap::kBoxRows, kStepBytes = TensorMap::kBoxBytes;
constexpr int kUnitColumns = 2 * kBoxRows;
constexpr int kStages = 4;
constexpr int kProductThreads = 3 * kWarpgroup;
constexpr int kClaimer = kWarp;  // The thread. The first warp is busy with the weights.

struct alignas(16) Unit {
  int group;  // An expert, or a part of the depth.
  int first, rows;
  int16_t column;
  bool read_again;  // Other units want its weights too.
};

// The index-th unit of a list of rows, each tile of which makes `across` units.
GRAFT_DEVICE Unit unit_of_list(int group, int length, int tile_rows, int across, unsigned index) {
  const int first = index / across * tile_rows, rows = min(length - first, tile_rows);
  return {group, first, rows, int16_t(index % across), length > tile_rows};
}

struct Operands {
  const TensorMap* weights;
  const float* weight_scales;
  int box_rows[2];
  const uint8_t* tokens;
  const float* token_scales;
  int token_bytes;  // From row to row.
  int first_step = 0;
};

// A thread has 32 columns of two rows from each box. Its quad has all the columns of those rows.
struct Sums {
  float boxes[2][64];

  // Column 8 * eight + 2 * quad_lane() + i of the box.
  GRAFT_DEVICE float& at(int box, int row, int eight, int i) {
    return boxes[box][4 * eight + 2 * row + i];
  }
};

GRAFT_DEVICE int quad_lane() { return threadIdx.x % 4; }

// Tells the compiler that a warp agrees on a value, which lets it use its uniform registers.
GRAFT_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// With a limit, the compiler does not pool the warp's atomics and wait for the result at once.
GRAFT_DEVICE unsigned next_ticket(unsigned* counter) { return atomicInc(counter, ~0u / 2); }

// Word i of the quad's lane j becomes word j of its lane i.
GRAFT_DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = quad_lane() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t given = is_upper ? words[low] : words[low + bit];
      const uint32_t got = __shfl_xor_sync(kAllLanes, given, bit);
      words[low] = is_upper ? got : words[low];
      words[low + bit] = is_upper ? words[low + bit] : got;
    }
  }
}

struct Ring {
  uint8_t tokens[kStages][kUnitRows * kStepBytes];
  uint8_t weights[kStages][2][kBoxRows * kStepBytes];
  float token_scales[kStages][kUnitRows];
  float weight_scales[kStages][2];
  Unit units[kStages];  // Set in a unit's first stage.
  Barrier filled[kStages], emptied[kStages];
  unsigned claim;
};

GRAFT_DEVICE Ring& ring() { return *shared_tiles<Ring>(); }

// Counts stages from the block's start.
struct Cursor {
  unsigned count = 0;

  GRAFT_DEVICE int stage() const { return count % kStages; }
  GRAFT_DEVICE void wait_until_filled() const { ring().filled[stage()].wait(count / kStages); }
  GRAFT_DEVICE void wait_until_free() const { ring().emptied[stage()].wait(count / kStages - 1); }
  GRAFT_DEVICE void release() {
    __syncwarp();
    ring().emptied[stage()].arrive();
    ++count;
  }
};

// One thread's part in gathering a unit's tokens. Eight lanes share eight rows, 16 apart: each lane
// copies a piece of them all, and the scale of its own.
class Gather {
 public:
  static GRAFT_DEVICE int own_row() { return piece() * kTurnRows + first_row(); }

  // The source is that of own_row(), or -1.
  GRAFT_DEVICE Gather(const Operands& from, int source) {
    const unsigned blocks = from.token_bytes / kScaleBlock, pieces = from.token_bytes / 16;
    scales_ = source < 0 ? kNone : source * blocks;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      rows_[turn] = __shfl_sync(kAllLanes, source < 0 ? kNone : source * pieces, turn, kTurns);
    }
  }

  GRAFT_DEVICE void copy_values(uint8_t* tile, const uint8_t* matrix) const {
    const uint4* from = reinterpret_cast<const uint4*>(matrix) + piece();
    uint8_t* to = tile + first_row() * kStepBytes + (piece() ^ first_row() % 8) * 16;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (rows_[turn] == kNone) continue;
      copy_async<16>(to + turn * kTurnRows * kStepBytes, from + rows_[turn]);
    }
  }

  GRAFT_DEVICE void copy_scale(float* tile, const float* matrix) const {
    if (scales_ != kNone) copy_async<4>(tile + own_row(), matrix + scales_);
  }

 private:
  static constexpr int kTurns = 8, kTurnRows = kUnitRows / kTurns;
  static constexpr unsigned kNone = ~0u;

  static GRAFT_DEVICE unsigned piece() { return threadIdx.x % 8; }
  static GRAFT_DEVICE unsigned first_row() { return threadIdx.x / 8; }

  unsigned scales_, rows_[kTurns];  // Rows count in pieces of 16 bytes.
};

template <int kFormat>
GRAFT_DEVICE void fetch_stage(int stage, int step, int steps, const Unit& unit,
                              const Operands& from, const Gather& gather) {
  Ring& r = ring();
  const int byte = (from.first_step + step) * kStepBytes;
  if (threadIdx.x == 0) {
    if (step == 0) r.units[stage] = unit;
    r.filled[stage].arrive_expecting(sizeof(r.weights[stage]));
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      from.weights->copy_box(r.weights[stage][box], from.box_rows[box], byte, unit.read_again,
                             r.filled[stage]);
    }
  }
  gather.copy_values(r.tokens[stage], from.tokens + byte);
  if constexpr (kFormat == kFp8) {
    gather.copy_scale(r.token_scales[stage], from.token_scales + step);
    if (const int box = threadIdx.x - (kWarpgroup - 2); box >= 0) {
      const unsigned row = box ? from.box_rows[1] : from.box_rows[0];
      copy_async<4>(&r.weight_scales[stage][box],
                    from.weight_scales + row / kScaleBlock * steps + step);
    }
  }
  arrive_after_copies(r.filled[stage]);
}

// Blocks claim units late, so that those which share weights read them at about the same time.
template <class Work>
GRAFT_DEVICE void fetch_units(const Work& work) {
  Ring& r = ring();
  Cursor at;
  const bool claims = work.claims() && threadIdx.x == kClaimer;
  const auto tiles = work.prepare();
  __syncwarp();
  let_next_kernel_start();
#pragma unroll 1
  for (int index = blockIdx.x;;) {
    Unit unit = work.unit(tiles, index);
    unit.group = uniform(unit.group), unit.rows = uniform(unit.rows);
    if (unit.rows <= 0) break;
    const Operands from = work.operands(unit);
    const int row = Gather::own_row();
    const Gather gather(from, row < unit.rows ? work.source(unit, row) : -1);
    unsigned claim = 0;
#pragma unroll 1
    for (int step = 0; step < work.steps(); ++step, ++at.count) {
      if (claims && step == max(work.steps() - 3, 0)) claim = next_ticket(work.claims());
      at.wait_until_free();
      fetch_stage<Work::kFormat>(at.stage(), step, work.steps(), unit, from, gather);
    }
    if (work.claims()) {
      sync_warpgroup();  // All have read the last claim, and the last unit.
      if (claims) r.claim = claim;
      sync_warpgroup();
      index = uniform(r.claim);
    }
    index += gridDim.x;
    __syncwarp();
  }
  at.wait_until_free();
  if (threadIdx.x == 0) r.units[at.stage()].rows = 0, r.filled[at.stage()].arrive();
  arrive_after_copies(r.filled[at.stage()]);
  at.wait_until_filled();  // No copy outlives its thread.
}

template <int kFormat>
GRAFT_DEVICE void multiply_box(float (&sums)[64], uint64_t tokens, uint64_t box, bool accumulate) {
  settle(sums);
  begin_products();
#pragma unroll
  for (int part = 0; part < kStepBytes / 32; ++part) {
    wgmma_tiles<kFormat>(sums, tokens + 2 * part, box + 2 * part, accumulate || part > 0);
  }
  commit_products();
  finish_products();
  settle(sums);
}

// While one warpgroup scales its sums, the tensor cores work for the other.
template <int kFormat>
GRAFT_DEVICE void multiply_stage(Cursor& at, int group, int own_row, Sums& sums) {
  Ring& r = ring();
  const int stage = at.stage();
  const uint64_t tokens = swizzled_operand(r.tokens[stage] + group * kGroupRows * kStepBytes);
#pragma unroll
  for (int box = 0; box < 2; ++box) {
    const uint64_t weights = swizzled_operand(r.weights[stage][box]);
    if constexpr (kFormat == kBf16) {
      multiply_box<kBf16>(sums.boxes[box], tokens, weights, true);
      if (box == 1) at.release();
    } else {
      const float scales[] = {r.weight_scales[stage][box] * r.token_scales[stage][own_row],
                              r.weight_scales[stage][box] * r.token_scales[stage][own_row + 8]};
      float unscaled[64];
      multiply_box<kFp8>(unscaled, tokens, weights, false);
      if (box == 1) at.release();
#pragma unroll
      for (int i = 0; i < 64; ++i) sums.boxes[box][i] += scales[i / 2 % 2] * unscaled[i];
    }
  }
}

template <class Work>
GRAFT_DEVICE void multiply_units(const Work& work) {
  const int warp = uniform(warp_id()) - kWarpgroup / kWarp, group = warp / 4;
  const int own_row = warp * kWarpRows + lane_row();
  Cursor at;
  wait_for_earlier_kernels();
  let_next_kernel_start();  // Only now, because the next one reads the routing before it waits.
#pragma unroll 1
  for (;;) {
    at.wait_until_filled();
    Unit unit = ring().units[at.stage()];
    unit.rows = uniform(unit.rows);
    if (unit.rows <= 0) return;
    if (unit.rows <= group * kGroupRows) {
#pragma unroll 1
      for (int step = 0; step < work.steps(); ++step) at.wait_until_filled(), at.release();
      continue;
    }
    const int targets[] = {own_row < unit.rows ? work.target(unit, own_row) : -1,
                           own_row + 8 < unit.rows ? work.target(unit, own_row + 8) : -1};
    Sums sums = {};
#pragma unroll 1
    for (int step = 0; step < work.steps(); ++step) {
      at.wait_until_filled();
      show_stores_to_products();  // The gathered tokens.
      multiply_stage<Work::kFormat>(at, group, own_row, sums);
    }
    if (warp * kWarpRows < unit.rows) work.finish(unit, targets, sums);
    __syncwarp();
  }
}

template <class Work>
GRAFT_DEVICE void run_products(const Work& work) {
  if (threadIdx.x < kStages) {
    ring().filled[threadIdx.x].init(kWarpgroup + 1);
    ring().emptied[threadIdx.x].init(2 * kWarpgroup);
    Barrier::publish();
  }
  __syncthreads();
  if (uniform(threadIdx.x / kWarpgroup) == 0) {
    lower_registers<56>();
    fetch_units(work);
  } else {
    raise_registers<224>();
    multiply_units(work);
  }
}

}  // namespace graft::grouped
