// The two sparse operators, over a CSR graph with one row per target node. Values are float or half; sums are float.
//
// A thread owns N adjacent columns of one row, so a warp reads a source's values as whole cache lines, and no two
// threads write to one address. A row is split into segments of SEGMENT_EDGES edges, counted from the row's own
// start so that its result does not depend on its offset. The `*_segments` kernels reduce every segment except each
// row's first into `partials`, in parallel. The `*_rows` kernels then reduce each row's first segment, and merge
// the partial results into it in order.
//
// The compiler command line defines SEGMENT_EDGES and BLOCK_THREADS. No header is needed.

#ifdef __CUDACC__
struct half { unsigned short bits; };
__device__ inline float to_float(half h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h.bits)); return f; }
__device__ inline void store_float(float f, half& h) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(f)); }
#endif
__device__ inline float to_float(float f) { return f; }
__device__ inline void store_float(float f, float& destination) { destination = f; }

typedef long long int64;
template <class T, int N> struct alignas(N * sizeof(T)) Vector { T items[N]; };

#define PARAMETERS(T)                                                                                          \
  const T* __restrict__ values, const float* __restrict__ src_score, const float* __restrict__ dst_score,      \
  const int* __restrict__ rowptr, const int* __restrict__ cols, const float* __restrict__ edge_weight,         \
  float* __restrict__ partials, T* __restrict__ output, int source_count, int row_count, int edge_count,       \
  int width, int head_count, float slope
#define ARGUMENTS                                                                                              \
  values, src_score, dst_score, rowptr, cols, edge_weight, partials, output, source_count, row_count,          \
  edge_count, width, head_count, slope

// A running weighted sum. With ATTENTION it is an online softmax: each weight is exp(score - max_score).
template <int N, bool ATTENTION> struct Accumulator {
  float sums[N] = {}, max_score = -1e30f, total_weight = 0;

  // Adds `terms`. With ATTENTION, they are sums of total `weight` relative to `score`; otherwise `weight` scales them.
  __device__ void add_terms(const float* terms, float weight, float score) {
    float old_scale = 1, new_scale = weight;
    if (ATTENTION) {
      const float decay = __expf(-fabsf(score - max_score));
      old_scale = score > max_score ? decay : 1, new_scale = score > max_score ? 1 : decay;
      max_score = fmaxf(max_score, score), total_weight = total_weight * old_scale + weight * new_scale;
    }
    for (int n = 0; n < N; ++n) sums[n] = sums[n] * old_scale + terms[n] * new_scale;
  }
};

// TensorRT's builder may time a plugin on arbitrary bytes, so every index is clamped.
__device__ inline int clamp_index(int index, int max_index) { return max(0, min(index, max_index)); }

template <class T, int N, bool ATTENTION>
__device__ Accumulator<N, ATTENTION> reduce_edges(PARAMETERS(T), int row, int column, int start, int stop) {
  const int head = column / (width / head_count);
  const float row_score = ATTENTION ? dst_score[int64(row) * head_count + head] : 0;
  Accumulator<N, ATTENTION> accumulator;
#pragma unroll 8  // a long row is bound by memory latency, so its loads should overlap
  for (int edge = start; edge < stop; ++edge) {
    const int64 source = clamp_index(cols[edge], source_count - 1);
    const Vector<T, N> stored = *reinterpret_cast<const Vector<T, N>*>(values + source * width + column);
    float terms[N];
    for (int n = 0; n < N; ++n) terms[n] = to_float(stored.items[n]);
    if (ATTENTION) {
      const float score = src_score[source * head_count + head] + row_score;
      accumulator.add_terms(terms, 1, (score > 0 ? score : slope * score) + (edge_weight ? edge_weight[edge] : 0));
    } else {
      accumulator.add_terms(terms, edge_weight[edge], 0);
    }
  }
  return accumulator;
}

// The segment that starts at `edge` uses slot edge / SEGMENT_EDGES. Its row also holds that slot's first edge, so
// no other row uses the slot. A slot holds `width` sums, then a max_score and a total_weight for each head.
__device__ inline float* get_slot(float* partials, int edge, int width, int head_count) {
  return partials + int64(edge / SEGMENT_EDGES) * (width + 2 * head_count);
}

template <class T, int N, bool ATTENTION> __device__ void reduce_segments(PARAMETERS(T)) {
  const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x, first_edge = thread / (width / N) * SEGMENT_EDGES;
  const int column = thread % (width / N) * N;
  if (first_edge >= edge_count) return;
  int row = 0;  // binary search for the last row that starts at or before first_edge
  for (int upper_bound = row_count; upper_bound - row > 1;) {
    const int middle = row + (upper_bound - row) / 2;
    (rowptr[middle] <= first_edge ? row : upper_bound) = middle;
  }
  const int row_start = clamp_index(rowptr[row], edge_count), row_stop = clamp_index(rowptr[row + 1], edge_count);
  const int start = row_start + (first_edge - row_start + SEGMENT_EDGES - 1) / SEGMENT_EDGES * SEGMENT_EDGES;
  if (start <= row_start || start >= row_stop) return;

  const int stop = min(start + SEGMENT_EDGES, row_stop);
  const auto accumulator = reduce_edges<T, N, ATTENTION>(ARGUMENTS, row, column, start, stop);
  float* slot = get_slot(partials, start, width, head_count);
  for (int n = 0; n < N; ++n) slot[column + n] = accumulator.sums[n];
  if (ATTENTION && column % (width / head_count) == 0) {
    float* softmax_state = slot + width + 2 * (column / (width / head_count));
    softmax_state[0] = accumulator.max_score, softmax_state[1] = accumulator.total_weight;
  }
}

template <class T, int N, bool ATTENTION> __device__ void reduce_rows(PARAMETERS(T)) {
  const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x, row = thread / (width / N);
  const int column = thread % (width / N) * N;
  if (row >= row_count) return;
  const int start = clamp_index(rowptr[row], edge_count), stop = clamp_index(rowptr[row + 1], edge_count);
  auto accumulator = reduce_edges<T, N, ATTENTION>(ARGUMENTS, row, column, start, min(start + SEGMENT_EDGES, stop));
#pragma unroll 16
  for (int edge = start + SEGMENT_EDGES; edge < stop; edge += SEGMENT_EDGES) {
    const float* slot = get_slot(partials, edge, width, head_count);
    const float* softmax_state = slot + width + 2 * (column / (width / head_count));
    accumulator.add_terms(slot + column, ATTENTION ? softmax_state[1] : 1, ATTENTION ? softmax_state[0] : 0);
  }
  const float scale = ATTENTION && accumulator.total_weight > 0 ? 1 / accumulator.total_weight : 1;
  Vector<T, N> result;
  for (int n = 0; n < N; ++n) store_float(accumulator.sums[n] * scale, result.items[n]);
  *reinterpret_cast<Vector<T, N>*>(output + row * width + column) = result;
}

// Without a low occupancy target, the assembler saves registers by serialising the loads.
#define KERNEL(NAME, ATTENTION, PASS, T, N)                                                              \
  extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 6) NAME##_##PASS##_##T##N(PARAMETERS(T)) { \
    reduce_##PASS<T, N, ATTENTION>(ARGUMENTS);                                                           \
  }
#define KERNELS(T, N)                                               \
  KERNEL(sum, false, segments, T, N) KERNEL(sum, false, rows, T, N) \
  KERNEL(attention, true, segments, T, N) KERNEL(attention, true, rows, T, N)

KERNELS(float, 1) KERNELS(float, 4) KERNELS(half, 1) KERNELS(half, 4)
