#include "pool.h"

#include <unistd.h>

#include <chrono>

#include "default_floats.h"

namespace qspec {
namespace {

// Long enough to bridge the Python between two passes.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// A thread that has done its own items waits this long before it helps. The others are often about to
// finish, and have fetched their last items already, while it can fetch its own next ones.
constexpr auto kGraceTime = std::chrono::microseconds(1);
constexpr int kSpinsAReading = 16;  // Between two readings of the clock.
constexpr uint64_t kOneOffTheEnd = uint64_t(1) << 32;

int items_in(uint64_t range) { return int(range >> 32) - int(uint32_t(range)); }

// A thread fetches this many cache lines between two looks at what it waits for.
constexpr int kLinesALook = 4, kLine = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// Spins until `done` or for `time`. It does not yield: that would hand a whole time slice to any
// background job, however low its priority.
template <class Done>
bool Pool::spin_until(int thread, std::chrono::nanoseconds time, const Done& done) {
  if (done()) return true;
  NextRead& next = next_reads_[thread];
  const auto deadline = std::chrono::steady_clock::now() + time;
  for (int spins = 1; !done(); spins++) {
    if (next.at == next.end) relax();
    for (int line = 0; line < kLinesALook && next.at != next.end; line++, next.at += kLine)
      __builtin_prefetch(next.at, 0, 2);
    if (spins % kSpinsAReading == 0 && std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

Pool::Pool(int threads) : size_(threads), process_(getpid()), stretches_(threads), next_reads_(threads) {
  try {
    for (int thread = 1; thread < threads; thread++)
      crew_->workers.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (getpid() == process_) stop();
  else static_cast<void>(crew_.release());
}

void Pool::stop() {
  {
    std::lock_guard lock(crew_->mutex);
    stopping_ = true;
  }
  crew_->wake.notify_all();
  for (auto& worker : crew_->workers) worker.join();
}

void Pool::run(int count, const Loop& loop) {
  for (int thread = size_ - 1; thread >= 0; thread--) {
    const uint64_t first = first_item(count, thread), end = first_item(count, thread + 1);
    stretches_[thread].loop = loop;
    stretches_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  // Either this sees that a worker sleeps, or the worker sees its items.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (sleepers_ && getpid() == process_) {
    std::lock_guard lock(crew_->mutex);
    crew_->wake.notify_all();
  }
  left_to_workers_ += count - do_own(0);
  const auto done = [&] { return done_by_workers_.load(std::memory_order_acquire) == left_to_workers_; };
  if (spin_until(0, kGraceTime, done)) return;
  left_to_workers_ -= help_others(0);
  if (!spin_until(0, kSpinTime, done))
    while (!done()) std::this_thread::yield();  // A worker may be waiting for this very core.
}

bool Pool::has_items(int thread) const { return items_in(stretches_[thread].range) > 0; }

// These two return how many items they did.
int Pool::do_own(int thread) {
  Stretch& own = stretches_[thread];
  int done = 0;
  for (uint64_t seen = own.range.load(std::memory_order_relaxed); items_in(seen) > 0;) {
    if (!own.range.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) continue;
    const Loop loop = own.loop;
    if (!done++)  // The body's lines then cross from the caller's core together.
      for (size_t at = 0; at < loop.body_bytes + kLine - 1; at += kLine)
        __builtin_prefetch(static_cast<const char*>(loop.body) + at);
    loop.call(loop.body, int(uint32_t(seen++)), thread);
  }
  return done;
}

int Pool::help_others(int thread) {
  int done = 0;
  for (int offset = 1; offset < size_; offset++) {
    Stretch& other = stretches_[(thread + offset) % size_];
    for (uint64_t seen = other.range.load(std::memory_order_relaxed); items_in(seen) > 0;) {
      // A helper takes from the far end, away from what the owner has fetched, and takes several
      // items in order, so that its own fetching ahead is of use.
      const int count = (items_in(seen) + 2) / 3, end = int(seen >> 32);
      if (!other.range.compare_exchange_weak(seen, seen - count * kOneOffTheEnd, std::memory_order_acquire)) continue;
      const Loop loop = other.loop;
      for (int item = end - count; item < end; item++) loop.call(loop.body, item, thread);
      done += count;
      seen = other.range.load(std::memory_order_relaxed);
    }
  }
  return done;
}

void Pool::work(int thread) {
  const DefaultFloats floats;
  const auto called = [&] { return has_items(thread) || stopping_; };
  const auto report = [&](int done) {
    if (done) done_by_workers_.fetch_add(done, std::memory_order_release);
  };
  while (!stopping_) {
    report(do_own(thread));
    if (spin_until(thread, kGraceTime, called)) continue;
    report(help_others(thread));
    if (spin_until(thread, kSpinTime, called)) continue;
    std::unique_lock lock(crew_->mutex);
    sleepers_++;
    // It spins again whether or not its items are still there: the next loop is probably near.
    if (!called()) crew_->wake.wait(lock);
    sleepers_--;
  }
}

}  // namespace qspec
