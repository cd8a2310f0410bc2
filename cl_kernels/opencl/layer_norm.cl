// LayerNorm in one launch: each row's mean, then its variance, then the result. The later passes find it in cache.
//
// Neighbouring work-items, the `lanes` of a row, read neighbouring vectors. Their sums meet in a tree in local memory.

typedef struct {
  int rows, vectors, lanes;  // lanes are a power of two
  int x_stride, y_stride;
  float epsilon;
} Rows;

// Every lane gets it. The whole work-group must call this.
INLINE float row_sum(floats parts, int lanes, __local float* shared) {
  const int item = get_local_id(0), lane = item & (lanes - 1);
  float sum = 0.0f;
  UNROLL for (int i = 0; i < VECTOR; ++i) sum += ((const float*)&parts)[i];
  shared[item] = sum;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int step = lanes / 2; step > 0; step /= 2) {
    if (lane < step) shared[item] += shared[item + step];
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  return shared[item - lane];
}

// Runs `action` on each `value` of the lane, with several loads in flight.
#define FOR_EACH_VALUE(action)                                                                \
  _Pragma("unroll 1") for (int first = lane; first < end; first += LOADS_IN_FLIGHT * lanes) { \
    floats values[LOADS_IN_FLIGHT];                                                           \
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {                                        \
      values[i] = LOAD(SOURCE_TYPE, x + min(first + i * lanes, end - 1) * VECTOR);            \
    }                                                                                         \
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {                                        \
      const int at = (first + i * lanes) * VECTOR;                                            \
      const floats value = values[i];                                                         \
      if (first + i * lanes < end) action;                                                    \
    }                                                                                         \
  }

__kernel void layer_norm(INPUT(SOURCE_TYPE, x), INPUT(WEIGHT_TYPE, scale), INPUT(BIAS_TYPE, bias),
                         OUTPUT(RESULT_TYPE, y), OUTPUT(float, means), OUTPUT(float, variances), const Rows sizes) {
  __local float sums[LARGEST_GROUP], squares[LARGEST_GROUP];
  const int lanes = min(sizes.lanes, (int)get_local_size(0)), lane = get_local_id(0) & (lanes - 1);
  const int row = get_global_id(0) >> (31 - clz(lanes)), end = row < sizes.rows ? sizes.vectors : 0;
  const __global SOURCE_TYPE* x = START(x) + min(row, sizes.rows - 1) * sizes.x_stride;
  const float count = sizes.vectors * VECTOR;

  floats sum = 0.0f, square = 0.0f;
  FOR_EACH_VALUE(sum += value)
  const float mean = row_sum(sum, lanes, sums) / count;
  FOR_EACH_VALUE(square += (value - mean) * (value - mean))
  const float variance = row_sum(square, lanes, squares) / count, inverse = rsqrt(variance + sizes.epsilon);
  FOR_EACH_VALUE(
      STORE(RESULT_TYPE, START(y) + row * sizes.y_stride + at,
            (value - mean) * inverse * LOAD(WEIGHT_TYPE, START(scale) + at) + LOAD(BIAS_TYPE, START(bias) + at)))
  if (lane > 0 || row >= sizes.rows) return;
  START(means)[row] = mean;
  START(variances)[row] = variance;
}
