// Attention over paged keys and values: the page write, single tokens, and prompt chunks.
#include "attention.cuh"

struct Rotary {
  const float* frequencies;
  const float* norms[2];  // of queries and keys, or null
  float epsilons[2];
  float gain;
  int width;  // of a row of [queries | keys | values]
};

// A lane's channels (lane, lane + 32, ...) of a head, normalised and turned.
DEVICE void turn(const float* head, const Rotary& rotary, bool is_key, int position, float (&x)[BLOCKS]) {
  const float* norm = is_key ? rotary.norms[1] : rotary.norms[0];
  float squares = 0.0f;
  UNROLL for (int i = 0; i < BLOCKS; i++) {
    int channel = lane_id() + 32 * i, partner = (channel + HEAD_SIZE / 2) % HEAD_SIZE;
    float own = head[channel], other = head[partner];
    squares += own * own;
    if (norm) own *= norm[channel], other *= norm[partner];
    // The fast sine is only accurate near zero, so whole turns go first, with 2 pi in two parts.
    float angle = __fmul_rn(position, rotary.frequencies[channel % (HEAD_SIZE / 2)]), turns = rintf(angle * 0.15915494f);
    angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    x[i] = (own * __cosf(angle) + (channel < HEAD_SIZE / 2 ? -other : other) * __sinf(angle)) * rotary.gain;
  }
  if (!norm) return;
  float scale = rsqrtf(warp_reduce(squares, Sum()) / HEAD_SIZE + (is_key ? rotary.epsilons[1] : rotary.epsilons[0]));
  UNROLL for (int i = 0; i < BLOCKS; i++) x[i] *= scale;
}

DEVICE void rotate(float (&x)[BLOCKS]) {
  mix_registers<1, ROTATION / 32>(x);
  mix_lanes<32>(x);
}

DEVICE void store_query(const Layer& layer, i64 query, float (&x)[BLOCKS]) {
  float largest = 0.0f;
  UNROLL for (int i = 0; i < BLOCKS; i++) largest = fmaxf(largest, fabsf(x[i]));
  float unit = half_unit(warp_reduce(largest, Max()));
  int lane = lane_id();
  if (lane == 0) layer.query_factors[query] = unit * (1.44269504f / sqrtf(HEAD_SIZE));
  u16* target = layer.queries + query * QUERY_STRIDE + (lane & 28) + lane % 2 * 2 + lane / 2 % 2;
  UNROLL for (int copy = 0; copy < QUERY_STRIDE; copy += HEAD_SIZE) {
    if (copy) rotate(x);
    UNROLL for (int i = 0; i < BLOCKS; i++) target[copy + 32 * i] = to_half(x[i] * (1.0f / unit));
  }
}

DEVICE void store_in_tile(Tile tile, int first, int stride, const float (&x)[BLOCKS]) {
  UNROLL for (int i = 0; i < BLOCKS; i++) {
    int index = first + (lane_id() + 32 * i) * stride;
    if (tile.scheme == FLOAT32) ((float*)tile.data)[index] = x[i];
    else ((u16*)tile.data)[index] = to_half(fabsf(x[i]) > 65504.0f ? copysignf(65504.0f, x[i]) : x[i]);
  }
}

constexpr int STORE_WARPS = 8;

struct Energies {
  float values[STORE_WARPS][HEAD_SIZE];
};

// A block per KV head and run within one page, so that it alone adds to the page's statistics. A warp takes a head.
KERNEL(32 * STORE_WARPS, 1) store(Layer layer, const Run* runs, const float* source, Rotary rotary) {
  Run run = runs[blockIdx.x];
  if (!run.count) return;
  int head = blockIdx.y, page = layer.pages[run.pages + run.position / PAGE_TOKENS];
  Tile keys = layer.tile(page, head, KEYS), values = layer.tile(page, head, VALUES);
  float energy[BLOCKS] = {};
  for (int job = warp_id(); job < run.count * (GROUP + 2); job += STORE_WARPS) {
    int token = run.token + job / (GROUP + 2), position = run.position + job / (GROUP + 2), member = job % (GROUP + 2);
    int index = member < GROUP ? head * GROUP + member : member * layer.kv_heads + head;
    const float* vector = source + (i64)token * rotary.width + index * HEAD_SIZE;
    float x[BLOCKS];
    if (member <= GROUP) turn(vector, rotary, member == GROUP, position, x);
    if (member < GROUP) {
      UNROLL for (int i = 0; i < BLOCKS; i++) energy[i] += x[i] * x[i];
      store_query(layer, layer.query(token, head, member), x);
    } else if (member == GROUP) {
      store_in_tile(keys, position % PAGE_TOKENS, PAGE_TOKENS, x);
    } else {
      UNROLL for (int i = 0; i < BLOCKS; i++) x[i] = vector[lane_id() + 32 * i];
      rotate(x);
      store_in_tile(values, position % PAGE_TOKENS * HEAD_SIZE, 1, x);
    }
  }
  if (!layer.statistics_at) return;
  auto& energies = block_shared<Energies>().values;
  UNROLL for (int i = 0; i < BLOCKS; i++) energies[warp_id()][lane_id() + 32 * i] = energy[i];
  __syncthreads();
  if (threadIdx.x >= HEAD_SIZE / 2) return;
  float sum = 0.0f;
  UNROLL for (int warp = 0; warp < STORE_WARPS; warp++)
    sum += energies[warp][threadIdx.x] + energies[warp][threadIdx.x + HEAD_SIZE / 2];
  bool fresh = run.position % PAGE_TOKENS == 0;
  float *stored = layer.energy(page, head) + threadIdx.x, *reach = layer.reach(page, head);
  *stored = sum / (2 * GROUP) + (fresh ? 0.0f : *stored);
  if (threadIdx.x == 0)
    *reach = (run.position / PAGE_TOKENS <= NEAR_PAGES ? run.count * EARLY_REACH : 0.0f) + (fresh ? 0.0f : *reach);
}

