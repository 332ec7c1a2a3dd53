// Copies one page or one saved state out of a model and into it, for the prefix cache on disk.
#include "model.h"
#include "require.h"

namespace qspec {
namespace {

size_t total_size(const std::vector<std::span<char>>& ranges) {
  size_t size = 0;
  for (const std::span<char> range : ranges) size += range.size();
  return size;
}

}  // namespace

std::vector<std::span<char>> Model::entry_ranges(int kinds, int entry) const {
  require(bool(cache_), "the cache is not allocated");
  std::vector<std::span<char>> ranges;
  if (kinds & kFullPage) cache_->list_page(false, entry, ranges);
  if (kinds & kWindowPage) cache_->list_page(true, entry, ranges);
  if (kinds & kState && states_) ranges.push_back(states_->slot_bytes(entry));
  return ranges;
}

size_t Model::entry_bytes(int kinds) const { return total_size(entry_ranges(kinds, 0)); }

void Model::export_entry(int kinds, int entry, std::span<char> out) const {
  const std::vector<std::span<char>> ranges = entry_ranges(kinds, entry);
  require(total_size(ranges) == out.size(), "the buffer is not the size of an entry");
  char* to = out.data();
  for (const std::span<char> range : ranges) to = std::copy_n(range.data(), range.size(), to);
}

void Model::import_entry(int kinds, int entry, int position, std::span<const char> data) {
  const std::vector<std::span<char>> ranges = entry_ranges(kinds, entry);
  require(total_size(ranges) == data.size(), "the buffer is not the size of an entry");
  const char* from = data.data();
  for (const std::span<char> range : ranges) {
    std::copy_n(from, range.size(), range.data());
    from += range.size();
  }
  if (kinds & kState && states_) states_->mark_saved(entry, position);
}

}  // namespace qspec
