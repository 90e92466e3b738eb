// The part of a prefill that goes through a sequence chunk by chunk: see chunks.cuh.
//
// A block takes half of one value head's state, 64 values by 128 keys, which one warpgroup keeps
// in FP32 registers. All of its products are transposed, so that each one's sums are the next one's
// operand without leaving the registers. The other warpgroups keep everything else off that chain.
// The two halves of a head form a cluster, and meet only for the norm's sum of squares.
#include "chunks.cuh"

namespace graft::prefill {

constexpr int kStages = 3;
constexpr int kHalf = kHead / 2;
constexpr int kOwnTokens = 4;  // In the conv and the norm, a thread has 8 channels of so many.
enum Role { kRecur, kConvolve, kNorm, kFetch, kRoles };

struct alignas(1024) Stage {
  KeyChunk vectors;
  Tile values, outputs;
  ValueChunk matrices;
};

struct ScanShared {
  Stage stages[kStages];
  float4 peer_squares[2][kChunk / kOwnTokens];
  // A stage is filled when its inputs are there, and the norm has read its previous outputs.
  Barrier filled[kStages], inputs_read[kStages], outputs_written[kStages];
  Barrier squares_sent[2][4];
};

// What one block works on.
struct Share {
  Sequence sequence;
  int head, half;

  GRAFT_DEVICE int column() const { return head * kHead + half * kHalf; }
  GRAFT_DEVICE int value_channel(const Params& p) const { return 2 * p.key_heads * kHead + column(); }
  GRAFT_DEVICE int gate_channel(const Params& p) const { return p.channels() + column(); }
};

// The states after `offset` tokens also go to `slot`. Without one, the offset is 0.
struct Checkpoint {
  int offset = 0, slot = 0;

  GRAFT_DEVICE Checkpoint(const Params& p, const Sequence& sequence, const int* offsets,
                          const int* slots) {
    if (!offsets) return;
    slot = load_from_l2(slots + blockIdx.y);
    offset = load_from_l2(offsets + blockIdx.y);
    if (!p.is_real(slot) || offset % kChunk || offset > sequence.length) offset = 0;
  }
};

struct Checkpoints {
  Checkpoint last, earlier;

  GRAFT_DEVICE Checkpoints(const Params& p, const Sequence& sequence)
      : last(p, sequence, p.checkpoint_offsets, p.checkpoint_slots),
        earlier(p, sequence, p.earlier_offsets, p.earlier_slots) {}

  // Where the states after so many tokens go, or 0.
  GRAFT_DEVICE int slot_after(int tokens) const {
    return tokens == last.offset ? last.slot : tokens == earlier.offset ? earlier.slot : 0;
  }
};

// This lane's part in loading or storing, transposed, its warp's 16 values of 16 tokens.
GRAFT_DEVICE uint4* tokens_in(Tile& tile, int block) {
  const int lane = lane_id();
  return &tile.at(block * 16 + lane / 16 * 8 + lane % 8, 2 * warp_in_group() + lane / 8 % 2);
}

GRAFT_DEVICE void for_columns(const float* values, float (&spread)[32]) {
#pragma unroll
  for (int i = 0; i < 32; ++i) spread[i] = for_column(values, i);
}

class HalfState {
 public:
  GRAFT_DEVICE HalfState(const Params& p, const Share& share)
      : first_(p.state + (share.column() + row_of(0)) * kHead + column_of(0)),
        slot_stride_(p.state_slot_stride) {
    if (!share.sequence.resumes) return;
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      const float2 pair = load_from_l2(at(share.sequence.slot, i));
      sums[i / 32][i % 32] = pair.x, sums[i / 32][i % 32 + 1] = pair.y;
    }
  }

  GRAFT_DEVICE void store(int slot) const {
#pragma unroll
    for (int i = 0; i < 64; i += 2) *at(slot, i) = {sums[i / 32][i % 32], sums[i / 32][i % 32 + 1]};
  }

  GRAFT_DEVICE void scale(float decay) {
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[i / 32][i % 32] *= decay;
    settle(sums[0]);
    settle(sums[1]);
  }

  GRAFT_DEVICE void round(uint4 (&rounded)[8]) {
    settle(sums[0]);
    settle(sums[1]);
#pragma unroll
    for (int i = 0; i < 8; ++i) rounded[i] = to_bf16(sums[i / 4] + i % 4 * 8);
    settle(rounded);
  }

