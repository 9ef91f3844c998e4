// How a weight matrix lies on the device, and its one decoder.
//
// A matrix is cut into tiles of 16 rows and steps of 64 columns. In a tile's step, lane 4g + t owns columns
// 16t to 16t + 15 of rows g and g + 8. A product may sum over its depth in any order, so those 32 weights are
// the lane's A operands of four mma's as they stand, and each of its rows needs just one scale.
// Pair p of a lane is columns 2 (p % 8) and 2 (p % 8) + 1 of row g + 8 (p / 8).
//
// Dense matrices are row-major and padded with zeros, so that cuBLAS reads them too.
// Coded ones are a record per [tile][step], with as many bits as the file had:
//   low       u32 [lane][4]          the low 4 bits of pair p in word p / 4, at bit 4 (p % 4) of each half
//   high      u32 [bits - 4][lane]   the other bits, likewise
//   scales    [g][group] for rows (g, g + 8): two float16, or if nested two bytes that hold int8 + 128
//   minimums  the same, if affine
// A nested layout's float16 factors lie apart, as [tile][span][scales, minimums][g].
#include "common.cuh"

enum Dense { CODED, FLOAT16, BFLOAT16, FLOAT32 };

struct Matrix {
  char* records;
  char* spans;
  int rows, steps;
  float gain;
  // Set when it is a part of a product:
  int column;       // of its first row in the output
  int first_block;  // of the blocks that multiply it
  int second;       // whether it has the second of the kernel's two layouts
};

// One place in each step of a tile.
struct Track {
  char* first;
  u32 stride, shift;

  DEVICE char* operator[](u32 step) const { return first + (i64)(step >> shift) * stride; }
};

template <int BITS, Dense DENSE_, bool AFFINE_, int GROUP_, int SPAN_> struct Layout {
  static constexpr Dense DENSE = DENSE_;
  static constexpr bool AFFINE = AFFINE_, NESTED = GROUP_ < SPAN_;
  static constexpr int GROUP = GROUP_, SPAN = SPAN_, GROUPS = 64 / GROUP, HIGH = BITS - 4, WORDS = BITS;
  static constexpr int ZERO = AFFINE || DENSE ? 0 : 1 << (BITS - 1);
  static constexpr int SCALES = 128 * BITS, FACTORS = DENSE ? 0 : 8 * GROUPS * (NESTED ? 2 : 4);
  static constexpr int RECORD = SCALES + FACTORS * (1 + AFFINE), SPAN_BYTES = NESTED ? 32 * (1 + AFFINE) : 0;
  static constexpr int STAGED = RECORD + SPAN_BYTES;  // a record, then its span's factors
  static_assert(DENSE || (BITS == 4 || BITS == 5 || BITS == 6 || BITS == 8), "high bits must fill halves evenly");
  static_assert(SPAN == (NESTED ? 256 : 32) && GROUP % 16 == 0, "a lane has one scale per row, and a span 4 steps");

  // Where the byte at `offset` of a tile's staged records lies in global memory. A dense row's 16-byte pieces
  // are swapped in pairs on odd rows, which keeps lanes off each other's shared-memory banks.
  static DEVICE Track track(const Matrix& matrix, int tile, int offset) {
    if constexpr (DENSE) {
      constexpr int ROW = 8 * BITS;
      int row = offset / ROW;
      return {matrix.records + (i64)(tile * 16 + row) * matrix.steps * ROW + (offset % ROW ^ row % 2 * 16), ROW, 0};
    } else {
      i64 record = (i64)tile * matrix.steps;
      if (NESTED && offset >= RECORD) return {matrix.spans + record / 4 * SPAN_BYTES + (offset - RECORD), SPAN_BYTES, 2};
      return {matrix.records + record * RECORD + offset, RECORD, 0};
    }
  }

  // The offsets of a lane's fields. `term` is 0 for scales and 1 for minimums.
  static DEVICE int low_at(int lane) { return lane * 16; }
  static DEVICE int high_at(int lane, int word) { return 512 + word * 128 + lane * 4; }
  static DEVICE int span_at(int lane, int term) { return RECORD + term * 32 + lane / 4 * 4; }
  static DEVICE int factor_at(int lane, int term) {
    return SCALES + term * FACTORS + (lane / 4 * GROUPS + lane % 4 * 16 / GROUP) * (NESTED ? 2 : 4);
  }
  static DEVICE int dense_at(int lane, int vector) {
    constexpr int PER_ROW = BITS / 8;
    int row = lane / 4 + vector / PER_ROW * 8;
    return row * 8 * BITS + ((lane % 4 * PER_ROW + vector % PER_ROW) ^ row % 2) * 16;
  }
};

