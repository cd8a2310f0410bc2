#include "avx/interpreter.h"

#include <numeric>

namespace anyconv::avx {
namespace {

template <class Body>
void for_each_operand(const Operation& operation, Body body) {
  std::for_each(operation.operands, operation.operands + operation.arity, body);
}

}  // namespace

Interpreter::Interpreter(const Target& target, const Program& program, std::vector<BlockLayout> inputs, Index rows,
                         Index columns, ScratchLayout& scratch)
    : kernels_(target.has_bf16() ? target.bf16().kernels.elementwise : target.kernels.elementwise),
      bf16_(target.has_bf16() ? &target.bf16().kernels : nullptr),
      lanes_(target.kernels.lanes),
      inputs_(std::move(inputs)),
      results_(program.results) {
  std::vector<bool> invariant;
  for (const Instruction& instruction : program.code) {
    bool same_in_all_rows = true;
    if (instruction.op == Op::input) {
      const BlockLayout& input = inputs_[instruction.a];
      same_in_all_rows = rows > 1 ? input.row_stride == 0 : input.column_stride == 0;
    }
    const int operands[] = {instruction.a, instruction.b, instruction.c};
    for (int i = 0; i < arity(instruction.op); ++i) same_in_all_rows = same_in_all_rows && invariant[operands[i]];
    invariant.push_back(same_in_all_rows);
  }
  for (const Operation& operation : operations_of(program, invariant, kernels_.compounds)) {
    Stage& stage = invariant[operation.instruction.result] ? invariant_ : varying_;
    (operation.instruction.op == Op::input ? stage.loads : stage.code).push_back(operation);
  }
  for (int result : results_) is_placeable_.push_back(!invariant[result] && program.code[result].op != Op::input);
  stays_dense_.resize(program.code.size());
  for (std::size_t i = 0; i < results_.size(); ++i) {
    const int result = results_[i];
    bool is_read = !is_placeable_[i] || std::count(results_.begin(), results_.end(), result) > 1;
    for (const Operation& operation : varying_.code)
      for_each_operand(operation, [&](int value) { is_read = is_read || value == result; });
    stays_dense_[result] = is_read;
  }
  const Index registers = assign_registers(invariant);

  // Cutting rows makes several strided passes over memory, which costs more than a block that spills from L1.
  constexpr Index longest_whole_row = 2048;
  const Index fitting = registers <= 5 ? 1024 : registers <= 12 ? 512 : 256;
  const Index block_size = rows > 1 && columns <= longest_whole_row ? std::max(fitting, columns) : fitting;
  block_columns_ = std::min(columns, round_up(divide_up(columns, divide_up(columns, block_size)), 16));
  block_rows_ = block_columns_ < columns ? 1 : std::min(rows, block_size / columns);
  const Index whole_vectors = lanes_ / std::gcd(lanes_, block_columns_);
  if (block_rows_ > whole_vectors && block_rows_ < rows) block_rows_ -= block_rows_ % whole_vectors;

  register_size_ = spread_stride(block_rows_ * block_columns_);
  registers_ = scratch.reserve<float>(registers * register_size_);
  values_ = scratch.reserve<BlockRows>(program.code.size());
  sources_ = scratch.reserve<const char*>(inputs_.size());
  invariant_sources_ = scratch.reserve<const char*>(inputs_.size());
}

// Walks the instructions in the order in which they run, and reuses a register after its value's last reader. Results,
// and invariant values that varying code reads, keep theirs.
Index Interpreter::assign_registers(const std::vector<bool>& invariant) {
  constexpr int forever = -1;
  const auto for_each_operation = [&](auto body) {
    for (const auto* part : {&invariant_.loads, &invariant_.code, &varying_.loads, &varying_.code}) {
      for (const Operation& operation : *part) body(operation, operation.instruction.result);
    }
  };
  std::vector<int> last_reader(invariant.size(), forever);
  std::vector<bool> kept(invariant.size());
  for (int result : results_) kept[result] = true;
  for_each_operation([&](const Operation& operation, int result) {
    for_each_operand(operation, [&](int value) {
      last_reader[value] = result;
      if (invariant[value] && !invariant[result]) kept[value] = true;
    });
  });

  Index count = 0;
  std::vector<Index> free;
  register_of_.resize(invariant.size());
  for_each_operation([&](const Operation& operation, int result) {
    for_each_operand(operation, [&](int value) {
      if (kept[value] || last_reader[value] != result) return;
      free.push_back(register_of_[value]);
      last_reader[value] = forever;
    });
    if (free.empty()) free.push_back(count++);
    register_of_[result] = free.back();
    free.pop_back();
  });
  return count;
}

double Interpreter::cycles_per_element() const {
  return (2.0 * varying_.loads.size() + 1.5 * varying_.code.size() + 2.0 * results_.size()) / lanes_;
}

Interpreter::Frame::Frame(const Interpreter& interpreter, char* scratch)
    : interpreter_(interpreter),
      registers_(interpreter.registers_.in(scratch)),
      values_(interpreter.values_.in(scratch)),
      sources_(interpreter.sources_.in(scratch)),
      invariant_sources_(interpreter.invariant_sources_.in(scratch)) {
  for (std::size_t value = 0; value < interpreter.register_of_.size(); ++value)
    values_[value] = {register_of(value), 0, false, Residence::own_cache};
}

// Lets kernels run on a block where it lies, if they can, and otherwise on the value's register. Short rows, and a row
// that is repeated, are better copied, since a sweep over a dense block is one loop.
bool Interpreter::Frame::binds(std::size_t value, const char* data, const BlockLayout& layout, Index rows,
                               Index columns) {
  const Index lanes = interpreter_.lanes_, gap = rows > 1 ? layout.row_stride - columns : 0;
  const bool is_bf16 = has_bf16_rows(layout);
  const bool is_whole =
      gap == 0 ? (rows * columns & (lanes - 1)) == 0 : (columns & (lanes - 1)) == 0 && columns >= 4 * lanes && gap > 0;
  const bool suits =
      interpreter_.stays_dense_[value] ? layout.is_dense(rows, columns) : is_bf16 || layout.is_dense(1, columns);
  const bool is_bound = is_whole && suits;
  BlockRows& bound = values_[value];
  bound.data = is_bound ? const_cast<char*>(data) : static_cast<void*>(register_of(value));
  bound.gap = is_bound ? gap : 0;
  bound.is_bf16 = is_bound && is_bf16;
  bound.residence = is_bound ? layout.residence : Residence::own_cache;
  return is_bound;
}

void Interpreter::Frame::load(const Instruction& input) {
  const BlockLayout& layout = interpreter_.inputs_[input.a];
  const char* source = sources_[input.a];
  if (binds(input.result, source, layout, rows_, columns_)) return;
  float* value = register_of(input.result);
  if (layout.type == StorageType::float32) {
    interpreter_.kernels_.copy_block(reinterpret_cast<const float*>(source), layout.row_stride, layout.column_stride,
                                     value, columns_, rows_, columns_);
    return;
  }
  if (has_bf16_rows(layout))
    return interpreter_.bf16_->widen(reinterpret_cast<const Bf16*>(source), layout.row_stride, value, columns_, rows_,
                                     columns_);
  for (Index row = 0; row < rows_; ++row) {
    for (Index column = 0; column < columns_; ++column) {
      value[row * columns_ + column] =
          load_as_float(source, layout.type, row * layout.row_stride + column * layout.column_stride);
    }
  }
}

void Interpreter::Frame::execute(const Operation& operation) const {
  const Sweep block{rows_, columns_};
  if (!operation.compound) return interpreter_.kernels_.execute(operation.instruction, values_, block);
  operation.compound->run(values_, operation.operands, operation.numbers, values_[operation.instruction.result], block);
}

void Interpreter::Frame::place(std::size_t index, char* data, const BlockLayout& layout, Index rows, Index columns) {
  if (interpreter_.is_placeable_[index]) binds(interpreter_.results_[index], data, layout, rows, columns);
}

void Interpreter::Frame::evaluate(Index rows, Index columns) {
  rows_ = rows;
  columns_ = columns;
  const auto run = [&](const Stage& stage) {
    for (const Operation& input : stage.loads) load(input.instruction);
    for (const Operation& operation : stage.code) execute(operation);
  };

  const Stage& invariant = interpreter_.invariant_;
  bool fresh = rows <= invariant_rows_ && columns == invariant_columns_;
  for (const Operation& input : invariant.loads)
    fresh = fresh && invariant_sources_[input.instruction.a] == sources_[input.instruction.a];
  if (!fresh) {
    run(invariant);
    invariant_rows_ = rows;
    invariant_columns_ = columns;
    for (const Operation& input : invariant.loads)
      invariant_sources_[input.instruction.a] = sources_[input.instruction.a];
  }

  run(interpreter_.varying_);
}

void Interpreter::Frame::store(std::size_t index, char* data, const BlockLayout& layout) const {
  const float* values = result(index);
  if (static_cast<const void*>(values) == data) return;
  if (layout.is_dense(rows_, columns_)) {
    interpreter_.kernels_.copy_block(values, 0, 1, reinterpret_cast<float*>(data), 0, 1, rows_ * columns_);
  } else if (layout.type == StorageType::float32 && layout.column_stride == 1) {
    interpreter_.kernels_.copy_block(values, columns_, 1, reinterpret_cast<float*>(data), layout.row_stride, rows_,
                                     columns_);
  } else if (has_bf16_rows(layout)) {
    interpreter_.bf16_->narrow(values, columns_, reinterpret_cast<Bf16*>(data), layout.row_stride, rows_, columns_);
  } else {
    for (Index row = 0; row < rows_; ++row) {
      for (Index column = 0; column < columns_; ++column) {
        store_from_float(data, layout.type, row * layout.row_stride + column * layout.column_stride, *values++);
      }
    }
  }
}

}  // namespace anyconv::avx
