#include "pool.h"

#include <unistd.h>

#include <chrono>

namespace qspec {
namespace {

// Long enough to bridge the Python between two passes.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// A thread fetches this many cache lines between two looks at what it waits for.
constexpr int kLinesALook = 4;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// Spins until `done` or for kSpinTime. It does not yield: that would hand a whole time slice to
// any background job, however low its priority.
template <class Done>
bool Pool::spin_until(int thread, const Done& done) {
  for (NextRead& next = next_reads_[thread]; next.at < next.end;) {
    if (done()) return true;
    for (int line = 0; line < kLinesALook; line++, next.at += 64) __builtin_prefetch(next.at, 0, 2);
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; !done(); spins++) {
    relax();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) return false;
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
    epoch_++;
  }
  crew_->wake.notify_all();
  for (auto& worker : crew_->workers) worker.join();
}

void Pool::run(int count, const void* body, Call call) {
  body_ = body;
  call_ = call;
  remaining_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < size_; thread++) {
    const uint64_t first = first_item(count, thread), end = first_item(count, thread + 1);
    stretches_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  epoch_++;
  if (sleepers_ && getpid() == process_) {
    std::lock_guard lock(crew_->mutex);
    crew_->wake.notify_all();
  }
  drain(0);
  const auto done = [&] { return !remaining_.load(std::memory_order_acquire); };
  if (!spin_until(0, done))
    while (!done()) std::this_thread::yield();  // A worker may be waiting for this very core.
}

void Pool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < size_; offset++) {
    auto& range = stretches_[(thread + offset) % size_].range;
    uint64_t seen = range.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32) {
      // Helpers take from the far end, away from what the owner has prefetched.
      const uint64_t rest = offset ? seen - (uint64_t(1) << 32) : seen + 1;
      if (!range.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
      call_(body_, int(offset ? rest >> 32 : uint32_t(seen)), thread);
      done++;
      seen = rest;
    }
  }
  if (done) remaining_.fetch_sub(done, std::memory_order_release);
}

void Pool::work(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    const auto called = [&] { return epoch_ != seen || stopping_; };
    if (!spin_until(thread, called)) {
      std::unique_lock lock(crew_->mutex);
      sleepers_++;
      crew_->wake.wait(lock, called);
      sleepers_--;
    }
    seen = epoch_;
    drain(thread);
  }
}

}  // namespace qspec
