// silu(gate x) * (up x) for every pair. A tile is 8 gate rows of an item's expert and the matching
// 8 up rows. The tiles of all items are dealt to the blocks in turn.
#include <stream.cuh>

#include "moe.cuh"

namespace graft {

template <int kFormat>
struct UpWork {
  static constexpr bool kSameTokens = false;
  const MoeParams& p;
  Plan& plan;

  struct Place {
    int item, column;
    bool is_shared;
  };

  GRAFT_DEVICE int shared_tiles() const {
    return shared_items(p.tokens) * (p.shared_width / kHalfRows);
  }
  GRAFT_DEVICE int all_tiles() const {
    return shared_tiles() + (plan.count - shared_items(p.tokens)) * (p.width / kHalfRows);
  }

  GRAFT_DEVICE Place place(int index) const {
    const int tile = blockIdx.x + index * gridDim.x;
    const bool is_shared = tile < shared_tiles();
    const unsigned column = (is_shared ? tile : tile - shared_tiles()) * kHalfRows;
    const unsigned width = is_shared ? p.shared_width : p.width;
    const int first_item = is_shared ? 0 : shared_items(p.tokens);
    return {first_item + int(column / width), int(column % width), is_shared};
  }

  // The shared expert's tiles need no plan, so they can be fetched before there is one.
  GRAFT_DEVICE Tile tile(int index) const {
    const Place at = place(index);
    const int expert = at.is_shared ? kSharedExpert : plan.items()[at.item].expert;
    const int row = Experts::first_row(expert, 2 * p.width) + at.column;
    return {p.up.matrix(expert), row, row + p.width_of(expert), p.hidden * kFormat};
  }

  GRAFT_DEVICE const bf16* token(int index, int) const {
    const unsigned pair = plan.items()[place(index).item].lane_pair();
    return p.x + int64_t{pair / (p.top_k + 1)} * p.x_stride;
  }

  GRAFT_DEVICE void finish(int index, const Totals<1>& totals) const {
    const int token = threadIdx.x / kHalfRows, row = threadIdx.x % kHalfRows;
    if (token >= kGroupTokens) return;
    const Place at = place(index);
    const Item& item = plan.items()[at.item];
    if (token >= item.count) return;
    const float upper = totals.at(token, row), lower = totals.at(token, row + kHalfRows);
    const float gate = p.up_before_gate && !at.is_shared ? lower : upper;
    p.activations[item.pairs[token] * p.width + at.column + row] =
        round_to_bf16(upper * lower * sigmoid(gate));
  }
};

GRAFT_DEVICE void prefetch_upcoming(const MoeParams& p) {
  constexpr int kPiece = 4096;
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (int at = blockIdx.x * kPiece; at + kPiece <= p.upcoming_bytes; at += gridDim.x * kPiece) {
    prefetch_to_l2(p.upcoming + at, kPiece);
  }
}

template <int kFormat>
GRAFT_KERNEL(kStreamThreads, 3) graft_moe_up_kernel(const MoeParams p) {
  Plan* plan = reinterpret_cast<Plan*>(shared_memory<char>() + stream_shared_bytes<1>(p.up_stages));
  const UpWork<kFormat> work = {p, *plan};
  Stream<kFormat, 1, UpWork<kFormat>> stream(work, p.hidden, p.up_stages);
  stream.fetch(share_of(work.shared_tiles(), blockIdx.x, gridDim.x));
  prefetch_upcoming(p);
  wait_for_earlier_kernels();
  let_next_kernel_start();  // Only now, because the down kernel reads the plan before it waits.

  copy_routing(plan, p.plan, plan_bytes(p.max_items));
  __syncthreads();
  const int tiles = share_of(work.all_tiles(), blockIdx.x, gridDim.x);
  stream.fetch(tiles);
  stream.run(tiles);
}

const char* launch_up(const MoeParams& p, void* stream) {
  const auto kernel = p.up.routed.scales ? graft_moe_up_kernel<kFp8> : graft_moe_up_kernel<kBf16>;
  const int shared_bytes = stream_shared_bytes<1>(p.up_stages) + plan_bytes(p.max_items);
  return launch(kernel, {dim3(p.up_blocks), kStreamThreads, shared_bytes}, p, stream);
}

}  // namespace graft

GRAFT_EXPORT(moe_up, graft::MoeParams, graft::launch_up)