  float sums[2][32] = {};  // For each half of the keys.

 private:
  GRAFT_DEVICE float2* at(int slot, int i) const {
    return reinterpret_cast<float2*>(first_ + slot * slot_stride_ + i / 2 % 2 * 8 * kHead + i / 4 * 8);
  }

  float* first_;
  int64_t slot_stride_;
};

GRAFT_DEVICE void hand_to_norm(ScanShared& s, int place, const uint4 (&out)[4], bool is_real = true) {
#pragma unroll
  for (int i = 0; i < 4; ++i) store_matrices<true>(tokens_in(s.stages[place].outputs, i), out[i]);
  if (is_real) s.outputs_written[place].arrive();
}

GRAFT_DEVICE void round_sums(const float (&sums)[32], uint4 (&rounded)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) rounded[i] = to_bf16(sums + i * 8);
  settle(rounded);
}

// The chain is K S', then U, then the new state. Each of the outputs' three batches goes behind one
// of its links, and all other arithmetic stands where the tensor cores are at work.
GRAFT_DEVICE void recur(const Params& p, const Share& share, ScanShared& s) {
  const Checkpoints checkpoints(p, share.sequence);
  const int chunks = share.sequence.chunks();
  HalfState state(p, share);
  uint4 rounded[8], finished[4] = {};
  state.round(rounded);
  int place = 0, previous = kStages - 1, round = 0;
  s.filled[place].wait(round);

#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Stage& stage = s.stages[place];
    const ValueChunk& matrices = stage.matrices;
    float sums[32], out[32], from_start[32], to_end[32];
    uint4 errors[4], updates[4], decayed[4];
    start_dots(sums, rounded, stage.vectors.keys);
#pragma unroll
    for (int i = 0; i < 4; ++i) errors[i] = load_matrices<true>(tokens_in(stage.values, i));
    for_columns(matrices.from_start, from_start);
    const float decay = matrices.from_start[kChunk - 1];
    hand_to_norm(s, previous, finished, chunk > 0);
    start_dots(out, rounded, stage.vectors.queries, 0, 1);
    finish_products<1>();
    settle(sums);

#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i] = element(errors[i / 8], i % 8) - from_start[i] * sums[i];
    round_sums(sums, errors);
    begin_products();
    multiply<true>(sums, errors, matrices.solve, false);
    commit_products();
    for_columns(matrices.to_end, to_end);
    start_dots(out, rounded, stage.vectors.queries, 1, 2);
    state.scale(decay);
    finish_products<1>();
    settle(sums);

    float scaled[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) scaled[i] = sums[i] * to_end[i];
    round_sums(scaled, decayed);
    begin_products();
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      multiply<true>(state.sums[part], decayed, stage.vectors.keys[part], true);
    }
    commit_products();
    finish_products<1>();
    settle(out);
    round_sums(sums, updates);
#pragma unroll
    for (int i = 0; i < 32; ++i) out[i] *= from_start[i];
    settle(out);
    begin_products();
    multiply<false>(out, updates, matrices.attend, true);
    commit_products();

    previous = place;
    if (++place == kStages) place = 0, ++round;
    if (chunk + 1 < chunks) s.filled[place].wait(round);
    finish_products<1>();
    state.round(rounded);
    if (const int slot = checkpoints.slot_after((chunk + 1) * kChunk)) state.store(slot);
    finish_products();
    settle(out);
    s.inputs_read[previous].arrive();
    round_sums(out, finished);
  }
  hand_to_norm(s, previous, finished);
  if (p.is_real(share.sequence.slot)) state.store(share.sequence.slot);
}

// The first value head of each key head also keeps the queries' and the keys' history.
GRAFT_DEVICE void store_history(const Params& p, const Share& share, int end, int slot) {
  const int part = lane_id() / 8, key_head = share.head / p.sharing();
  const bool is_value = part == 2;
  if (!p.is_real(slot) || end <= 0 || part > 2 || (!is_value && share.head % p.sharing())) return;
  const int channel = lane_id() % 8 * 8 + (is_value ? share.value_channel(p)
      : (part * p.key_heads + key_head) * kHead + share.half * kHalf);
  Window<0> window;
  window.load(p, share.sequence, end, channel);
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    bf16* row = p.conv_state + slot * p.conv_slot_stride + i * p.channels();
    *reinterpret_cast<uint4*>(row + channel) = window.rows[i];
  }
}

