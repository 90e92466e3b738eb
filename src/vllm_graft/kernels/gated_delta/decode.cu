// One decode step of a gated-delta layer: conv update, gating, recurrence and gated norm.
//
// A block takes one value head of one request and keeps that head's state in registers while it
// goes through the request's tokens. The value heads of one key head share its conv state, so they
// form a cluster, and that state is overwritten only after all of them have read it.
//
// One SM stores too slowly for a small batch. There two blocks of the cluster take the same
// head. Both follow the recurrence, and each stores its share of the states and outputs.
#include "step.cuh"

namespace graft {

template <int kTokens>
struct GatedDeltaShared {
  alignas(16) WindowRow window[kHistory + kTokens];  // The history, then the inputs.
  alignas(16) bf16 conv_weight[kConvolved][kHead * kTaps];
  alignas(16) float mixed[kTokens][kConvolved][kHead];
  alignas(16) float out[kTokens][kHead];
  float decay[kTokens], beta[kTokens];
  int slots[kTokens];
};

template <int kTokens>
GRAFT_KERNEL(kThreads, 2) graft_gated_delta_kernel(const GatedDeltaParams p) {
  let_next_kernel_start();
  if (!p.read_state_early) wait_for_earlier_kernels();
  auto& s = *shared_memory<GatedDeltaShared<kTokens>>();
  const Share share = {int(blockIdx.x) & (p.shares - 1), p.shares};
  const int head = blockIdx.x / p.shares, request = blockIdx.y, thread = threadIdx.x;
  const int heads_per_key = p.value_heads / p.key_heads;
  const int channels = (2 * p.key_heads + p.value_heads) * kHead;
  const auto first_channel = [&](int part) {
    return kHead * (part < kValue ? part * p.key_heads + head / heads_per_key
                                  : 2 * p.key_heads + (part - kValue) * p.value_heads + head);
  };
  const auto out_of = [&](int token) {
    return p.out + (int64_t{token} * p.value_heads + head) * kHead + lane_id() * 4;
  };
  const auto is_real = [&](int slot) { return slot > 0 && slot < p.slot_count; };
  const auto state_in = [&](int slot, int which_head) {
    return p.state + slot * p.state_slot_stride + which_head * kHead * kHead;
  };
  const auto resume_of = [&](int which) {
    return p.accepted ? min(max(p.accepted[which], 1), p.max_tokens) - 1 : 0;
  };

  const int* slots = p.slots + request * p.slots_stride;
  const int first = p.starts ? p.starts[request] : request;
  const int end = p.starts ? p.starts[request + 1] : request + 1;
  const int resume = resume_of(request);
  const int conv_slot = slots[0], source_slot = slots[resume];
  const bool real = is_real(conv_slot) && is_real(source_slot) && end > first;
  const int tokens = kTokens == 1 ? 1 : min(end - first, p.max_tokens);

  // Rows that no real request computes are zeroed. The last request also takes those behind it.
  const auto zero_other_rows = [&](int computed) {
    if (share.index != 0) return;
    const int stop = request == p.requests - 1 ? p.tokens : end;
#pragma unroll 1
    for (int token = first + computed + warp_id(); token < stop; token += kWarps) {
      Four{}.store(out_of(token));
    }
  };
  if (!real) {
    wait_for_earlier_kernels();
    zero_other_rows(0);
    return;
  }

  // Threads move the window in packs: thread = (row * 4 + part) * 16 + pack.
  const int row = thread / (4 * kPacks), part = thread / kPacks % 4, column = thread % kPacks * 8;
  bf16* conv_state = p.conv_state + conv_slot * p.conv_slot_stride + first_channel(part) + column;
  const bool moves_history = row < kHistory && part < kConvolved;
  const int taps_part = thread / (kTaps * kPacks), taps_at = thread % (kTaps * kPacks) * 8;
  uint4 history, taps;
  if (moves_history) history = *reinterpret_cast<uint4*>(conv_state + (resume + row) * channels);
  if (taps_part < kConvolved) {
    taps = *reinterpret_cast<const uint4*>(p.conv_weight + first_channel(taps_part) * kTaps + taps_at);
  }
  const int gate_token = kThreads - 1 - thread;  // The last warp has the least conv work.
  const int own_slot = gate_token < tokens ? slots[gate_token] : 0;
  const float a_log = p.a_log[head], dt_bias = to_float(p.dt_bias[head]);
  const Four norm_weight = Four::load(p.norm_weight + lane_id() * 4);
  State state;
  state.load(state_in(source_slot, head));
  if (const int later = request * p.value_heads + head + p.lookahead;
      p.lookahead && thread == kWarp && later < p.requests * p.value_heads) {
    const int which = later / p.value_heads, slot = p.slots[which * p.slots_stride + resume_of(which)];
    if (is_real(slot)) prefetch_to_l2(state_in(slot, later % p.value_heads), sizeof(State) * kThreads);
  }
  if (moves_history) *reinterpret_cast<uint4*>(s.window[row][part] + column) = history;
  if (taps_part < kConvolved) *reinterpret_cast<uint4*>(s.conv_weight[taps_part] + taps_at) = taps;
  if (p.shares > 1) cluster_arrive_after_reads();
  wait_for_earlier_kernels();

  bf16 b = 0, a = 0;
  if (gate_token < tokens) {
    const bf16* ba = p.ba + int64_t{first + gate_token} * 2 * p.value_heads + head;
    b = ba[0], a = ba[p.value_heads];
  }
#pragma unroll 1
  for (int token = row; token < tokens; token += kThreads / (4 * kPacks)) {
    const bf16* input = p.qkvz + int64_t{first + token} * p.qkvz_stride + first_channel(part);
    Eight::load(input + column).store(s.window[kHistory + token][part] + column);
  }
  __syncthreads();
  if (p.shares == 1) cluster_arrive();

  if (gate_token < tokens) {
    s.beta[gate_token] = sigmoid(to_float(b));
    s.decay[gate_token] = expf(-expf(a_log) * softplus(to_float(a) + dt_bias));
    s.slots[gate_token] = own_slot;
  }
#pragma unroll 1
  for (int task = warp_id(); task < tokens * kConvolved; task += kWarps) {
    convolve(s, s.window, task / kConvolved, task % kConvolved);
  }
  __syncthreads();
  if (p.shares > 1) cluster_wait();

  // Each token's state gets its own slot, so that a rejected draft can be rolled back.
#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
    state.update(s.mixed[token][kKey], s.mixed[token][kValue], s.decay[token], s.beta[token]);
    if (is_real(s.slots[token])) state.store(state_in(s.slots[token], head), share);
    if (share.has(token)) state.read(s.mixed[token][kQuery], s.out[token]);
  }
  __syncthreads();

