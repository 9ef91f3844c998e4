// CUDA on the host: stands in for kernels/cuda/ptx.cuh and for the built-ins that the kernels use.
// It includes nothing, which keeps each module's build short. runtime.cpp runs the threads.
#define DEVICE inline
#define OUTLINED inline
#define __device__
#define KERNEL(threads, blocks) constexpr int EMULATED_JOIN(thread_bound_, __COUNTER__) = threads; static void
#define EMULATED_JOIN(a, b) EMULATED_PASTE(a, b)
#define EMULATED_PASTE(a, b) a##b

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;

// The compiler's alignment checks turn a misaligned access to one of these into a fault.
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct uint3 { u32 x, y, z; };

namespace emulation {
enum Meeting { BLOCK, WARP, SHUFFLE, MMA_HALF, MMA_BFLOAT };
struct Fragments { float* c; u32 a[4], b[2]; };
struct Shuffle { u32 value, mask, lane, result; };
void meet(Meeting kind, void* share);
char* static_shared(const void* key, int size);
extern char* dynamic_shared;
extern float half_values[1 << 16];
u16 round_to_half(double value);
void copy_async(void* target, const void* source);
void commit_copies();
void await_copies(int pending);

template <class To, class From> To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

// A kernel's entry point and, for the launcher to check, the kind and size of each parameter.
template <class T> struct Parameter { static constexpr int code = 's' << 16 | sizeof(T); };
template <class T> struct Parameter<T*> { static constexpr int code = 'u' << 16 | 8; };
template <> struct Parameter<int> { static constexpr int code = 'i' << 16 | 4; };
template <> struct Parameter<float> { static constexpr int code = 'f' << 16 | 4; };
struct Entry { void (*call)(void**); int max_threads, count, parameters[16]; };
template <class T> T take(void* argument) {
  T value;
  __builtin_memcpy(&value, argument, sizeof value);
  return value;
}
template <int... I> struct Indices {
  template <auto KERNEL_, class... P> static void call(void** arguments) { KERNEL_(take<P>(arguments[I])...); }
};
template <auto KERNEL_, class... P> constexpr Entry entry(void (*)(P...), int max_threads) {
  return {Indices<__integer_pack(int(sizeof...(P)))...>::template call<KERNEL_, P...>, max_threads, sizeof...(P), {Parameter<P>::code...}};
}
}  // namespace emulation

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

extern "C" {
float fabsf(float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float), copysignf(float, float);
float rintf(float), ceilf(float), sqrtf(float), exp2f(float), logf(float), powf(float, float);
}
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
template <class A, class B> void min(A, B) = delete;  // CUDA would compare mixed signs as unsigned
template <class A, class B> void max(A, B) = delete;
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf __builtin_expf
#define __sinf __builtin_sinf
#define __cosf __builtin_cosf
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(u32 bits) { return emulation::bits_as<float>(bits); }
inline u32 __float_as_uint(float value) { return emulation::bits_as<u32>(value); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((unsigned long long)high << 32 | low) >> (shift & 31); }
inline u32 __byte_perm(u32 a, u32 b, u32 selector) {
  unsigned long long bytes = (unsigned long long)b << 32 | a;
  auto byte = [&](int i) { return u32(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
  return byte(0) | byte(1) | byte(2) | byte(3);
}
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> void atomicAdd(T* address, T value) { *address += value; }
inline u32 atomicInc(u32* address, u32 limit) {
  u32 old = *address;
  *address = old >= limit ? 0 : old + 1;
  return old;
}

inline void __threadfence() {}
inline void __syncthreads() { emulation::meet(emulation::BLOCK, nullptr); }
inline void __syncwarp() { emulation::meet(emulation::WARP, nullptr); }
template <class T> T __shfl_sync(u32 mask, T value, int lane) {
  emulation::Shuffle share = {emulation::bits_as<u32>(value), mask, (u32)lane, 0};
  emulation::meet(emulation::SHUFFLE, &share);
  return emulation::bits_as<T>(share.result);
}
template <class T> T __shfl_xor_sync(u32 mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <class T> T& block_shared() {
  static char key;
  return *(T*)emulation::static_shared(&key, sizeof(T));
}
inline char* dynamic_shared() { return emulation::dynamic_shared; }

inline float from_half(u16 bits) { return emulation::half_values[bits]; }
inline u32 to_halves(double first, double second) {
  return emulation::round_to_half(first) | (u32)emulation::round_to_half(second) << 16;
}
inline u32 to_bfloats(float first, float second) {
  auto round = [](float x) { return x != x ? 0x7fff : (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16; };
  return round(first) | round(second) << 16;
}
inline u32 halves_fma(u32 a, u32 b, u32 c) {
  auto half = [&](int shift) { return (double)from_half(a >> shift) * from_half(b >> shift) + from_half(c >> shift); };
  return to_halves(half(0), half(16));
}
inline u32 halves_sub(u32 a, u32 b) { return halves_fma(b, 0xbc00bc00, a); }
inline u32 and_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }

template <bool BFLOAT> void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  emulation::Fragments share = {c, {a0, a1, a2, a3}, {b0, b1}};
  emulation::meet(BFLOAT ? emulation::MMA_BFLOAT : emulation::MMA_HALF, &share);
}
using emulation::commit_copies;
using emulation::copy_async;
template <int PENDING> void await_copies() { emulation::await_copies(PENDING); }
inline void prefetch(const void* address) { (void)*(const volatile char*)address; }
