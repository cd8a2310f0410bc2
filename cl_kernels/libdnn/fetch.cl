// Global loads of the GEMM: which elements of a K-tile a work-item fetches. X is A or B, and `operand` is a or b.
//
// The main loop walks K in K-tiles of TILE_DEPTH. An operand is read in vectors of A_WIDTH or B_WIDTH elements, along
// the depth or along the lines as it lies in memory, so that loads coalesce. A work-item fetches several lines at one
// depth, so it works out one Place for each FETCH. That covers FETCH_DEPTH(X) of a K-tile, which the main loop defines.

#define ITEMS (TILE_ROWS / WORK_ROWS * (TILE_COLUMNS / WORK_COLUMNS))  // of one slice
#define ROUND_DEPTH (SLICES * TILE_DEPTH)
#define A_LINES TILE_ROWS
#define B_LINES TILE_COLUMNS

typedef struct {
  const __global SOURCE_TYPE* start;
  int first, count;  // the tile's first line, and the lines of the whole matrix
} Operand;

// What one slice of a work-group multiplies: in each round of the main loop, the K-tile that starts `lead` into it.
typedef struct {
  Operand a, b;
  int begin, end, lead;
} Share;

// Work-items that fetch different depths, and lines that one fetch of the whole work-group covers.
#define DEPTH_ITEMS(X) (X##_ALONG_DEPTH ? FETCH_DEPTH(X) / X##_WIDTH : FETCH_DEPTH(X))
#define LINE_STEP(X) (ITEMS / DEPTH_ITEMS(X) * LINE_WIDTH(X))
#define LINE_WIDTH(X) (X##_ALONG_DEPTH ? 1 : X##_WIDTH)
#define FETCHES(X) ((X##_LINES + LINE_STEP(X) - 1) / LINE_STEP(X))
#define MY_DEPTH(X) (X##_ALONG_DEPTH ? item % DEPTH_ITEMS(X) * X##_WIDTH : item / (ITEMS / FETCH_DEPTH(X)))
#define MY_LINE(X, i) \
  ((X##_ALONG_DEPTH ? item / DEPTH_ITEMS(X) : item % (ITEMS / FETCH_DEPTH(X)) * X##_WIDTH) + (i) * LINE_STEP(X))
#define IN_TILE(X, i) (X##_LINES % LINE_STEP(X) == 0 || MY_LINE(X, i) < X##_LINES)

// `order(X, line)` is the line of the tile that goes to a line of the K-tile.
// Lines past the end repeat the last one, and their results are never stored.
#define LOCATE(X, operand, order)                                                                 \
  Place operand##_lines[FETCHES(X)];                                                              \
  bool operand##_needed[FETCHES(X)];                                                              \
  UNROLL for (int i = 0; i < FETCHES(X); ++i) {                                                   \
    const int line = share.operand.first + order(X, MY_LINE(X, i));                               \
    operand##_lines[i] = operand##_line(problem, min(line, share.operand.count - LINE_WIDTH(X))); \
    operand##_needed[i] = line < share.operand.count;                                             \
  }

// Runs `action` for each fetch `i` of a K-tile. It sees its `offset`, and whether that `exists` or stands for zeros.
#define FETCH(X, operand, round_start, action)                                                           \
  {                                                                                                      \
    const int depth = (round_start) + share.lead + MY_DEPTH(X);                                          \
    const Place at = operand##_depth(problem, depth);                                                    \
    UNROLL for (int i = 0; i < FETCHES(X); ++i) {                                                        \
      const Place line = operand##_lines[i];                                                             \
      const bool exists = (depth < share.end) & operand##_exists(problem, line.y + at.y, line.x + at.x); \
      const uint offset = line.offset + at.offset;                                                       \
      action;                                                                                            \
    }                                                                                                    \
  }