// Eight lanes bring their four rows of a later chunk as far as L2.
GRAFT_DEVICE void prefetch_rows(const Params& p, const Sequence& sequence, int first, int channel) {
  const int piece = threadIdx.x % 8;
  Column(p, sequence, channel + piece % 2 * 32).prefetch(first + 3 * kChunk + piece / 2);
}

GRAFT_DEVICE void convolve_values(const Params& p, const Share& share, ScanShared& s) {
  const int piece = threadIdx.x % 8, row = threadIdx.x % kWarpgroup / 8 * kOwnTokens;
  const int channel = share.value_channel(p) + piece * 8, chunks = share.sequence.chunks();
  const Convolution convolution(p, channel);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Window<kOwnTokens> window;
    window.load(p, share.sequence, chunk * kChunk + row, channel);
    prefetch_rows(p, share.sequence, chunk * kChunk + row, share.value_channel(p));
    s.inputs_read[chunk % kStages].wait(chunk / kStages - 1);
#pragma unroll
    for (int token = 0; token < kOwnTokens; ++token) {
      float mixed[8];
      convolution.apply(window.rows + token, mixed);
      s.stages[chunk % kStages].values.at(row + token, piece) = to_bf16(mixed);
    }
    s.filled[chunk % kStages].arrive();
  }

  // Once the last chunk is here, both kernels have read the old history.
  s.filled[(chunks - 1) % kStages].wait((chunks - 1) / kStages);
  if (warp_in_group() == 0) {
    const Checkpoints checkpoints(p, share.sequence);
    store_history(p, share, share.sequence.length, share.sequence.slot);
    store_history(p, share, checkpoints.last.offset, checkpoints.last.slot);
    store_history(p, share, checkpoints.earlier.offset, checkpoints.earlier.slot);
  }
}

GRAFT_DEVICE void norm_outputs(const Params& p, const Share& share, ScanShared& s) {
  const int piece = threadIdx.x % 8, row = threadIdx.x % kWarpgroup / 8 * kOwnTokens;
  const Sequence& sequence = share.sequence;
  const uint4 weights = load_piece(p.norm_weight + share.half * kHalf + piece * 8);
  const Column gate(p, sequence, share.gate_channel(p) + piece * 8);
  const int64_t width = p.value_heads * kHead;
  bf16* out = p.out + (sequence.first_row + row) * width + share.column() + piece * 8;
  for (Barrier& barrier : s.filled) barrier.arrive();
  uint4 gates[kOwnTokens], outputs[kOwnTokens];
#pragma unroll
  for (int t = 0; t < kOwnTokens; ++t) gates[t] = gate.load(row + t);
#pragma unroll 1
  for (int chunk = 0; chunk < sequence.chunks(); ++chunk, out += kChunk * width) {
    const int first = chunk * kChunk + row;
    prefetch_rows(p, sequence, first, share.gate_channel(p));
    s.outputs_written[chunk % kStages].wait(chunk / kStages);
    Tile& written = s.stages[chunk % kStages].outputs;
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) outputs[t] = written.at(row + t, piece);
    s.filled[chunk % kStages].arrive();

    float squares[kOwnTokens] = {}, values[kOwnTokens][8];
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[t][i] = element(outputs[t], i);
        squares[t] += values[t][i] * values[t][i];
      }
      squares[t] = sum_lanes<8>(squares[t]);
    }
    // The peer reads a chunk's sums before it sends the next one's, so two places are enough.
    Barrier& sent = s.squares_sent[chunk % 2][warp_in_group()];
    float4& peer_squares = s.peer_squares[chunk % 2][row / kOwnTokens];
    if (piece == 0) sent.send_to_peer(&peer_squares, {squares[0], squares[1], squares[2], squares[3]});
    if (lane_id() == 0) sent.arrive_expecting(kWarp / 8 * sizeof(float4));
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[t][i] *= element(weights, i) * silu_of_twice(0.5f * element(gates[t], i));
      }
      gates[t] = gate.load(first + kChunk + t);
    }
    sent.wait(chunk / 2);
    const float4 peer = peer_squares;
    const float others[kOwnTokens] = {peer.x, peer.y, peer.z, peer.w};
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
      const float scale = fast_rsqrt((squares[t] + others[t]) / kHead + p.epsilon);
