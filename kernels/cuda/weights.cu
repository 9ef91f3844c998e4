// Kernels over one matrix of layout LAYOUT: packing it, reading embeddings from it, expanding it for cuBLAS.
// Each has a block of four warps, and a grid over steps by tiles (or tokens).
#include "weights.cuh"

typedef LAYOUT L;

DEVICE Slice<L> slice_of(const Matrix& matrix, int tile, int step, int lane) {
  return Slice<L>(lane, [&](int offset) { return L::track(matrix, tile, offset)[step]; });
}

// A band of rows, as `weights.Planes` has them. Arrays are [term].
struct Planes {
  const void* codes;
  const u16* factors[2];
  const signed char* subs[2];
};

template <class K> DEVICE void pack_lane(const Matrix& matrix, const Planes& planes, int tile, int step,
                                         int rows, int columns) {
  int lane = lane_id(), column = step * 64 + lane % 4 * 16;
  auto at = [&](int offset) { return K::track(matrix, tile, offset)[step]; };
  u32 words[K::WORDS] = {}, factors[2] = {}, spans[2] = {};
  UNROLL for (int half = 0; half < 2; half++) {
    int row = blockIdx.y * 16 + lane / 4 + 8 * half;
    if (row >= rows || column >= columns) continue;
    i64 first = (i64)row * columns + column;
    if constexpr (K::DENSE) {
      const u32* source = (const u32*)planes.codes + first * K::WORDS / 32;
      UNROLL for (int i = 0; i < K::WORDS / 2; i++) words[half * K::WORDS / 2 + i] = source[i];
    } else {
      UNROLL for (int i = 0; i < 16; i++) {
        u32 code = ((const u8*)planes.codes)[first + i];
        int pair = 8 * half + i / 2;
        words[pair / 4] |= (code & 15) << (pair % 4 * 4 + i % 2 * 16);
        if constexpr (K::HIGH > 0) words[4 + pair * K::HIGH / 16] |= code >> 4 << (pair * K::HIGH % 16 + i % 2 * 16);
      }
      UNROLL for (int term = 0; term <= K::AFFINE; term++) {
        spans[term] |= (u32)planes.factors[term][first / K::SPAN] << 16 * half;
        if constexpr (K::NESTED) factors[term] |= (u32)(planes.subs[term][first / K::GROUP] + 128) << 8 * half;
      }
    }
  }
  UNROLL for (int i = 0; i < (K::DENSE ? K::WORDS / 4 : 1); i++)
    *(uint4*)at(K::DENSE ? K::dense_at(lane, i) : K::low_at(lane)) =
        make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
  if constexpr (!K::DENSE) {
    UNROLL for (int i = 0; i < K::HIGH; i++) *(u32*)at(K::high_at(lane, i)) = words[4 + i];
    UNROLL for (int term = 0; term <= K::AFFINE; term++) {
      if (column % K::SPAN == 0) *(u32*)at(K::NESTED ? K::span_at(lane, term) : K::factor_at(lane, term)) = spans[term];
      if (K::NESTED && column % K::GROUP == 0) *(u16*)at(K::factor_at(lane, term)) = factors[term];
    }
  }
}

KERNEL(128, 1) pack(Matrix matrix, Planes planes, int first_tile, int rows, int columns) {
  int step = blockIdx.x * 4 + warp_id();
  if (step < matrix.steps) pack_lane<L>(matrix, planes, first_tile + blockIdx.y, step, rows, columns);
}

// A thread per 16 columns. A negative token, -1 - i, is the one that the last batch left at sampled[i].
KERNEL(128, 1) embed(Matrix matrix, const int* tokens, const int* sampled, float* out, int columns) {
  int column = (blockIdx.x * 128 + threadIdx.x) * 16, token = tokens[blockIdx.y];
  if (column >= columns) return;
  if (token < 0) token = max(sampled[-1 - token], 0);
  Slice<L> slice = slice_of(matrix, token / 16, column / 64, token % 8 * 4 + column / 16 % 4);
  out += (i64)blockIdx.y * columns + column;
  UNROLL for (int i = 0; i < 16; i++)
    out[i] = matrix.gain * (token & 8 ? slice.exact(8 + i / 2, i % 2) : slice.exact(i / 2, i % 2));
}

// Some tiles as row-major float16.
KERNEL(128, 1) expand(Matrix matrix, int first_tile, uint4* out) {
  int step = blockIdx.x * 4 + warp_id(), lane = lane_id();
  if (step >= matrix.steps) return;
  u32 pairs[16];
  slice_of(matrix, first_tile + blockIdx.y, step, lane).operands<false>(pairs);
  UNROLL for (int i = 0; i < 4; i++) {
    i64 row = blockIdx.y * 16 + lane / 4 + i / 2 * 8;
    out[(row * matrix.steps + step) * 8 + lane % 4 * 2 + i % 2] =
        make_uint4(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]);
  }
}
