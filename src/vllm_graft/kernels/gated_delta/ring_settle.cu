// Readies the pages that a prefill takes, since it knows only checkpoints (see ring.cuh).
//
// A sequence that resumes may have rows in its ring: vLLM runs a prompt's chunk of one token as a
// decode step. Those are folded in. Every page that the prefill will write gets an empty ring.
#include "ring.cuh"

namespace graft::ring {

struct SettleParams {
  Ring ring;
  float* state;
  const int* slots;
  const bool* resumes;
  const int* checkpoint_offsets[2];  // Either may be null.
  const int* checkpoint_slots[2];
  int64_t state_slot_stride;
  int slot_count, slots_stride, sequences, key_heads, value_heads;
};

GRAFT_KERNEL(kThreads, 2) graft_gated_delta_settle_kernel(const SettleParams p) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const Ring& ring = p.ring;
  const int head = blockIdx.x, sequence = blockIdx.y, slot = p.slots[sequence * p.slots_stride];
  const auto is_real = [&](int which) { return which > 0 && which < p.slot_count; };

  const Cursor cursor = is_real(slot) && p.resumes[sequence] ? ring.cursor(slot, head) : Cursor{};
  if (cursor.count) {
    float* checkpoint = p.state + slot * p.state_slot_stride + head * kHead * kHead;
    const int key_head = head / (p.value_heads / p.key_heads);
    const auto row = [&](int j) { return ring.wrapped(cursor.start + j); };
    State state;
    state.load(checkpoint);
    const float own_log = lane_id() < cursor.count ? *ring.log(slot, head, row(lane_id())) : 0.0f;
    replay(state, cursor.count, own_log, [&](int j) {
      return Row{ring.key(slot, key_head, row(j)), ring.update(slot, head, row(j))};
    });
    state.store(checkpoint, {0, 1});
  }
  __syncthreads();
  if (threadIdx.x != 0) return;

  // Other heads may still be reading a cursor of vLLM's, which it resets after the step.
  if (!ring.cursors && is_real(slot)) *ring.own_count(slot, head) = 0.0f;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!p.checkpoint_slots[i] || p.checkpoint_offsets[i][sequence] <= 0) continue;
    const int target = p.checkpoint_slots[i][sequence];
    if (!is_real(target)) continue;
    if (!ring.cursors) {
      *ring.own_count(target, head) = 0.0f;
    } else if (head == 0) {
      int* pair = ring.cursors + target * ring.cursors_stride;
      pair[0] = pair[1] = 0;
    }
  }
}

const char* launch_settle(const SettleParams& p, void* stream) {
  if (p.ring.window > kMaxWindow) return "too long a ring";
  const Grid grid = {dim3(p.value_heads, p.sequences), kThreads, 0};
  return launch(graft_gated_delta_settle_kernel, grid, p, stream);
}

}  // namespace graft::ring

GRAFT_EXPORT(gated_delta_settle, graft::ring::SettleParams, graft::ring::launch_settle)
