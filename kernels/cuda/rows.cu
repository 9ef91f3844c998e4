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
  int row = blockIdx.y, start = blockIdx.x * 1024;
  float factor = factors[row];
  auto load = [&](int i) { return make_float2(first[(i64)row * width + i], second ? second[(i64)row * width + i] : 0.0f); };
  for_each_loaded<4>(start + threadIdx.x, min(start + 1024, width), 256, load, [&](int i, float2 raw) {
    float value = raw.x * factor * first_gain;
    emit(out, row, column + i, second ? gate(value, raw.y * factor * second_gain) : value);
  });
}

KERNEL(256, 1) gather(const float* source, const int* rows, float* out, int width) {
  source += (i64)rows[blockIdx.x] * width, out += (i64)blockIdx.x * width;
  for_each_loaded<8>(threadIdx.x, width, 256, [&](int i) { return source[i]; }, [&](int i, float value) { out[i] = value; });
}
