// x times one matrix, or two, for few tokens. A block takes 16 rows, and its warps split the depth.
// The optional second matrix is small and BF16: it rides along to save a launch.
#include <tile.cuh>

namespace graft {

struct Projection {
  Matrix matrix;
  void* out;
  int rows;
};

struct LinearParams {
  const bf16* x;
  Projection first, second;
  int x_stride;
  int tokens;
  int depth;
  int float_out;
  int warps;
  int groups;
};

template <class Weights, int kGroups>
GRAFT_DEVICE void project(const LinearParams& p, const Projection& projection, int first_row) {
  const int last_row = projection.rows - 1;
  Weights tile(projection.matrix, min(first_row + lane_row(), last_row),
               min(first_row + lane_row() + 8, last_row), p.depth);
  const int start = warp_id() * Weights::kChunk, step = warp_count() * Weights::kChunk;
  tile.load(start);
  if (step < p.depth && threadIdx.x == 0) {
    const int row_bytes = p.depth * Weights::kValueBytes;
    prefetch_to_l2(projection.matrix.values + int64_t{first_row} * row_bytes,
                   min(kTileRows, projection.rows - first_row) * row_bytes);
  }

  const int first_token = blockIdx.y * kGroups * kGroupTokens;
  const bf16* inputs[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int token = min(first_token + group * kGroupTokens + lane_row(), p.tokens - 1);
    inputs[group] = p.x + int64_t{token} * p.x_stride;
  }
  wait_for_earlier_kernels();

  float sums[kGroups][4] = {};
  tile.accumulate(inputs, start, step, p.depth, sums);
  float* partial = shared_memory<float>();
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    store_sums(sums[group], partial + (warp_id() * kGroups + group) * kTileOutputs);
  }
  __syncthreads();

  const int outputs = min(kGroups * kGroupTokens, p.tokens - first_token) * kTileRows;
#pragma unroll 1
  for (int i = threadIdx.x; i < outputs; i += blockDim.x) {
    const int row = first_row + i % kTileRows;
    if (row > last_row) continue;
    const float total = sum_warps(partial + i, kGroups * kTileOutputs);
    const int64_t at = int64_t{first_token + i / kTileRows} * projection.rows + row;
    if (p.float_out) {
      static_cast<float*>(projection.out)[at] = total;
    } else {
      static_cast<bf16*>(projection.out)[at] = round_to_bf16(total);
    }
  }
}

// The second matrix goes first: beside FP8 weights its blocks have twice the bytes to read.
template <class Weights, int kGroups>
GRAFT_KERNEL(kGroups == 1 ? kMaxTileThreads : 512, 1) graft_linear_kernel(const LinearParams p) {
  let_next_kernel_start();
  const int row = blockIdx.x * kTileRows;
  const int second_rows = ceil_div(p.second.rows, kTileRows) * kTileRows;
  if (row < second_rows) {
    project<Bf16Tile, kGroups>(p, p.second, row);
  } else {
    project<Weights, kGroups>(p, p.first, row - second_rows);
  }
}

template <class Weights>
const char* launch_linear_as(const LinearParams& p, void* stream) {
  const auto kernel = p.groups == 1   ? graft_linear_kernel<Weights, 1>
                      : p.groups == 2 ? graft_linear_kernel<Weights, 2>
                      : p.groups == 4 ? graft_linear_kernel<Weights, 4>
                                      : nullptr;
  if (!kernel) return "a block takes 1, 2 or 4 groups of tokens";
  const dim3 blocks(ceil_div(p.first.rows, kTileRows) + ceil_div(p.second.rows, kTileRows),
                    ceil_div(p.tokens, p.groups * kGroupTokens));
  const int shared_bytes = p.warps * p.groups * kTileOutputs * sizeof(float);
  return launch(kernel, {blocks, p.warps * kWarp, shared_bytes}, p, stream);
}

const char* launch_linear(const LinearParams& p, void* stream) {
  return p.first.matrix.scales ? launch_linear_as<Fp8Tile>(p, stream)
                               : launch_linear_as<Bf16Tile>(p, stream);
}

}  // namespace graft

GRAFT_EXPORT(linear, graft::LinearParams, graft::launch_linear)
