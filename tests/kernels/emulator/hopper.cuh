// Stands in for a Hopper GPU, so that the kernels' own sources run where there is none.
//
// Each thread of a cluster is a fiber that runs until it must wait for others. This checks indexing,
// arithmetic and barriers. It says nothing about timing, or about overlap between kernels.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define GRAFT_DEVICE inline
#define GRAFT_KERNEL(max_threads, min_blocks) void

namespace graft {

using std::max;
using std::min;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

constexpr int kSharedLimit = 227 * 1024;

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes;
  int cluster = 1;
  bool wants_l1 = false;
};

namespace emulator {

inline ucontext_t scheduler;
inline bool progressed;
void yield();

struct Barrier {
  int members = 0, arrived = 0, phase = 0;

  int arrive() {
    const int joined = phase;
    progressed = true;
    if (++arrived == members) arrived = 0, ++phase;
    return joined;
  }
  void wait(int joined) const {
    while (phase == joined) yield();
  }
};

struct Offer {
  uint32_t words[6];
};

struct Warp {
  Barrier barrier{32};
  Offer offers[2][32];
};

struct alignas(128) Line {
  uint4 words[8];
};

struct Block {
  Barrier barrier;
  std::vector<Line> shared;
  Barrier warpgroups[8];
  int votes = 0, last_votes = 0;
};

struct Fiber {
  ucontext_t context;
  dim3 thread_index, block_index;
  Warp* warp;
  Block* block;
  Barrier* cluster;
  int cluster_phase;
  bool waited, done;
};

inline Fiber* current;
inline std::function<void()> body;

inline void yield() { swapcontext(&current->context, &scheduler); }

// Every lane offers some words, and gets all 32 offers.
inline const Offer* exchange(Offer offer) {
  Warp& warp = *current->warp;
  Offer* offers = warp.offers[warp.barrier.phase % 2];
  offers[threadIdx.x % 32] = offer;
  warp.barrier.wait(warp.barrier.arrive());
  return offers;
}

inline void run_fiber() {
  body();
  current->done = progressed = true;
}

inline const char* run_cluster(Grid grid, dim3 first_block) {
  constexpr size_t kStack = 32 * 1024;
  const int count = grid.cluster * grid.threads;
  static std::vector<char> stacks;
  stacks.resize(max(stacks.size(), count * kStack));
  Line garbage;
  std::memset(&garbage, 0xff, sizeof(garbage));
  std::vector<Block> blocks(
      grid.cluster, {{grid.threads}, std::vector<Line>((grid.shared_bytes + 127) / 128, garbage)});
  std::vector<Warp> warps(count / 32);
  std::vector<Fiber> fibers(count);
  Barrier cluster{count};
  for (int i = 0; i < count; ++i) {
    Fiber& fiber = fibers[i];
    fiber.thread_index = dim3(i % grid.threads);
    fiber.block_index = dim3(first_block.x + i / grid.threads, first_block.y, first_block.z);
    fiber.warp = &warps[i / 32], fiber.block = &blocks[i / grid.threads], fiber.cluster = &cluster;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {&stacks[i * kStack], 0, kStack};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_fiber, 0);
  }

  // Each warp runs as far ahead of the others as its barriers allow, which shows a missing one.
  for (bool moved = true; moved;) {
    moved = false;
    for (int first = 0; first < count; first += 32) {
      do {
        progressed = false;
        for (current = &fibers[first]; current != fibers.data() + first + 32; ++current) {
          threadIdx = current->thread_index, blockIdx = current->block_index;
          if (!current->done) swapcontext(&scheduler, &current->context);
        }
        moved |= progressed;
      } while (progressed);
    }
  }
  for (const Fiber& fiber : fibers) {
    if (!fiber.done) return "a thread waits at a barrier for ever";
    if (!fiber.waited) return "a thread ended without waiting for earlier kernels";
  }
  return nullptr;
}

}  // namespace emulator

template <class Params>
const char* launch(void (*kernel)(Params), Grid grid, const Params& params, void*) {
  if (grid.threads % 32 || grid.threads > 1024 || grid.shared_bytes > kSharedLimit ||
      grid.blocks.x % grid.cluster) {
    return "invalid launch shape";
  }
  gridDim = grid.blocks, blockDim = dim3(grid.threads);
  emulator::body = [&] { kernel(params); };
  for (unsigned row = 0; row < grid.blocks.y * grid.blocks.z; ++row) {
    const unsigned y = row % grid.blocks.y, z = row / grid.blocks.y;
    for (unsigned x = 0; x < grid.blocks.x; x += grid.cluster) {
      if (const char* error = emulator::run_cluster(grid, dim3(x, y, z))) return error;
    }
  }
  return nullptr;
}

inline void let_next_kernel_start() {}
inline void wait_for_earlier_kernels() { emulator::current->waited = true; }
inline void cluster_arrive() { emulator::current->cluster_phase = emulator::current->cluster->arrive(); }
inline void cluster_arrive_after_reads() { cluster_arrive(); }
inline void cluster_wait() { emulator::current->cluster->wait(emulator::current->cluster_phase); }

