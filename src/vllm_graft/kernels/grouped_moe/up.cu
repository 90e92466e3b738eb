// silu(gate x) * (up x) for every pair, quantised. A unit has 128 gate rows of an expert and the
// matching up rows, which make one quantisation group. The shared expert's units come last.
#include "block.cuh"

namespace graft::grouped {

struct UpWork {
  static constexpr int kFormat = kFp8;
  static constexpr int kShared = -1;

  Params p;
  TensorMap routed, shared;

  GRAFT_DEVICE ListTiles prepare() const {
    wait_for_earlier_kernels();
    return ListTiles::of(p);
  }

  GRAFT_DEVICE unsigned* claims() const { return &p.counters[kUpClaims].count; }
  GRAFT_DEVICE int steps() const { return p.hidden / kStepBytes; }

  GRAFT_DEVICE Unit unit(const ListTiles& tiles, int index) const {
    const int across = p.width / kBoxRows, past_routed = index - tiles.count() * across;
    if (past_routed < 0) return tiles.unit(index, across);
    return unit_of_list(kShared, p.tokens, kUnitRows, p.shared_width / kBoxRows, past_routed);
  }

  GRAFT_DEVICE Operands operands(const Unit& unit) const {
    const Quantized& x = p.inputs;
    const int column = unit.column * kBoxRows;
    if (unit.group == kShared) {
      return {&shared, p.shared_up.scales, {column, column + p.shared_width},
              x.values, x.scales, p.hidden};
    }
    const int row = unit.group * 2 * p.width + column, gate = p.up_before_gate * p.width;
    return {&routed, p.up.scales, {row + gate, row + p.width - gate},
            x.values, x.scales, p.hidden};
  }

  GRAFT_DEVICE int source(const Unit& unit, int row) const {
    return unsigned(target(unit, row)) % p.tokens;
  }

  GRAFT_DEVICE int target(const Unit& unit, int row) const {
    if (unit.group == kShared) return p.top_k * p.tokens + unit.first + row;
    return listed_pair(p, unit, row);
  }

  GRAFT_DEVICE void finish(const Unit& unit, const int (&targets)[2], Sums& sums) const {
    constexpr float kLog2E = 1.44269504f;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float values[32], largest = 0.0f;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float gate = sums.at(0, row, i / 2, i % 2), up = sums.at(1, row, i / 2, i % 2);
        values[i] = __fdividef(gate * up, 1.0f + fast_exp2(-kLog2E * gate));
        largest = fmaxf(largest, fabsf(values[i]));
      }
      const auto group = GroupScale::of(largest_of_lanes<4>(largest));
      const int64_t at = int64_t{targets[row]} * p.width + unit.column * kBoxRows;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 bytes = sixteen_columns(group, values + 16 * half);
        if (targets[row] < 0) continue;
        reinterpret_cast<uint4*>(p.activations.values + at)[4 * half + quad_lane()] = bytes;
      }
      if (targets[row] < 0 || quad_lane() != 0) continue;
      p.activations.scales[at / kScaleBlock] = group.scale;
    }
  }

  // From two columns in each of eight eights, to this lane's 16 of the 64 columns.
  static GRAFT_DEVICE uint4 sixteen_columns(const GroupScale& group, const float* v) {
    uint32_t w[4];
#pragma unroll
    for (int i = 0; i < 4; ++i, v += 4) w[i] = group.pack(v[0], v[1], v[2], v[3]);
    transpose_quad(w);
    return {(w[0] & 0xffff) | w[1] << 16, (w[2] & 0xffff) | w[3] << 16,
            w[0] >> 16 | (w[1] & 0xffff0000), w[2] >> 16 | (w[3] & 0xffff0000)};
  }
};

GRAFT_KERNEL(kProductThreads, 1) graft_grouped_up_kernel(const __grid_constant__ UpWork work) {
  run_products(work);
}

struct RoutedUpWork : UpWork {
  GRAFT_DEVICE Unit unit(const ListTiles& tiles, int index) const {
    return tiles.unit(index, p.width / kBoxRows);
  }
};

GRAFT_KERNEL(kProductThreads, 1)
graft_grouped_routed_up_kernel(const __grid_constant__ RoutedUpWork work) {
  run_products(work);
}

const char* launch_up(const Params& p, void* stream) {
  UpWork work = {p};
  const char* error = work.routed.describe(p.up.values, p.local_experts * 2 * p.width, p.hidden);
  if (!error && p.shared_width == 0) {
    const RoutedUpWork alone = {work};
    return launch_products(graft_grouped_routed_up_kernel, alone, p.multiprocessors, stream);
  }
  if (!error) error = work.shared.describe(p.shared_up.values, 2 * p.shared_width, p.hidden);
  return error ? error : launch_products(graft_grouped_up_kernel, work, p.multiprocessors, stream);
}

}  // namespace graft::grouped
