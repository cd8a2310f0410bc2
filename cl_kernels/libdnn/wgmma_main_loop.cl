// The GEMM's main loop on Hopper's tensor cores, with the instructions of wgmma.cl and the cp.async of ptx.cl.
//
// A warpgroup multiplies its blocks of 64 rows by all of the tile's columns, straight from local memory. There a K-tile
// lies as its operand does in global memory, in rows of 128 bytes with an XOR swizzle: K-major as [line][depth], or
// MN-major as [block of 64 lines][depth][line]. The pipeline has STAGES K-tiles.
//
// The MMA leaves a work-item with pairs of columns. So the results pass through local memory, and each work-item ends
// with 8 columns of several rows. Then the epilogue reads and writes whole cache lines.

#if MMA_M != 64 || MMA_N != TILE_COLUMNS || MMA_K != 16 || ELEMENT_BYTES != 2 || TILE_DEPTH != 64 || WORK_COLUMNS != 8
#error "K-tiles are laid out for 64 elements of 16 bits, and results for 8 columns in a work-item."
#endif

#define ROW_BLOCKS (TILE_ROWS / 64 / (ITEMS / 128))  // of a warpgroup
#define BLOCK_VECTORS 512
#define STAGE_VECTORS ((TILE_ROWS + TILE_COLUMNS) * 8)
#define ROW_ITEMS (TILE_COLUMNS / 8)      // work-items side by side
#define RESULT_PITCH (2 * ROW_ITEMS + 2)  // padded, to avoid bank conflicts
#define LOCAL_VECTORS \
  (STAGES * STAGE_VECTORS > TILE_ROWS * RESULT_PITCH ? STAGES * STAGE_VECTORS : TILE_ROWS * RESULT_PITCH)
#define LOCAL_ALIGNMENT 1024  // the swizzle's period
// K-tiles whose MMAs go on across the barrier. Where a multiprocessor has other work-groups, theirs fill that gap.
#define IN_FLIGHT (STAGES > 3)

// Eight work-items copy a row of 128 bytes.
#define FETCH_DEPTH(X) (X##_ALONG_DEPTH ? TILE_DEPTH : ITEMS * X##_WIDTH / 64)

INLINE uint row_item(uint item) { return item / ROW_ITEMS; }

// Where in the tile a work-item's i-th row and j-th column are.
INLINE int tile_row(uint item, int i) { return row_item(item) + i * (ITEMS / ROW_ITEMS); }
INLINE int tile_column(uint item, int j) {
  return VECTOR == 8 ? item % ROW_ITEMS * 8 + j : j / 4 * (TILE_COLUMNS / 2) + item % ROW_ITEMS * 4 + j % 4;
}

// The float4s that neighbouring work-items read together lie side by side.
INLINE __local float* result_in(__local float4* results, uint row, uint column) {
  const uint quad = column / 4;
  return (__local float*)(results + row * RESULT_PITCH + (VECTOR == 8 ? quad % 2 * (ROW_ITEMS + 1) + quad / 2 : quad)) +
         column % 4;
}

INLINE __local void* address_in(__local float4* k_tile, uint line, uint k, const bool along_depth) {
  const uint row = along_depth ? line : line / 64 * 64 + k, element = along_depth ? k : line % 64;
  return (__local ushort*)(k_tile + row * 8 + (element / 8 ^ row % 8)) + element % 8;
}

