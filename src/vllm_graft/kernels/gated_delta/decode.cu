// One decode step of a gated-delta layer: conv update, gating, recurrence and gated norm.
//
// A block takes one value head of one request and keeps that head's state in registers while it
// goes through the request's tokens. The value heads of one key head share its conv state, so they
// form a cluster, and that state is overwritten only after all of them have read it.
//
// One SM stores too slowly for a small batch. There two blocks of the cluster take the same
// head. Both follow the recurrence, and each stores its share of the states and outputs.
#include <common.cuh>

namespace graft {

struct GatedDeltaParams {
  const bf16* qkvz;
  const bf16* ba;
  const bf16* conv_weight;  // [channels, 4]
  const float* a_log;
  const bf16* dt_bias;
  const bf16* norm_weight;
  bf16* conv_state;  // [slots, history, channels]
  float* state;      // [slots, value heads, V, K]
  const int* slots;  // [requests, max_tokens]
  const int* starts;
  const int* accepted;
  bf16* out;
  int64_t conv_slot_stride;
  int64_t state_slot_stride;
  int slot_count;
  int slots_stride;
  int qkvz_stride;
  int tokens;
  int requests;
  int max_tokens;
  int key_heads;
  int value_heads;
  int shares;  // Blocks for each head: 1 or 2.
  int lookahead;  // A block fetches into L2 the state of the one so many after it, unless this is 0.
  int read_state_early;
  float epsilon;
};

constexpr int kHead = 128;
constexpr int kTaps = 4, kHistory = kTaps - 1;
constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kMaxTokens = 8;
enum Part { kQuery, kKey, kValue, kGate };
constexpr int kConvolved = kGate;

using Eight = Pack<8>;
using Four = Pack<4>;
constexpr int kPacks = kHead / 8;

template <int kTokens>
struct GatedDeltaShared {
  alignas(16) bf16 window[kHistory + kTokens][kGate + 1][kHead];  // The history, then the inputs.
  alignas(16) bf16 conv_weight[kConvolved][kHead * kTaps];
  alignas(16) float mixed[kTokens][kConvolved][kHead];
  alignas(16) float out[kTokens][kHead];
  float decay[kTokens], beta[kTokens];
  int slots[kTokens];
};

struct Share {
  int index, count;

  GRAFT_DEVICE bool has(int piece) const { return (piece & (count - 1)) == index; }
};

// Eight lanes share a row of the state. A lane holds 16 columns of 4 rows.
class State {
 public:
  GRAFT_DEVICE void load(const float* head) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      values_[i / 4][i % 4] = load_from_l2(reinterpret_cast<const float4*>(head + offset(i)));
    }
  }

  GRAFT_DEVICE void store(float* head, Share share) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (!share.has(i / 4)) continue;
      store_once(reinterpret_cast<float4*>(head + offset(i)), values_[i / 4][i % 4]);
    }
  }

  GRAFT_DEVICE void update(const float* key, const float* value, float decay, float beta) {
    float delta[4];
    times(key, delta);
#pragma unroll
    for (int r = 0; r < 4; ++r) delta[r] = beta * (value[row(r)] - decay * delta[r]);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float4 k = at(key, c);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        float4& s = values_[r][c];
        s = {s.x * decay + delta[r] * k.x, s.y * decay + delta[r] * k.y,
             s.z * decay + delta[r] * k.z, s.w * decay + delta[r] * k.w};
      }
    }
  }

  GRAFT_DEVICE void read(const float* query, float* out) const {
    float sums[4];
    times(query, sums);
    if (lane_id() % 8 != 0) return;
#pragma unroll
    for (int r = 0; r < 4; ++r) out[row(r)] = sums[r];
  }

 private:
  static GRAFT_DEVICE int row(int r) { return warp_id() * 16 + r * 4 + lane_id() / 8; }
  static GRAFT_DEVICE int column(int c) { return c * 32 + lane_id() % 8 * 4; }
  static GRAFT_DEVICE int offset(int i) { return row(i / 4) * kHead + column(i % 4); }
  static GRAFT_DEVICE float4 at(const float* vector, int c) {
    return *reinterpret_cast<const float4*>(vector + column(c));
  }

  GRAFT_DEVICE void times(const float* vector, float (&sums)[4]) const {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float4 v = at(vector, c);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const float4 s = values_[r][c];
        sums[r] = (c ? sums[r] : 0.0f) + s.x * v.x + s.y * v.y + s.z * v.z + s.w * v.w;
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) sums[r] = sum_lanes<8>(sums[r]);
  }

  float4 values_[4][4];
};

// One warp's conv and SiLU for one part of one token. Queries and keys get unit length.
template <int kTokens>
GRAFT_DEVICE void convolve(GatedDeltaShared<kTokens>& s, int token, int part) {
  const int first = lane_id() * 4;
  float mixed[4], squares = 0.0f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Four taps = Four::load(s.conv_weight[part] + (first + i) * kTaps);
    float sum = 0.0f;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      sum += taps[tap] * Four::load(s.window[token + tap][part] + first)[i];
    }
    mixed[i] = silu(sum);
    squares += mixed[i] * mixed[i];
  }
  float scale = part == kValue ? 1.0f : rsqrtf(sum_lanes(squares) + 1e-6f);
  if (part == kQuery) scale *= rsqrtf(kHead);
  *reinterpret_cast<float4*>(s.mixed[token][part] + first) = {mixed[0] * scale, mixed[1] * scale,
                                                              mixed[2] * scale, mixed[3] * scale};
}

GRAFT_DEVICE Four gated_norm(float4 out, Four gate, Four weight, float epsilon) {
  const float values[4] = {out.x, out.y, out.z, out.w};
  const float squares = sum_lanes(out.x * out.x + out.y * out.y + out.z * out.z + out.w * out.w);
  const float scale = rsqrtf(squares / kHead + epsilon);
  Four normed;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    normed.values[i] = round_to_bf16(values[i] * scale * weight[i] * silu(gate[i]));
  }
  return normed;
}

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
    convolve(s, task / kConvolved, task % kConvolved);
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
