#include "runtime/scratch.h"

#include <new>

#include "runtime/system.h"

namespace anyconv {

// Kernels walk dozens of strided streams through scratch. On a huge page they miss no TLB entry, and share out the sets
// of a physically indexed cache evenly.
char* Scratch::reserve(const ScratchLayout& layout) {
  if (checks_addresses) release();  // for a fresh block of the exact size
  const Index bytes = layout.bytes(), huge_page = checks_addresses ? 0 : os::huge_page_bytes();
  if (static_cast<std::size_t>(bytes) <= size_) return data_;
  release();
  const Index alignment = huge_page && bytes >= huge_page / 8 ? huge_page : cache_line;
  const std::size_t size = round_up(bytes, alignment);
  data_ = static_cast<char*>(::operator new(size, std::align_val_t(alignment)));
  size_ = size;
  alignment_ = alignment;
  if (alignment > cache_line) os::prefer_huge_pages(data_, size);
  for (Index guard : layout.guards()) forbid_access(data_ + guard, cache_line);
  return data_;
}

void Scratch::release() {
  if (data_) ::operator delete(data_, std::align_val_t(alignment_));
  data_ = nullptr;
  size_ = 0;
}

}  // namespace anyconv
