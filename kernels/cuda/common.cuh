// Small arithmetic, reductions and block cooperation that every kernel shares.
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define INFINITE __uint_as_float(0x7f800000u)

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr u32 MINUS_ZEROS = 0x80008000u;  // adding it changes nothing, which makes an fma a product

DEVICE int lane_id() { return threadIdx.x & 31; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE int warp_count() { return blockDim.x / 32; }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE u16 to_half(float value) { return to_halves(value, 0.0f); }
DEVICE u32 low_halves(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
DEVICE u32 high_halves(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }

template <bool BFLOAT> DEVICE u32 to_pair(float first, float second) {
  return BFLOAT ? to_bfloats(first, second) : to_halves(first, second);
}

// The power of two that brings `largest` into [1024, 2048) when it divides it. Values scaled so can neither
// overflow float16 nor lose precision to it, whatever their own range.
DEVICE float half_unit(float largest) {
  return __uint_as_float((u32)min(max((int)(__float_as_uint(largest) >> 23) - 10, 30), 244) << 23);
}

// Calls `use(i, load(i))` for i = first, first + stride, ... below `end`, with BATCH loads in flight at a time.
// A loop that is only unrolled keeps its test between the loads, and so waits for each before it starts the next.
template <int BATCH, class Load, class Use> DEVICE void for_each_loaded(int first, int end, int stride, Load load, Use use) {
  _Pragma("unroll 1") for (; first < end; first += BATCH * stride) {
    decltype(load(0)) loaded[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) loaded[i] = load(min(first + i * stride, end - 1));
    UNROLL for (int i = 0; i < BATCH; i++)
      if (first + i * stride < end) use(first + i * stride, loaded[i]);
  }
}

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
  DEVICE int operator()(int a, int b) const { return min(a, b); }
};

// Over each run of LANES lanes. Every lane gets the result.
template <int LANES = 32, class T, class Op> DEVICE T warp_reduce(T value, Op op) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2)
    value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

template <class T> struct PerWarp {
  T values[32];
};

// Over each team of `warps` consecutive warps. The whole block calls it, and every thread gets its team's result.
template <class T, class Op> DEVICE T team_reduce(T value, Op op, int warps) {
  T* parts = block_shared<PerWarp<T>>().values;
  value = warp_reduce(value, op);
  __syncthreads();
  if (lane_id() == 0) parts[warp_id()] = value;
  __syncthreads();
  parts += warp_id() / warps * warps;
  value = parts[0];
  for (int warp = 1; warp < warps; warp++) value = op(value, parts[warp]);
  return value;
}

template <class T, class Op> DEVICE T block_reduce(T value, Op op) { return team_reduce(value, op, warp_count()); }

struct Arrival {
  bool last;
};

// Whether this block is the last of `blocks` to get here, and so may read (with __ldcg) what they all wrote.
// The counter starts at zero and is left there.
DEVICE bool arrives_last(u32* counter, int blocks) {
  Arrival& arrival = block_shared<Arrival>();
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    arrival.last = atomicInc(counter, blocks - 1) == (u32)(blocks - 1);
    __threadfence();
  }
  __syncthreads();
  return arrival.last;
}
