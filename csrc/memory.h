#pragma once
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "platform.h"

namespace qspec {

constexpr size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }

// Zeroed address space, aligned for huge pages. It takes memory only where it is written.
class Region {
 public:
  explicit Region(size_t bytes) : bytes_(bytes + kHugePage), base_(platform::map_zeroed(bytes_)) {}
  Region(const Region&) = delete;
  ~Region() { platform::unmap(base_, bytes_); }
  char* data() const { return reinterpret_cast<char*>(round_up(uintptr_t(base_), kHugePage)); }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  size_t bytes_;
  void* base_;
};

// Lays weights out back to back, so that reading ahead in one matrix fetches the next.
class Arena {
 public:
  char* take(size_t bytes) {
    bytes = round_up(bytes, 64);
    if (bytes > left_) {
      left_ = std::max(bytes, size_t(128) << 20);
      next_ = regions_.emplace_back(std::make_unique<Region>(left_))->data();
    }
    left_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  std::vector<std::unique_ptr<Region>> regions_;
  char* next_ = nullptr;
  size_t left_ = 0;
};

// Aligned working memory that only ever grows, so a steady step allocates nothing.
template <class T>
class Scratch {
 public:
  T* data() const { return data_.get(); }
  T* reserve(size_t count) {
    if (count > capacity_) {
      data_.reset();
      capacity_ = 0;
      data_.reset(static_cast<T*>(std::aligned_alloc(64, round_up(count * sizeof(T), 64))));
      if (!data_) throw std::bad_alloc();
      std::memset(data_.get(), 0, count * sizeof(T));
      capacity_ = count;
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
  size_t capacity_ = 0;
};

}  // namespace qspec
