// The random numbers are vLLM's own functions of a seed and a position, so a seeded request draws
// the same tokens here as in a batch that stock code samples.
#pragma once

#include <common.cuh>

namespace graft::sampling {

// MurmurHash3 of the seed, the position and a token.
class TokenNoise {
 public:
  GRAFT_DEVICE TokenNoise(uint64_t seed, int64_t position)
      : state_(absorb(absorb(absorb(0, seed), seed >> 32), position)) {}

  // In (0, 1], and finest near 0, where the draw is decided.
  GRAFT_DEVICE float uniform(int token) const {
    uint32_t hash = absorb(state_, token) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    return (static_cast<float>(hash ^ hash >> 16) + 0.5f) * 0x1p-32f;
  }

 private:
  static GRAFT_DEVICE uint32_t rotate(uint32_t word, int bits) {
    return word << bits | word >> (32 - bits);
  }
  static GRAFT_DEVICE uint32_t absorb(uint32_t state, uint32_t word) {
    return rotate(state ^ rotate(word * 0xcc9e2d51u, 15) * 0x1b873593u, 13) * 5 + 0xe6546b64u;
  }

  uint32_t state_;
};

// An exponential variate, which is never less than the uniform one that it is made from.
GRAFT_DEVICE float exponential(float uniform) { return -log1pf(-fminf(uniform, 1.0f - 0x1p-24f)); }

// In (0, 1): the number against which a draft is tested. It is Philox 4x32-10, as in Triton.
GRAFT_DEVICE float draft_uniform(uint64_t seed, int64_t position) {
  uint32_t a = position, b = position >> 32, c = 0, d = 0, low = seed, high = seed >> 32;
#pragma unroll 1
  for (int round = 0; round < 10; ++round, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    const uint64_t first = uint64_t{a} * 0xd2511f53u, second = uint64_t{c} * 0xcd9e8d57u;
    a = second >> 32 ^ b ^ low, b = second;
    c = first >> 32 ^ d ^ high, d = first;
  }
  return static_cast<float>(max(a >> 31 ? ~a : a, 1u)) * 4.6566127342e-10f;
}

}  // namespace graft::sampling
