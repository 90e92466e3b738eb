// One decode step of a gated-delta layer over a checkpoint and a ring (see ring.cuh).
//
// A block rebuilds a head's state in registers, and stores it only if the step's tokens would not
// fit in the ring. Those tokens never enter that state: each reads it with its key and its query,
// and adds what the tokens before it in the step have changed. Their rows go to the ring.
//
// A block keeps to one value head and takes several requests in turn. While it works on one, all
// that it needs for the next is on its way to shared memory. The value heads of one key head form a
// cluster, and overwrite their conv state and their keys only after all of them have read those.
#include <operands.cuh>

#include "ring.cuh"

namespace graft::ring {

// launcher.py describes these. Neither changes a result.
struct Schedule {
  int strands, early;
};

struct DecodeParams {
  GatedDeltaParams step;
  Ring ring;
  Schedule schedule;
};

constexpr int kMaxTurns = 64;  // Requests for each block.
constexpr int kRowBytes = kHead * sizeof(float), kStateBytes = kHead * kRowBytes;
// A token forgets no more than this. It keeps G small, and so the differences of two precise.
constexpr float kLeastLog = -32.0f;

struct Turn {
  int slot, first, end;
  int tokens;  // 0 for padding.
  int resume;  // Where its history starts in the conv state.
  Cursor cursor;
  float last_log;  // The G that its new rows start from.
};

template <int kTokens>
struct Inputs {
  alignas(16) WindowRow window[kHistory + kTokens];  // The history, then the new tokens.
  Pack<2> ba[kTokens][2];                            // The aligned words that hold b and a.
};

// After it come the ring's keys, its updates and, if blocks take several turns, a checkpoint.
template <int kTokens>
struct alignas(128) DecodeShared {
  Inputs<kTokens> inputs[2];
  alignas(16) bf16 conv_weight[kConvolved][kHead * kTaps];
  Four norm_weight[kWarp];
  float rate, dt_bias;
  alignas(16) float mixed[kTokens][kConvolved][kHead];
  alignas(16) float reads[kTokens][kValue][kHead];  // The state times each query and key.
  float overlaps[kTokens][kValue][kTokens];  // Those times each key so far, with the decay between.
  float logs[kTokens], decays[kTokens];      // Both count from the step's start.
  float beta[kTokens];
  float ring_logs[kMaxWindow];
  Turn turns[kMaxTurns];
  CopyBarrier checkpoint_landed, kept_landed;
  Barrier inputs_landed;
};

GRAFT_DEVICE float4 own_four(const float* row) {
  return *reinterpret_cast<const float4*>(row + lane_id() * 4);
}

GRAFT_DEVICE void store_own_four(float* row, float4 values) {
  *reinterpret_cast<float4*>(row + lane_id() * 4) = values;
}

GRAFT_DEVICE float dot(float4 a, float4 b) {
  return sum_lanes(fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))));
}

template <int kTokens>
class Head {
 public:
  GRAFT_DEVICE Head(const DecodeParams& params)
      : p(params.step),
        ring(params.ring),
        schedule(params.schedule),
        s(*shared_memory<DecodeShared<kTokens>>()) {}

  GRAFT_DEVICE void run() {
    set_up();
    int index = next_real(0);
    if (index < turns) {
      if (is_staged) fetch_checkpoint(index);
      fetch_kept(s.turns[index], s.inputs[0]);
    }

#pragma unroll 1
    for (int round = 0; index < turns; ++round) {
      const Turn& turn = s.turns[index];
      Inputs<kTokens>& inputs = s.inputs[round & 1];
      const int tokens = kTokens == 1 ? 1 : turn.tokens, next = next_real(index + 1);
      const bool folds = turn.cursor.count + tokens > ring.window;
      State state;
      const float last_log = rebuild(state, turn, next, round);
      if (thread == 0) s.turns[index].last_log = folds ? 0.0f : last_log;
      index = next;
      if (round == 0) {
        wait_for_earlier_kernels();
        fetch_inputs(turn, inputs);
      }
      if (folds) state.store(checkpoint(turn), {0, 1});
      s.inputs_landed.wait(round);
      cluster_arrive();
      __syncthreads();

      if (index < turns) {
        if (!schedule.early) fetch_checkpoint(index);
        fetch_kept(s.turns[index], s.inputs[~round & 1]);
        fetch_inputs(s.turns[index], s.inputs[~round & 1]);
      }
      mix(inputs, tokens);
      __syncthreads();

      overlap(tokens);
#pragma unroll 1
      for (int token = 0; token < tokens; ++token) state.read_both(s.mixed[token], s.reads[token]);
      __syncthreads();

      cluster_wait();
      if (const int token = warp_id(); token < tokens) {
        float4 update;
        const float4 out = solve(token, update);
        const Four gate = Four::load(inputs.window[kHistory + token][kGate] + lane_id() * 4);
        gated_norm(out, gate, s.norm_weight[lane_id()], p.epsilon).store(out_of(turn.first + token));
        append(turn, token, update, folds);
      }
      keep_history(turn, inputs, tokens);
    }
    wait_for_earlier_kernels();
    zero_other_rows();
  }

