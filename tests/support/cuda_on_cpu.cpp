// Compiles the CUDA kernels for the CPU. Their threads share nothing, so they can run one after another.
#include <algorithm>
#include <cmath>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __expf std::exp
using std::max, std::min;

struct { unsigned x; } blockIdx, blockDim, threadIdx;

typedef _Float16 half;
inline float to_float(half h) { return h; }
inline void store_float(float f, half& h) { h = f; }

#include "aggregation.cu"

extern "C" void launch_kernel(void (*kernel)(PARAMETERS(void)), unsigned block_count, unsigned thread_count, PARAMETERS(void)) {
  blockDim.x = thread_count;
  for (blockIdx.x = block_count; blockIdx.x--;)
    for (threadIdx.x = 0; threadIdx.x < thread_count; ++threadIdx.x) kernel(ARGUMENTS);
}
