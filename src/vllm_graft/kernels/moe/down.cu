// The down projections and each token's weighted sum. A block owns 16 output rows for all tokens,
// so the sum needs no atomics. Each warp takes one item at a time, through a stage of its own.
#include "moe.cuh"

namespace graft {

using DownStage = Stage<512>;
constexpr int kMaxDownWarps = 16;

// Where the parts of shared memory start, behind the stages.
struct DownLayout {
  int results, pair_weights, plan, end;

  constexpr DownLayout(const MoeParams& p)
      : results(p.down_warps * sizeof(DownStage)),
        pair_weights(results + p.tokens * (p.top_k + 1) * kTileRows * sizeof(float)),
        plan(pair_weights + p.tokens * (p.top_k + 1) * sizeof(float)),
        end(plan + plan_bytes(p.max_items)) {}
};

template <int kFormat, bool kHasShared>
GRAFT_DEVICE void project_items(const MoeParams& p, Plan& plan, DownStage& stage, float* results) {
  // The shared expert's items all read the same bytes. First or last, they would leave memory idle.
  const int first = plan.count / 2, after_first = plan.count - first;
  const auto item_at = [&](int index) -> const Item& {
    if constexpr (!kHasShared) return plan.items()[index];
    return plan.items()[index < after_first ? first + index : index - after_first];
  };
  const auto tile_of = [&](int index) {
    const int expert = item_at(index).expert;
    const int row = Experts::first_row(expert, p.hidden) + blockIdx.x * kTileRows;
    return Tile{p.down.matrix(expert), row, row + kHalfRows, p.width_of(expert) * kFormat, false};
  };
  int index = warp_id() + (kHasShared ? 0 : shared_items(p.tokens)), start = 0;
  if (index < plan.count) stage.fetch(tile_of(index), start);
  wait_for_earlier_kernels();

  float sums[1][4] = {};
#pragma unroll 1
  for (int round = 0; index < plan.count; ++round) {
    const Item& item = item_at(index);
    const int row_bytes = p.width_of(item.expert) * kFormat;
    const int length = DownStage::length(row_bytes, start);
    Slice<kFormat, DownStage::kSegment, 1> slice;
    slice.load({p.activations + item.lane_pair() * p.width}, start, length);
    stage.filled.wait(round);
    slice.multiply(stage, length, 0, sums);
    __syncwarp();

    start += length;
    const bool item_is_done = start == row_bytes;
    if (item_is_done) start = 0, index += warp_count();
    if (index < plan.count) stage.fetch(tile_of(index), start);
    if (!item_is_done) continue;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (sum_token(which) < item.count) {
        store_token_sums(sums[0], which, results + item.pairs[sum_token(which)] * kTileRows);
      }
      sums[0][which] = sums[0][which + 2] = 0.0f;
    }
  }
}

template <int kFormat, bool kHasShared, bool kFoldsChoice>
GRAFT_KERNEL(kMaxDownWarps * kWarp, 1) graft_moe_down_kernel(const MoeParams p) {
  let_next_kernel_start();
  const int choices = p.top_k + 1;
  const DownLayout layout(p);
  DownStage& stage = shared_memory<DownStage>()[warp_id()];
  float* results = reinterpret_cast<float*>(shared_memory<char>() + layout.results);
  float* pair_weights = reinterpret_cast<float*>(shared_memory<char>() + layout.pair_weights);
  Plan* plan = reinterpret_cast<Plan*>(shared_memory<char>() + layout.plan);
  if (lane_id() == 0) stage.filled.init();
  if constexpr (!kFoldsChoice) {
    copy_routing(plan, p.plan, plan_bytes(p.max_items));
    copy_routing(pair_weights, p.pair_weights, p.tokens * choices * sizeof(float));
  } else if (warp_id() == 0) {
    const float weight = plan_one_token(p, *plan);
    if (lane_id() < choices) pair_weights[lane_id()] = weight;
  }
  __syncthreads();

  project_items<kFormat, kHasShared>(p, *plan, stage, results);
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < p.tokens * kTileRows; i += blockDim.x) {
    const int token = i / kTileRows, row = i % kTileRows;
    float total = 0.0f;
#pragma unroll 3
    for (int pair = token * choices; pair < (token + 1) * choices; ++pair) {
      const float weight = pair_weights[pair], result = results[pair * kTileRows + row];
      if (weight != 0.0f) total += weight * result;
    }
    p.out[int64_t{token} * p.hidden + blockIdx.x * kTileRows + row] = round_to_bf16(total);
  }
}

template <bool kHasShared, bool kFoldsChoice = false>
auto down_kernel_for(const MoeParams& p) {
  return p.down.routed.scales ? graft_moe_down_kernel<kFp8, kHasShared, kFoldsChoice>
                              : graft_moe_down_kernel<kBf16, kHasShared, kFoldsChoice>;
}

const char* launch_down(const MoeParams& asked, void* stream) {
  MoeParams p = asked;
  p.down_warps = min(p.down_warps, kMaxDownWarps);
  while (DownLayout(p).end > kSharedLimit) --p.down_warps;
  const auto kernel = p.folds_choice   ? down_kernel_for<true, true>(p)
                      : p.shared_width ? down_kernel_for<true>(p)
                                       : down_kernel_for<false>(p);
  const Grid grid = {dim3(p.hidden / kTileRows), p.down_warps * kWarp, DownLayout(p).end};
  return launch(kernel, grid, p, stream);
}

}  // namespace graft

GRAFT_EXPORT(moe_down, graft::MoeParams, graft::launch_down)
