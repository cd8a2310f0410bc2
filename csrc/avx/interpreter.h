// The vectorized interpreter of element-wise programs, over blocks of rows and columns that fit L1.
//
// Each value is a block, flattened row by row. Kernels read inputs and write results where they lie, unless their
// rows are short or ragged. Values that are the same in every row, such as all that BatchNorm derives from its
// per-channel operands, are loop-invariant: they are computed once, and kept while the columns stay the same.
#pragma once

#include "avx/operations.h"
#include "runtime/step.h"

namespace anyconv::avx {

// How an operand steps through a block, in elements.
struct BlockLayout {
  StorageType type;
  Index row_stride, column_stride;
  Residence residence;

  bool is_dense(Index rows, Index columns) const {
    return type == StorageType::float32 && (columns == 1 || column_stride == 1) && (rows == 1 || row_stride == columns);
  }
};

class Interpreter {
 public:
  // `rows` and `columns` are those of the whole space.
  Interpreter(const Target& target, const Program& program, std::vector<BlockLayout> inputs, Index rows, Index columns,
              ScratchLayout& scratch);

  Index block_rows() const { return block_rows_; }
  Index block_columns() const { return block_columns_; }
  double cycles_per_element() const;

  // One task's state.
  class Frame {
   public:
    Frame(const Interpreter& interpreter, char* scratch);

    // Says where an input's next block starts.
    void locate(std::size_t input, const char* data) { sources_[input] = data; }
    // Says where a result's next block will be stored. Its instruction may then write it there.
    void place(std::size_t index, char* data, const BlockLayout& layout, Index rows, Index columns);
    void evaluate(Index rows, Index columns);

    // Dense, unless it is placed and is no other result too.
    const float* result(std::size_t index) const {
      return static_cast<const float*>(values_[interpreter_.results_[index]].data);
    }
    void store(std::size_t index, char* data, const BlockLayout& layout) const;

   private:
    float* register_of(std::size_t value) const {
      return registers_ + interpreter_.register_of_[value] * interpreter_.register_size_;
    }
    bool binds(std::size_t value, const char* data, const BlockLayout& layout, Index rows, Index columns);
    bool has_bf16_rows(const BlockLayout& layout) const {
      return layout.type == StorageType::bfloat16 && layout.column_stride == 1 && interpreter_.bf16_;
    }
    void load(const Instruction& input);
    void execute(const Operation& operation) const;

    const Interpreter& interpreter_;
    float* registers_;
    BlockRows* values_;
    const char** sources_;
    const char** invariant_sources_;
    Index rows_ = 0, columns_ = 0, invariant_rows_ = 0, invariant_columns_ = 0;
  };

 private:
  struct Stage {
    std::vector<Operation> loads, code;
  };

  Index assign_registers(const std::vector<bool>& invariant);

  const ElementwiseKernels& kernels_;
  const Bf16Kernels* bf16_;  // or null
  Index lanes_;
  std::vector<BlockLayout> inputs_;
  std::vector<int> results_;
  Stage invariant_, varying_;
  std::vector<bool> is_placeable_;  // per result: whether an instruction computes it for each block
  std::vector<bool> stays_dense_;   // per value: whether a frame copies it, or an instruction reads it back
  std::vector<Index> register_of_;  // per value
  Index block_rows_, block_columns_, register_size_;
  Region<float> registers_;
  Region<BlockRows> values_;
  Region<const char*> sources_, invariant_sources_;
};

}  // namespace anyconv::avx
