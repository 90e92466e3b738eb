// silu(gate x) * (up x) for every pair. A block takes 8 gate rows and the matching 8 up rows of
// one item after another, and its warps split the depth.
#include "moe.cuh"

namespace graft {

constexpr int kColumns = kTileRows / 2;

template <class Weights>
GRAFT_KERNEL(kMaxTileThreads, 1) graft_moe_up_kernel(const MoeParams p) {
  const int first_column = blockIdx.x * kColumns;
  const int start = warp_id() * Weights::kChunk, step = warp_count() * Weights::kChunk;
  const int row_bytes = p.hidden * Weights::kValueBytes;

  const auto prefetch_up = [&](int expert) {
    if (threadIdx.x >= 2) return;
    const int row =
        Experts::first_row(expert, 2 * p.width) + threadIdx.x * p.width_of(expert) + first_column;
    prefetch_to_l2(p.up.matrix(expert).values + int64_t{row} * row_bytes, kColumns * row_bytes);
  };
  const auto prefetch_down = [&](int expert) {
    if (threadIdx.x != 0 || !p.prefetch_down) return;
    const int64_t share = Experts::first_row(expert, p.width) + first_column;
    prefetch_to_l2(p.down.matrix(expert).values + share * row_bytes, kColumns * row_bytes);
  };

  if (blockIdx.y == 0 && first_column < p.shared_width) {
    prefetch_up(kSharedExpert);
    prefetch_down(kSharedExpert);
  }
  p.while_routing.prefetch_share(blockIdx.y * gridDim.x + blockIdx.x, gridDim.x * gridDim.y);
  wait_for_earlier_kernels();
  let_next_kernel_start();  // Only now, because the down kernel reads the items before it waits.

  int buffer = 0;
  for (int index = blockIdx.y; index < p.max_items; index += gridDim.y) {
    const Item& item = p.items[index];
    const int expert = item.expert, count = item.count;
    const int pair = item.pairs[lane_row()];
    if (count == 0) return;
    if (first_column >= p.width_of(expert)) continue;
    const int row = Experts::first_row(expert, 2 * p.width) + first_column + lane_row();
    Weights tile(p.up.matrix(expert), row, row + p.width_of(expert), p.hidden);
    tile.load(start);
    if (step < p.hidden) prefetch_up(expert);

    const int token = lane_row() < count ? unsigned(pair) / (p.top_k + 1) : 0;
    const bf16* const inputs[1] = {p.x + int64_t{token} * p.x_stride};
    float sums[1][4] = {};
    tile.accumulate(inputs, start, step, p.hidden, sums);
    if (expert != kSharedExpert) prefetch_down(expert);

    float* partial = shared_memory<float>() + buffer * warp_count() * kTileOutputs;
    buffer ^= 1;
    store_sums(sums[0], partial + warp_id() * kTileOutputs);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < count * kColumns; i += blockDim.x) {
      const int place = i / kColumns, column = i % kColumns;
      const float first = sum_warps(partial + place * kTileRows + column, kTileOutputs);
      const float second = sum_warps(partial + place * kTileRows + column + kColumns, kTileOutputs);
      const bool swapped = p.up_before_gate && expert != kSharedExpert;
      const float value = first * second * sigmoid(swapped ? second : first);
      p.activations[item.pairs[place] * p.width + first_column + column] = round_to_bf16(value);
    }
  }
}

const char* launch_up(const MoeParams& p, void* stream) {
  const auto kernel =
      p.up.routed.scales ? graft_moe_up_kernel<Fp8Tile> : graft_moe_up_kernel<Bf16Tile>;
  const dim3 blocks(p.width / kColumns, min(p.up_items, p.max_items));
  const int shared_bytes = 2 * p.up_warps * kTileOutputs * sizeof(float);
  return launch(kernel, {blocks, p.up_warps * kWarp, shared_bytes}, p, stream);
}

}  // namespace graft

GRAFT_EXPORT(moe_up, graft::MoeParams, graft::launch_up)
