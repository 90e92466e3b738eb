// The down projections and each token's weighted sum. A block owns 16 output rows for all tokens,
// so the sum needs no atomics. A warp takes one item, or one split of its depth, at a time.
#include "moe.cuh"

namespace graft {

template <class Weights>
GRAFT_KERNEL(kMaxTileThreads, 1) graft_moe_down_kernel(const MoeParams p) {
  let_next_kernel_start();
  const int first_row = blockIdx.x * kTileRows;
  const int choices = p.top_k + 1;
  const int start = warp_id() % p.down_splits * Weights::kChunk;
  const int step = p.down_splits * Weights::kChunk;

  float* pair_weights = shared_memory<float>();
  float* results = pair_weights + p.tokens * choices;  // [pair][split][row]
  const auto result_of = [&](int pair, int split) {
    return results + (pair * p.down_splits + split) * kTileRows;
  };
#pragma unroll 1
  for (int pair = threadIdx.x; pair < p.tokens * choices; pair += blockDim.x) {
    pair_weights[pair] = load_from_l2(p.pair_weights + pair);
  }

  const int items_at_once = warp_count() / p.down_splits;
  for (int index = warp_id() / p.down_splits; index < p.max_items; index += items_at_once) {
    const Item& item = p.items[index];
    const int expert = load_from_l2(&item.expert), count = load_from_l2(&item.count);
    const int listed = load_from_l2(item.pairs + lane_row());
    if (count == 0) break;
    const Matrix matrix = p.down.matrix(expert);
    const int row = Experts::first_row(expert, p.hidden) + first_row;
    const int depth = p.width_of(expert), row_bytes = depth * Weights::kValueBytes;
    Weights tile(matrix, row + lane_row(), row + lane_row() + 8, depth);
    tile.load(start);
    if (step < depth && start == 0 && lane_id() == 0) {
      prefetch_to_l2(matrix.values + int64_t{row} * row_bytes, kTileRows * row_bytes);
    }
    const int pair = __shfl_sync(kAllLanes, listed, min(lane_row(), count - 1) * 4);
    const bf16* const inputs[1] = {p.activations + pair * p.width};
    wait_for_earlier_kernels();

    float sums[1][4] = {};
    tile.accumulate(inputs, start, step, depth, sums);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int owner = __shfl_sync(kAllLanes, pair, sum_token(which) * 4);
      if (sum_token(which) < count) {
        store_token_sums(sums[0], which, result_of(owner, warp_id() % p.down_splits));
      }
    }
  }
  wait_for_earlier_kernels();
  p.while_summing.prefetch_share(blockIdx.x, gridDim.x);
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < p.tokens * kTileRows; i += blockDim.x) {
    const int token = i / kTileRows, row = i % kTileRows;
    float total = 0.0f;
#pragma unroll 1
    for (int split = 0; split < p.down_splits; ++split) {
#pragma unroll 3
      for (int pair = token * choices; pair < (token + 1) * choices; ++pair) {
        const float weight = pair_weights[pair], result = result_of(pair, split)[row];
        if (weight != 0.0f) total += weight * result;
      }
    }
    p.out[int64_t{token} * p.hidden + first_row + row] = round_to_bf16(total);
  }
}

const char* launch_down(const MoeParams& p, void* stream) {
  const bool thin = p.width % Fp8Tile::kChunk || p.shared_width % Fp8Tile::kChunk;
  const auto kernel = !p.down.routed.scales ? graft_moe_down_kernel<Bf16Tile>
                      : thin                ? graft_moe_down_kernel<ShortFp8Tile>
                                            : graft_moe_down_kernel<Fp8Tile>;
  const int floats = p.tokens * (p.top_k + 1) * (1 + p.down_splits * kTileRows);
  const Grid grid = {dim3(p.hidden / kTileRows), p.down_warps * kWarp, int(floats * sizeof(float))};
  return launch(kernel, grid, p, stream);
}

}  // namespace graft

GRAFT_EXPORT(moe_down, graft::MoeParams, graft::launch_down)
