// What comes before and after every product: the norm and the 16-bit operand; the bias, gate and residual.
#include "common.cuh"

struct Source {
  const float* values;  // [rows, columns]
  const float* norm;    // or null
  u16* operand;         // [rows, columns rounded up to 64], where `prepare` leaves it
  float* factors;       // [rows]: what a product with a row of `operand` is to be multiplied by
  int rows, columns;
  float epsilon;
  int padded;
};

struct Output {
  float* values;
  const float* bias;  // or null
  int width;
  int accumulate;
};

// A team of `warps` warps writes one row's operand, scaled to suit float16, and returns its factor.
template <bool BFLOAT> DEVICE float stage_row(const Source& source, int row, uint2* operand, int warps) {
  const float4* values = (const float4*)(source.values + (i64)row * source.columns);
  int threads = 32 * warps, first = threadIdx.x % threads, count = source.columns / 4;
  auto weighted = [&](float4 x, int i) {
    if (!source.norm) return x;
    float4 weight = __ldg((const float4*)source.norm + i);
    return make_float4(x.x * weight.x, x.y * weight.y, x.z * weight.z, x.w * weight.w);
  };
  float squares = 0.0f, largest = 0.0f;
  _Pragma("unroll 4") for (int i = first; i < count; i += threads) {
    float4 x = values[i];
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    x = weighted(x, i);
    largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
  }
  float unit = half_unit(team_reduce(largest, Max(), warps)), scale = 1.0f / unit;
  _Pragma("unroll 4") for (int i = first; i < source.padded / 4; i += threads) {
    float4 x = i < count ? weighted(values[i], i) : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    operand[i] = make_uint2(to_pair<BFLOAT>(x.x * scale, x.y * scale), to_pair<BFLOAT>(x.z * scale, x.w * scale));
  }
  if (!source.norm) return unit;
  return unit * rsqrtf(team_reduce(squares, Sum(), warps) / source.columns + source.epsilon);
}

DEVICE float gate(float first, float second) { return __fdividef(first, 1.0f + __expf(fminf(-first, 80.0f))) * second; }

DEVICE void emit(const Output& out, int row, int column, float value) {
  float* target = out.values + (i64)row * out.width + column;
  if (out.bias) value += out.bias[column];
  *target = out.accumulate ? *target + value : value;
}
