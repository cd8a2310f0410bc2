// The interface of the GEMM micro-kernels. Each travels with its facts, which drivers and the cost model read.
#pragma once

#include "microkernels/kernels.h"

namespace anyconv {

struct GemmMicrokernel {
  const char* name;
  const Kernels& instruction_set;  // whose other kernels run beside it
  CpuFeatures features;            // that it needs, those of its instruction set included
  StorageType operand_type;        // the sums are float32, or for int8 int32
  int mr, nr;                      // the register tile: rows of a by columns of b. nr is a whole number of vectors.
  int kr;                          // how many consecutive k of one column lie together in packed b
  int macs_per_cycle;              // multiply-adds on a typical core, at best
};

struct Bytes {
  const void* data;
  Index size;
};

// ---- float32

// out[row][column + j] = post_ops(sum over tap and k of a(row, tap, k) * b(tap, k)[j]). Each k of each tap takes the
// next row of b, and rows of b are readable up to a whole number of vectors. The operands come in one of three forms.
// Every column is summed in the same order, so equal filters give equal bits.
struct GemmArgs {
  // a(row, tap, k) is a[tap * a_tap_stride + row][a_offset + k], and b is as `pack_b` writes it, tap after tap.
  const float* const* a;
  Index a_tap_stride, a_offset;
  const float* zeros;  // a tile skips the taps at which all its rows are this pointer
  // Or, with `offsets`: there is one tap, a(row, k) is a[row][offsets[k]], and the rows of b are b_step apart.
  const Index* offsets;
  // Or, if `a` is null: there is one tap, a(row, k) is transposed[k * a_step + row], and the rows of b are b_step
  // apart.
  const float* transposed;
  Index a_step, b_step;
  const float* b;
  float* const* out;
  Index column;  // also applies to the bias and the addend
  Index rows, taps, depth;
  int columns;  // at most nr
  PostOps<float> post_ops;
  Bytes prefetch;                       // memory that the caller needs next, prefetched during this call
  Index prefetch_row, prefetch_stride;  // with `transposed`, it lies in rows of so many bytes, so far apart
};

// Winograd's inner product. The depth falls into chunks of three vectors and a remainder, and in each chunk the first
// two vectors are paired, lane by lane. A row of a or a column of b stands for `scale` times itself.
struct PairedRow {
  float junk;   // the sum of the products of its pairs
  float scale;  // NaN if an element is not finite
};

struct PairedArgs {
  GemmArgs gemm;  // in the first form, with one tap. `a_offset` is a whole number of chunks.
  const PairedRow* rows;
  const float *column_junk, *column_scales;  // of this panel, padded to whole vectors
};

struct PairedGemm {
  static constexpr int vectors_per_chunk = 3;
  static constexpr float max_gain = 0x1p-8f;  // which leaves room for the scale of any finite row

  int mr;
  // to[i] is from[i] times the gains, divided by its scale. Both `to` and `gains` are padded to whole vectors.
  void (*stage)(const float* const* from, Index rows, Index depth, const float* gains, float* const* to, PairedRow*);
  // The call whose `a_offset` is 0 subtracts the junk of the whole depth.
  void (*run)(const PairedArgs&);
};

struct Float32Gemm : GemmMicrokernel {
  // Packs from[k * k_stride + j * n_stride] as [k][j]. Zeros pad the columns, at most nr, to whole vectors.
  void (*pack_b)(const float* from, Index k_stride, Index n_stride, Index depth, Index columns, float* to);
  void (*run)(const GemmArgs&);        // on any number of rows
  const PairedGemm* paired = nullptr;  // with the same panels
};

// ---- bfloat16

// The operands of all bf16 micro-kernels are made of AMX's tiles.
namespace bf16_tile {
constexpr Index rows = 16;                  // a is readable up to a multiple of these
constexpr Index depth = StagedRows::chunk;  // of one step
constexpr Index width = 32;                 // of a panel of b
constexpr Index b_size = depth * width;     // one step of a panel, as [k / 2][column][k % 2]
}  // namespace bf16_tile

// out[row][column + j] = post_ops(sum over step and k of a(row, step, k) * b(step, k, j)), for j < columns.
template <class T>
struct Bf16GemmArgs {
  const Bf16* a;  // a(row, step, k) is a[row * a_stride + step_offsets[step] + k]
  Index a_stride;
  const Index* step_offsets;
  const Bf16* b;  // the steps of a panel follow one another from b + panel_offsets[j / width]
  const Index* panel_offsets;
  // If not 0, the operands are the high parts of split floats, and their low parts lie so much further on. Each
  // product is then three: all but low * low.
  Index a_low, b_low;
  T* const* out;  // rows that are null here are dropped
  Index column;   // also applies to the bias and the addend
  Index rows, steps, columns;
  Index short_steps, short_depth;  // in so many last steps, b is zero from this k on, and a micro-kernel may stop there
  // For a depth that takes several calls, on one panel: the sums to start from, and where to leave them in place of the
  // output. Each may be null, or is [row][width] with the rows rounded up to whole tiles.
  const float* earlier_sums;
  float* partial_sums;
  PostOps<T> post_ops;
  Bytes upcoming[2];  // memory that the caller needs next, prefetched during this call
  // For prefetching what a block writes and adds. If their rows follow one another, these are the strides; else 0.
  Residence outputs;
  Index out_stride, addend_stride;
};

struct Bf16Gemm : GemmMicrokernel {
  const Bf16Kernels& kernels;
  // A thread calls these around its runs. AMX's tiles are configured in between.
  void (*acquire)();
  void (*release)();
  void (*run_to_float)(const Bf16GemmArgs<float>&);
  void (*run_to_bf16)(const Bf16GemmArgs<Bf16>&);
};

}  // namespace anyconv
