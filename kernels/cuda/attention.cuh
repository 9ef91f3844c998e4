// What the attention kernels share: a layer's cache, units of work, and a warp's online softmax.
#include "tiles.cuh"

constexpr int BLOCKS = HEAD_SIZE / 32;  // of 32 channels
constexpr int ROTATION = HEAD_SIZE & -HEAD_SIZE;  // the size of a Hadamard block
constexpr int QUERY_STRIDE = HEAD_SIZE * (MODES == DIRECT_MODES ? 1 : 2);  // a query, then perhaps its rotation

struct Layer {
  char* arena;
  const i64* directory;  // the layer's first entry of page 0
  const float* bases;    // [head][rank][size] for M4, or null
  const int* pages;      // the batch's page lists
  u16* queries;          // [token][head][QUERY_STRIDE], scaled to suit float16, each four in the order 0, 2, 1, 3
  float* query_factors;  // [token][head]: turns a product with a key into a score, in bits
  float* out;
  int tiles, kv_heads, window;
  int statistics_at;  // from the start of a recent key tile, or 0 if the layer keeps none

  DEVICE Tile tile(int page, int head, Kind kind) const {
    return Tile(arena, directory[(i64)page * tiles + head * 2 + kind]);
  }
  DEVICE float* energy(int page, int head) const { return (float*)(tile(page, head, KEYS).data + statistics_at); }
  DEVICE float* reach(int page, int head) const { return statistics_at ? energy(page, head) + HEAD_SIZE / 2 : nullptr; }
  DEVICE const float* basis(int head) const { return bases + head * (HEAD_SIZE / 2 * HEAD_SIZE); }
  DEVICE int first_page(int position) const { return max(position - window + 1, 0) / PAGE_TOKENS; }
  // Where query head `member` of a KV head's group is, in `queries` and `out`.
  DEVICE i64 query(int token, int head, int member) const { return ((i64)token * kv_heads + head) * GROUP + member; }
};

// Consecutive tokens of one sequence. A count of 0 is padding.
struct Run {
  int token, count, position;
  int pages;  // where the sequence's page list starts
  int row;    // for `attend_prompt`: the first of this block's (token, group member) rows
};

// The Hadamard butterflies between a lane's own values that lie FROM, 2 FROM, ... up to less than TO apart.
template <int FROM, int TO, int COUNT> DEVICE void mix_registers(float (&x)[COUNT]) {
  UNROLL for (int distance = FROM; distance < TO; distance *= 2)
    UNROLL for (int i = 0; i < COUNT; i++)
      if (!(i & distance)) {
        float a = x[i], b = x[i + distance];
        x[i] = a + b, x[i + distance] = a - b;
      }
}

// The butterflies between each run of LANES lanes, and the rotation's scale.
template <int LANES, int COUNT> DEVICE void mix_lanes(float (&x)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      float other = __shfl_xor_sync(ALL_LANES, x[i], distance);
      x[i] = lane_id() & distance ? other - x[i] : other + x[i];
    }
    x[i] *= 1.0f / sqrtf(ROTATION);
  }
}

// Lane 4g + t gives elements [g][2t] and [g][2t + 1] of an 8 by 8 matrix, and gets those of its transpose.
DEVICE float2 transpose(float first, float second) {
  int g = lane_id() / 4, source = lane_id() % 4 * 8 + g / 2;
  bool odd = g % 2;
  float a = __shfl_sync(ALL_LANES, odd ? second : first, source + 4 * odd);
  float b = __shfl_sync(ALL_LANES, odd ? first : second, source + 4 * !odd);
  return make_float2(odd ? b : a, odd ? a : b);
}

// The products of 8 query rows with a block of a tile. The tile is the mma's larger operand, so that none of
// the work is wasted on a small group of heads.
struct Sums {
  float c[2][4] = {};  // column 4g + i for query 2t + j is c[i / 2][i % 2 * 2 + j]

  // `rows` are the lane's four of query g, as (0, 2) and (1, 3).
  DEVICE void add(const Quad& quad, uint2 rows) {
    UNROLL for (int i = 0; i < 4; i += 2)
      mma<false>(c[i / 2], quad.even[i], quad.even[i + 1], quad.odd[i], quad.odd[i + 1], rows.x, rows.y);
  }

  // Columns 8t to 8t + 7 for query g. For keys, those are the tokens whose values this lane reads next.
  DEVICE void by_query(float* x) const {
    UNROLL for (int i = 0; i < 4; i++) {
      float2 pair = transpose(c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]);
      x[i] = pair.x, x[4 + i] = pair.y;
    }
  }
};

// What a softmax has seen of a row. Weights are relative to the best score.
struct Totals {
  float best = -1e30f;
  float weight = 0.0f;
  float distant = 0.0f;  // the sum of the squared weights of distant tokens

  // Takes in a new best score, and returns by how much that shrinks the weights so far.
  DEVICE float raise(float top) {
    float shrink = exp2f(best - top);
    best = top, weight *= shrink, distant *= shrink * shrink;
    return shrink;
  }

  DEVICE void add_reach(float* reach) const {
    if (reach && distant > 0.0f) atomicAdd(reach, distant / (weight * weight * GROUP));
  }
};

