// Products of up to three packed matrices with up to 8 * TOKEN_TILES rows a block, on tensor cores.
//
// Weights are the mma's 16-row operand and tokens its 8-column one, so one token costs no more unpacking than
// eight. A warp multiplies two tiles: neighbours, or if GATED the same tile of both matrices. It streams them
// through its own ring of STAGES slots in shared memory. The depth is shared out among 2^depth_shift warps, and
// among gridDim.y blocks, of which the last to finish adds up the rest in a fixed order.
//
// If RESIDENT (1 to 4 rows, where only memory speed matters) the block normalises the rows itself while its first
// weights are on their way, and warps then never wait for each other. Otherwise the operand that `prepare` made
// is streamed beside the weights.
#include "rows.cuh"
#include "weights.cuh"

constexpr int TOKENS = 8 * TOKEN_TILES;
constexpr int SUM_STRIDE = 36;  // floats per warp and token; like the 16 spare bytes per operand row, it spreads banks

struct Split {
  float2* sums;  // [block][split][item]
  u32* counters;
  int depth_shift;
};

struct RowFactors {
  float values[4];
};

// A lane's share of the copying of a tile's records. Its addresses are worked out once, outside the loop.
template <class L> struct Fetcher {
  static constexpr int PIECES = (L::STAGED + 511) / 512;
  Track tracks[PIECES];

  DEVICE Fetcher(const Matrix& matrix, int tile) {
    UNROLL for (int i = 0; i < PIECES; i++) tracks[i] = L::track(matrix, tile, i * 512 + lane_id() * 16);
  }

  DEVICE void operator()(char* slot, int step) const {
    UNROLL for (int i = 0; i < PIECES; i++) {
      int offset = i * 512 + lane_id() * 16;
      if (offset < L::STAGED) copy_async(slot + offset, tracks[i][step]);
    }
  }
};

template <class L> DEVICE void decode_record(const char* slot, u32 (&pairs)[16]) {
  Slice<L>(lane_id(), [&](int offset) { return slot + offset; }).template operands<BFLOAT_OPERANDS>(pairs);
}

// Leaves this warp's share of the sums in `sums`, as [its two tiles][token tile][mma fragment].
template <class A, class B>
DEVICE void multiply(const Matrix& first, const Matrix& second, const Source& source, const Split& split,
                     float (&sums)[2][TOKEN_TILES][4]) {
  constexpr int SLOT = A::STAGED + B::STAGED;
  int lane = lane_id(), shift = split.depth_shift, depth = warp_id() & ((1 << shift) - 1);
  int pair = ((blockIdx.x - first.first_block) * warp_count() + warp_id()) >> shift, last = (first.rows - 1) / 16;
  Fetcher<A> fetch_a(first, min(GATED ? pair : 2 * pair, last));
  Fetcher<B> fetch_b(second, min(GATED ? pair : 2 * pair + 1, last));
  int rounds = ceil_div(first.steps, 1 << shift);
  int begin = rounds * blockIdx.y / gridDim.y, end = rounds * (blockIdx.y + 1) / gridDim.y;
  char* ring = dynamic_shared() + warp_id() * STAGES * SLOT;
  char* operand = dynamic_shared() + warp_count() * STAGES * SLOT;
  int stride = (RESIDENT ? source.padded * 2 : 128 << shift) + 16;
  // Streamed operands: a thread copies the same 16 bytes of every so many rows. Rows past the last are left as
  // they are, since each token's sums are its own.
  int piece = threadIdx.x & ((8 << shift) - 1), first_token = threadIdx.x >> (shift + 3);
  int tokens = min(TOKENS, source.rows - (int)blockIdx.z * TOKENS), token_stride = blockDim.x >> (shift + 3);
  const u16* rows = source.operand + (i64)blockIdx.z * TOKENS * source.padded;

  auto fetch = [&](int round, int slot) {
    int step = (round << shift) + depth;
    if (round < end && step < first.steps) {
      fetch_a(ring + slot * SLOT, step);
      fetch_b(ring + slot * SLOT + A::STAGED, step);
    }
    if (!RESIDENT && round < end) {
      int column = (round << shift) * 64 + piece * 8;
      _Pragma("unroll 1") for (int token = first_token; token < tokens && column < source.padded; token += token_stride)
        copy_async(operand + (slot * TOKENS + token) * stride + piece * 16, rows + (u32)(token * source.padded + column));
    }
    commit_copies();
  };

  UNROLL for (int slot = 0; slot < STAGES - 1; slot++) fetch(begin + slot, slot);
  if constexpr (RESIDENT) {
    int team = warp_count() / source.rows, row = warp_id() / team;
    float factor = stage_row<BFLOAT_OPERANDS>(source, row, (uint2*)(operand + row * stride), team);
    if (threadIdx.x == row * team * 32) block_shared<RowFactors>().values[row] = factor;
    __syncthreads();
  }
  for (int round = begin, slot = 0; round < end; round++, slot = slot + 1 == STAGES ? 0 : slot + 1) {
    await_copies<STAGES - 2>();
    if constexpr (RESIDENT) __syncwarp();
    else __syncthreads();
    fetch(round + STAGES - 1, slot ? slot - 1 : STAGES - 1);
    int step = (round << shift) + depth;
    if (step >= first.steps) continue;
    u32 weights[2][16];
    decode_record<A>(ring + slot * SLOT, weights[0]);
    decode_record<B>(ring + slot * SLOT + A::STAGED, weights[1]);
    const char* x = operand + lane % 4 * 32 +
                    (RESIDENT ? min(lane / 4, source.rows - 1) * stride + step * 128
                              : (slot * TOKENS + lane / 4) * stride + depth * 128);
    UNROLL for (int half = 0; half < 2; half++)
      UNROLL for (int n = 0; n < TOKEN_TILES; n++) {
        uint4 b = *(const uint4*)(x + n * 8 * stride + half * 16);
        UNROLL for (int j = 0; j < 2; j++)
          UNROLL for (int tile = 0; tile < 2; tile++) {
            const u32* a = weights[tile] + 4 * half + 2 * j;
            mma<BFLOAT_OPERANDS>(sums[tile][n], a[0], a[8], a[1], a[9], j ? b.z : b.x, j ? b.w : b.y);
          }
      }
  }
}

