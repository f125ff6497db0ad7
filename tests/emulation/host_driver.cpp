// The calls of the CUDA driver that kernel.py makes. They run the kernel's own source on the host,
// one thread after another, each on a clock that only its own sleeps advance.
#include <cstring>

struct Index { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
unsigned long long clock_ns;
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define NAME kernel

template <typename To, typename From>
To as(From from) { To to; memcpy(&to, &from, sizeof(to)); return to; }
unsigned long long now() { return clock_ns; }
void __nanosleep(unsigned ns) { clock_ns += ns; }
float __uint_as_float(unsigned bits) { return as<float>(bits); }
unsigned __float_as_uint(float value) { return as<unsigned>(value); }
float from_half(unsigned short bits) { return as<_Float16>(bits); }
unsigned short to_half(float value) { return as<unsigned short>(_Float16(value)); }

#include "kernel.cu"

extern "C" {
unsigned long long last_blocks, last_shared_bytes, last_stream, last_duration_ns;
int allowed_shared_bytes;

int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { *value = 232448; return attribute != 97; }
int cuModuleLoadData(void**, const char*) { return 0; }
int cuModuleGetFunction(void** function, void*, const char*) { *function = (void*)kernel; return 0; }
int cuFuncSetAttribute(void*, int attribute, int value) { allowed_shared_bytes = value; return attribute != 8; }
int cuGetErrorName(int, const char** name) { *name = "CUDA_ERROR_INVALID_VALUE"; return 0; }

int cuLaunchKernel(void (*function)(Job), unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, int shared_bytes, void* stream, void** arguments, void**) {
  if (!blocks || threads > THREADS || shared_bytes > allowed_shared_bytes) return 1;
  last_blocks = gridDim.x = blocks, blockDim.x = threads;
  last_shared_bytes = shared_bytes, last_stream = (u64)stream, last_duration_ns = 0;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
      clock_ns = 1000;
      function(*(Job*)arguments[0]);
      if (clock_ns - 1000 > last_duration_ns) last_duration_ns = clock_ns - 1000;
    }
  return 0;
}
}
