// Stands in for the kernels' warpgroup.cuh. Copies and products happen at once.
#pragma once

#include <hopper.cuh>

namespace graft {

constexpr int kWarpgroup = 128;

struct alignas(8) float2 {
  float x, y;
};

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory<char>();
}

template <class T>
T* shared_tiles() {
  return shared_memory<T>();
}

template <int kCount>
void lower_registers() {}
template <int kCount>
void raise_registers() {}

inline void sync_warpgroup() {
  emulator::Barrier& barrier = emulator::current->block->warpgroups[threadIdx.x / kWarpgroup];
  barrier.members = kWarpgroup;
  barrier.wait(barrier.arrive());
}

inline void show_stores_to_products() {}
inline void __threadfence() {}

class Barrier {
 public:
  void init(int arrivals) { arrivals_ = missing_ = arrivals, bytes_due_ = parity_ = 0; }
  static void publish() {}
  void arrive() { arrive_expecting(0); }
  void arrive_expecting(int bytes) { --missing_, count(-bytes); }

  void copy(void* to, const void* from, int bytes) {
    check_aligned(reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes);
    std::memcpy(to, from, bytes);
    count(bytes);
  }

  void send_to_peer(float4* to, float4 value) {
    emulator::Block* peer = emulator::current->block + (blockIdx.x % 2 ? -1 : 1);
    char* memory = reinterpret_cast<char*>(peer->shared.data());
    reinterpret_cast<Barrier*>(memory + shared_address(this))
        ->copy(memory + shared_address(to), &value, sizeof(value));
  }

  void wait(int round) const {
    while (parity_ == (round & 1)) emulator::yield();
  }

 private:
  void count(int bytes) {
    emulator::progressed = true;
    bytes_due_ -= bytes;
    if (!missing_ && !bytes_due_) missing_ = arrivals_, parity_ ^= 1;
  }

  int bytes_due_ : 31;
  unsigned parity_ : 1;
  int16_t arrivals_, missing_;
};

inline int peek_flag(const int* flag) { return *flag; }
inline void release_flag(int* flag, int value) { *flag = value; }
inline void back_off() {}

// Kernels run one after another here, so a flag that is down stays down.
inline int acquire_flag(const int* flag) {
  while (!*flag) emulator::yield();
  return *flag;
}

inline void store_once(uint4* address, uint4 value) { *address = value; }
inline void leave_waiting_to_another_block() { wait_for_earlier_kernels(); }
inline void prefetch_line(const void*) {}
inline float fast_tanh(float x) { return std::tanh(x); }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_rsqrt(float x) { return rsqrtf(x); }

inline uint32_t pack_bf16(float low, float high) {
  return round_to_bf16(low) | uint32_t{round_to_bf16(high)} << 16;
}

inline uint32_t pack_fp16(float low, float high) {
  const auto bits = [](float x) { return uint32_t{std::bit_cast<uint16_t>(_Float16(x))}; };
  return bits(low) | bits(high) << 16;
}

inline float fp16_half(uint32_t pair, int half) {
  return std::bit_cast<_Float16>(static_cast<uint16_t>(pair >> half * 16));
}

inline void mma_fp16(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
  emulator::mma(sum, a, b0, b1, fp16_half);
}

inline uint32_t transpose_matrix(uint32_t word) {
  const emulator::Offer* offers = emulator::exchange({word});
  const int column = threadIdx.x % 32 / 4, row = threadIdx.x % 4 * 2;
  const auto at = [&](int r) { return offers[r * 4 + column / 2].words[0] >> column % 2 * 16; };
  return (at(row) & 0xffff) | at(row + 1) << 16;
}

namespace emulator {

// Calls visit(value in shared memory, which of this lane's eight it is).
template <bool kTransposed, class Visit>
void visit_matrices(const void* own_row, Visit visit) {
  check_aligned(shared_address(own_row));
  const Offer* rows = exchange({shared_address(own_row)});
  for (int i = 0; i < 8; ++i) {
    int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
    if (kTransposed) std::swap(row, column);
    visit(shared_memory<uint16_t>()[rows[i / 2 * 8 + row].words[0] / 2 + column], i);
  }
  __syncwarp();
}

}  // namespace emulator

template <bool kTransposed = false>
uint4 load_matrices(const void* row) {
  uint16_t values[8];
  emulator::visit_matrices<kTransposed>(row, [&](uint16_t stored, int i) { values[i] = stored; });
  return std::bit_cast<uint4>(values);
}

template <bool kTransposed = false>
void store_matrices(void* row, uint4 matrices) {
  const auto* values = reinterpret_cast<const uint16_t*>(&matrices);
  emulator::visit_matrices<kTransposed>(row, [&](uint16_t& stored, int i) { stored = values[i]; });
}

inline void begin_products() {}
inline void commit_products() {}
template <int kBatchesLeft = 0>
void finish_products() {
  __syncwarp();
}
template <class Registers>
void settle(Registers&) {}

inline uint64_t swizzled_operand(const void* tile) {
  check_aligned(shared_address(tile) % 1024 != 0);
  return shared_address(tile) / 16;
}

template <bool kDepthRows>
void wgmma_bf16(float (&sum)[32], uint4 a, uint64_t b, bool accumulate) {
  const emulator::Offer* rows = emulator::exchange({a.x, a.y, a.z, a.w}) + threadIdx.x % 32 / 4 * 4;
  for (int i = 0; i < 32; ++i) {
    const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    if (!accumulate) sum[i] = 0;
    for (int k = 0; k < 16; ++k) {
      const uint32_t at = b * 16 + (kDepthRows ? k * 128 + column * 2 : column * 128 + k * 2);
      sum[i] += bf16_half(rows[k % 8 / 2].words[i / 2 % 2 + k / 8 * 2], k % 2) *
                bf16_half(shared_memory<uint16_t>()[(at ^ (at >> 3 & 0x70)) / 2], 0);
    }
  }
}

}  // namespace graft