 private:
  GRAFT_DEVICE void set_up() {
    if (thread < turns) {
      const int request = blockIdx.y + thread * gridDim.y, slot = p.slots[request * p.slots_stride];
      const int first = p.starts ? p.starts[request] : request;
      const int end = p.starts ? p.starts[request + 1] : request + 1;
      const int resume = p.accepted ? min(max(p.accepted[request], 1), p.max_tokens) - 1 : 0;
      const bool real = slot > 0 && slot < p.slot_count && end > first;
      if (schedule.early && real && thread == 0) {  // This need not wait for the cursor.
        prefetch_to_l2(checkpoint({slot}), kStateBytes);
      }
      // The last request also answers for the rows behind it.
      s.turns[thread] = {slot, first, request == p.requests - 1 ? p.tokens : end,
                         real ? min(end - first, p.max_tokens) : 0, resume,
                         real ? ring.cursor(slot, head) : Cursor{}};
    }
    if (const int which = thread / (kTaps * kPacks); which < kConvolved) {
      const int at = thread % (kTaps * kPacks) * 8;
      const Eight taps = Eight::load(p.conv_weight + first_channel(which) * kTaps + at);
      taps.store(s.conv_weight[which] + at);
    }
    if (warp_id() == kWarps - 2) {
      s.norm_weight[lane_id()] = Four::load(p.norm_weight + lane_id() * 4);
    }
    if (thread == kThreads - 1) {
      s.rate = -expf(p.a_log[head]), s.dt_bias = to_float(p.dt_bias[head]);
      s.checkpoint_landed.init();
      s.kept_landed.init();
      s.inputs_landed.init(kThreads);
      Barrier::publish();
    }
    __syncthreads();
  }

  GRAFT_DEVICE int next_real(int index) const {
    while (index < turns && !s.turns[index].tokens) ++index;
    return index;
  }

  // Returns the G of the ring's last row.
  GRAFT_DEVICE float rebuild(State& state, const Turn& turn, int next, int round) {
    if (is_staged) {
      s.checkpoint_landed.wait(round);
      state.load_shared(stage());
      if (schedule.early && next < turns) {
        __syncthreads();
        fetch_checkpoint(next);
      }
    } else {
      state.load(checkpoint(turn));
    }
    s.kept_landed.wait(round);
    const int count = turn.cursor.count;
    return replay(state, count, lane_id() < count ? s.ring_logs[lane_id()] : 0.0f, [&](int j) {
      return Row{ring_keys() + j * kHead, ring_updates() + j * kHead};
    });
  }

  GRAFT_DEVICE void fetch_checkpoint(int index) {
    if (warp_id() != kWarps - 2) return;
    CopyBarrier& landed = s.checkpoint_landed;
    if (lane_id() == 0) {
      landed.expect(kStateBytes);
      landed.copy_weights(stage(), checkpoint(s.turns[index]), kStateBytes, false);
    }
    landed.arrive_after_words();
  }

  // What else earlier steps have left in the cache. The history lands with the inputs.
  GRAFT_DEVICE void fetch_kept(const Turn& turn, Inputs<kTokens>& inputs) {
    if (row < kHistory && part < kConvolved) {
      copy_async<16>(inputs.window[row][part] + column, conv_row(turn, turn.resume + row));
    }
    if (warp_id() != kWarps - 2) return;
    const auto [start, count] = turn.cursor;
    CopyBarrier& landed = s.kept_landed;
    if (lane_id() == 0) {
      landed.expect(2 * count * kRowBytes);
#pragma unroll 1
      for (int done = 0; done < count;) {  // Twice, if the rows wrap around.
        const int from = ring.wrapped(start + done), run = min(count - done, ring.rows - from);
        landed.copy_weights(ring_keys() + done * kHead, ring.key(turn.slot, key_head, from),
                            run * kRowBytes, true);
        landed.copy_weights(ring_updates() + done * kHead, ring.update(turn.slot, head, from),
                            run * kRowBytes, false);
        done += run;
      }
    }
    if (const int j = lane_id(); j < count) {
      landed.copy_word(s.ring_logs + j, ring.log(turn.slot, head, ring.wrapped(start + j)));
    }
    landed.arrive_after_words();
  }

