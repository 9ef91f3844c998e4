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

struct Channels {
  float4 values, weights;

  DEVICE float4 weighted() const {
    return make_float4(values.x * weights.x, values.y * weights.y, values.z * weights.z, values.w * weights.w);
  }
};

// A team of `warps` warps writes one row's operand, scaled to suit float16, and returns its factor.
template <bool BFLOAT> DEVICE float stage_row(const Source& source, int row, uint2* operand, int warps) {
  const float4* values = (const float4*)(source.values + (i64)row * source.columns);
  int threads = 32 * warps, first = threadIdx.x % threads, count = source.columns / 4;
  auto load = [&](int i) {
    return Channels{values[i], source.norm ? __ldg((const float4*)source.norm + i) : make_float4(1.0f, 1.0f, 1.0f, 1.0f)};
  };
  float squares = 0.0f, largest = 0.0f;
  for_each_loaded<4>(first, count, threads, load, [&](int, const Channels& channels) {
    float4 x = channels.values;
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    x = channels.weighted();
    largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
  });
  float unit = half_unit(team_reduce(largest, Max(), warps)), scale = 1.0f / unit;
  for_each_loaded<4>(first, count, threads, load, [&](int i, const Channels& channels) {
    float4 x = channels.weighted();
    operand[i] = make_uint2(to_pair<BFLOAT>(x.x * scale, x.y * scale), to_pair<BFLOAT>(x.z * scale, x.w * scale));
  });
  if (count + first < source.padded / 4) operand[count + first] = make_uint2(0, 0);  // there are fewer than 16
  if (!source.norm) return unit;
  return unit * rsqrtf(team_reduce(squares, Sum(), warps) / source.columns + source.epsilon);
}

DEVICE float gate(float first, float second) { return __fdividef(first, 1.0f + __expf(fminf(-first, 80.0f))) * second; }

DEVICE void emit(const Output& out, int row, int column, float value) {
  float* target = out.values + (i64)row * out.width + column;
  if (out.bias) value += out.bias[column];
  if (out.accumulate) atomicAdd(target, value);  // nothing else adds here, but a plain sum would wait for its load
  else *target = value;
}
