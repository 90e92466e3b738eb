// Arithmetic that all kernels share, and the shape of the library's C entry points.
#pragma once

#include <hopper.cuh>

// Defines `const char* graft_<name>(params, size, stream)`, which returns null or an error.
// The size guards against a launcher whose structure has drifted from the kernel's.
#define GRAFT_EXPORT(name, Params, function)                                                \
  extern "C" const char* graft_##name(const Params* params, size_t size, void* stream) {   \
    return size == sizeof(Params) ? function(*params, stream) : "mismatched parameter block"; \
  }

namespace graft {

using bf16 = uint16_t;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

GRAFT_DEVICE int lane_id() { return threadIdx.x % kWarp; }
GRAFT_DEVICE int warp_id() { return threadIdx.x / kWarp; }
GRAFT_DEVICE int warp_count() { return blockDim.x / kWarp; }

GRAFT_DEVICE float to_float(bf16 value) { return __uint_as_float(uint32_t{value} << 16); }
GRAFT_DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
GRAFT_DEVICE float silu(float x) { return x * sigmoid(x); }
GRAFT_DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// Sums over each aligned group of kLanes lanes; every lane gets its group's sum.
template <int kLanes = kWarp>
GRAFT_DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <int kLanes = kWarp>
GRAFT_DEVICE float largest_of_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// BF16 values that move in one aligned access.
template <int kCount>
struct alignas(2 * kCount) Pack {
  bf16 values[kCount];

  GRAFT_DEVICE float operator[](int i) const { return to_float(values[i]); }
  static GRAFT_DEVICE Pack load(const bf16* address) {
    return *reinterpret_cast<const Pack*>(address);
  }
  GRAFT_DEVICE void store(bf16* address) const { *reinterpret_cast<Pack*>(address) = *this; }
};

}  // namespace graft
