// Readers of KV tiles, whose bytes `pages/layout.py` describes. Each gives four rows by four columns at a time,
// as float16 mma operands, so attention is written once over them.
//
// MODES says what a cache may hold: DIRECT_MODES (float16 and M0), ANY_MODE, or WIDE_MODES, where pages are
// written as float32 and so any tile may exceed float16's range.
#include "common.cuh"

enum Kind { KEYS, VALUES };
enum Scheme { SCHEME_NAMES };
enum Modes { DIRECT_MODES, ANY_MODE, WIDE_MODES };

template <Kind KIND> struct Shape {
  static constexpr int DEPTH = KIND == KEYS ? HEAD_SIZE : PAGE_TOKENS, WIDTH = KIND == KEYS ? PAGE_TOKENS : HEAD_SIZE;
};

struct Tile {
  char* data;
  int scheme, bits;

  DEVICE Tile(char* arena, i64 entry) : data(arena + (entry >> 8)), scheme(entry >> 4 & 15), bits(entry & 15) {}
  template <class T> DEVICE T at(int offset) const { return __ldg((const T*)(data + offset)); }

  // Start it on its way to the L2 cache: all of it, for the direct modes. A warp calls this.
  DEVICE void warm() const {
    int bytes = HEAD_SIZE * PAGE_TOKENS / 8 * (scheme == FLOAT16 ? 16 : bits);
    if (scheme == AFFINE || scheme == SYMMETRIC) bytes += min(HEAD_SIZE, PAGE_TOKENS) * 2;
    else if (scheme != FLOAT16) return;
    for (int offset = lane_id() * 128; offset < bytes; offset += 32 * 128) prefetch(data + offset);
  }
};

// Attention goes over a tile in steps of 16 rows and blocks of 32 columns. In each, lane 4g + t reads four rows
// by four columns, which in packed codes is one or two runs of 16 bytes.
DEVICE u32 row_of(int step) { return step / 2 * 32 + lane_id() % 4 * 8 + step % 2 * 4; }
DEVICE u32 column_of(int block) { return block * 32 + lane_id() / 4 * 4; }

// [column]: rows (0, 2) and rows (1, 3). Those are the pairs that two shifts take from packed codes.
struct Quad {
  u32 even[4], odd[4];
};

// In the direct readers, an address is the lane's part plus the step's and the block's, so that the first is
// worked out once and the others become constants.
template <Kind KIND> struct HalfReader {
  Tile tile;
  int tokens;  // how many are written
  static constexpr float unit = 1.0f;

  DEVICE Quad operator()(int step, int block) const {
    constexpr int WIDTH = Shape<KIND>::WIDTH;
    const uint2* first = (const uint2*)tile.data + (row_of(0) * WIDTH + column_of(0)) / 4;
    first += (step / 2 * 32 + step % 2 * 4) * (WIDTH / 4) + block * 8;
    uint2 rows[4];
    UNROLL for (int i = 0; i < 4; i++) {
      // Unwritten keys only reach scores that get masked, but a weight of zero would not hide a NaN value.
      bool written = KIND == KEYS || (int)row_of(step) + i < tokens;
      rows[i] = written ? __ldg(first + i * (WIDTH / 4)) : make_uint2(0, 0);
    }
    Quad quad;
    UNROLL for (int odd = 0; odd < 2; odd++) {
      u32* pairs = odd ? quad.odd : quad.even;
      uint2 a = rows[odd], b = rows[odd + 2];
      pairs[0] = low_halves(a.x, b.x), pairs[1] = high_halves(a.x, b.x);
      pairs[2] = low_halves(a.y, b.y), pairs[3] = high_halves(a.y, b.y);
    }
    return quad;
  }
};

// M0 at any width. The float16 with bits 0x6000 | 2 * code is 512 + code, and can hold the middle code's half.
template <Kind KIND> struct UniformReader {
  Tile tile;
  static constexpr float unit = 1.0f;

  DEVICE Quad operator()(int step, int block) const {
    constexpr int DEPTH = Shape<KIND>::DEPTH, WIDTH = Shape<KIND>::WIDTH;
    u32 bits = tile.bits, start = row_of(step % 2) * bits;  // 32 rows take a whole number of words
    auto words = [&](u32 bit) {
      const uint4* own = (const uint4*)tile.data + (bit / 32 * (WIDTH / 4) + lane_id() / 4);
      return __ldg(own + (i64)(step / 2) * bits * (WIDTH / 4) + block * 8);
    };
    uint4 low = words(start), high = words(start + 4 * bits - 1);
    const uint2* factors = (const uint2*)tile.data + (DEPTH * WIDTH / 64 * bits + row_of(0) / 4);
    factors += step / 2 * 8 + step % 2;
    // A symmetric tile's centre is masked, not skipped: the compiler would repeat a conditional load per block.
    u32 affine = tile.scheme == AFFINE ? ~0u : 0;
    uint2 scale = __ldg(factors), centre = __ldg(factors + (DEPTH / 4 & affine));
    centre.x &= affine, centre.y &= affine;
    u32 largest = ((1 << bits) - 1) * 0x00010001, middle = 0x60006000 + largest;
    const u32 lows[4] = {low.x, low.y, low.z, low.w}, highs[4] = {high.x, high.y, high.z, high.w};
    Quad quad;
    UNROLL for (int i = 0; i < 4; i++) {
      u32 codes = __funnelshift_r(lows[i], highs[i], start);
      // Rows 2 and 3 go to the high half. A product does the shift, since the shifter is this loop's busiest unit.
      codes = __byte_perm(codes, codes * (0x10000u >> 2 * bits), 0x7610);
      u32 even = halves_sub(and_or(codes << 1, 2 * largest, 0x60006000), middle);
      u32 odd = halves_sub(and_or(codes >> (bits - 1), 2 * largest, 0x60006000), middle);
      quad.even[i] = halves_fma(even, low_halves(scale.x, scale.y), low_halves(centre.x, centre.y));
      quad.odd[i] = halves_fma(odd, high_halves(scale.x, scale.y), high_halves(centre.x, centre.y));
    }
    return quad;
  }
};

