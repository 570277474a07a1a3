// Around the GPU's kernel: what CUDA would provide, and a check of every address that it uses.
#include <math.h>
#include <stdint.h>

#define __global__
#define __device__
#define __launch_bounds__(threads)

static thread_local struct { unsigned x, y; } blockIdx, blockDim, threadIdx, gridDim;

template <typename T>
static void atomicAdd(T* total, T more) { *total += more; }

#include "kernels.cu"

// Sorted pairs of a start and an end. With none, nothing is checked.
static thread_local const uintptr_t* bounds;
static thread_local long count, strays;

__attribute__((no_sanitize_address)) static void check(uintptr_t at, uintptr_t size) {
  uintptr_t here = (uintptr_t)__builtin_frame_address(0);
  if (!count || at - here < 1 << 16 || at - (uintptr_t)&blockIdx + 256 < 512) return;
  long low = 0, high = count;
  while (high - low > 1) (bounds[(low + high) / 2 * 2] <= at ? low : high) = (low + high) / 2;
  strays += at < bounds[2 * low] || at + size > bounds[2 * low + 1];
}

// The compiler calls these before each load and store.
#define HOOK extern "C" __attribute__((no_sanitize_address)) void
#define HOOKS(n) \
  HOOK __asan_load##n##_noabort(void* at) { check((uintptr_t)at, n); } \
  HOOK __asan_store##n##_noabort(void* at) { check((uintptr_t)at, n); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK __asan_loadN_noabort(void* at, long n) { check((uintptr_t)at, n); }
HOOK __asan_storeN_noabort(void* at, long n) { check((uintptr_t)at, n); }

// Backwards, since a GPU keeps no order. Returns the number of accesses out of bounds.
extern "C" __attribute__((no_sanitize_address)) long launch(
    long tasks, long long* spaces, double* numbers, int* starts, uintptr_t* allowed, long pairs) {
  bounds = allowed, count = pairs, strays = 0, gridDim.y = 2, blockDim.x = 3;
  for (blockIdx.x = tasks; blockIdx.x--;)
    for (blockIdx.y = gridDim.y; blockIdx.y--;)
      for (threadIdx.x = blockDim.x; threadIdx.x--;) run(spaces, numbers, starts);
  return strays;
}
