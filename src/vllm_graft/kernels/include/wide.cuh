// The wide linear kernel's product. A warpgroup multiplies 64 weight rows by up to 128 tokens, one
// step of 128 depths at a time, from a ring of stages that one more warp fills.
//
// Weights take the tensor core's M side and pass through registers, where FP8 is widened exactly to
// BF16. Activations are never quantised. A token's sums depend on no other token.
#pragma once

#include <columns.cuh>
#include <tile.cuh>

namespace graft::wide {

constexpr int kStep = kScaleBlock, kGroupRows = 64, kGroupWarps = kWarpgroup / kWarp;
constexpr int kRowBytes = TensorMap::kBoxBytes;
constexpr int kMaxStages = 16;
constexpr int kHeadBytes = 1024;  // Of shared memory, before the stages.

// Tells the compiler that a warp agrees on it.
GRAFT_DEVICE int uniform_warp_id() { return __shfl_sync(kAllLanes, warp_id(), 0); }

// A stage holds the weights' boxes, one in FP8 and two in BF16, and then two boxes of tokens.
constexpr int stage_bytes(int format, int rows, int tokens) {
  return (format * rows + kBf16 * tokens) * kRowBytes;
}

// Where a row's piece of 16 bytes lies in its box.
GRAFT_DEVICE int piece_offset(int row, int piece) { return row * kRowBytes + (piece ^ row % 8) * 16; }

struct Barriers {
  Barrier filled[kMaxStages], emptied[kMaxStages];

  // A barrier of the whole block must follow.
  GRAFT_DEVICE void init(int fillers, int groups) {
    if (threadIdx.x >= kMaxStages) return;
    filled[threadIdx.x].init(fillers);
    emptied[threadIdx.x].init(groups * kGroupWarps);
    Barrier::publish();
  }
};

// One thread's place in the ring.
class Cursor {
 public:
  GRAFT_DEVICE Cursor(Barriers& barriers, int stages, int bytes)
      : barriers_(barriers), stages_(stages), bytes_(bytes) {}

  GRAFT_DEVICE uint8_t* stage() const { return shared_tiles<uint8_t>() + kHeadBytes + at_ * bytes_; }
  GRAFT_DEVICE Barrier& filled() const { return barriers_.filled[at_]; }
  GRAFT_DEVICE void wait_until_filled() const { filled().wait(round_); }
  GRAFT_DEVICE void wait_until_free() const { barriers_.emptied[at_].wait(round_ - 1); }

  GRAFT_DEVICE void advance() {
    if (++at_ == stages_) at_ = 0, ++round_;
  }

  // By a whole warp, once its products have finished.
  GRAFT_DEVICE void release() {
    if (lane_id() == 0) barriers_.emptied[at_].arrive();
    advance();
  }

 private:
  Barriers& barriers_;
  int stages_, bytes_, at_ = 0, round_ = 0;
};

// The scale of each of a warp's steps, in turn. `Place` gives a step's address.
template <class Place>
class StepScales {
 public:
  GRAFT_DEVICE StepScales(int steps, Place place) : place_(place), steps_(steps) { load(0); }

  // Sums are divided by it, so one that is next to zero counts as the least that is safe.
  GRAFT_DEVICE float at(int step) {
    constexpr float kLeast = 0x1p-64f;
    if (step > 0 && step % kWarp == 0) load(step);
    const float scale = __shfl_sync(kAllLanes, own_, step % kWarp);
    return fabsf(scale) < kLeast ? kLeast : scale;
  }

 private:
  GRAFT_DEVICE void load(int first) { own_ = *place_(min(first + lane_id(), steps_ - 1)); }

  Place place_;
  int steps_;
  float own_;
};

// A quad has an upper and a lower row, and each lane two of every eight tokens.
//
// FP8 sums count in units of the present step's scale. Changing units between steps takes half the
// registers that a second set of sums would.
template <int kFormat, int kTokens>
class Sums {
 public:
  static constexpr int kEights = kTokens / 8;

  // row_of(quad, is_lower) is a row of the stage. Eight quads' rows should differ modulo 8.
  template <class RowOf>
  GRAFT_DEVICE explicit Sums(RowOf row_of) {
    if constexpr (kFormat == kFp8) {
      offsets_[0] = piece_offset(row_of(lane_row(), 0), 0);
      offsets_[1] = piece_offset(row_of(lane_row(), 1), 0);
    } else {
      offsets_[0] = offsets_[1] = piece_offset(row_of(lane_id() % 8, lane_id() / 8 % 2), lane_id() / 16);
    }
    clear();
  }

  GRAFT_DEVICE void clear() {
#pragma unroll
    for (float& value : values_) value = 0.0f;
  }

  GRAFT_DEVICE void change_units(float upper, float lower) {
    const float ratios[] = {__fdividef(units_[0], upper), __fdividef(units_[1], lower)};
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) values_[i] *= ratios[i / 2 % 2];
    units_[0] = upper, units_[1] = lower;
  }

  // The stage has `rows` weight rows. The tensor cores start on it while the rest is widened.
  GRAFT_DEVICE void add(const uint8_t* stage, int rows) {
    constexpr int kParts = kStep / 16, kBatch = 2, kBoxParts = kParts / 2;
    const uint64_t tokens = own_operand(stage + kFormat * rows * kRowBytes);
    uint4 weights[kParts];
    settle(values_);
#pragma unroll
    for (int first = 0; first < kParts; first += kBatch) {
#pragma unroll
      for (int part = first; part < first + kBatch; ++part) {
        if constexpr (kFormat == kFp8) {
          weights[part] = widened(stage, part);
        } else {
          const uint8_t* box = stage + part / kBoxParts * rows * kRowBytes;
          weights[part] = load_matrices(box + (offsets_[0] ^ part % kBoxParts * 32));
        }
      }
      settle(reinterpret_cast<uint4(&)[kBatch]>(weights[first]));
      begin_products();
#pragma unroll
      for (int part = first; part < first + kBatch; ++part) {
        const int bytes = part / kBoxParts * kTokens * kRowBytes + part % kBoxParts * 32;
        wgmma_columns<kTokens>(values_, weights[part], tokens + bytes / 16);
      }
    }
    commit_products();
    finish_products();
    settle(values_);
    settle(weights);
  }

  // The upper row's sums for tokens 8 * eight + sum_token(0 and 1), then the lower row's.
  GRAFT_DEVICE float4 at(int eight) const {
    const float* v = values_ + 4 * eight;
    return {v[0] * units_[0], v[1] * units_[0], v[2] * units_[1], v[3] * units_[1]};
  }

 private:
  // A lane wants two of every eight bytes. They are widened as in tile.cuh.
  static GRAFT_DEVICE uint32_t widen(uint32_t low, uint32_t high) {
    constexpr uint32_t kTwoTo120 = 0x7b807b80;
    const uint32_t pair = permute_bytes(low, high, 0x9180 + lane_id() % 4 * 0x2222);
    return multiply_bf16_pairs((pair << 4) & 0x87f087f0, kTwoTo120);
  }

  GRAFT_DEVICE uint4 widened(const uint8_t* stage, int part) const {
    const uint4 u = *reinterpret_cast<const uint4*>(stage + (offsets_[0] ^ part * 16));
    const uint4 l = *reinterpret_cast<const uint4*>(stage + (offsets_[1] ^ part * 16));
    return {widen(u.x, u.y), widen(l.x, l.y), widen(u.z, u.w), widen(l.z, l.w)};
  }

  float values_[kTokens / 2], units_[2] = {1.0f, 1.0f};
  int offsets_[2];
};

}  // namespace graft::wide
