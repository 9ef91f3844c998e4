// Upkeep of the arena and its directory: assigning, moving and ageing tiles.
#include "tiles.cuh"

// A block per page.
KERNEL(128, 1) assign(i64* directory, int tiles, const int* pages, const i64* entries) {
  for (int tile = threadIdx.x; tile < tiles; tile += 128)
    directory[(i64)pages[blockIdx.x] * tiles + tile] = entries[(i64)blockIdx.x * tiles + tile];
}

// A block per (source, target, size).
KERNEL(128, 1) move_ranges(char* arena, const i64* ranges) {
  const i64* range = ranges + 3 * blockIdx.x;
  const uint4* source = (const uint4*)(arena + range[0]);
  uint4* target = (uint4*)(arena + range[1]);
  for (i64 i = threadIdx.x; i < range[2] / 16; i += 128) target[i] = source[i];
}

struct Ladder {
  float max_error, reach_exponent;
  int statistics_at;  // from the start of the page's key tile
  u8 tags[16];        // M0 modes, ended by 0
};

// A row's cells and levels. This follows `codec._fit_uniform`.
struct Fit {
  float half, middle, density, scale, centre;

  DEVICE float code(float x) const { return fminf(fmaxf(rintf((x - middle) * density + half), 0.0f), 2.0f * half); }

  DEVICE Fit(const u16* row, int width, float low, float high, int bits, bool affine) {
    if (!affine) high = fmaxf(high, -low), low = -high;
    half = ((1 << bits) - 1) * 0.5f, middle = (high + low) / 2, density = high > low ? (1 << bits) / (high - low) : 0.0f;
    float levels = 0.0f, values = 0.0f, squares = 0.0f, products = 0.0f;
    for (int j = 0; j < width; j++) {
      float x = from_half(row[j]), level = code(x) - half, value = x - middle;
      levels += level, values += value, squares += value * value, products += level * value;
    }
    float mean_level = affine ? levels / width : 0.0f, mean_value = affine ? values / width : 0.0f;
    float covariance = products / width - mean_level * mean_value;
    scale = from_half(to_half(covariance > 0.0f ? (squares / width - mean_value * mean_value) / covariance : 0.0f));
    centre = from_half(to_half(middle + mean_value - scale * mean_level));
  }
};

struct StagedTile {
  u16 values[(HEAD_SIZE + 2) * (PAGE_TOKENS + 2)];  // rows are an odd number of words apart, to spread banks
};

// Encodes a float16 tile, in place, in the first mode that meets the budget. A thread fits a row.
// Returns its tag, or 0 if it stays as it is.
template <Kind KIND> DEVICE int climb(char* data, const float* statistics, const Ladder& ladder, int& reasons) {
  constexpr int DEPTH = Shape<KIND>::DEPTH, WIDTH = Shape<KIND>::WIDTH, STRIDE = WIDTH + 2;
  u16* staged = block_shared<StagedTile>().values;
  for_each_loaded<16>(threadIdx.x, DEPTH * WIDTH, blockDim.x, [&](int i) { return ((const u16*)data)[i]; },
                      [&](int i, u16 value) { staged[i / WIDTH * STRIDE + i % WIDTH] = value; });
  __syncthreads();
  bool owns = threadIdx.x < DEPTH;
  u16* row = staged + threadIdx.x % DEPTH * STRIDE;
  float low = INFINITE, high = -INFINITE, squares = 0.0f;
  for (int j = 0; j < WIDTH; j++) {
    float x = from_half(row[j]);
    low = fminf(low, x), high = fmaxf(high, x), squares += x * x;
  }
  // What a row's summed squared error adds to the square of `planner.tile_error`.
  float weight = KIND == KEYS ? statistics[threadIdx.x % (HEAD_SIZE / 2)] / (PAGE_TOKENS * WIDTH * DEPTH)
                              : 1.0f / fmaxf(block_reduce(owns ? squares : 0.0f, Sum()), 1e-30f);
  float reach = powf((statistics[HEAD_SIZE / 2] / PAGE_TOKENS + REACH_FLOOR) / TYPICAL_REACH, ladder.reach_exponent);
  for (const u8* tag = ladder.tags; *tag; tag++) {
    int bits = *tag & 15;
    bool affine = *tag >> 4 == AFFINE;
    Fit fit(row, WIDTH, low, high, bits, affine);
    float error = 0.0f;
    for (int j = 0; j < WIDTH; j++) {
      float x = from_half(row[j]), miss = x - (fit.scale * (fit.code(x) - fit.half) + fit.centre);
      error += miss * miss;
    }
    error = reach * sqrtf(block_reduce(owns ? error * weight : 0.0f, Sum()));
    if (!(error < INFINITE) || error > ladder.max_error) {
      reasons |= error < INFINITE ? OVER_ERROR_BUDGET : OUT_OF_RANGE;
      continue;
    }
    int words = DEPTH * bits / 32 * WIDTH;
    if (owns) {
      for (int j = 0; j < WIDTH; j++) row[j] = fit.code(from_half(row[j]));
      u16* factors = (u16*)data + 2 * words + threadIdx.x;
      factors[0] = to_half(fit.scale);
      if (affine) factors[DEPTH] = to_half(fit.centre);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < words; i += blockDim.x) {
      int start = i / WIDTH * 32;
      u32 word = 0;
      for (int r = start / bits; r * bits < start + 32; r++) {
        u32 code = staged[r * STRIDE + i % WIDTH];
        word |= r * bits < start ? code >> (start - r * bits) : code << (r * bits - start);
      }
      ((u32*)data)[i] = word;
    }
    return *tag;
  }
  return 0;
}

// The grid is (page, tile), with a thread per row of the deeper tile. `choices` is [page][tile][tag, reasons].
KERNEL(256, 1) age(char* arena, i64* directory, const int* pages, const Ladder* ladders, u8* choices) {
  i64* entry = directory + (i64)pages[blockIdx.x] * gridDim.y + blockIdx.y;
  const Ladder& ladder = ladders[blockIdx.y];
  int tag = 0, reasons = 0;
  if (ladder.tags[0]) {
    char* data = Tile(arena, *entry).data;
    int kind = blockIdx.y % 2;
    const float* statistics = (const float*)(Tile(arena, entry[-kind]).data + ladder.statistics_at);
    tag = kind == KEYS ? climb<KEYS>(data, statistics, ladder, reasons) : climb<VALUES>(data, statistics, ladder, reasons);
  }
  if (threadIdx.x) return;
  *entry |= tag;
  choices += 2 * (blockIdx.x * gridDim.y + blockIdx.y);
  choices[0] = *entry, choices[1] = reasons;
}
