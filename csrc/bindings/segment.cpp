// Running a segment from Python: buffers are checked against what the steps need, and then the GIL is released.
#include "runtime/segment.h"

#include <pybind11/numpy.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"

namespace anyconv {
namespace {

namespace py = pybind11;

// The buffers of one table that a segment uses. A block is a tuple that starts with an array and a byte offset into it.
// In a loop, each block moves `moves` times by its stride.
class Table {
 public:
  Table(const Segment& segment, bool resident, const py::sequence& blocks, const std::vector<Index>& strides = {},
        Index moves = 0) {
    const std::vector<Segment::Need>& needs = segment.needs(resident);
    if (needs.empty()) return;
    require(needs.back().slot < static_cast<Index>(blocks.size()), "a step addresses a slot that has no block");
    pointers_.resize(needs.back().slot + 1);
    arrays_.reserve(needs.size());
    for (const Segment::Need& need : needs) {
      const py::object block = blocks[need.slot];
      require(PyTuple_Check(block.ptr()) && PyTuple_GET_SIZE(block.ptr()) >= 2,
              "a block is a tuple of an array and an offset");
      const py::handle storage = PyTuple_GET_ITEM(block.ptr(), 0);
      require(py::isinstance<py::array>(storage), "a block's storage must be a NumPy array");
      const py::array& array = arrays_.emplace_back(py::reinterpret_borrow<py::array>(storage));
      const Index offset = py::handle(PyTuple_GET_ITEM(block.ptr(), 1)).cast<Index>(), size = array.nbytes();
      require(array.flags() & py::array::c_style, "a block's storage must be contiguous");
      require(offset >= 0 && offset <= size, "a block starts outside its storage");
      pointers_[need.slot] = static_cast<char*>(const_cast<void*>(array.data())) + offset;
      need.check(pointers_[need.slot], size - offset, array.writeable());
      if (moves == 0) continue;
      Index reach = 0;
      require(!__builtin_mul_overflow(strides.at(need.slot), moves, &reach) && reach >= -offset &&
                  reach <= size - offset && strides[need.slot] % need.alignment == 0,
              "a block moves outside its storage, or out of alignment");
      need.check(pointers_[need.slot] + reach, size - offset - reach, array.writeable());
    }
  }

  const std::vector<char*>& pointers() const { return pointers_; }

 private:
  std::vector<char*> pointers_;
  std::vector<py::array> arrays_;  // keeps the memory alive
};

// A segment with its resident buffers.
struct BoundSegment {
  std::shared_ptr<const Segment> segment;
  Table resident;

  void run(const py::sequence& blocks, double* seconds) const {
    const Table transient(*segment, false, blocks);
    const WithoutGil released;
    segment->run(resident.pointers().data(), transient.pointers().data(), seconds);
  }

  void repeat(const py::sequence& blocks, const std::vector<Index>& strides, Index count) const {
    require(count > 0, "a loop runs at least once");
    const Table transient(*segment, false, blocks, strides, count - 1);
    const WithoutGil released;
    segment->repeat(resident.pointers().data(), transient.pointers(), strides, count);
  }
};

}  // namespace

void bind_segment(py::module_& module) {
  py::class_<BoundSegment>(module, "BoundSegment")
      .def("run", [](const BoundSegment& bound, const py::sequence& blocks) { bound.run(blocks, nullptr); })
      .def("repeat", &BoundSegment::repeat)
      .def("time", [](const BoundSegment& bound, const py::sequence& blocks) {
        std::vector<double> seconds(bound.segment->size());
        bound.run(blocks, seconds.data());
        return seconds;
      });
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def(py::init<std::vector<StepPtr>, int>())
      .def("bind", [](const std::shared_ptr<Segment>& segment, const py::sequence& blocks) {
        return BoundSegment{segment, Table(*segment, true, blocks)};
      });
}

}  // namespace anyconv
