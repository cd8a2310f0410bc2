// A batch of matrix products, for whichever problem comes before this file (see place.cl).
//
// A work-group computes a TILE_ROWS x TILE_COLUMNS tile in registers. It walks the depth in slabs of TILE_DEPTH, with
// two of each operand in local memory: the next is fetched while this one is multiplied, so a slab costs one barrier.
// Where tiles are too few to fill the device, the depth is split, and each part writes a partial result of its own.
//
// An operand is read in vectors of A_WIDTH or B_WIDTH elements, along the depth or along the lines as it lies in
// memory. A work-item fetches several lines at one depth, so it works out one Place for each slab.

typedef struct {
  int rows, columns;
  int splits, chunk;  // parts of the depth, and the length of one
  int row_stride, split_stride;
} Product;

// Work-items that fetch different depths, and lines that one fetch of the whole work-group covers.
#define DEPTH_ITEMS(X) (X##_ALONG_DEPTH ? TILE_DEPTH / X##_WIDTH : TILE_DEPTH)
#define LINE_STEP(X) (ITEMS / DEPTH_ITEMS(X) * LINE_WIDTH(X))
#define LINE_WIDTH(X) (X##_ALONG_DEPTH ? 1 : X##_WIDTH)
#define FETCHES(X) ((X##_LINES + LINE_STEP(X) - 1) / LINE_STEP(X))
#define MY_DEPTH(X) (X##_ALONG_DEPTH ? item % DEPTH_ITEMS(X) * X##_WIDTH : item / (ITEMS / TILE_DEPTH))
#define MY_LINE(X, i) \
  ((X##_ALONG_DEPTH ? item / DEPTH_ITEMS(X) : item % (ITEMS / TILE_DEPTH) * X##_WIDTH) + (i) * LINE_STEP(X))
#define IN_TILE(X, i) (X##_LINES % LINE_STEP(X) == 0 || MY_LINE(X, i) < X##_LINES)
#define A_LINES TILE_ROWS
#define B_LINES TILE_COLUMNS

INLINE float4 read(const __global float* matrix, uint offset, bool exists, const int width) {
  float4 value = 0.0f;
  if (exists) {
    if (width == 4) {
      value = *(const __global float4*)(matrix + offset);
    } else {
      value.x = matrix[offset];
    }
  }
  return value;
}

// Lines past the end repeat the last one. Their results are never stored, so they need no test in the loop.
#define LOCATE(X, x, first, count)                                                            \
  Place x##_lines[FETCHES(X)];                                                                \
  float4 x##_fetched[FETCHES(X)];                                                             \
  UNROLL for (int i = 0; i < FETCHES(X); ++i) {                                               \
    x##_lines[i] = x##_line(problem, min(first + (int)MY_LINE(X, i), count - LINE_WIDTH(X))); \
  }

#define FETCH(X, operand, slab_start)                                                              \
  {                                                                                                \
    const int depth = slab_start + MY_DEPTH(X);                                                    \
    const Place at = operand##_depth(problem, depth);                                              \
    UNROLL for (int i = 0; i < FETCHES(X); ++i) {                                                  \
      const Place line = operand##_lines[i];                                                       \
      const bool exists = (depth < end) & operand##_exists(problem, line.y + at.y, line.x + at.x); \
      operand##_fetched[i] = read(START(operand), line.offset + at.offset, exists, X##_WIDTH);     \
    }                                                                                              \
  }

#define PUT(X, x, stage)                                                                                        \
  UNROLL for (int i = 0; i < FETCHES(X); ++i) {                                                                 \
    if (IN_TILE(X, i)) {                                                                                        \
      put(x##_slabs[stage], X##_LINES, MY_LINE(X, i), MY_DEPTH(X), x##_fetched[i], X##_WIDTH, X##_ALONG_DEPTH); \
    }                                                                                                           \
  }

#define TILED __attribute__((reqd_work_group_size(ITEMS, 1, 1)))

__kernel TILED void gemm(INPUT(float, a), INPUT(float, b), EPILOGUE_INPUTS OUTPUT(float, c), const Product sizes,
                         const Arguments arguments, const Epilogue scalars) {
  __local float4 a_slabs[2][SLAB(TILE_ROWS)], b_slabs[2][SLAB(TILE_COLUMNS)];
  const uint item = get_local_id(0);

  // Consecutive work-groups share their rows of A, the larger operand, while those are in cache.
  const uint column_tiles = (sizes.columns - 1) / TILE_COLUMNS + 1, row_tiles = (sizes.rows - 1) / TILE_ROWS + 1;
  const uint tile = get_group_id(0), band = tile / column_tiles, part = band / row_tiles;
  const int first_column = tile % column_tiles * TILE_COLUMNS, first_row = band % row_tiles * TILE_ROWS;
  const int split = part % sizes.splits;
  const Problem problem = problem_of(arguments, part / sizes.splits);
  const int begin = split * sizes.chunk, end = begin + min(sizes.chunk, problem.depth - begin);

  float4 sums[WORK_ROWS][WORK_COLUMNS / 4];
  UNROLL for (int i = 0; i < WORK_ROWS; ++i) { UNROLL for (int j = 0; j < WORK_COLUMNS / 4; ++j) sums[i][j] = 0.0f; }

  LOCATE(A, a, first_row, sizes.rows)
  LOCATE(B, b, first_column, sizes.columns)
  FETCH(A, a, begin)
  FETCH(B, b, begin)
  int stage = 0, k = begin;
  do {
    PUT(A, a, stage)
    PUT(B, b, stage)
    barrier(CLK_LOCAL_MEM_FENCE);
    k += TILE_DEPTH;
    FETCH(A, a, k)
    FETCH(B, b, k)
    multiply(a_slabs[stage], b_slabs[stage], item, sums);
    stage ^= 1;
  } while (k < end);

  // Four rows at a time, and all of their epilogue before any store, so that its reads are in flight together.
  __global float* c = START(c) + split * sizes.split_stride;
  UNROLL for (int block = 0; block < WORK_ROWS; block += 4) {
    int rows[4];
    floats results[4][WORK_COLUMNS / VECTOR];
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = first_row + tile_row(item, block + i);
      rows[i] = row < sizes.rows ? c_row(problem, row) : -1;
      UNROLL for (int j = 0; j < WORK_COLUMNS; j += VECTOR) results[i][j / VECTOR] = results_at(sums[block + i], j);
    }
    if (sizes.splits == 1) {
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (int j = 0; j < WORK_COLUMNS; j += VECTOR) {
          const int row = max(rows[i], 0);
          const int column = c_column(problem, min(first_column + tile_column(item, j), sizes.columns - VECTOR));
          floats value = results[i][j / VECTOR];
          EPILOGUE
          results[i][j / VECTOR] = value;
        }
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int j = 0; j < WORK_COLUMNS; j += VECTOR) {
        const int column = first_column + tile_column(item, j);
        if ((rows[i] >= 0) & (column < sizes.columns)) {
          STORE(float, c + rows[i] * sizes.row_stride + c_column(problem, column), results[i][j / VECTOR]);
        }
      }
    }
  }
}
