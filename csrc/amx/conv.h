// Convolution on the bf16 GEMM micro-kernel: AMX, or AVX-512 BF16. The input and the output may each be either type.
//
// A thread stages a band of positions, which stays in L2, and takes it through a slice of the panels, in turns of up to
// 128 KB of weights. So the output is written in runs, and the next weights are prefetched meanwhile. A panel that
// would crowd L2 is cut into slabs of that size, along its depth. A 1x1 convolution reads bf16 pixels where they lie.
//
// Each turn is a task, which another thread may steal. Threads differ much in pace: beside a busy sibling hyperthread,
// AMX has a quarter of its rate.
#pragma once

#include "amx/amx.h"
#include "amx/weights.h"
#include "runtime/depth_first.h"

namespace anyconv::amx {

// Holds the micro-kernel's registers for this thread.
class Bf16GemmScope {
 public:
  explicit Bf16GemmScope(const Bf16Gemm& gemm) : gemm_(gemm) { gemm.acquire(); }
  ~Bf16GemmScope() { gemm_.release(); }
  Bf16GemmScope(const Bf16GemmScope&) = delete;
  Bf16GemmScope& operator=(const Bf16GemmScope&) = delete;

  void run(const Bf16GemmArgs<float>& args) const { gemm_.run_to_float(args); }
  void run(const Bf16GemmArgs<Bf16>& args) const { gemm_.run_to_bf16(args); }

 private:
  const Bf16Gemm& gemm_;
};

template <class T>  // of the output
class Bf16Conv : public RowStep {
 public:
  // With `per_sample`, each sample has weights of its own, packed as groups are: that is a batched matmul.
  Bf16Conv(const Target& target, const ConvDescriptor& conv, const std::optional<View>& packed,
           const Epilogue& epilogue, const std::optional<avx::Prologue>& prologue, Bf16Form form, bool per_sample);

  void run(const Context& context) const final;
  void compute_rows(const Context& context, Range rows, char* scratch) const final;
  Bytes opening(const Context& context, double place) const final;
  bool has_opening() const final { return weights_.has_value(); }

 protected:
  // Called on each finished piece of the output. `is_finite` says whether all its split inputs were.
  virtual void correct(const Context&, const Source&, Range /*pixels*/, Range /*panels*/, bool /*is_finite*/,
                       char*) const {}

  avx::Output<T> output_;
  Bf16Panels panels_;
  std::optional<Address> weights_;

 private:
  static constexpr Index block = 2 * bf16_tile::rows;

  // Tasks are ordered by set, slice, band and turn.
  struct Task {
    Index set, band, turn;
    Range panels;  // of the slice
  };

  // A band that is ready for its turns.
  struct Band {
    Index set;
    Range positions, pixels;
    Source x;
    bool is_finite;
    Bf16GemmArgs<T> args;
  };

  void plan_tasks(const Target& target, Index planes);
  Index tasks() const { return panels_.groups * slices_ * bands_ * turns_; }
  Task task_at(Index index) const;
  Range positions_of(Index set) const;
  Range positions_of(const Task& task) const;
  Source read_input(const Context& context, Range pixels, char* scratch) const;
  Band stage(const Context& context, Index set, Range positions, char* scratch) const;
  Bytes upcoming_weights(const Bf16* weights, Range own, Range next, Index rows) const;
  void run_slabs(const Bf16GemmScope& gemm, const Bf16GemmArgs<T>& whole, bool has_next, char* scratch) const;
  void take_turn(const Context& context, const Bf16GemmScope& gemm, const Band& band, Range panels, Index turn,
                 Bytes afterwards, char* scratch) const;

  const Bf16Gemm& gemm_;
  Image x_;
  Staging staging_;
  std::optional<avx::PixelProgram> prologue_;
  bool per_sample_;
  Image input_;  // of the GEMM: x, or what the prologue makes of it
  bool reads_in_place_;
  Index unit_;  // bands are cut at multiples of this many positions
  Index slices_ = 1, slabs_ = 1, bands_, band_size_, turns_, tasks_per_thread_, fewest_stolen_;
  Index panels_together_, longest_prefetch_, chunk_stride_, part_size_;
  std::vector<Index> staged_offsets_, in_place_offsets_, panel_offsets_;
  Region<Band> band_;
  Region<Bf16> staged_;
  Region<char> prepared_;
  Region<float> partial_sums_;
  Region<T*> outputs_;
  Region<const T*> addends_;
};

}  // namespace anyconv::amx