KERNEL(TOKEN_TILES > 2 ? 256 : 512, 1) product(Matrix part0, Matrix part1, Matrix part2, Source source, Output out, Split split) {
  int block = blockIdx.x;
  const Matrix first = GATED || block < part1.first_block ? part0 : block < part2.first_block ? part1 : part2;
  const Matrix second = GATED ? part1 : first;
  float sums[2][TOKEN_TILES][4] = {};
#if GATED || !MIXED
  multiply<LAYOUT_A, LAYOUT_B>(first, second, source, split, sums);
#else
  if (first.second) multiply<LAYOUT_B, LAYOUT_B>(first, second, source, split, sums);
  else multiply<LAYOUT_A, LAYOUT_A>(first, second, source, split, sums);
#endif

  __syncthreads();
  float* staged = (float*)dynamic_shared();  // [warp][token][the 32 rows of its tiles]
  UNROLL for (int tile = 0; tile < 2; tile++)
    UNROLL for (int n = 0; n < TOKEN_TILES; n++)
      UNROLL for (int i = 0; i < 4; i++) {
        int token = 8 * n + lane_id() % 4 * 2 + i % 2, row = 16 * tile + lane_id() / 4 + i / 2 * 8;
        staged[(warp_id() * TOKENS + token) * SUM_STRIDE + row] = sums[tile][n][i];
      }
  __syncthreads();

  // An item is one token's sums for the same row of a warp's two tiles.
  int pairs = warp_count() >> split.depth_shift, first_token = blockIdx.z * TOKENS, splits = gridDim.y;
  int items = min(TOKENS, source.rows - first_token) * pairs * 16, group = blockIdx.z * gridDim.x + block;
  auto block_sum = [&](int item) {
    float2 sum = make_float2(0.0f, 0.0f);
    for (int depth = 0; depth < 1 << split.depth_shift; depth++) {
      int warp = (item / 16 % pairs << split.depth_shift) + depth;
      const float* rows = staged + (warp * TOKENS + item / 16 / pairs) * SUM_STRIDE + item % 16;
      sum.x += rows[0], sum.y += rows[16];
    }
    return sum;
  };
  float2* parts = split.sums + (i64)group * splits * (TOKENS * pairs * 16);
  if (splits > 1) {
    for (int item = threadIdx.x; item < items; item += blockDim.x) parts[blockIdx.y * items + item] = block_sum(item);
    if (!arrives_last(split.counters + group, splits)) return;
  }
  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    float2 sum = make_float2(0.0f, 0.0f);
    if (splits == 1) sum = block_sum(item);
    else
      _Pragma("unroll 4") for (int i = 0; i < splits; i++) {
        float2 part = __ldcg(parts + i * items + item);
        sum.x += part.x, sum.y += part.y;
      }
    int token = first_token + item / 16 / pairs, pair = (block - first.first_block) * pairs + item / 16 % pairs;
    float factor = RESIDENT ? block_shared<RowFactors>().values[token] : source.factors[token];
    sum.x *= factor * first.gain, sum.y *= factor * second.gain;
    int row = pair * (GATED ? 16 : 32) + item % 16;
    if (row < first.rows) emit(out, token, first.column + row, GATED ? gate(sum.x, sum.y) : sum.x);
    if (!GATED && row + 16 < first.rows) emit(out, token, first.column + row + 16, sum.y);
  }
}
