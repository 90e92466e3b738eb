// Weighs the splits of each query against each other, in a fixed order, and applies the gate.
// Four columns of one head are shared by `sharers` lanes of a warp, which each take a run of splits.
#include "plan.cuh"

namespace graft::attention {

constexpr int kCombineThreads = 128;
constexpr int kHeadFours = kHeadWidth / 4;
constexpr int kInFlight = 9;  // Eight sharers then read the splits of half the SMs in one round.

GRAFT_KERNEL(kCombineThreads, 6) graft_combine_kernel(const Params p) {
  let_next_kernel_start();
  if (!p.read_early) wait_for_earlier_kernels();
  const int token = blockIdx.y, fours_in_warp = kWarp / p.sharers, sharer = lane_id() / fours_in_warp;
  const int place = (blockIdx.x * warp_count() + warp_id()) * fours_in_warp + lane_id() % fours_in_warp;
  const int head = place / kHeadFours, four = place % kHeadFours;
  const int column = four / 4 * 16 + four % 4 * 2;  // With the next, and the two that are 8 further.
  bf16* row = p.out + (int64_t{token} * p.key_heads * p.group + head) * kHeadWidth;
  uint32_t* out = reinterpret_cast<uint32_t*>(row + column);
  const auto* gate = reinterpret_cast<const uint32_t*>(p.query_of(token, head) + kHeadWidth + column);

  const int band = p.band_of(token);
  const Request own = plan(p, band);
  const int index = first_lane_where(token >= own.first_token && token < own.first_token + own.tokens);
  const Request request = own.of_lane(max(index, 0));
  const int query = (token - request.first_token) * p.group + head % p.group;
  const int first = p.partial(band, head / p.group, query, request.first_split + sharer * kInFlight);
  const float* own_logs = p.logs + first;
  const float4* means = reinterpret_cast<const float4*>(p.means) + int64_t{first} * kHeadFours + four;
  if (index < 0) {
    wait_for_earlier_kernels();
    if (sharer == 0) out[0] = out[4] = 0;
    return;
  }

  uint32_t gates[2] = {};
  float largest = -INFINITY, sums[5] = {};  // The last is that of the weights.
#pragma unroll 1
  for (int done = 0; done < request.splits; done += kInFlight * p.sharers) {
    wait_for_earlier_kernels();  // Before the loop, the compiler would move it ahead of the plan.
    gates[0] = load_from_l2(gate), gates[1] = load_from_l2(gate + 4);
    float logs[kInFlight];
    float4 parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      logs[i] = -INFINITY, parts[i] = {};
      if (i < request.splits - done - sharer * kInFlight) {
        logs[i] = load_from_l2(own_logs + i), parts[i] = load_from_l2(means + i * kHeadFours);
      }
    }
    own_logs += kInFlight * p.sharers, means += kInFlight * p.sharers * kHeadFours;
    const float before = largest;
#pragma unroll
    for (const float log : logs) largest = fmaxf(largest, log);
#pragma unroll 1
    for (int distance = fours_in_warp; distance < kWarp; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    const float fading = fast_exp2(before - largest);
#pragma unroll
    for (float& sum : sums) sum *= fading;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = fast_exp2(logs[i] - largest);
      sums[0] += weight * parts[i].x, sums[1] += weight * parts[i].y;
      sums[2] += weight * parts[i].z, sums[3] += weight * parts[i].w;
      sums[4] += weight;
    }
  }
#pragma unroll 1
  for (int distance = fours_in_warp; distance < kWarp; distance *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (sharer != 0) return;
  const float inverse = __fdividef(1.0f, sums[4]);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    out[4 * i] = pack_bf16(sums[2 * i] * inverse * sigmoid(to_float(bf16(gates[i]))),
                           sums[2 * i + 1] * inverse * sigmoid(to_float(bf16(gates[i] >> 16))));
  }
}

const char* launch_combine(const Params& p, void* stream) {
  if (p.sharers != 2 && p.sharers != 4 && p.sharers != 8) return "2, 4 or 8 lanes share a column";
  const int blocks = p.key_heads * p.group * kHeadFours * p.sharers / kCombineThreads;
  return launch(graft_combine_kernel, {dim3(blocks, p.tokens), kCombineThreads, 0}, p, stream);
}

}  // namespace graft::attention

GRAFT_EXPORT(combine_splits, graft::attention::Params, graft::attention::launch_combine)