__device__ const float TURBO3_LEVELS[8] = {TURBO3_LEVEL_LIST};

// One value of a tile in any mode. T3 keys stay rotated: attention meets them with rotated queries.
template <Kind KIND> OUTLINED float tile_value(Tile tile, const float* basis, int row, int column) {
  constexpr int DEPTH = Shape<KIND>::DEPTH, WIDTH = Shape<KIND>::WIDTH;
  int scheme = tile.scheme, bits = tile.bits;
  if (scheme == FLOAT16) return from_half(tile.at<u16>((row * WIDTH + column) * 2));
  if (scheme == FLOAT32) return tile.at<float>((row * WIDTH + column) * 4);
  int rows = scheme == SKETCH ? SKETCH_RANK : scheme == PROJECT ? HEAD_SIZE / 2 : DEPTH;
  auto half = [&](int index) { return from_half(tile.at<u16>(ceil_div(rows * bits, 32) * WIDTH * 4 + index * 2)); };
  auto code = [&](int r) {
    auto word = [&](int bit) { return tile.at<u32>((bit / 32 * WIDTH + column) * 4); };
    return (int)(__funnelshift_r(word(r * bits), word(r * bits + bits - 1), r * bits) & ((1 << bits) - 1));
  };
  auto uniform = [&](int r) {
    return half(r) * (code(r) - ((1 << bits) - 1) * 0.5f) + (scheme == SYMMETRIC ? 0.0f : half(rows + r));
  };
  if (scheme == AFFINE || scheme == SYMMETRIC) return uniform(row);
  if (scheme == LUT) return half(row) * half(rows + code(row));
  if (scheme == TURBO3) return half(row) * TURBO3_LEVELS[code(row)];
  if (scheme == INT8) return half(KIND == KEYS ? column : row) * (code(row) - 128);
  float value = half(2 * rows + row);
  for (int k = 0; k < rows; k++)
    value += uniform(k) * (scheme == SKETCH ? half(2 * rows + DEPTH + k * DEPTH + row) : basis[k * DEPTH + row]);
  return value;
}

template <Kind KIND> struct GeneralReader {
  Tile tile;
  int tokens;
  const float* basis;
  float unit = 1.0f;  // what the operands are to be multiplied by

  DEVICE GeneralReader(Tile tile, int tokens, const float* basis) : tile(tile), tokens(tokens), basis(basis) {
    if constexpr (MODES == WIDE_MODES) {
      float largest = 0.0f;
      for (int i = lane_id(); i < HEAD_SIZE * PAGE_TOKENS; i += 32)
        largest = fmaxf(largest, fabsf(value(i / Shape<KIND>::WIDTH, i % Shape<KIND>::WIDTH)));
      unit = fmaxf(1.0f, half_unit(warp_reduce(largest, Max())));
    }
  }

  DEVICE float value(int row, int column) const {
    return (KIND == KEYS ? column : row) < tokens ? tile_value<KIND>(tile, basis, row, column) : 0.0f;
  }

  DEVICE Quad operator()(int step, int block) const {
    Quad quad = {};
    float scale = 1.0f / unit;
    _Pragma("unroll 1") for (int i = 0; i < 8; i++) {
      int r = row_of(step) + i % 2, j = column_of(block) + i / 2;
      u32 pair = to_halves(value(r, j) * scale, value(r + 2, j) * scale);
      UNROLL for (int slot = 0; slot < 4; slot++) {
        if (i == 2 * slot) quad.even[slot] = pair;
        if (i == 2 * slot + 1) quad.odd[slot] = pair;
      }
    }
    return quad;
  }
};

// Calls `use` with the tile's reader, so that the choice of mode is made outside its loops. A warp calls this.
template <Kind KIND, class Use> DEVICE void read_tile(Tile tile, int tokens, const float* basis, Use use) {
  if constexpr (MODES != DIRECT_MODES) {
    if (MODES == WIDE_MODES || (tile.scheme != FLOAT16 && tile.scheme != AFFINE && tile.scheme != SYMMETRIC))
      return use(GeneralReader<KIND>(tile, tokens, basis));
  }
  if constexpr (MODES != WIDE_MODES) {
    if (tile.scheme == FLOAT16) use(HalfReader<KIND>{tile, tokens});
    else use(UniformReader<KIND>{tile});
  }
}