#pragma unroll
      for (float& value : values[t]) value *= scale;
      outputs[t] = to_bf16(values[t]);
    }
    settle(outputs);
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
      uint4* piece_out = reinterpret_cast<uint4*>(out + t * width);
      if (first + t < sequence.length) store_once(piece_out, outputs[t]);
    }
  }
}

// One warp brings what prepare.cu has made.
GRAFT_DEVICE void fetch(const Params& p, const Share& share, ScanShared& s) {
  const Sequence& sequence = share.sequence;
  const int key_head = share.head / p.sharing(), chunks = sequence.chunks();
  int prepared = 0;
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    while (prepared == chunk) {
      const int next = chunk + lane_id();
      const bool ready =
          next < chunks && acquire_flag(p.flag(sequence.first_chunk + next, key_head)) != kMissing;
      const uint32_t missing = ~__ballot_sync(kAllLanes, ready);
      prepared += missing ? __ffs(missing) - 1 : kWarp;
    }
    s.inputs_read[chunk % kStages].wait(chunk / kStages - 1);
    __syncwarp();
    if (lane_id() == 0) {
      Stage& stage = s.stages[chunk % kStages];
      Barrier& filled = s.filled[chunk % kStages];
      const int at = sequence.first_chunk + chunk;
      filled.arrive_expecting(sizeof(KeyChunk) + sizeof(ValueChunk));
      filled.copy(&stage.vectors, p.key_chunk(at, key_head), sizeof(KeyChunk));
      filled.copy(&stage.matrices, p.value_chunk(at, share.head), sizeof(ValueChunk));
      // Unlike a store, an addition passes the release on to blocks that look later.
      if (share.half == 0 && share.head % p.sharing() == 0) {
        atomicAdd(p.flag(at, key_head), kTaken - kReady);
      }
    }
  }
}

GRAFT_DEVICE void init_barriers(ScanShared& s) {
  for (Barrier& barrier : s.filled) barrier.init(2 * kWarpgroup + 1);
  for (Barrier& barrier : s.inputs_read) barrier.init(kWarpgroup);
  for (Barrier& barrier : s.outputs_written) barrier.init(kWarpgroup);
  for (int i = 0; i < 8; ++i) s.squares_sent[i % 2][i / 2].init(1);
  Barrier::publish();
}

GRAFT_KERNEL(kRoles * kWarpgroup, 1) graft_gated_delta_scan_kernel(const Params p) {
  let_next_kernel_start();
  auto& s = *shared_tiles<ScanShared>();
  const Share share = {Sequence(p, blockIdx.y), static_cast<int>(blockIdx.x / 2),
                       static_cast<int>(blockIdx.x % 2)};
  if (threadIdx.x == 0) init_barriers(s);
  __syncthreads();
  cluster_arrive();
  cluster_wait();

  const int role = warpgroup_id();
  const bool has_tokens = share.sequence.length > 0;
  if (role == kRecur) {
    raise_registers<232>();
    if (has_tokens) recur(p, share, s);
  } else if (role == kFetch) {
    lower_registers<40>();
    if (has_tokens && warp_in_group() == 0) fetch(p, share, s);
  } else if (role == kConvolve) {
    lower_registers<112>();
    if (has_tokens) convolve_values(p, share, s);
  } else if (has_tokens) {
    norm_outputs(p, share, s);
  }
  // A block that waited here would keep a later sequence from its multiprocessor.
  if (blockIdx.y == gridDim.y - 1) wait_for_earlier_kernels();
  else leave_waiting_to_another_block();
}

const char* launch_prefill(const Params& p, void* stream) {
  const int64_t key_bytes = sizeof(KeyChunk) + p.sharing() * sizeof(ValueChunk) + sizeof(int);
  if (p.sharing() > kMaxSharing) return "too many value heads for one key head";
  if (p.workspace_bytes < key_bytes * p.key_heads * p.chunks) return "the workspace is too small";
  if (const char* error = launch_prepare(p, stream)) return error;
  const Grid grid = {dim3(2 * p.value_heads, p.sequences), kRoles * kWarpgroup, sizeof(ScanShared), 2};
  return launch(graft_gated_delta_scan_kernel, grid, p, stream);
}

}  // namespace graft::prefill

GRAFT_EXPORT(gated_delta_prefill, graft::prefill::Params, graft::prefill::launch_prefill)
