// Sampling, a block per output. Nothing is sorted: a cut is found by radix selection on the logits' bits, and the
// drawn token by narrowing down on the running sum. Logits are adjusted in place and then put back.
#include "common.cuh"

struct Adjustment {
  int id;
  float scale, shift;  // `scale` holds the model's own logit while it is displaced
};

struct Draw {
  Adjustment* adjustments;
  const u32* mask;  // or null
  float temperature, top_p, min_p, uniform;
  int top_k, forced, logprobs, adjustment_count;
};

struct Scores {
  float logprob;
  int top_ids[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
};

struct Best {
  float value;
  int id;
};

constexpr int LOADS = 8;  // in flight per thread

template <class Load, class Visit> DEVICE void for_each_id(int count, Load load, Visit visit) {
  for_each_loaded<LOADS>(threadIdx.x, count, blockDim.x, load, visit);
}

// This thread's best that ranks below `after`. Ties go to the lowest id.
template <class Logit> DEVICE Best own_best(int count, Logit logit, Best after = {INFINITE, -1}) {
  Best best = {-INFINITE, count};
  for_each_id(count, logit, [&](int id, float value) {
    bool below = value < after.value || (value == after.value && id > after.id);
    if (below && (value > best.value || best.id == count)) best = {value, id};
  });
  return best;
}

DEVICE Best block_best(Best own, int count) {
  float value = block_reduce(own.value, Max());
  return {value, block_reduce(own.value == value ? own.id : count, Min())};
}

// The first index at which the running sum of `weight` exceeds `target`, else the last with any weight.
// `target` is left less the weight before that index.
template <class T, class Weight> DEVICE int locate(int count, T& target, Weight weight) {
  T* sums = block_shared<PerWarp<T>>().values;
  int begin = 0;
  while (count > 1) {
    int width = ceil_div(count, warp_count()), chosen = 0;
    T sum = 0, before = 0;
    for_each_loaded<LOADS>(begin + warp_id() * width + lane_id(), begin + min(count, (warp_id() + 1) * width), 32, weight,
                           [&](int, T own) { sum += own; });
    sum = warp_reduce(sum, Sum());
    __syncthreads();
    if (lane_id() == 0) sums[warp_id()] = sum;
    __syncthreads();
    sum = 0;
    for (int warp = 0; warp < warp_count() && sum <= target; warp++) {
      if (sums[warp] > 0) chosen = warp, before = sum;
      sum += sums[warp];
    }
    target -= before, begin += chosen * width, count = min(width, count - chosen * width);
  }
  return begin;
}

// Ascends as the value descends.
DEVICE u32 rank_of(float value) {
  u32 bits = __float_as_uint(value == 0.0f ? 0.0f : value);
  return bits >> 31 ? bits : ~bits & 0x7fffffffu;
}

struct Histogram {
  u32 bins[2048];
};

// The rank of the logit at which the running weight, best first, exceeds `target`. Weights are integers, so the
// order in which threads add them cannot change the answer.
template <class Logit, class Weight> DEVICE u32 find_cut(int count, Logit logit, u32 target, Weight weight) {
  u32* bins = block_shared<Histogram>().bins;
  u32 prefix = 0, known = 0;
  _Pragma("unroll 1") for (int pass = 0; pass < 3; pass++) {
    int shift = max(21 - 11 * pass, 0), size = pass < 2 ? 2048 : 1024;
    __syncthreads();
    for (int bin = threadIdx.x; bin < size; bin += blockDim.x) bins[bin] = 0;
    __syncthreads();
    for_each_id(count, logit, [&](int, float value) {
      u32 rank = rank_of(value), own = (rank & known) == prefix ? weight(value) : 0;
      if (own) atomicAdd(&bins[rank >> shift & (size - 1)], own);
    });
    __syncthreads();
    prefix |= (u32)locate(size, target, [&](int bin) { return bins[bin]; }) << shift;
    known = ~0u << shift;
  }
  return prefix;
}

template <class Term> DEVICE float sum_over(int count, Term term) {
  float sum = 0.0f;
  for_each_id(count, term, [&](int, float value) { sum += value; });
  return block_reduce(sum, Sum());
}

DEVICE int choose(const float* logits, int count, const Draw& draw) {
  auto logit = [&](int id) {  // fminf turns a NaN into its ceiling. A branch here would keep the loads apart.
    u32 allowed = draw.mask ? __ldg(draw.mask + (u32)id / 32) : ~0u;
    return fminf(logits[id], allowed >> (id & 31) & 1 ? INFINITE : -INFINITE);
  };
  Best best = block_best(own_best(count, logit), count);
  if (fabsf(best.value) == INFINITE) return -1;
  if (draw.temperature < 1e-30f) return best.id;
  float coldness = 1.0f / draw.temperature, floor = 0.0f;
  u32 cut = ~0u;
  auto share = [&](float value) {
    float own = __expf((value - best.value) * coldness);
    return rank_of(value) <= cut && own >= floor ? own : 0.0f;
  };
  auto share_of = [&](int id) { return share(logit(id)); };
  if (draw.top_k > 0 && draw.top_k < count) cut = find_cut(count, logit, draw.top_k - 1, [](float) { return 1u; });
  if (draw.top_p < 1.0f) {
    float whole = 2147483648.0f, scale = whole / sum_over(count, share_of);
    u32 target = (u32)fmaxf(ceilf(draw.top_p * whole), 1.0f) - 1;
    cut = find_cut(count, logit, target, [&](float value) { return (u32)rintf(share(value) * scale); });
  }
  floor = draw.min_p;
  float target = draw.uniform * sum_over(count, share_of);
  return locate(count, target, share_of);
}

KERNEL(1024, 1) sample(float* logits, int count, const Draw* draws, int* tokens, Scores* all_scores) {
  Draw draw = draws[blockIdx.x];
  logits += (i64)blockIdx.x * count;
  int token = draw.forced;
  if (token < 0) {
    for (int i = threadIdx.x; i < draw.adjustment_count; i += blockDim.x) {
      Adjustment& change = draw.adjustments[i];
      float own = logits[change.id];
      logits[change.id] = (own > 0.0f ? own / change.scale : own * change.scale) + change.shift;
      change.scale = own;
    }
    __syncthreads();
    token = choose(logits, count, draw);
    __syncthreads();
    for (int i = threadIdx.x; i < draw.adjustment_count; i += blockDim.x)
      logits[draw.adjustments[i].id] = draw.adjustments[i].scale;
    __syncthreads();
  }
  if (threadIdx.x == 0) tokens[blockIdx.x] = token;
  if (draw.logprobs < 0 || token < 0) return;

  Scores& scores = all_scores[blockIdx.x];
  auto logit = [&](int id) { return fmaxf(logits[id], -INFINITE); };
  Best own = own_best(count, logit), best = block_best(own, count);
  float largest = best.value, rest = logf(sum_over(count, [&](int id) { return __expf(logit(id) - largest); }));
  if (threadIdx.x == 0) scores.logprob = logit(token) - largest - rest;
  for (int place = 0; place < min(draw.logprobs, count); place++) {
    if (place) {
      if (own.id == best.id) own = own_best(count, logit, best);
      best = block_best(own, count);
    }
    if (threadIdx.x == 0) scores.top_ids[place] = best.id, scores.top_logprobs[place] = best.value - largest - rest;
  }
}