// One lane's 32 weights of a tile's step.
template <class L> struct Slice {
  u32 words[L::WORDS];
  u32 factors[2], spans[2];  // [term]: float16 for rows (g, g + 8)

  // `at(offset)` points into the staged record.
  template <class At> DEVICE Slice(int lane, At at) {
    UNROLL for (int i = 0; i < (L::DENSE ? L::WORDS / 4 : 1); i++) {
      uint4 vector = *(const uint4*)at(L::DENSE ? L::dense_at(lane, i) : L::low_at(lane));
      words[4 * i] = vector.x, words[4 * i + 1] = vector.y, words[4 * i + 2] = vector.z, words[4 * i + 3] = vector.w;
    }
    if constexpr (!L::DENSE) {
      UNROLL for (int i = 0; i < L::HIGH; i++) words[4 + i] = *(const u32*)at(L::high_at(lane, i));
      UNROLL for (int term = 0; term <= L::AFFINE; term++) {
        if constexpr (L::NESTED) {
          u32 biased = __byte_perm(*(const u16*)at(L::factor_at(lane, term)), 0x64, 0x4140);
          factors[term] = halves_sub(biased, 0x64806480);
          spans[term] = *(const u32*)at(L::span_at(lane, term));
        } else {
          factors[term] = *(const u32*)at(L::factor_at(lane, term));
        }
      }
    }
  }

  // A pair's code - zero, exactly. As float16, 0x6400 | code is 1024 + code, and 0x5400 | code << 4 is 64 + code,
  // which saves shifting every other pair.
  DEVICE u32 levels(int pair) const {
    int place = L::HIGH <= 2 ? pair % 2 * 4 : 0;
    u32 base = place ? 0x54005400 : 0x64006400;
    u32 bits = and_or(words[pair / 4] >> (pair % 4 * 4 - place), 0x000f000f << place, base);
    if constexpr (L::HIGH > 0) {
      int shift = pair * L::HIGH % 16 - 4 - place;
      u32 word = words[4 + pair * L::HIGH / 16];
      bits = and_or(shift < 0 ? word << -shift : word >> shift, ((1 << L::HIGH) - 1) * 0x00100010 << place, bits);
    }
    return halves_sub(bits, base + (L::ZERO * 0x00010001 << place));
  }

  // Weight 2 * pair + half, in float32 and before the matrix's gain.
  DEVICE float exact(int pair, int half) const {
    if constexpr (L::DENSE == FLOAT32) return __uint_as_float(words[2 * pair + half]);
    else if constexpr (L::DENSE == BFLOAT16) return __uint_as_float(words[pair] >> 16 * half << 16);
    else if constexpr (L::DENSE == FLOAT16) return from_half(words[pair] >> 16 * half);
    else {
      float terms[2] = {0.0f, 0.0f};
      UNROLL for (int term = 0; term <= L::AFFINE; term++) {
        terms[term] = from_half(factors[term] >> pair / 8 * 16);
        if constexpr (L::NESTED) terms[term] *= from_half(spans[term] >> pair / 8 * 16);
      }
      return from_half(levels(pair) >> 16 * half) * terms[0] + terms[1];
    }
  }

  // All 16 pairs as mma operands. Only bfloat16 matrices are ever asked for bfloat16.
  template <bool BFLOAT> DEVICE void operands(u32 (&pairs)[16]) const {
    if constexpr (L::DENSE == (BFLOAT ? BFLOAT16 : FLOAT16)) {
      UNROLL for (int p = 0; p < 16; p++) pairs[p] = words[p];
    } else if constexpr (L::DENSE) {
      UNROLL for (int p = 0; p < 16; p++) pairs[p] = to_halves(exact(p, 0), exact(p, 1));
    } else {
      u32 terms[2] = {MINUS_ZEROS, MINUS_ZEROS};
      UNROLL for (int term = 0; term <= L::AFFINE; term++)
        terms[term] = L::NESTED ? halves_fma(factors[term], spans[term], MINUS_ZEROS) : factors[term];
      UNROLL for (int row = 0; row < 2; row++) {
        u32 selector = row ? 0x3232 : 0x1010;
        u32 scale = __byte_perm(terms[0], 0, selector), minimum = __byte_perm(terms[1], 0, selector);
        UNROLL for (int p = 8 * row; p < 8 * row + 8; p++) pairs[p] = halves_fma(levels(p), scale, minimum);
      }
    }
  }
};
