// One split's attention for one key head, with the norm and rotation of its queries. A request's
// first split also makes the new keys, and writes them and their values to the cache. No block reads
// those rows from there, so cached tiles can be on their way before qkv exists.
//
// Queries take the tensor core's M side, 16 to a team of four warps. Each warp of a team has a
// quarter of the head: as the depth of the scores, which the four add up through shared memory, and
// as the columns of the output. The first quarter is the rotated one, and a lane holds both values
// of each of its pairs. The norm's factor is applied to the scores, so queries need no shuffling.
#include <operands.cuh>

#include "plan.cuh"

namespace graft::attention {

constexpr int kQuarters = 4, kQuarter = kHeadWidth / kQuarters;
constexpr int kHeadPieces = kHeadWidth / kHeadSlice, kQuarterPieces = kQuarter / kHeadSlice;
constexpr int kRowPieces = 2 * kHeadPieces;  // Of 16 bytes: the key's, then the value's.
constexpr int kRun = 16;                     // Rows that always lie in one page.
constexpr int kMaxStages = 8;

template <int kKeys>
struct KeyTile {
  uint4 pieces[kKeys][kRowPieces];

  GRAFT_DEVICE uint4& at(int row, int piece) { return pieces[row][piece ^ (row & 7)]; }
};

// Which of 8 keys a product's column stands for. In this order, reads of keys meet in no bank.
GRAFT_DEVICE int key_of_column(int column) { return column / 2 + column % 2 * 4; }

GRAFT_DEVICE HeadSlice load_fresh(const bf16* address) {
  HeadSlice slice;
  *reinterpret_cast<uint4*>(&slice) = load_from_l2(reinterpret_cast<const uint4*>(address));
  return slice;
}

// A lane has one query in each half of its team's 16. With at most 8, the second half is left out.
template <int kQueries, int kKeys>
class Split {
 public:
  static constexpr int kHalves = kQueries > 8 ? 2 : 1;
  static constexpr int kWarps = kQuarters * ceil_div(kQueries, 16), kThreads = kWarps * kWarp;
  static constexpr int kRuns = kKeys / kRun;
  using Tile = KeyTile<kKeys>;

  struct alignas(128) Shared {
    float4 scores[kWarps][kHalves][kRuns][kWarp];
    float squares[kWarps][kHalves][8];
    Barrier landed[kMaxStages];
  };

  GRAFT_DEVICE Split(const Params& p, int index, const Request& request)
      : p_(p), request_(request), pages_(p.pages + int64_t{index} * p.pages_stride) {
    const int own = blockIdx.y - request.first_split;
    first_tile_ = own * request.tiles / request.splits;
    end_tile_ = (own + 1) * request.tiles / request.splits;
  }

  GRAFT_DEVICE void run() {
    if (threadIdx.x < p_.stages) shared().landed[threadIdx.x].init(kThreads);
    Barrier::publish();
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < p_.stages; ++stage) fetch(first_tile_ + stage, stage);
    take_inputs();

#pragma unroll 1
    for (int tile = first_tile_, stage = 0, round = 0;; ++tile) {
      shared().landed[stage].wait(round);
      uint4 weights[kRuns] = {};
      weigh(tile, staged(stage), weights);
      add_values(weights, staged(stage));
      if (tile + 1 == end_tile_) break;
      __syncthreads();
      fetch(tile + p_.stages, stage);
      if (++stage == p_.stages) stage = 0, ++round;
    }
    store();
  }

 private:
  static GRAFT_DEVICE Shared& shared() { return *shared_memory<Shared>(); }
  static GRAFT_DEVICE Tile& staged(int stage) { return reinterpret_cast<Tile*>(&shared() + 1)[stage]; }
  static GRAFT_DEVICE int key_head() { return blockIdx.x; }
  static GRAFT_DEVICE int quarter() { return warp_id() % kQuarters; }
  static GRAFT_DEVICE int lane_row() { return lane_id() / 4; }
  static GRAFT_DEVICE int lane_column() { return lane_id() % 4; }
  static GRAFT_DEVICE int query(int half) { return warp_id() / kQuarters * 16 + half * 8 + lane_row(); }