// Attention of a warp's 8 * HALVES query rows, a page at a time. Lane 4g + t keeps the books of row g of each half.
template <int HALVES> struct Softmax {
  const uint2* queries[HALVES];
  float factors[HALVES];
  int positions[HALVES];
  Totals totals[HALVES];     // of this lane's tokens, until `finish`
  uint2 weights[HALVES][4];  // [step]
  Sums sums[HALVES][BLOCKS];

  DEVICE void start(int half, const Layer& layer, i64 query, int position) {
    queries[half] = (const uint2*)(layer.queries + query * QUERY_STRIDE + row_of(0));
    factors[half] = layer.query_factors[query], positions[half] = position;
  }

  // `quad(step, block)` reads the tile. Both products are unrolled only in part: the compiler starts all of an
  // unrolled loop's loads first, and runs out of registers.
  template <class Read> DEVICE void multiply_keys(Sums (&scores)[HALVES][2], int scheme, Read quad) const {
    int offset = MODES != DIRECT_MODES && scheme == TURBO3 ? HEAD_SIZE / 4 : 0;
    _Pragma("unroll 1") for (int part = 0; part < BLOCKS; part++)
      UNROLL for (int step = 0; step < 2; step++)
        UNROLL for (int block = 0; block < 2; block++) {
          Quad keys = quad(2 * part + step, block);
          UNROLL for (int half = 0; half < HALVES; half++)
            scores[half][block].add(keys, __ldg(queries[half] + offset + part * 8 + step));
        }
  }

  // Of queries 2t and 2t + 1.
  DEVICE void scale_sums(int half, float even, float odd) {
    UNROLL for (int i = 0; i < BLOCKS * 8; i++) sums[half][i / 8].c[i / 4 % 2][i % 4] *= i % 2 ? odd : even;
  }

  // Masks a page's scores, and turns them into weights.
  DEVICE void weigh(const Sums (&scores)[HALVES][2], float unit, int page, int window) {
    UNROLL for (int half = 0; half < HALVES; half++) {
      float x[16], top = totals[half].best, factor = factors[half] * unit, squares = 0.0f;
      UNROLL for (int block = 0; block < 2; block++) scores[half][block].by_query(x + 8 * block);
      UNROLL for (int i = 0; i < 16; i++) {
        u32 age = positions[half] - (page * PAGE_TOKENS + row_of(i / 4) + i % 4);  // the future wraps round
        x[i] = age < (u32)window ? x[i] * factor : -INFINITE;
        top = fmaxf(top, x[i]);
      }
      top = warp_reduce<4>(top, Max());
      float shrink = totals[half].raise(top);
      int keeper = lane_id() % 4 * 8;
      scale_sums(half, __shfl_sync(ALL_LANES, shrink, keeper), __shfl_sync(ALL_LANES, shrink, keeper + 4));
      UNROLL for (int i = 0; i < 16; i++) {
        x[i] = exp2f(x[i] - top);
        totals[half].weight += x[i], squares += x[i] * x[i];
      }
      if (page > 0 && page <= positions[half] / PAGE_TOKENS - NEAR_PAGES) totals[half].distant += squares;
      UNROLL for (int i = 0; i < 16; i += 4)
        weights[half][i / 4] = make_uint2(to_halves(x[i], x[i + 2]), to_halves(x[i + 1], x[i + 3]));
    }
  }

  template <class Read> DEVICE void multiply_values(float unit, Read quad) {
    constexpr int SCALED = MODES == WIDE_MODES ? HALVES : 0;
    UNROLL for (int half = 0; half < SCALED; half++) scale_sums(half, 1.0f / unit, 1.0f / unit);
    _Pragma("unroll 1") for (int part = 0; part < 2; part++)
      UNROLL for (int step = 0; step < 2; step++)
        UNROLL for (int block = 0; block < BLOCKS; block++) {
          Quad values = quad(2 * part + step, block);
          UNROLL for (int half = 0; half < HALVES; half++)
            sums[half][block].add(values, make_uint2(part ? weights[half][2 + step].x : weights[half][step].x,
                                                     part ? weights[half][2 + step].y : weights[half][step].y));
        }
    UNROLL for (int half = 0; half < SCALED; half++) scale_sums(half, unit, unit);
  }

  // Undoes the values' rotation, and writes a row's sums to `out` unless it is null.
  DEVICE Totals finish(int half, float* out, bool normalise) const {
    Totals row = totals[half];
    row.weight = warp_reduce<4>(row.weight, Sum()), row.distant = warp_reduce<4>(row.distant, Sum());
    float x[BLOCKS * 8], scale = normalise ? 1.0f / row.weight : 1.0f;
    UNROLL for (int block = 0; block < BLOCKS; block++) sums[half][block].by_query(x + 8 * block);
    mix_registers<1, ROTATION / 4>(x);
    mix_lanes<4>(x);
    UNROLL for (int i = 0; i < BLOCKS * 8; i += 4)
      if (out) *(float4*)(out + row_of(i / 4)) = make_float4(x[i] * scale, x[i + 1] * scale, x[i + 2] * scale, x[i + 3] * scale);
    return row;
  }
};