#define IN_ORDER(X, line) (line)
// Lines past the end are not fetched at all: many requests for one address would queue up in the L2 cache.
#define COPY(X, operand, k_tile, k)                                                                                   \
  UNROLL for (int part = 0; part < TILE_DEPTH; part += FETCH_DEPTH(X)) {                                              \
    FETCH(X, operand, (k) + part,                                                                                     \
          if (operand##_needed[i]) copy_async(address_in(k_tile, MY_LINE(X, i), part + MY_DEPTH(X), X##_ALONG_DEPTH), \
                                              share.operand.start, offset, exists, X##_WIDTH))                        \
  }
#define COPY_K_TILES(stage, k)           \
  if ((k) < share.end) {                 \
    COPY(A, a, stage, k)                 \
    COPY(B, b, stage + TILE_ROWS * 8, k) \
  }                                      \
  END_COPY_GROUP()

// A depth of 16 is two vectors of each row if the operand is K-major, and 16 rows if it is MN-major.
INLINE void multiply(const __local float4* stage, uint item, float accumulators[ROW_BLOCKS][TILE_COLUMNS / 2]) {
  const __local float4 *a = stage + item / 128 * ROW_BLOCKS * BLOCK_VECTORS, *b = stage + TILE_ROWS * 8;
  BEGIN_MMA_GROUP();
  UNROLL for (int step = 0; step < TILE_DEPTH / MMA_K; ++step) {
    UNROLL for (int i = 0; i < ROW_BLOCKS; ++i) {
      warpgroup_mma(a + i * BLOCK_VECTORS + step * (A_ALONG_DEPTH ? 2 : 128), b + step * (B_ALONG_DEPTH ? 2 : 128),
                    accumulators[i]);
    }
  }
  END_MMA_GROUP();
}

INLINE void pin_all(float accumulators[ROW_BLOCKS][TILE_COLUMNS / 2]) {
  UNROLL for (int i = 0; i < ROW_BLOCKS; ++i) {
    UNROLL for (int j = 0; j < TILE_COLUMNS / 2; ++j) PIN(accumulators[i][j]);
  }
}

INLINE void redistribute(float accumulators[ROW_BLOCKS][TILE_COLUMNS / 2], __local float4* results, uint item,
                         float4 sums[WORK_ROWS][2]) {
  const uint first_row = item / 128 * ROW_BLOCKS * 64 + item / 32 % 4 * 16 + item / 4 % 8;
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int i = 0; i < ROW_BLOCKS; ++i) {
    UNROLL for (int j = 0; j < TILE_COLUMNS / 4; ++j) {
      *(__local float2*)result_in(results, first_row + 64 * i + j % 2 * 8, j / 2 * 8 + item % 4 * 2) =
          (float2)(accumulators[i][2 * j], accumulators[i][2 * j + 1]);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int i = 0; i < WORK_ROWS; ++i) {
    UNROLL for (int j = 0; j < 2; ++j) {
      sums[i][j] = *(__local float4*)result_in(results, tile_row(item, i), tile_column(item, 4 * j));
    }
  }
}

INLINE void accumulate(Problem problem, Share share, __local float4* k_tiles, uint item, float4 sums[WORK_ROWS][2]) {
  RESERVE_OCCUPANCY(OCCUPANCY);
  LOCATE(A, a, IN_ORDER)
  LOCATE(B, b, IN_ORDER)
#pragma unroll 1
  for (int s = 0; s < STAGES - 1 - IN_FLIGHT; ++s) {
    COPY_K_TILES(k_tiles + s * STAGE_VECTORS, share.begin + s * TILE_DEPTH);
  }
  float accumulators[ROW_BLOCKS][TILE_COLUMNS / 2];
  UNROLL for (int i = 0; i < ROW_BLOCKS; ++i) {
    UNROLL for (int j = 0; j < TILE_COLUMNS / 2; ++j) accumulators[i][j] = 0.0f;
  }
  pin_all(accumulators);

  uint stage = 0, spent = STAGES - 1 - IN_FLIGHT;
#pragma unroll 1
  for (int k = share.begin; k < share.end; k += TILE_DEPTH) {
    AWAIT_COPIES(STAGES - 2 - IN_FLIGHT);
    PUBLISH_TO_MMAS();
    barrier(CLK_LOCAL_MEM_FENCE);
    multiply(k_tiles + stage * STAGE_VECTORS, item, accumulators);
    COPY_K_TILES(k_tiles + spent * STAGE_VECTORS, k + (STAGES - 1 - IN_FLIGHT) * TILE_DEPTH);
    AWAIT_MMAS(IN_FLIGHT);
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    spent = spent + 1 == STAGES ? 0 : spent + 1;
  }
  AWAIT_MMAS(0);
  pin_all(accumulators);
  redistribute(accumulators, k_tiles, item, sums);
}