constexpr int DECODE_HALVES = GROUP > 8 ? 2 : 1, DECODE_ROWS = GROUP < 16 ? GROUP : 16;
constexpr int PASSES = (GROUP + 15) / 16;  // over each page: one, unless more than 16 heads share it

// A row's result over some of its pages. A whole one is [DECODE_ROWS].
struct alignas(16) Partial {
  float sums[HEAD_SIZE];
  Totals totals;
};

// Joins `count` results, and calls `emit(row, channel, sum, totals)` once for each value.
template <class Load, class Emit> DEVICE void merge(const Partial* parts, int count, int rows, Load load, Emit emit) {
  for (int item = threadIdx.x; item < rows * HEAD_SIZE; item += blockDim.x) {
    int row = item / HEAD_SIZE, channel = item % HEAD_SIZE;
    Totals totals;
    float sum = 0.0f;
    _Pragma("unroll 4") for (int i = 0; i < count; i++) {
      const Partial& part = parts[i * DECODE_ROWS + row];
      Totals own = {load(part.totals.best), load(part.totals.weight), load(part.totals.distant)};
      float top = fmaxf(totals.best, own.best);
      sum = sum * totals.raise(top) + load(part.sums[channel]) * own.raise(top);
      totals.weight += own.weight, totals.distant += own.distant;
    }
    emit(row, channel, sum, totals);
  }
}

// One token per run. The grid is (run, KV head and pass, split of the context). Each warp takes whole pages, and
// unpacks them from global memory straight into mma operands, once for all the query heads that share them.
KERNEL(32 * DECODE_WARPS, DECODE_BLOCKS) attend_decode(Layer layer, const Run* runs, Partial* partials, u32* counters) {
  Run run = runs[blockIdx.x];
  int begin = layer.first_page(run.position), end = run.position / PAGE_TOKENS + 1;
  int splits = min((int)gridDim.z, ceil_div(end - begin, DECODE_WARPS)), split = blockIdx.z;
  if (!run.count || split >= splits) return;
  int head = blockIdx.y / PASSES, first_member = blockIdx.y % PASSES * 16, rows = min(GROUP - first_member, 16);
  i64 query = layer.query(run.token, head, first_member);
  Softmax<DECODE_HALVES> softmax;
  UNROLL for (int half = 0; half < DECODE_HALVES; half++)
    softmax.start(half, layer, query + min(lane_id() / 4 + 8 * half, rows - 1), run.position);

  int page = begin + split * DECODE_WARPS + warp_id(), stride = splits * DECODE_WARPS;
  auto id_of = [&](int index) { return layer.pages[run.pages + min(index, end - 1)]; };
  auto warm = [&](int id) { layer.tile(id, head, KEYS).warm(), layer.tile(id, head, VALUES).warm(); };
  if (page < end) warm(id_of(page));
  for (; page < end; page += stride) {
    int id = id_of(page), tokens = run.position + 1 - page * PAGE_TOKENS;
    Tile keys = layer.tile(id, head, KEYS);
    Sums scores[DECODE_HALVES][2];
    float unit;
    read_tile<KEYS>(keys, tokens, layer.basis(head), [&](const auto& read) {
      unit = read.unit;
      softmax.multiply_keys(scores, keys.scheme, read);
    });
    if (page + stride < end) warm(id_of(page + stride));
    softmax.weigh(scores, unit, page, layer.window);
    read_tile<VALUES>(layer.tile(id, head, VALUES), tokens, nullptr,
                      [&](const auto& read) { softmax.multiply_values(read.unit, read); });
  }

  Partial* staged = (Partial*)dynamic_shared();
  UNROLL for (int half = 0; half < DECODE_HALVES; half++) {
    int row = lane_id() / 4 + 8 * half;
    Partial& part = staged[warp_id() * DECODE_ROWS + min(row, rows - 1)];
    Totals totals = softmax.finish(half, row < rows ? part.sums : nullptr, false);
    if (row < rows && lane_id() % 4 == 0) part.totals = totals;
  }
  __syncthreads();
  int group = blockIdx.x * gridDim.y + blockIdx.y;
  partials += (i64)group * gridDim.z * DECODE_ROWS;
  auto conclude = [&](int row, int channel, float sum, const Totals& totals) {
    layer.out[(query + row) * HEAD_SIZE + channel] = sum / totals.weight;
    if (channel == 0) totals.add_reach(layer.reach(id_of(end), head));
  };
  auto pass_on = [&](int row, int channel, float sum, const Totals& totals) {
    if (splits == 1) return conclude(row, channel, sum, totals);
    Partial& part = partials[split * DECODE_ROWS + row];
    part.sums[channel] = sum;
    if (channel == 0) part.totals = totals;
  };
  merge(staged, DECODE_WARPS, rows, [](const float& value) { return value; }, pass_on);
  if (splits > 1 && arrives_last(counters + group, splits))
    merge(partials, splits, rows, [](const float& value) { return __ldcg(&value); }, conclude);
}

