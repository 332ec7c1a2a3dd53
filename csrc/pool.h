#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace qspec {

// Persistent workers that spin briefly, then sleep. Each starts on its own stretch of the items,
// which keeps memory streams long, then helps the others. A loop ends when its items are done,
// not when every worker has turned up, so a worker that lost its core holds no one up.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  int size() const { return size_; }
  int first_item(int count, int thread) const { return int(int64_t(count) * thread / size_); }

  // Calls body(item, thread) for each item in [0, count). The body must not throw.
  template <class Body>
  void for_each(int count, const Body& body) {
    if (count <= 1 || size_ == 1) {
      for (int item = 0; item < count; item++) body(item, 0);
      return;
    }
    const auto call = [](const void* f, int item, int thread) { (*static_cast<const Body*>(f))(item, thread); };
    run(count, {&body, call, sizeof body});
  }

  // A body calls this with its own `thread`, to name the weights that the thread will read in its next
  // long loop. Until then it fetches them whenever it waits, which keeps the memory busy.
  void read_next(int thread, const char* weights) { next_reads_[thread] = {weights, weights + kReadAheadBytes}; }

 private:
  // Half of a core's L2 cache, on most processors.
  static constexpr size_t kReadAheadBytes = 512 << 10;
  struct alignas(128) NextRead {
    const char *at = nullptr, *end = nullptr;
  };
  struct Loop {
    const void* body;
    void (*call)(const void* body, int item, int thread);
    size_t body_bytes;
  };
  // All that a worker needs to start lies in the one cache line that it watches. Each line that
  // crosses between cores costs about as much as a tile of a small model.
  struct alignas(128) Stretch {
    std::atomic<uint64_t> range{0};  // The end in the high half, the next item in the low.
    Loop loop;                       // It may be read only while one holds an item of the range.
  };
  // Left behind in a forked child, where the workers do not exist and the lock may be held.
  struct Crew {
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
  };
  void run(int count, const Loop& loop);
  bool has_items(int thread) const;
  int do_own(int thread);
  int help_others(int thread);
  void work(int thread);
  void stop();
  template <class Done>
  bool spin_until(int thread, std::chrono::nanoseconds time, const Done& done);

  const int size_;
  const int process_;
  std::vector<Stretch> stretches_;
  std::vector<NextRead> next_reads_;
  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  // The items that workers have done in all loops so far, and that they were left to do.
  alignas(128) std::atomic<uint64_t> done_by_workers_{0};
  alignas(128) uint64_t left_to_workers_ = 0;
};

}  // namespace qspec