  GRAFT_DEVICE void fetch_inputs(const Turn& turn, Inputs<kTokens>& inputs) {
#pragma unroll 1
    for (int token = row; token < turn.tokens; token += kRowsAtOnce) {
      const bf16* input = p.qkvz + int64_t{turn.first + token} * p.qkvz_stride;
      copy_async<16>(inputs.window[kHistory + token][part] + column, input + own_channel);
    }
    if (const int task = kThreads - 1 - thread; task < 2 * turn.tokens) {
      const bf16* ba = p.ba + int64_t{turn.first + task / 2} * 2 * p.value_heads;
      copy_async<4>(&inputs.ba[task / 2][task % 2], ba + ((task % 2 * p.value_heads + head) & ~1));
    }
    arrive_after_copies(s.inputs_landed);
  }

  GRAFT_DEVICE void mix(const Inputs<kTokens>& inputs, int tokens) {
    if (warp_id() == kWarps - 1) gate(inputs, tokens);
    // In pairs, the tokens leave out the warp that fetches and the one that gates.
    constexpr int kAtOnce = kTokens > 1 ? 2 : 1, kMixers = kWarps - 2;
    if (warp_id() >= kMixers) return;
#pragma unroll 1
    for (int task = warp_id(); task < ceil_div(tokens, kAtOnce) * kConvolved; task += kMixers) {
      convolve<kAtOnce>(s, inputs.window, task / kConvolved * kAtOnce, task % kConvolved);
    }
  }

  // One warp, with a lane for each token.
  GRAFT_DEVICE void gate(const Inputs<kTokens>& inputs, int tokens) {
    const int token = min(lane_id(), tokens - 1);
    const float b = inputs.ba[token][0][head % 2];
    const float a = inputs.ba[token][1][(p.value_heads + head) % 2];
    const float own = fmaxf(s.rate * softplus(a + s.dt_bias), kLeastLog);
    float log = kTokens == 1 ? own : __shfl_sync(kAllLanes, own, 0);
#pragma unroll
    for (int other = 1; other < kTokens; ++other) {  // In order, so that the sums never rise.
      const float theirs = __shfl_sync(kAllLanes, own, other);
      if (other <= token) log += theirs;
    }
    if (lane_id() >= tokens) return;
    s.logs[token] = log, s.decays[token] = expf(log), s.beta[token] = sigmoid(b);
  }

  // A warp takes one token's query or key.
  GRAFT_DEVICE void overlap(int tokens) {
#pragma unroll 1
    for (int task = warp_id(); task < tokens * kValue; task += kWarps) {
      const int token = task / kValue, which = task % kValue;
      const float4 x = own_four(s.mixed[token][which]);
      const float decay = expf(s.logs[token] - s.logs[min(lane_id(), token)]);
      float own = 0.0f;
#pragma unroll
      for (int earlier = 0; earlier < kTokens; ++earlier) {
        const float product = dot(own_four(s.mixed[min(earlier, token)][kKey]), x);
        if (lane_id() == earlier) own = product;
      }
      if (lane_id() <= token) s.overlaps[token][which][lane_id()] = decay * own;
    }
  }