// The block decodes a tile once into shared memory, as [step][block][mma][lane]. Returns its unit.
template <Kind KIND> DEVICE float share_tile(Tile tile, int tokens, const float* basis, uint4* staged) {
  constexpr int WIDE = Shape<KIND>::WIDTH / 32;
  float unit;
  read_tile<KIND>(tile, tokens, basis, [&](const auto& read) {
    unit = read.unit;
    UNROLL for (int start = 0; start < HEAD_SIZE / 8; start += PROMPT_WARPS) {
      int i = start + warp_id();
      if (HEAD_SIZE / 8 % PROMPT_WARPS && i >= HEAD_SIZE / 8) break;  // a test here keeps the loads apart
      Quad quad = read(i / WIDE, i % WIDE);
      staged[i * 64 + lane_id()] = make_uint4(quad.even[0], quad.even[1], quad.odd[0], quad.odd[1]);
      staged[i * 64 + 32 + lane_id()] = make_uint4(quad.even[2], quad.even[3], quad.odd[2], quad.odd[3]);
    }
  });
  return unit;
}

DEVICE Quad shared_quad(const uint4* staged, int index) {
  uint4 a = staged[index * 64 + lane_id()], b = staged[index * 64 + 32 + lane_id()];
  return {{a.x, a.y, b.x, b.y}, {a.z, a.w, b.z, b.w}};
}

// The grid is (run, KV head). A block takes 16 rows per warp, a row being one query head of one token.
KERNEL(32 * PROMPT_WARPS, 1) attend_prompt(Layer layer, const Run* runs) {
  Run run = runs[blockIdx.x];
  int head = blockIdx.y, last_row = min(run.row + 16 * PROMPT_WARPS, run.count * GROUP) - 1;
  int row = run.row + 16 * warp_id() + lane_id() / 4, last_position = run.position + last_row / GROUP;
  auto query_of = [&](int r) { return layer.query(run.token + r / GROUP, head, r % GROUP); };
  Softmax<2> softmax;
  UNROLL for (int half = 0; half < 2; half++) {
    int own = min(row + 8 * half, last_row);
    softmax.start(half, layer, query_of(own), run.position + own / GROUP);
  }
  uint4 *keys = (uint4*)dynamic_shared(), *values = keys + HEAD_SIZE * PAGE_TOKENS / 8;
  int end = last_position / PAGE_TOKENS + 1;
  for (int page = layer.first_page(run.position + run.row / GROUP); page < end; page++) {
    int id = layer.pages[run.pages + page], tokens = last_position + 1 - page * PAGE_TOKENS;
    Tile key_tile = layer.tile(id, head, KEYS), value_tile = layer.tile(id, head, VALUES);
    __syncthreads();
    float key_unit = share_tile<KEYS>(key_tile, tokens, layer.basis(head), keys);
    float value_unit = share_tile<VALUES>(value_tile, tokens, nullptr, values);
    __syncthreads();
    if (warp_id() < 2 && page + 1 < end) layer.tile(layer.pages[run.pages + page + 1], head, (Kind)warp_id()).warm();
    if (run.row + 16 * warp_id() > last_row) continue;
    Sums scores[2][2];
    softmax.multiply_keys(scores, key_tile.scheme, [&](int step, int block) { return shared_quad(keys, step * 2 + block); });
    softmax.weigh(scores, key_unit, page, layer.window);
    softmax.multiply_values(value_unit, [&](int step, int block) { return shared_quad(values, step * BLOCKS + block); });
  }
  UNROLL for (int half = 0; half < 2; half++) {
    int own = row + 8 * half;
    Totals totals = softmax.finish(half, own <= last_row ? layer.out + query_of(own) * HEAD_SIZE : nullptr, true);
    if (own <= last_row && lane_id() % 4 == 0)
      totals.add_reach(layer.reach(layer.pages[run.pages + softmax.positions[half] / PAGE_TOKENS], head));
  }
}