inline void __syncthreads() {
  emulator::Barrier& barrier = emulator::current->block->barrier;
  barrier.wait(barrier.arrive());
}

inline int __syncthreads_count(bool vote) {
  emulator::Block& block = *emulator::current->block;
  block.votes += vote;
  if (block.barrier.arrived + 1 == block.barrier.members) {
    block.last_votes = std::exchange(block.votes, 0);
  }
  __syncthreads();
  return block.last_votes;
}

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(emulator::current->block->shared.data());
}

inline void check_aligned(uintptr_t bits) {
  if (bits % 16) std::fputs("emulator: misaligned access\n", stderr), std::abort();
}

// Copies land at once, so one that comes too early spoils what a slower warp still reads.
class CopyBarrier {
 public:
  void init() { arrivals_ = bytes_due_ = 0; }
  void expect(int bytes) { bytes_due_ += bytes, arrive(); }
  void copy_weights(void* to, const void* from, int bytes, bool) {
    check_aligned(reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes);
    std::memcpy(to, from, bytes);
    bytes_due_ -= bytes;
  }
  void copy_word(void* to, const void* from) { std::memcpy(to, from, 4); }
  void arrive_after_words() { arrive(); }
  void wait(int round) const {
    while (arrivals_ / 33 != round + 1 || bytes_due_) emulator::yield();
  }

 private:
  void arrive() { ++arrivals_, emulator::progressed = true; }

  int arrivals_, bytes_due_;
};

template <class T>
T load_from_l2(const T* address) {
  return *address;
}

inline void store_once(float4* address, float4 value) { *address = value; }

inline uint4 load_once(const uint4* address) { return *address; }

inline void discard_line(void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 128) std::abort();
  std::memset(address, 0xff, 128);
}

inline void prefetch_to_l2(const void* address, int bytes) {
  check_aligned(reinterpret_cast<uintptr_t>(address) | bytes);
}

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}
inline unsigned atomicInc(unsigned* address, unsigned last) {
  return std::exchange(*address, *address < last ? *address + 1 : 0);
}
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float x) { return std::exp(x); }
inline float rsqrtf(float x) { return 1.0f / std::sqrt(x); }

template <class T>
T __shfl_sync(unsigned, T value, int source, int width = 32) {
  const int lane = threadIdx.x % 32 / width * width + source % width;
  return std::bit_cast<T>(emulator::exchange({std::bit_cast<uint32_t>(value)})[lane].words[0]);
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ distance);
}

inline uint32_t __reduce_min_sync(unsigned, uint32_t value) {
  const emulator::Offer* offers = emulator::exchange({value});
  for (int lane = 0; lane < 32; ++lane) value = min(value, offers[lane].words[0]);
  return value;
}

inline uint32_t __reduce_max_sync(unsigned lanes, uint32_t value) {
  return ~__reduce_min_sync(lanes, ~value);
}

inline uint32_t __ballot_sync(unsigned, bool vote) {
  const emulator::Offer* offers = emulator::exchange({vote});
  uint32_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= offers[lane].words[0] << lane;
  return votes;
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __ffs(uint32_t bits) { return bits ? std::countr_zero(bits) + 1 : 0; }

inline void __syncwarp() { emulator::exchange({}); }

inline uint32_t permute_bytes(uint32_t word, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = uint64_t{word} >> (selector & 7) * 8 & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << i * 8;
  }
  return result;
}

inline uint16_t round_to_bf16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float bf16_half(uint32_t pair, int half) { return __uint_as_float(pair >> half * 16 << 16); }

inline uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  return round_to_bf16(bf16_half(a, 0) * bf16_half(b, 0)) |
         uint32_t{round_to_bf16(bf16_half(a, 1) * bf16_half(b, 1))} << 16;
}

namespace emulator {

// Lane 4 * g + t holds depths 2t, 2t + 1, 2t + 8 and 2t + 9 of a's rows g and g + 8 and of b's
// column g, and gets columns 2t and 2t + 1 of those rows.
template <class Half>
void mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1, Half half) {
  const Offer* offers = exchange({a.x, a.y, a.z, a.w, b0, b1});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      const int holder = k % 8 / 2;
      sum[i] += half(offers[lane / 4 * 4 + holder].words[i / 2 + k / 8 * 2], k % 2) *
                half(offers[column * 4 + holder].words[4 + k / 8], k % 2);
    }
  }
}

}  // namespace emulator

inline void mma_bf16(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
  emulator::mma(sum, a, b0, b1, [](uint32_t pair, int half) { return bf16_half(pair, half); });
}

// Here lane 4 * g + t holds depths 4t to 4t + 3 and 4t + 16 to 4t + 19.
inline void mma_int8(int (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
  const emulator::Offer* offers = emulator::exchange({a.x, a.y, a.z, a.w, b0, b1});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 32; ++k) {
      const int holder = k % 16 / 4, shift = k % 4 * 8;
      sum[i] += int8_t(offers[lane / 4 * 4 + holder].words[i / 2 + k / 16 * 2] >> shift) *
                int8_t(offers[column * 4 + holder].words[4 + k / 16] >> shift);
    }
  }
}

}  // namespace graft
