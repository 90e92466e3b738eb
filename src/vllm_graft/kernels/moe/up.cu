// silu(gate x) * (up x) for every pair. A tile is 8 gate rows of an item's expert and the matching
// 8 up rows. A block starts on a tile of the shared expert, while those last, because that needs no
// plan and can be fetched early. It goes on with consecutive tiles, which share their activations.
#include <stream.cuh>

#include "moe.cuh"

namespace graft {

constexpr int kRunRows = 32;

template <int kFormat>
struct UpWork {
  const MoeParams& p;
  Plan& plan;
  int origin = 0;  // Past an early tile, the block's index counts from this one.

  struct Place {
    int item, column;
    bool is_shared;
  };

  GRAFT_DEVICE int shared_tiles() const {
    return shared_items(p.tokens) * (p.shared_width / kHalfRows);
  }
  GRAFT_DEVICE int early_tiles() const { return blockIdx.x < shared_tiles(); }

  // Returns this block's count of tiles.
  GRAFT_DEVICE int take_share() {
    const unsigned all = shared_tiles() + (plan.count - shared_items(p.tokens)) * (p.width / kHalfRows);
    const int block = blockIdx.x, each = all / gridDim.x, extra = all % gridDim.x;
    const int early_in_all = min(shared_tiles(), int(gridDim.x));
    origin = block * each + min(block, extra) + max(early_in_all - block - 1, 0);
    return each + (block < extra);
  }

  GRAFT_DEVICE Place place(int index) const {
    const int tile = index < early_tiles() ? blockIdx.x : origin + index;
    const bool is_shared = tile < shared_tiles();
    const unsigned column = (is_shared ? tile : tile - shared_tiles()) * kHalfRows;
    const unsigned width = is_shared ? p.shared_width : p.width;
    const int first_item = is_shared ? 0 : shared_items(p.tokens);
    return {first_item + int(column / width), int(column % width), is_shared};
  }

  GRAFT_DEVICE Tile tile(int index) const {
    const Place at = place(index);
    const int expert = at.is_shared ? kSharedExpert : plan.items()[at.item].expert;
    const bool in_runs = p.interleaved && !at.is_shared;
    const int skipped = in_runs ? at.column & -kRunRows : 0;
    const int row = Experts::first_row(expert, 2 * p.width) + at.column + skipped;
    const int other_half = row + (in_runs ? kRunRows : p.width_of(expert));
    const bool read_again = at.is_shared && p.tokens > kGroupTokens;
    return {p.up.matrix(expert), row, other_half, p.hidden * kFormat, read_again};
  }

  GRAFT_DEVICE const bf16* token(int index, int) const {
    const unsigned pair = plan.items()[place(index).item].lane_pair();
    return p.x + int64_t{pair / (p.top_k + 1)} * p.x_stride;
  }

  GRAFT_DEVICE bool new_tokens(int index) const {
    return index == early_tiles() || place(index).column == 0;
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

enum PlanSource { kInPlace, kCopied, kOwn };

// A large batch chooses nearly every expert, so their weights need not wait for the router.
GRAFT_DEVICE void prefetch_guess(const MoeParams& p) {
  constexpr int kPiece = 4096, kGuessingBlocks = 128;  // Later blocks start after the router.
  const int first_blocks = min(int(gridDim.x), kGuessingBlocks);
  if (threadIdx.x != 0 || blockIdx.x >= first_blocks) return;
#pragma unroll 1
  for (int at = blockIdx.x * kPiece; at + kPiece <= p.guessed_bytes; at += first_blocks * kPiece) {
    prefetch_to_l2(p.up.routed.values + at, kPiece);
  }
}

template <int kFormat, PlanSource kSource>
GRAFT_KERNEL(kStreamThreads, 3) graft_moe_up_kernel(const MoeParams p) {
  char* behind_stages = shared_memory<char>() + stream_shared_bytes<1>(p.up_stages);
  Plan* plan = kSource == kInPlace ? p.plan : reinterpret_cast<Plan*>(behind_stages);
  UpWork<kFormat> work = {p, *plan};
  Stream<kFormat, 1, UpWork<kFormat>> stream(work, p.hidden, p.up_stages);
  stream.fetch(work.early_tiles());
  prefetch_guess(p);
  wait_for_earlier_kernels();
  let_next_kernel_start();  // Only now, because the down kernel reads the routing before it waits.

  if (kSource == kCopied) copy_routing(plan, p.plan, plan_bytes(p.max_items));
  if (kSource == kOwn && warp_id() == 0) plan_one_token(p, *plan);
  if (kSource != kInPlace) __syncthreads();
  const int tiles = work.take_share();
  stream.fetch(tiles);
  stream.run(tiles);
}

template <PlanSource kSource>
const char* launch_up_for(const MoeParams& p, void* stream) {
  const auto kernel = p.up.routed.scales ? graft_moe_up_kernel<kFp8, kSource>
                                         : graft_moe_up_kernel<kBf16, kSource>;
  const int shared_bytes =
      stream_shared_bytes<1>(p.up_stages) + (kSource != kInPlace) * plan_bytes(p.max_items);
  return launch(kernel, {dim3(p.up_blocks), kStreamThreads, shared_bytes}, p, stream);
}

const char* launch_up(const MoeParams& p, void* stream) {
  if (p.folds_choice) return launch_up_for<kOwn>(p, stream);
  return p.up_copies_plan ? launch_up_for<kCopied>(p, stream) : launch_up_for<kInPlace>(p, stream);
}

}  // namespace graft

GRAFT_EXPORT(moe_up, graft::MoeParams, graft::launch_up)