  if (const int token = warp_id(); token < tokens && share.has(token)) {
    const float4 out = *reinterpret_cast<float4*>(s.out[token] + lane_id() * 4);
    const Four gate = Four::load(s.window[kHistory + token][kGate] + lane_id() * 4);
    gated_norm(out, gate, norm_weight, p.epsilon).store(out_of(first + token));
  }
  zero_other_rows(tokens);

  if (p.shares == 1) cluster_wait();
  if (share.index != p.shares - 1) return;
  if (part == kValue || (part < kValue && head % heads_per_key == 0)) {
#pragma unroll 1
    for (int kept = row; kept < kHistory - 1 + tokens; kept += kThreads / (4 * kPacks)) {
      Eight::load(s.window[kept + 1][part] + column).store(conv_state + kept * channels);
    }
  }
}

template <int kTokens>
const char* launch_gated_delta_for(const GatedDeltaParams& p, void* stream) {
  static_assert(kTokens <= kWarps, "a warp norms a token");
  const Grid grid = {dim3(p.value_heads * p.shares, p.requests), kThreads,
                     sizeof(GatedDeltaShared<kTokens>), p.value_heads / p.key_heads * p.shares};
  return launch(graft_gated_delta_kernel<kTokens>, grid, p, stream);
}

const char* launch_gated_delta(const GatedDeltaParams& p, void* stream) {
  if (p.max_tokens > kMaxTokens) return "too many tokens for one request";
  return p.max_tokens == 1 ? launch_gated_delta_for<1>(p, stream)
                           : launch_gated_delta_for<kMaxTokens>(p, stream);
}

}  // namespace graft

GRAFT_EXPORT(gated_delta, graft::GatedDeltaParams, graft::launch_gated_delta)
