// Everything that only a GPU can run: inline PTX and shared memory. The tests' host emulation replaces this
// header and no other. Pairs of 16-bit floats travel in a u32, the first in its low half.

#define DEVICE __device__ __forceinline__
#define OUTLINED __device__ __noinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;

// The block's one T.
template <class T> DEVICE T& block_shared() {
  __shared__ T value;
  return value;
}

// The bytes that the launch asked for.
DEVICE char* dynamic_shared() {
  extern __shared__ uint4 dynamic_vectors[];
  return (char*)dynamic_vectors;
}

DEVICE float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u32 to_halves(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE u32 to_bfloats(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE u32 halves_sub(u32 a, u32 b) {
  u32 pair;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

DEVICE u32 halves_fma(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// (a & mask) | b in one instruction. The compiler emits two when both mask and b are constants.
DEVICE u32 and_or(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// c[16, 8] += a[16, 16] * b[16, 8], across a warp. With g = lane / 4 and t = lane % 4, a lane holds
//   a0, a1: rows g, g + 8 at depths 2t and 2t + 1     a2, a3: the same rows at depths 2t + 8 and 2t + 9
//   b0: column g at depths 2t and 2t + 1              b1: column g at depths 2t + 8 and 2t + 9
//   c[0], c[1]: row g at columns 2t and 2t + 1        c[2], c[3]: the same of row g + 8
template <bool BFLOAT> DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "         \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (BFLOAT) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// Start copying 16 bytes from global to shared memory.
DEVICE void copy_async(void* target, const void* source) {
  u32 address = (u32)__cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