  GRAFT_DEVICE bf16* cache_row(int page, int row) const {
    return p_.cache + page * p_.page_stride + key_head() * p_.head_stride + int64_t{row} * p_.row_stride;
  }

  // A weight of zero must meet a finite value, so rows past the end are zeros or repeat a real one.
  GRAFT_DEVICE void fetch(int tile, int stage) const {
    if (tile >= end_tile_) return;
    constexpr int kStep = kThreads / kRun;  // Whole lines, so the swizzle is the same at each step.
    const int row = threadIdx.x / kStep, piece = threadIdx.x % kStep;
    if (tile == 0) {
#pragma unroll 1
      for (int i = request_.tokens * kRowPieces + threadIdx.x; i < kKeys * kRowPieces; i += kThreads) {
        staged(stage).pieces[i / kRowPieces][i % kRowPieces] = {};
      }
    } else {
      const int last = request_.cached - 1;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const unsigned first = min((tile - 1) * kKeys + run * kRun, last & -kRun);
        const int page = min(max(pages_[first / p_.page_rows], 0), p_.page_count - 1);
        const bf16* source = cache_row(page, first % p_.page_rows + min(row, last - int(first)));
        const uint4* from = reinterpret_cast<const uint4*>(source) + piece;
        uint4* to = &staged(stage).at(run * kRun + row, piece);
#pragma unroll
        for (int i = 0; i < kRowPieces; i += kStep) copy_async<16>(to + i, from + i);
      }
    }
    arrive_after_copies(shared().landed[stage]);
  }

  // Reads all else first, then waits for qkv, and makes the queries and the tile of new tokens.
  GRAFT_DEVICE void take_inputs() {
    const Rotary& rotary = p_.rotary;
    const int column = quarter() * kQuarter + lane_column() * kHeadSlice;
    const HeadSlice stored[2] = {HeadSlice::load(rotary.query_gain + column),
                                 HeadSlice::load(rotary.query_gain + column + kQuarter / 2)};
    const bf16* sources[kHalves];
    Turns turns[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int real = min(query(half), request_.tokens * p_.group - 1);
      own_token_[half] = real / p_.group;
      const int token = request_.first_token + own_token_[half];
      sources[half] = p_.query_of(token, key_head() * p_.group + real % p_.group) + column;
      if (quarter() == 0) turns[half] = turns_of(rotary, token, column);
    }

    const int new_row = kWarps - 1 - warp_id(), new_column = lane_id() * kHeadSlice;
    const bool makes_key = first_tile_ == 0 && new_row < request_.tokens;
    const bf16* new_key = p_.query_of(request_.first_token + new_row, p_.key_heads * p_.group) +
                          key_head() * kHeadWidth + new_column;
    bf16* kept = nullptr;
    HeadSlice key, value, key_gain;
    Turns key_turns;
    if (makes_key) {
      key_gain = HeadSlice::load(rotary.key_gain + new_column);
      key_turns = turns_of(rotary, request_.first_token + new_row, new_column);
      const int64_t slot = p_.slots[request_.first_token + new_row];
      if (slot >= 0 && slot < p_.page_count * p_.page_rows) {
        kept = cache_row(int(slot) / p_.page_rows, int(slot) % p_.page_rows) + new_column;
      }
    }
    float gains[2 * kHeadSlice];
#pragma unroll
    for (int i = 0; i < 2 * kHeadSlice; ++i) gains[i] = 1.0f + stored[i / kHeadSlice][i % kHeadSlice];
    wait_for_earlier_kernels();

    HeadSlice inputs[kHalves][2];
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      inputs[i / 2][i % 2] = load_fresh(sources[i / 2] + i % 2 * kQuarter / 2);
    }
    if (makes_key) {
      key = load_fresh(new_key), value = load_fresh(new_key + p_.key_heads * kHeadWidth);
      key = norm_and_turn(rotary, key, key_gain, key_turns);
      key.store(reinterpret_cast<bf16*>(&staged(0).at(new_row, lane_id())));
      value.store(reinterpret_cast<bf16*>(&staged(0).at(new_row, kHeadPieces + lane_id())));
      if (kept) key.store(kept), value.store(kept + kHeadWidth);
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) make_query(half, inputs[half], gains, turns[half]);
    __syncthreads();

#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      constexpr float kLog2E = 1.44269504f;
      float squares = 0.0f;
