// Kernels that work on whole rows of activations.
#include "rows.cuh"

// A block per row.
KERNEL(256, 1) prepare(Source source, int bfloat) {
  int row = blockIdx.x;
  uint2* operand = (uint2*)(source.operand + (i64)row * source.padded);
  float factor = bfloat ? stage_row<true>(source, row, operand, 8) : stage_row<false>(source, row, operand, 8);
  if (threadIdx.x == 0) source.factors[row] = factor;
}

// Turns what cuBLAS left, [rows, width] for one matrix or for a gate and its partner, into output columns.
KERNEL(256, 1) finish(const float* first, const float* second, float first_gain, float second_gain,
                      const float* factors, int width, Output out, int column) {
  int row = blockIdx.y;
  UNROLL for (int part = 0; part < 4; part++) {
    int i = blockIdx.x * 1024 + part * 256 + threadIdx.x;
    if (i >= width) return;
    float value = first[(i64)row * width + i] * factors[row] * first_gain;
    if (second) value = gate(value, second[(i64)row * width + i] * factors[row] * second_gain);
    emit(out, row, column + i, value);
  }
}

KERNEL(256, 1) gather(const float* source, const int* rows, float* out, int width) {
  source += (i64)rows[blockIdx.x] * width, out += (i64)blockIdx.x * width;
  _Pragma("unroll 4") for (int i = threadIdx.x; i < width; i += 256) out[i] = source[i];
}