  // One warp solves for the updates up to its token's, and returns that token's output.
  GRAFT_DEVICE float4 solve(int token, float4& update) const {
    float4 updates[kTokens], out = {};
    add_scaled(out, s.decays[token], own_four(s.reads[token][kQuery]));
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t > token) break;
      float4 error = own_four(s.mixed[t][kValue]);
      add_scaled(error, -s.decays[t], own_four(s.reads[t][kKey]));
#pragma unroll
      for (int earlier = 0; earlier < t; ++earlier) {
        add_scaled(error, -s.overlaps[t][kKey][earlier], updates[earlier]);
      }
      const float beta = s.beta[t];
      update = updates[t] = {beta * error.x, beta * error.y, beta * error.z, beta * error.w};
      add_scaled(out, s.overlaps[token][kQuery][t], update);
    }
    return out;
  }

  GRAFT_DEVICE void append(const Turn& turn, int token, float4 update, bool folds) {
    const auto [start, count] = turn.cursor;
    const int at = folds && !ring.cursors ? 0 : ring.wrapped(start + count + token);
    store_own_four(ring.update(turn.slot, head, at), update);
    if (leads) store_own_four(ring.key(turn.slot, key_head, at), own_four(s.mixed[token][kKey]));
    if (lane_id() != 0) return;
    *ring.log(turn.slot, head, at) = turn.last_log + s.logs[token];
    if (!ring.cursors) *ring.own_count(turn.slot, head) = at + 1;
  }

  // The later half of the warps does this, because the first ones solve.
  GRAFT_DEVICE void keep_history(const Turn& turn, const Inputs<kTokens>& inputs, int tokens) {
    constexpr int kHalf = kRowsAtOnce / 2;
    if (row < kHalf || part == kGate || (part != kValue && !leads)) return;
#pragma unroll 1
    for (int kept = row - kHalf; kept < kHistory - 1 + tokens; kept += kHalf) {
      Eight::load(inputs.window[kept + 1][part] + column).store(conv_row(turn, kept));
    }
  }

  GRAFT_DEVICE void zero_other_rows() {
#pragma unroll 1
    for (int index = kWarps - 1 - warp_id(); index < turns; index += kWarps) {
      const Turn& turn = s.turns[index];
#pragma unroll 1
      for (int token = turn.first + turn.tokens; token < turn.end; ++token) {
        Four{}.store(out_of(token));
      }
    }
  }

  GRAFT_DEVICE int first_channel(int which) const {
    return kHead * (which < kValue ? which * p.key_heads + key_head
                                   : 2 * p.key_heads + (which - kValue) * p.value_heads + head);
  }
  GRAFT_DEVICE bf16* conv_row(const Turn& turn, int which) const {
    const int channels = (2 * p.key_heads + p.value_heads) * kHead;
    return p.conv_state + turn.slot * p.conv_slot_stride + which * channels + own_channel;
  }
  GRAFT_DEVICE float* checkpoint(const Turn& turn) const {
    return p.state + turn.slot * p.state_slot_stride + head * kHead * kHead;
  }
  GRAFT_DEVICE bf16* out_of(int token) const {
    return p.out + (int64_t{token} * p.value_heads + head) * kHead + lane_id() * 4;
  }
  GRAFT_DEVICE float* ring_keys() const { return reinterpret_cast<float*>(&s + 1); }
  GRAFT_DEVICE float* ring_updates() const { return ring_keys() + ring.window * kHead; }
  GRAFT_DEVICE float* stage() const { return ring_updates() + ring.window * kHead; }

  static constexpr int kRowsAtOnce = kThreads / (4 * kPacks);

  const GatedDeltaParams& p;
  const Ring& ring;
  const Schedule& schedule;
  DecodeShared<kTokens>& s;
  const int thread = threadIdx.x, head = blockIdx.x;
  const int key_head = head / (p.value_heads / p.key_heads);
  const bool leads = head == key_head * (p.value_heads / p.key_heads);
  const int turns = ceil_div(p.requests - blockIdx.y, gridDim.y);
  const bool is_staged = p.requests > int(gridDim.y);
  // Threads move the window in packs: thread = (row * 4 + part) * 16 + pack.
  const int row = thread / (4 * kPacks), part = thread / kPacks % 4, column = thread % kPacks * 8;
  const int own_channel = first_channel(part) + column;
};

template <int kTokens>
GRAFT_KERNEL(kThreads, kTokens <= 4 ? 2 : 1)
graft_gated_delta_ring_kernel(const __grid_constant__ DecodeParams params) {
  let_next_kernel_start();
  if (!params.step.read_state_early) wait_for_earlier_kernels();
  Head<kTokens>(params).run();
}

template <int kTokens>
const char* launch_decode_for(const DecodeParams& params, void* stream) {
  static_assert(kTokens <= kWarps, "a warp solves for a token");
  const GatedDeltaParams& p = params.step;
  const Schedule& schedule = params.schedule;
  const int strands = min(max(schedule.strands, ceil_div(p.requests, kMaxTurns)), p.requests);
  const int shared_bytes = sizeof(DecodeShared<kTokens>) + 2 * params.ring.window * kRowBytes +
                           (p.requests > strands) * kStateBytes;
  const Grid grid = {dim3(p.value_heads, strands), kThreads, shared_bytes,
                     p.value_heads / p.key_heads};
  return launch(graft_gated_delta_ring_kernel<kTokens>, grid, params, stream);
}

// Up to four tokens and a window of 16, two blocks fit on an SM.
static_assert(2 * (sizeof(DecodeShared<4>) + 32 * kRowBytes + kStateBytes) + 1024 <= kSharedLimit);

const char* launch_decode(const DecodeParams& params, void* stream) {
  const int tokens = params.step.max_tokens;
  if (tokens > kMaxTokens) return "too many tokens for one request";
  if (params.ring.window > kMaxWindow) return "too long a ring";
  if (tokens == 1) return launch_decode_for<1>(params, stream);
  return tokens <= 4 ? launch_decode_for<4>(params, stream)
                     : launch_decode_for<kMaxTokens>(params, stream);
}

}  // namespace graft::ring

GRAFT_EXPORT(gated_delta_ring, graft::ring::DecodeParams, graft::ring::launch_decode)
