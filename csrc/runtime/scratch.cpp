#include "runtime/scratch.h"

#include <new>

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

#include "runtime/threads.h"
#include "runtime/view.h"

namespace anyconv {

// Kernels walk dozens of strided streams through scratch. On a huge page they miss no TLB entry, and share out the sets
// of a physically indexed cache evenly.
char* Scratch::reserve(Index bytes) {
#ifdef __SANITIZE_ADDRESS__
  release();  // a block of the exact size, so that an overrun is seen
  constexpr Index huge_page = cache_line;
#else
  constexpr Index huge_page = 2 << 20;
#endif
  if (static_cast<std::size_t>(bytes) <= size_) return data_;
  release();
  const Index alignment = bytes >= huge_page / 8 ? huge_page : cache_line;
  const std::size_t size = round_up(bytes, alignment);
  data_ = static_cast<char*>(::operator new(size, std::align_val_t(alignment)));
  size_ = size;
  alignment_ = alignment;
#ifdef MADV_HUGEPAGE
  if (alignment > cache_line) madvise(data_, size, MADV_HUGEPAGE);
#endif
  return data_;
}

void Scratch::release() {
  if (data_) ::operator delete(data_, std::align_val_t(alignment_));
  data_ = nullptr;
  size_ = 0;
}

}  // namespace anyconv
