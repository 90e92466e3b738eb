// Around gated attention: the RMS norm and rotation of queries and keys, and the output's gate.
// A warp takes one head of one token. In a row of qkv each query head is followed by its gate, and
// the keys come after the last of them.
#include <common.cuh>

namespace graft {

constexpr int kHeadWidth = 256;
constexpr int kHeadsPerBlock = 2;
constexpr int kHeadThreads = kHeadsPerBlock * kWarp;
constexpr int kHeadSlice = kHeadWidth / kWarp;
using HeadSlice = Pack<kHeadSlice>;

struct RotateParams {
  const bf16* qkv;
  const int64_t* positions;  // [3, tokens]: time, height and width.
  const bf16* query_gain;
  const bf16* key_gain;
  const bf16* angles;  // [positions, rotated]: the cosines, then the sines.
  bf16* queries;
  bf16* keys;
  int64_t axis_stride;
  int qkv_stride;
  int tokens;
  int query_heads;
  int key_heads;
  int rotated;
  int last_position;
  int height_pairs;
  int width_pairs;
  float epsilon;
};

GRAFT_DEVICE int head_id() { return blockIdx.y * kHeadsPerBlock + warp_id(); }

// Pairs take the three axes in turn, until height and width have had their shares.
GRAFT_DEVICE int axis_of_pair(const RotateParams& p, int pair) {
  const int axis = pair % 3;
  return pair / 3 < (axis == 1 ? p.height_pairs : p.width_pairs) ? axis : 0;
}

GRAFT_KERNEL(kHeadThreads, 1) graft_rotate_kernel(const RotateParams p) {
  let_next_kernel_start();
  const int head = head_id(), column = lane_id() * kHeadSlice;
  const int key_head = head - p.query_heads;
  const HeadSlice gain = HeadSlice::load((key_head < 0 ? p.query_gain : p.key_gain) + column);
  wait_for_earlier_kernels();
  if (key_head >= p.key_heads) return;

  const int64_t token = blockIdx.x;
  const int source = key_head < 0 ? 2 * head : p.query_heads + head;
  const HeadSlice x = HeadSlice::load(p.qkv + token * p.qkv_stride + source * kHeadWidth + column);

  const int pairs = p.rotated / 2;
  float own_share[kHeadSlice], partner_share[kHeadSlice], squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kHeadSlice; ++i) {
    squares += x[i] * x[i];
    const int pair = (column + i) & (pairs - 1);
    // A padded row's position is whatever an earlier step left there.
    const int64_t position = p.positions[axis_of_pair(p, pair) * p.axis_stride + token];
    const int64_t row = min(max(position, int64_t{0}), int64_t{p.last_position});
    const bf16* cosine = p.angles + row * p.rotated + pair;
    own_share[i] = to_float(cosine[0]);
    partner_share[i] = column < pairs ? -to_float(cosine[pairs]) : to_float(cosine[pairs]);
  }

  const float scale = rsqrtf(sum_lanes(squares) / kHeadWidth + p.epsilon);
  HeadSlice out;
#pragma unroll
  for (int i = 0; i < kHeadSlice; ++i) {
    const float own = x[i] * scale * (1.0f + gain[i]);
    const float partner = __shfl_xor_sync(kAllLanes, own, pairs / kHeadSlice);
    const float turned = own * own_share[i] + partner * partner_share[i];
    out.values[i] = round_to_bf16(column < p.rotated ? turned : own);
  }
  bf16* row = key_head < 0 ? p.queries + (token * p.query_heads + head) * kHeadWidth
                           : p.keys + (token * p.key_heads + key_head) * kHeadWidth;
  out.store(row + column);
}

struct GateParams {
  const bf16* attended;
  const bf16* qkv;
  bf16* out;
  int qkv_stride;
  int tokens;
  int heads;
};

GRAFT_KERNEL(kHeadThreads, 1) graft_gate_kernel(const GateParams p) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int head = head_id(), column = lane_id() * kHeadSlice;
  if (head >= p.heads) return;

  const int64_t token = blockIdx.x, at = (token * p.heads + head) * kHeadWidth + column;
  const HeadSlice gate =
      HeadSlice::load(p.qkv + token * p.qkv_stride + (2 * head + 1) * kHeadWidth + column);
  HeadSlice x = HeadSlice::load(p.attended + at);
#pragma unroll
  for (int i = 0; i < kHeadSlice; ++i) x.values[i] = round_to_bf16(x[i] * sigmoid(gate[i]));
  x.store(p.out + at);
}

inline Grid grid_of_heads(int tokens, int heads) {
  return {dim3(tokens, ceil_div(heads, kHeadsPerBlock)), kHeadThreads, 0};
}

const char* launch_rotate(const RotateParams& p, void* stream) {
  const Grid grid = grid_of_heads(p.tokens, p.query_heads + p.key_heads);
  return launch(graft_rotate_kernel, grid, p, stream);
}

const char* launch_gate(const GateParams& p, void* stream) {
  return launch(graft_gate_kernel, grid_of_heads(p.tokens, p.heads), p, stream);
}

}  // namespace graft

GRAFT_EXPORT(rotate_heads, graft::RotateParams, graft::launch_rotate)
GRAFT_EXPORT(gate_heads, graft::GateParams, graft::launch_gate)
