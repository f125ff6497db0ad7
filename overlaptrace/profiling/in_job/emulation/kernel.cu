// A collective's footprint without its peers. Each block holds an SM, moves its part of the bytes
// through memory at the link's pace, and ends when the collective would. It needs no header.

typedef unsigned long long u64;

// kernel.py has the same three definitions.
enum Kind { BYTES, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64 };

// The target gets the source times the factor, repeated. With no target the source is only read.
struct Fill {
  char* target;
  const char* source;
  u64 target_bytes, source_bytes;
  float factor;
  short kind, clean;
  int own_copy;  // Unless negative, every other copy of the source varies from it.
};

struct Job {
  u64 time_ns, total_bytes, count;
  Fill fills[64];
};

struct Half { unsigned short bits; };
struct Brain { unsigned short bits; };

// What a thread loads at once.
template <typename T, int N>
struct alignas(sizeof(T) * N) Item { T parts[N]; };

const int THREADS = 544;
const int IN_FLIGHT = 8;
const float LARGEST_HALF = 65504.0f;

#ifdef __CUDA_ARCH__
__device__ inline u64 now() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

template <typename T>
__device__ inline T changed(T value, float factor, bool clean) {
  const bool is_float = T(0.5) != 0, is_plausible = value * value <= LARGEST_HALF * LARGEST_HALF;
  return is_float && clean && !is_plausible ? T(0) : T(value * T(factor));
}

__device__ inline Half changed(Half half, float factor, bool clean) {
  const float value = changed(from_half(half.bits), factor, clean);
  if (value > LARGEST_HALF) return {to_half(LARGEST_HALF)};
  return {to_half(value < -LARGEST_HALF ? -LARGEST_HALF : value)};
}

__device__ inline Brain changed(Brain brain, float factor, bool clean) {
  const float value = changed(__uint_as_float(unsigned(brain.bits) << 16), factor, clean);
  return {(unsigned short)(value == value ? (__float_as_uint(value) + 0x8000) >> 16 : 0x7fc0)};
}

__device__ inline bool coin(u64 place) {
  const unsigned mixed = unsigned(place) * 0x9e3779b1u;
  return (mixed ^ mixed >> 15) * 0x85ebca6bu >> 31;
}

__device__ inline void wait_until(u64 time) {
  while (now() < time) __nanosleep(200);
}

// Uses what was only read, or the compiler would not read it.
__device__ unsigned sink;

template <typename T, int N>
__device__ inline void keep(const Item<T, N>& item) {
  unsigned words[(sizeof(item) + 3) / 4] = {}, all = 0;
  memcpy(words, &item, sizeof(item));
  for (unsigned word : words) all ^= word;
  if (all == 0x5e && now() == 0) sink = all;
}

template <typename T, int N>
__device__ inline void move(const Fill& fill, u64 start, float ns_per_byte) {
  const auto* source = (const Item<T, N>*)fill.source;
  auto* target = (Item<T, N>*)fill.target;
  const u64 period = fill.source_bytes / sizeof(*source), count = fill.target_bytes / sizeof(*source);
  const unsigned stride = gridDim.x * blockDim.x, first = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned step = stride < period ? stride : stride % unsigned(period);
  u64 from = first < period ? first : first % unsigned(period);
  for (u64 at = first; at < count; at += IN_FLIGHT * stride) {
    wait_until(start + u64((at - first) * sizeof(*source) * ns_per_byte));
    Item<T, N> items[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
      items[k] = source[from];
      from += step;
      if (from >= period) from -= period;
    }
    if (!target) {
      for (const auto& item : items) keep(item);
      continue;
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
      const u64 to = at + k * stride;
      const bool varies = fill.own_copy >= 0 && to - fill.own_copy * period >= period;
      const float factor = !varies ? fill.factor : coin(to) ? 0.875f : 1.125f;
      if (factor != 1 || fill.clean)
        for (T& part : items[k].parts) part = changed(part, factor, fill.clean);
      if (to < count) target[to] = items[k];
    }
  }
}

template <typename T>
__device__ inline void move_as(const Fill& fill, u64 start, float ns_per_byte) {
  const u64 bits = u64(fill.target) | u64(fill.source) | fill.target_bytes | fill.source_bytes;
  if (bits % 16 == 0) move<T, 16 / sizeof(T)>(fill, start, ns_per_byte);
  else move<T, 1>(fill, start, ns_per_byte);
}

// NAME holds the collective, since in a CUDA graph a trace has nothing but the name.
extern "C" __global__ void __launch_bounds__(THREADS) NAME(const __grid_constant__ Job job) {
  const u64 start = now();
  // The last tenth is slack, for a block that others have kept from memory.
  const float ns_per_byte = job.total_bytes ? 0.9f * job.time_ns / job.total_bytes : 0;
  u64 moved = 0;
  for (u64 index = 0; index < job.count; index++) {
    const Fill fill = job.fills[index];
    const u64 begin = start + u64(moved * ns_per_byte);
    switch (fill.kind) {
      case BYTES: move_as<unsigned char>(fill, begin, ns_per_byte); break;
      case FLOAT16: move_as<Half>(fill, begin, ns_per_byte); break;
      case BFLOAT16: move_as<Brain>(fill, begin, ns_per_byte); break;
      case FLOAT32: move_as<float>(fill, begin, ns_per_byte); break;
      case FLOAT64: move<double, 1>(fill, begin, ns_per_byte); break;
      case INT32: move<unsigned, 1>(fill, begin, ns_per_byte); break;
      case INT64: move<u64, 1>(fill, begin, ns_per_byte); break;
    }
    moved += fill.target_bytes;
  }
  wait_until(start + job.time_ns);
}
