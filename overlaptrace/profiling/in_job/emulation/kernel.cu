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
  double factor;
  int kind, clean;
};

struct Job {
  u64 time_ns, total_bytes, count;
  Fill fills[64];
};

struct alignas(16) Word {
  u64 low, high;
};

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
__device__ inline T adjusted(T value, const Fill& fill) {
  const bool is_plausible = value >= -LARGEST_HALF && value <= LARGEST_HALF;
  return fill.clean && !is_plausible ? T(0) : value * T(fill.factor);
}

template <typename T, typename Item, typename Function>
__device__ inline void for_each(Item& item, Function change) {
  if constexpr (sizeof(Item) >= sizeof(T)) {
    T parts[sizeof(Item) / sizeof(T)];
    memcpy(parts, &item, sizeof(Item));
#pragma unroll
    for (T& part : parts) part = change(part);
    memcpy(&item, parts, sizeof(Item));
  }
}

template <typename Item>
__device__ inline void adjust(Item& item, const Fill& fill) {
  switch (fill.kind) {
    case FLOAT16:
      return for_each<unsigned short>(item, [&](unsigned short bits) {
        const float value = adjusted(from_half(bits), fill);
        return to_half(value > LARGEST_HALF ? LARGEST_HALF : value < -LARGEST_HALF ? -LARGEST_HALF : value);
      });
    case BFLOAT16:
      return for_each<unsigned short>(item, [&](unsigned short bits) {
        const unsigned whole = __float_as_uint(adjusted(__uint_as_float(unsigned(bits) << 16), fill));
        return (unsigned short)((whole + 0x8000 * ((whole & 0x7f800000) != 0x7f800000)) >> 16);
      });
    case FLOAT32:
      return for_each<float>(item, [&](float value) { return adjusted(value, fill); });
    case FLOAT64:
      return for_each<double>(item, [&](double value) { return adjusted(value, fill); });
    case INT32:
      return for_each<unsigned>(item, [&](unsigned value) { return value * unsigned(fill.factor); });
    case INT64:
      return for_each<u64>(item, [&](u64 value) { return value * u64(fill.factor); });
  }
}

__device__ inline void wait_until(u64 time) {
  while (now() < time) __nanosleep(200);
}

__device__ inline u64 digest(const Word& word) { return word.low ^ word.high; }
__device__ inline u64 digest(u64 item) { return item; }

// What was only read ends here, or the compiler would not read it.
__device__ u64 sink;

template <typename Item>
__device__ inline void move(const Fill& fill, u64 start, float ns_per_byte) {
  const Item* source = (const Item*)fill.source;
  Item* target = (Item*)fill.target;
  const u64 period = fill.source_bytes / sizeof(Item), count = fill.target_bytes / sizeof(Item);
  const u64 stride = u64(gridDim.x) * blockDim.x, first = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 step = stride % period;
  u64 from = first % period, seen = 0;
  for (u64 at = first; at < count; at += IN_FLIGHT * stride) {
    wait_until(start + u64((at - first) * sizeof(Item) * ns_per_byte));
    Item items[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
      if (at + k * stride < count) items[k] = source[from];
      from += step;
      if (from >= period) from -= period;
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
      if (at + k * stride >= count) break;
      adjust(items[k], fill);
      if (target) target[at + k * stride] = items[k];
      else seen ^= digest(items[k]);
    }
  }
  if (seen == 0x5eed) sink = seen;
}

__device__ inline void run(const Job& job) {
  const u64 start = now();
  // The last tenth is slack, for a block that others have kept from memory.
  const float ns_per_byte = job.total_bytes ? 0.9f * job.time_ns / job.total_bytes : 0;
  u64 moved = 0;
  for (u64 index = 0; index < job.count; index++) {
    const Fill fill = job.fills[index];
    const u64 begin = start + u64(moved * ns_per_byte);
    const u64 bits = u64(fill.target) | u64(fill.source) | fill.target_bytes | fill.source_bytes;
    if (bits % 16 == 0) move<Word>(fill, begin, ns_per_byte);
    else if (bits % 8 == 0) move<u64>(fill, begin, ns_per_byte);
    else if (bits % 4 == 0) move<unsigned>(fill, begin, ns_per_byte);
    else if (bits % 2 == 0) move<unsigned short>(fill, begin, ns_per_byte);
    else move<unsigned char>(fill, begin, ns_per_byte);
    moved += fill.target_bytes;
  }
  wait_until(start + job.time_ns);
}

// A kernel for each collective, since in a CUDA graph a trace has nothing but its name.
#define COLLECTIVE(name)                                                 \
  extern "C" __global__ void __launch_bounds__(THREADS)                  \
  emulated_collective_##name(const __grid_constant__ Job job) { run(job); }