#pragma unroll
      for (int i = 0; i < kQuarters; ++i) {
        squares += shared().squares[warp_id() - quarter() + i][half][lane_row()];
      }
      factor_[half] = rsqrtf(squares / kHeadWidth + rotary.epsilon) * p_.scale * kLog2E;
      largest_[half] = -INFINITY;
    }
  }

  GRAFT_DEVICE void make_query(int half, const HeadSlice (&x)[2], const float* gains,
                               const Turns& turns) {
    float squares = 0.0f, values[2][kHeadSlice];
#pragma unroll
    for (int i = 0; i < kHeadSlice; ++i) {
      squares += x[0][i] * x[0][i] + x[1][i] * x[1][i];
      values[0][i] = x[0][i] * gains[i], values[1][i] = x[1][i] * gains[kHeadSlice + i];
    }
    if (quarter() == 0) {
#pragma unroll
      for (int i = 0; i < kHeadSlice; ++i) {
        const float first = values[0][i], second = values[1][i];
        values[0][i] = first * turns.cosines[i] - second * turns.sines[i];
        values[1][i] = second * turns.cosines[i] + first * turns.sines[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) set_half(queries_[i], half, values[i / 2] + i % 2 * 4);
    squares = sum_lanes<4>(squares);
    if (lane_column() == 0) shared().squares[warp_id()][half][lane_row()] = squares;
  }

  // Four values become this lane's part of one row of a product's left side.
  static GRAFT_DEVICE void set_half(uint4& operand, int half, const float* four) {
    (half ? operand.y : operand.x) = pack_bf16(four[0], four[1]);
    (half ? operand.w : operand.z) = pack_bf16(four[2], four[3]);
  }

  // The tile's weights, relative to the largest score so far. Earlier sums are scaled to match.
  GRAFT_DEVICE void weigh(int tile, Tile& rows, uint4 (&weights)[kRuns]) {
    float products[2 * kRuns][4] = {};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
#pragma unroll
      for (int eight = 0; eight < 2 * kRuns; ++eight) {
        const uint4 key = rows.at(8 * eight + key_of_column(lane_row()),
                                  quarter() * kQuarterPieces + 4 * part + lane_column());
        mma_bf16(products[eight], queries_[2 * part], key.x, key.y);
        mma_bf16(products[eight], queries_[2 * part + 1], key.z, key.w);
      }
    }
    const auto own_share = [&](int half, int run) {
      const float *first = products[2 * run] + 2 * half, *second = products[2 * run + 1] + 2 * half;
      return float4{first[0], first[1], second[0], second[1]};
    };
#pragma unroll
    for (int i = 0; i < kHalves * kRuns; ++i) {
      shared().scores[warp_id()][i / kRuns][i % kRuns][lane_id()] = own_share(i / kRuns, i % kRuns);
    }
    __syncthreads();

#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      // Every query sees a tile's first key, so its largest score is finite.
      const int seen = tile == 0 ? own_token_[half] + 1 : request_.cached - (tile - 1) * kKeys;
      float scores[4 * kRuns], largest = largest_[half];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const auto share = [&](int other) { return shared().scores[warp_id() ^ other][half][run][lane_id()]; };
        // Added in pairs, so that all four warps get the same bits.
        const float4 a = own_share(half, run), b = share(1), c = share(2), d = share(3);
        const float sums[4] = {(a.x + b.x) + (c.x + d.x), (a.y + b.y) + (c.y + d.y),
                               (a.z + b.z) + (c.z + d.z), (a.w + b.w) + (c.w + d.w)};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bool is_seen = run * kRun + 4 * i + lane_column() < seen;
          scores[4 * run + i] = is_seen ? sums[i] * factor_[half] : -INFINITY;
          largest = fmaxf(largest, scores[4 * run + i]);
        }
      }
      largest = largest_of_lanes<4>(largest);
      const float fading = fast_exp2(largest_[half] - largest);
      largest_[half] = largest;
#pragma unroll
      for (float& score : scores) score = fast_exp2(score - largest);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) set_half(weights[run], half, scores + 4 * run);
