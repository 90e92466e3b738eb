// Warpgroups with roles of their own: their barriers, their copies and their products.
// As with hopper.cuh, the tests swap this header for an emulator.
#pragma once

#include <hopper.cuh>

namespace graft {

constexpr int kWarpgroup = 128;

GRAFT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// As shared_memory(), aligned for swizzled tiles.
template <class T>
GRAFT_DEVICE T* shared_tiles() {
  extern __shared__ __align__(1024) uint4 tile_storage[];
  return reinterpret_cast<T*>(tile_storage);
}

// A warpgroup gives up registers, so that another of its block can take them.
template <int kCount>
GRAFT_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
GRAFT_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

GRAFT_DEVICE void sync_warpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / kWarpgroup) : "memory");
}

// Comes between a thread's stores to shared memory and the barrier after which a product reads them.
GRAFT_DEVICE void show_stores_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A round ends when all arrivals have come, and all the bytes that they announced.
class Barrier {
 public:
  GRAFT_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Comes between init() and the barrier of the block or cluster that follows it.
  static GRAFT_DEVICE void publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    show_stores_to_products();
  }

  GRAFT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  GRAFT_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // From global to shared memory. Addresses and size are multiples of 16.
  GRAFT_DEVICE void copy(void* to, const void* from, int bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(address())
        : "memory");
  }

  // In a cluster of two: stores to the other block's `to`, and counts on its copy of this barrier.
  GRAFT_DEVICE void send_to_peer(float4* to, float4 value) {
    asm volatile(
        "{ .reg .u32 peer, to, barrier;"
        "  mov.u32 peer, %%cluster_ctarank; xor.b32 peer, peer, 1;"
        "  mapa.shared::cluster.u32 to, %0, peer; mapa.shared::cluster.u32 barrier, %1, peer;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        "      [to], {%2, %3, %4, %5}, [barrier]; }" ::"r"(shared_address(to)),
        "r"(address()), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
        : "memory");
  }

  // Round -1 has always ended.
  GRAFT_DEVICE void wait(int round) { wait_for_round(address(), round); }

 private:
  GRAFT_DEVICE uint32_t address() const { return shared_address(this); }

  uint64_t state_;
};

// Whoever acquires a released flag may copy what was stored before, also by others of its block.
GRAFT_DEVICE void release_flag(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

GRAFT_DEVICE int acquire_flag(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
  return value;
}

// Orders nothing.
GRAFT_DEVICE int peek_flag(const int* flag) { return *static_cast<const volatile int*>(flag); }
GRAFT_DEVICE void back_off() { __nanosleep(200); }

GRAFT_DEVICE void store_once(uint4* address, uint4 value) { __stcs(address, value); }

// In place of wait_for_earlier_kernels(), where flags order the reads and another block does wait.
GRAFT_DEVICE void leave_waiting_to_another_block() {}

GRAFT_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

GRAFT_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

GRAFT_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

GRAFT_DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

GRAFT_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

GRAFT_DEVICE uint32_t pack_fp16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// As mma_bf16().
GRAFT_DEVICE void mma_fp16(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// A warp holds an 8 x 8 matrix of 16-bit values in one word: lane 4 * r + c has columns 2c and
// 2c + 1 of row r. To load or store four of them, lane 8 * m + r points at row r of matrix m.
GRAFT_DEVICE uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

template <bool kTransposed = false>
GRAFT_DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
#define GRAFT_LOAD(trans)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)                                 \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (kTransposed) GRAFT_LOAD(".trans");
  else GRAFT_LOAD("");
#undef GRAFT_LOAD
  return m;
}

template <bool kTransposed = false>
GRAFT_DEVICE void store_matrices(void* row, uint4 m) {
#define GRAFT_STORE(trans)                                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 [%0], {%1, %2, %3, %4};" :: \
                   "r"(shared_address(row)),                                                   \
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)                                          \
               : "memory")
  if constexpr (kTransposed) GRAFT_STORE(".trans");
  else GRAFT_STORE("");
#undef GRAFT_STORE
}

// A warpgroup's products run in the background, in the order of their batches. A batch starts
// after its registers are written, and its sums may be touched after finish_products() and settle().
GRAFT_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GRAFT_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kBatchesLeft = 0>
GRAFT_DEVICE void finish_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kBatchesLeft) : "memory");
}

// Keeps the compiler from moving a use of these registers across this point.
template <int kCount>
GRAFT_DEVICE void settle(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
GRAFT_DEVICE void settle(uint4 (&words)[kCount]) {
#pragma unroll
  for (uint4& w : words) asm volatile("" : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w)::"memory");
}

// Names rows of 128 bytes in shared memory, whose 16-byte pieces are at piece ^ row % 8. The tile
// starts on a multiple of 1,024 bytes. Adding n moves the name on by 16 n bytes.
GRAFT_DEVICE uint64_t swizzled_operand(const void* tile) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 1024 / 16;
  return kSwizzle128 << 62 | kEightRows << 32 | kEightRows << 16 | shared_address(tile) / 16;
}

// sum[64 x 64] (+)= a[64 x 16] * b, in BF16. Each warp has 16 rows of a and of the sum, laid out as
// for eight mma_bf16() side by side. A row of b in memory is a column, or with kDepthRows a depth.
template <bool kDepthRows>
GRAFT_DEVICE void wgmma_bf16(float (&sum)[32], uint4 a, uint64_t b, bool accumulate) {
#define GRAFT_FOUR(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %37, 0;"
      "  wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
      "  {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      "   %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "  {%32, %33, %34, %35}, %36, p, 1, 1, %38; }"
      : GRAFT_FOUR(0), GRAFT_FOUR(4), GRAFT_FOUR(8), GRAFT_FOUR(12), GRAFT_FOUR(16), GRAFT_FOUR(20),
        GRAFT_FOUR(24), GRAFT_FOUR(28)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int{accumulate}), "n"(int{kDepthRows}));
#undef GRAFT_FOUR
}

}  // namespace graft
