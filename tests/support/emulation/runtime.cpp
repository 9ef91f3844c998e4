// Runs a kernel's blocks one after another, and a block's threads as fibers.
//
// Each warp runs as far as it can, to a block barrier, before the next one starts, and each lane likewise to its
// warp's next meeting. Run in both orders, code that lacks a barrier reads what has not been written yet: and
// shared memory starts as NaN, as does the target of an asynchronous copy until it is waited for.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <vector>

#include "cuda.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
char* dynamic_shared;
float half_values[1 << 16];

namespace {
constexpr int STACK_BYTES = 1 << 16, SHARED_BYTES = 1 << 18, GUARD_BYTES = 1 << 20, STATIC_LIMIT = 48 << 10;

struct Copy { void* target; const void* source; int group; };
struct Thread {
  jmp_buf resume;
  char* stack;
  bool started, done;
  Meeting meeting;
  void* share;
  std::deque<Copy> copies;
  int committed;
};
struct Variable { const void* key; char* place; };

Thread threads[1024], *current;
jmp_buf scheduler;
sigjmp_buf abandon;
const Entry* kernel;
void** arguments;
const char* failure;
std::vector<Variable> variables;
alignas(16) char static_bytes[STATIC_LIMIT];
int static_used, static_room;

[[noreturn]] void fail(const char* message) {
  failure = message;
  siglongjmp(abandon, 1);
}

void on_signal(int number) {
  fail(number == SIGSEGV || number == SIGBUS ? "an access outside any buffer"
       : number == SIGFPE                    ? "a division by zero"
                                             : "a misaligned access, or an index outside an array");
}

void yield() {
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void thread_main() {
  for (;;) {
    kernel->call(arguments);
    if (!current->copies.empty()) fail("a thread ended with a copy in flight");
    current->done = true;
    yield();
  }
}

// ucontext only starts a fiber: its switches make a system call each, and _longjmp's make none.
__attribute__((noinline)) void resume(int index) {
  current = &threads[threadIdx.x = index];
  if (_setjmp(scheduler)) return;
  if (current->started) _longjmp(current->resume, 1);
  if (!current->stack) current->stack = new char[STACK_BYTES];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = current->stack, context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, thread_main, 0);
  current->started = true;
  setcontext(&context);
}

// The fragment layouts of mma.m16n8k16, from "Matrix Fragments for mma.m16n8k16 with floating point type" in
// the PTX manual. Element i of a fragment is half i % 2 of register i / 2.
void multiply(Thread* warp, bool bfloat) {
  float a[16][16], b[16][8], product[16][8] = {};
  auto element = [&](const u32* registers, int i) {
    u16 bits = registers[i / 2] >> 16 * (i % 2);
    return bfloat ? bits_as<float>((u32)bits << 16) : half_values[bits];
  };
  for (int lane = 0; lane < 32; lane++) {
    const Fragments& own = *(Fragments*)warp[lane].share;
    int group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++)
      a[i < 2 || (4 <= i && i < 6) ? group : group + 8][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = element(own.a, i);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = element(own.b, i);
  }
  for (int row = 0; row < 16; row++)
    for (int k = 0; k < 16; k++)
      for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 4; i++)
      ((Fragments*)warp[lane].share)->c[i] += product[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
}

// Returns whether the warp has ended, as opposed to reaching a block barrier.
bool run_warp(int first, bool backwards) {
  Thread* warp = threads + first;
  for (;;) {
    for (int i = 0; i < 32; i++) resume(first + (backwards ? 31 - i : i));
    for (int lane = 1; lane < 32; lane++)
      if (warp[lane].done != warp->done || (!warp->done && warp[lane].meeting != warp->meeting))
        fail("the lanes of a warp reached different barriers");
    if (warp->done || warp->meeting == BLOCK) return warp->done;
    if (warp->meeting == MMA_HALF || warp->meeting == MMA_BFLOAT) multiply(warp, warp->meeting == MMA_BFLOAT);
    for (int lane = 0; lane < 32 && warp->meeting == SHUFFLE; lane++) {
      Shuffle& own = *(Shuffle*)warp[lane].share;
      if (own.mask != ~0u || own.lane >= 32) fail("only shuffles within a whole warp are emulated");
      own.result = ((Shuffle*)warp[own.lane].share)->value;
    }
  }
}

void run_block(int shared, bool backwards) {
  int warps = blockDim.x / 32;
  memset(dynamic_shared, 0xff, shared);
  variables.clear(), static_used = 0;
  for (u32 i = 0; i < blockDim.x; i++) threads[i].done = false, threads[i].committed = 0;
  for (int ended = 0; !ended;) {
    for (int i = 0; i < warps; i++) ended += run_warp(32 * (backwards ? warps - 1 - i : i), backwards);
    if (ended && ended < warps) fail("some warps ended while others waited at a barrier");
  }
}

char* guarded_end() {
  char* region = (char*)mmap(nullptr, SHARED_BYTES + GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(region, SHARED_BYTES, PROT_READ | PROT_WRITE);
  for (u32 bits = 0; bits < 1 << 16; bits++) {
    u32 rest = bits & 0x7fff;
    float size = rest >= 0x7c00 ? bits_as<float>(rest << 13 | 0x7f800000) : bits_as<float>(rest << 13) * 0x1p112f;
    half_values[bits] = bits >> 15 ? -size : size;
  }
  return region + SHARED_BYTES;
}
char* const shared_end = guarded_end();
}  // namespace

void meet(Meeting kind, void* share) {
  current->meeting = kind, current->share = share;
  yield();
}

char* static_shared(const void* key, int size) {
  for (const Variable& variable : variables)
    if (variable.key == key) return variable.place;
  char* place = static_bytes + static_used;
  if ((static_used += (size + 15) / 16 * 16) > static_room) fail("the block needs more shared memory than there is");
  memset(place, 0xff, size);
  variables.push_back({key, place});
  return place;
}

// Adding a power of two leaves just float16's bits, rounded to even, at the bottom of the sum.
u16 round_to_half(double value) {
  typedef unsigned long long u64;
  u16 sign = bits_as<u64>(value) >> 48 & 0x8000;
  double size = __builtin_fabs(value);
  if (!(size < 65520)) return size != size ? 0x7fff : sign | 0x7c00;
  u64 exponent = max(int(bits_as<u64>(size) >> 52), 1023 - 14);
  return sign | (((exponent - (1023 - 14)) << 10) + (u16)bits_as<u64>(size + bits_as<double>((exponent + 42) << 52)));
}

void copy_async(void* target, const void* source) {
  if (((size_t)target | (size_t)source) % 16) fail("a misaligned asynchronous copy");
  memset(target, 0xff, 16);
  current->copies.push_back({target, source, current->committed});
}

void commit_copies() { current->committed++; }

void await_copies(int pending) {
  for (auto& copies = current->copies; !copies.empty() && copies[0].group < current->committed - pending; copies.pop_front())
    memcpy(copies[0].target, copies[0].source, 16);
}

// `shape` is the grid's three sizes, threads, shared bytes, the limit on those, and whether to run backwards.
// Returns null, or what went wrong.
extern "C" const char* launch(const Entry* entry, void** values, const int* shape) {
  static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  static struct sigaction previous[5];
  struct sigaction action = {};
  action.sa_handler = on_signal;
  kernel = entry, arguments = values, failure = nullptr;
  gridDim = {(u32)shape[0], (u32)shape[1], (u32)shape[2]}, blockDim = {(u32)shape[3], 1, 1};
  dynamic_shared = shared_end - (shape[4] + 15) / 16 * 16;
  static_room = min(STATIC_LIMIT, shape[5] - shape[4]);
  for (int i = 0; i < 5; i++) sigaction(signals[i], &action, previous + i);
  if (sigsetjmp(abandon, 1)) {
    for (Thread& thread : threads) thread.started = false, thread.copies.clear();
  } else {
    u32 blocks = gridDim.x * gridDim.y * gridDim.z;
    for (u32 i = 0; i < blocks; i++) {
      u32 block = shape[6] ? blocks - 1 - i : i;
      blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
      run_block(shape[4], shape[6]);
    }
  }
  for (int i = 0; i < 5; i++) sigaction(signals[i], previous + i, nullptr);
  return failure;
}
}  // namespace emulation
