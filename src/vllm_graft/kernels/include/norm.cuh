// Residual add and RMS norm with a (1 + weight) gain, in a kernel of its own or in front of another.
#pragma once

#include <common.cuh>

namespace graft {

// One thread's columns of a token.
class NormPart {
 public:
  static constexpr int kColumns = 8, kWarpColumns = kColumns * kWarp;
  using Values = Pack<kColumns>;

  // Adds x to `residual`, and returns the sum of the squares before their rounding.
  GRAFT_DEVICE float add(const Values& x, Values& residual) {
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      sum_[i] = x[i] + residual[i];
      squares += sum_[i] * sum_[i];
      residual.values[i] = round_to_bf16(sum_[i]);
    }
    return squares;
  }

  // `squares` is the whole token's.
  GRAFT_DEVICE Values normed(float squares, int width, float epsilon, const Values& weight) const {
    const float scale = rsqrtf(__fdividef(squares, width) + epsilon);
    Values out;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      out.values[i] = round_to_bf16(sum_[i] * scale * (1.0f + weight[i]));
    }
    return out;
  }

 private:
  float sum_[kColumns];
};

struct FoldedNormParams {
  const bf16* x;
  const bf16* residual;
  const bf16* weight;
  bf16* sum;  // Apart from `residual`, which other blocks still read.
  bf16* out;
  float epsilon;
};

// Every block of a kernel norms the same few tokens into its shared memory, with the norm kernel's
// bits. That costs less than to wait for one more launch. A warp takes stretches of 256 values.
template <int kWarps>
class FoldedNorm {
 public:
  static constexpr int kStretches = kWarp;  // At most, in all tokens.
  static constexpr int shared_bytes(int tokens, int width) {
    return kStretches * sizeof(float) + tokens * width * sizeof(bf16);
  }

  GRAFT_DEVICE FoldedNorm(const FoldedNormParams& p, int tokens, int width, void* shared)
      : p_(p), values_(tokens * width), width_(width), squares_(static_cast<float*>(shared)) {}

  // It may come before wait_for_earlier_kernels(). The gains wait where the results will go.
  GRAFT_DEVICE void fetch_gains() const {
    each_turn([&](int, int at) { Values::load(p_.weight + at % width_).store(tokens() + at); });
  }

  static GRAFT_DEVICE bf16* tokens_in(void* shared) {
    return reinterpret_cast<bf16*>(static_cast<float*>(shared) + kStretches);
  }

  // One block also stores the results, for later kernels.
  GRAFT_DEVICE void run(bool stores) const {
    Values x[kTurns], residual[kTurns];
    each_turn([&](int turn, int at) {
      x[turn] = Values::load(p_.x + at), residual[turn] = Values::load(p_.residual + at);
    });
    NormPart parts[kTurns];
    each_turn([&](int turn, int at) {
      const float squares = sum_lanes(parts[turn].add(x[turn], residual[turn]));
      if (lane_id() == 0) squares_[at / kStretch] = squares;
      if (stores) residual[turn].store(p_.sum + at);
    });
    __syncthreads();
    each_turn([&](int turn, int at) {
      const int stretches = width_ / kStretch, first = at / width_ * stretches;
      const float squares = sum_lanes(lane_id() < stretches ? squares_[first + lane_id()] : 0.0f);
      const Values out = parts[turn].normed(squares, width_, p_.epsilon, Values::load(tokens() + at));
      out.store(tokens() + at);
      if (stores) out.store(p_.out + at);
    });
    __syncthreads();
  }

 private:
  using Values = NormPart::Values;
  static constexpr int kStretch = NormPart::kWarpColumns, kTurns = kStretches / kWarps;

  GRAFT_DEVICE bf16* tokens() const { return tokens_in(squares_); }

  // `at` counts through all tokens.
  template <class Visit>
  GRAFT_DEVICE void each_turn(Visit visit) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int at = (turn * kWarps * kWarp + threadIdx.x) * NormPart::kColumns;
      if (at < values_) visit(turn, at);
    }
  }

  const FoldedNormParams& p_;
  const int values_, width_;
  float* const squares_;
};

}  // namespace graft
