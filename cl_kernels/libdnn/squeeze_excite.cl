// Squeeze-and-excite's gate in one launch: global pooling, and two fully connected layers with their epilogues.
//
// A work-group has a slice of one image's gate. It computes all of the pooling and of the first layer itself, in local
// memory. That repeats a few microseconds of reads from the cache, where a launch costs the host more.
//
// The image is read in vectors of IMAGE_WIDTH, 4 or 8. The statements of POOLED, HIDDEN and EPILOGUE are scalar.

typedef struct {
  int pixels, pixel_stride;
  int channels, hidden, outputs;
  int slice;  // outputs of a work-group
  Divisor slices;
} Gate;

#define IN_FLIGHT _Pragma("unroll 16")

// Leaves each channel's sum in `sums`. Neighbouring work-items take neighbouring vectors, and `lanes` share the pixels.
INLINE void pool(__local float* sums, const __global SOURCE_TYPE* image, Gate gate) {
  const int item = get_local_id(0), items = get_local_size(0);
  const int vectors = gate.channels / IMAGE_WIDTH, lanes = max(items / vectors, 1);
  for (int index = item; index < lanes * vectors; index += items) {
    const __global SOURCE_TYPE* column = image + index % vectors * IMAGE_WIDTH;
    JOIN(float, IMAGE_WIDTH) sum = 0.0f;
    IN_FLIGHT for (int pixel = index / vectors; pixel < gate.pixels; pixel += lanes) {
      sum += JOIN(load_, JOIN(SOURCE_TYPE, IMAGE_WIDTH))(column + pixel * gate.pixel_stride);
    }
    JOIN(vstore, IMAGE_WIDTH)(sum, index, sums);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int channel = item; channel < gate.channels; channel += items) {
    float sum = sums[channel];
    for (int lane = 1; lane < lanes; ++lane) sum += sums[lane * gate.channels + channel];
    sums[channel] = sum;
  }
}

// Runs `action` on the `value` of each `column` from `begin` to `end`. That is the sum of `term` for each k below
// `depth`, which neighbouring work-items share.
#define FOR_EACH_SUM(begin, end, depth, term, action)                               \
  for (int first = begin; first < end; first += items) {                            \
    const int count = min(end - first, items), lanes = min(items / count, depth);   \
    barrier(CLK_LOCAL_MEM_FENCE);                                                   \
    if (item < count * lanes) {                                                     \
      const int column = first + item / lanes;                                      \
      float sum = 0.0f;                                                             \
      IN_FLIGHT for (int k = item % lanes; k < depth; k += lanes) sum += term;      \
      parts[item] = sum;                                                            \
    }                                                                               \
    barrier(CLK_LOCAL_MEM_FENCE);                                                   \
    if (item < count) {                                                             \
      const int column = first + item;                                              \
      float value = 0.0f;                                                           \
      for (int lane = 0; lane < lanes; ++lane) value += parts[item * lanes + lane]; \
      action;                                                                       \
    }                                                                               \
  }

__kernel void squeeze_excite(INPUT(SOURCE_TYPE, x), INPUT(FIRST_TYPE, squeeze), INPUT(SECOND_TYPE, excite),
                             EPILOGUE_INPUTS OUTPUT(float, y), const Gate gate, const Epilogue scalars) {
  __local float pooled[MOST_CHANNELS], hidden[MOST_HIDDEN], parts[LARGEST_GROUP];
  const int item = get_local_id(0), items = get_local_size(0);
  int row = get_group_id(0);
  const int begin = peel(&row, gate.slices) * gate.slice, end = min(begin + gate.slice, gate.outputs);

  pool(pooled, START(x) + row * gate.pixels * gate.pixel_stride, gate);
  for (int column = item; column < gate.channels; column += items) {
    float value = pooled[column];
    POOLED
    pooled[column] = value;
  }
  FOR_EACH_SUM(
      0, gate.hidden, gate.channels / 4,
      dot(JOIN(load_, JOIN(FIRST_TYPE, 4))(START(squeeze) + column * gate.channels + 4 * k), vload4(k, pooled)),
      HIDDEN hidden[column] = value)
  FOR_EACH_SUM(begin, end, gate.hidden, LOAD(SECOND_TYPE, START(excite) + column * gate.hidden + k) * hidden[k],
               EPILOGUE START(y)[row * gate.outputs + column] = value)
}