#pragma unroll
      for (auto& sums : sums_) sums[2 * half] *= fading, sums[2 * half + 1] *= fading;
    }
  }

  GRAFT_DEVICE void add_values(const uint4 (&weights)[kRuns], Tile& rows) {
    constexpr uint32_t kOnes = 0x3f803f80;
    const int matrix = lane_id() / 8, row = matrix % 2 * 8 + key_of_column(lane_id() % 8);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < kQuarterPieces; i += 2) {
        const int piece = kHeadPieces + quarter() * kQuarterPieces + i + matrix / 2;
        const uint4 values = load_matrices<true>(&rows.at(run * kRun + row, piece));
        mma_bf16(sums_[i], weights[run], values.x, values.y);
        mma_bf16(sums_[i + 1], weights[run], values.z, values.w);
      }
      mma_bf16(sums_[kQuarterPieces], weights[run], kOnes, kOnes);
    }
  }

  // Of every 16 columns, a lane's four are stored side by side. combine.cu undoes that.
  GRAFT_DEVICE void store() const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (query(half) >= request_.tokens * p_.group) continue;
      const int partial = p_.partial(blockIdx.z, key_head(), query(half), blockIdx.y), at = 2 * half;
      const float weight = sums_[kQuarterPieces][at], inverse = __fdividef(1.0f, weight);
      float* mean = p_.means + int64_t{partial} * kHeadWidth + quarter() * kQuarter + 4 * lane_column();
#pragma unroll
      for (int i = 0; i < kQuarterPieces; i += 2) {
        *reinterpret_cast<float4*>(mean + i * kHeadSlice) = {
            sums_[i][at] * inverse, sums_[i][at + 1] * inverse, sums_[i + 1][at] * inverse,
            sums_[i + 1][at + 1] * inverse};
      }
      if (quarter() == 0 && lane_column() == 0) p_.logs[partial] = largest_[half] + log2f(weight);
    }
  }

  const Params& p_;
  const Request request_;
  const int* pages_;
  int first_tile_, end_tile_;
  int own_token_[kHalves];
  uint4 queries_[4] = {};
  float factor_[kHalves], largest_[kHalves];
  float sums_[kQuarterPieces + 1][4] = {};  // The last are those of the weights themselves.
};

template <int kQueries, int kKeys>
GRAFT_KERNEL((Split<kQueries, kKeys>::kThreads), (kQueries > 16 ? 2 : 4))
graft_attend_kernel(const Params p) {
  let_next_kernel_start();
  if (!p.read_early) wait_for_earlier_kernels();
  const Request own = plan(p, blockIdx.z);
  const int index = first_lane_where(int(blockIdx.y) < own.first_split + own.splits);
  if (index < 0) return wait_for_earlier_kernels();
  Split<kQueries, kKeys>(p, blockIdx.z * p.band_requests + index, own.of_lane(index)).run();
}

template <int kQueries, int kKeys>
const char* launch_attend_for(const Params& p, void* stream) {
  using Work = Split<kQueries, kKeys>;
  static_assert(kMaxNewTokens <= Work::kWarps, "a warp makes a new key");
  const int shared_bytes = sizeof(typename Work::Shared) + p.stages * sizeof(typename Work::Tile);
  const int bands = ceil_div(p.requests, p.band_requests);
  const Grid grid = {dim3(p.key_heads, p.splits, bands), Work::kThreads, shared_bytes};
  return launch(graft_attend_kernel<kQueries, kKeys>, grid, p, stream);
}

template <int kKeys>
const char* launch_attend_with(const Params& p, void* stream) {
  const int queries = p.max_tokens * p.group;
  return queries <= 8    ? launch_attend_for<8, kKeys>(p, stream)
         : queries <= 16 ? launch_attend_for<16, kKeys>(p, stream)
         : queries <= 32 ? launch_attend_for<32, kKeys>(p, stream)
                         : "a request has over 32 queries for a key head";
}

const char* launch_attend(const Params& p, void* stream) {
  if (p.stages < 1 || p.stages > kMaxStages || p.least_tiles < 1) return "no such settings";
  return p.tile_keys == 16   ? launch_attend_with<16>(p, stream)
         : p.tile_keys == 32 ? launch_attend_with<32>(p, stream)
                             : "a tile has 16 or 32 keys";
}

}  // namespace graft::attention

GRAFT_EXPORT(attend, graft::attention::Params, graft::attention::launch_attend)
