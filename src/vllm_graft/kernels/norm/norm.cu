// The norm in a launch of its own. A block takes a token.
// It lets the next kernel start at once, so that weights load while earlier kernels still run.
#include <norm.cuh>

namespace graft {

struct NormParams {
  const bf16* x;
  bf16* residual;
  const bf16* weight;
  bf16* out;
  int tokens;
  int width;
  float epsilon;
};

GRAFT_KERNEL(1024, 1) graft_norm_kernel(const NormParams p) {
  using Values = NormPart::Values;
  let_next_kernel_start();
  const int column = threadIdx.x * NormPart::kColumns;
  const int64_t at = int64_t{blockIdx.x} * p.width + column;
  const Values weight = Values::load(p.weight + column);
  wait_for_earlier_kernels();

  const Values x = Values::load(p.x + at);
  Values residual = Values::load(p.residual + at);
  NormPart part;
  float squares = part.add(x, residual);
  residual.store(p.residual + at);

  float* warp_squares = shared_memory<float>();
  squares = sum_lanes(squares);
  if (lane_id() == 0) warp_squares[warp_id()] = squares;
  __syncthreads();
  squares = sum_lanes(lane_id() < warp_count() ? warp_squares[lane_id()] : 0.0f);
  part.normed(squares, p.width, p.epsilon, weight).store(p.out + at);
}

const char* launch_norm(const NormParams& p, void* stream) {
  const Grid grid = {dim3(p.tokens), p.width / NormPart::kColumns, kWarp * sizeof(float)};
  return launch(graft_norm_kernel, grid, p, stream);
}

}  // namespace graft

GRAFT_EXPORT(norm, graft::NormParams, graft::launch_norm)
