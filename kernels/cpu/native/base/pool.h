// Threads that share a kernel's tasks.
//
// There is no barrier: a job is over when its tasks are, so a thread that lost its core to another process holds up
// at most the one task that it has begun.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

// Waits by spinning, since the next kernel is usually microseconds away, and then by sleeping, so that idling is free.
class Signal {
 public:
  template <class Condition>
  void wait_until(Condition holds) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!holds()) {
      relax();
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      sleepers_++;
      changed_.wait(lock, holds);
      sleepers_--;
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard<std::mutex> sleepers_are_past_their_check(mutex_); }
    changed_.notify_all();
  }

 private:
  // Leaves the core to its other hardware thread.
  static void relax() {
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  static constexpr std::chrono::microseconds kSpinTime{100};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Thrown by a job that was given up, with some of its tasks undone.
struct Interrupted {};

class Pool {
 public:
  // While it exists, the caller of `run_watched` asks `should_stop` between its tasks, at most once in `seconds`.
  class Watch {
   public:
    Watch(Pool* pool, double seconds, std::function<bool()> should_stop)
        : pool_(pool), interval_(seconds), should_stop_(should_stop) {
      pool_->watch_ = this;
    }
    ~Watch() { pool_->watch_ = nullptr; }

    bool says_stop() {
      const auto now = std::chrono::steady_clock::now();
      if (now - asked_ < interval_) return false;
      asked_ = now;
      return should_stop_();
    }

   private:
    Pool* pool_;
    std::chrono::duration<double> interval_;
    std::function<bool()> should_stop_;
    std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
  };

  explicit Pool(int threads) : shares_(threads) {
    try {
      for (int index = 1; index < threads; index++) workers_.emplace_back([this, index] { serve(index); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Pool() { stop(); }

  int64_t threads() const { return shares_.size(); }

  // Runs task(0) to task(count - 1), with the caller as one of the threads. One caller at a time.
  template <class Task>
  void run(int64_t count, const Task& task, Watch* watch = nullptr) {
    if (count == 1) return task(0);
    task_ = &task;
    call_ = [](const void* erased, int64_t index) { (*static_cast<const Task*>(erased))(index); };
    unfinished_ = count;
    const int64_t sharers = std::min(count, threads());
    sharers_.store(sharers, std::memory_order_relaxed);
    for (int64_t i = 0; i < sharers; i++) shares_[i].assign(count * i / sharers, count * (i + 1) / sharers);
    jobs_++;
    started_.notify();
    work(0, watch);
    finished_.wait_until([this] { return unfinished_ == 0; });
    const bool was_interrupted = interrupted_ && interrupted_.exchange(false);
    if (out_of_memory_ && out_of_memory_.exchange(false)) throw std::bad_alloc();
    if (was_interrupted) throw Interrupted();
  }

  // The same, for a long job. It throws `Interrupted` if a `Watch` says so.
  template <class Task>
  void run_watched(int64_t count, const Task& task) {
    if (watch_ && watch_->says_stop()) throw Interrupted();
    run(count, task, watch_);
  }

  // Runs task(row) for each row, in runs that are worth another thread's while.
  template <class Task>
  void for_each_row(int64_t rows, const Task& task) {
    constexpr int64_t kRunRows = 4;
    run((rows + kRunRows - 1) / kRunRows, [&](int64_t index) {
      for (int64_t row = index * kRunRows; row < std::min(rows, (index + 1) * kRunRows); row++) task(row);
    });
  }

 private:
  // A run of neighbouring tasks, so that its thread streams through memory. Both ends live in one word: whoever
  // claims a task thereby knows that the job is still open, and may read `task_`.
  class alignas(64) Share {
   public:
    // A plain store: with a fence for each share, starting a job would wait for every other core's cache in turn.
    void assign(uint64_t first, uint64_t end) { ends_.store(end << 32 | first, std::memory_order_release); }

    // The owner takes from the front, and the others from the back. Returns -1 when nothing is left.
    int64_t claim(bool from_front) {
      for (uint64_t ends = ends_;;) {
        const uint32_t first = uint32_t(ends), end = ends >> 32;
        if (first == end) return -1;
        if (ends_.compare_exchange_weak(ends, from_front ? ends + 1 : ends - (1ull << 32)))
          return from_front ? first : end - 1;
      }
    }

   private:
    std::atomic<uint64_t> ends_{0};
  };

  void work(size_t own, Watch* watch) {
    int64_t done = 0;
    const size_t sharers = sharers_.load(std::memory_order_relaxed);
    for (size_t offset = 0; own < sharers && offset < sharers; offset++) {
      Share& share = shares_[(own + offset) % sharers];
      for (int64_t index; (index = share.claim(offset == 0)) >= 0; done++) {
        if (watch && !interrupted_ && watch->says_stop()) interrupted_ = true;
        if (interrupted_) continue;
        try {
          call_(task_, index);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;  // the caller throws, once no thread uses its task any more
        }
      }
    }
    if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
  }

  void serve(size_t own) {
    for (uint64_t seen = 0; !stopping_;) {
      started_.wait_until([&] { return jobs_ != seen || stopping_; });
      seen = jobs_;
      work(own, nullptr);
    }
  }

  void stop() {
    stopping_ = true;
    started_.notify();
    for (std::thread& worker : workers_) worker.join();
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  Watch* watch_ = nullptr;
  std::atomic<size_t> sharers_{0};  // the threads that have a share of the latest job
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  alignas(64) std::atomic<uint64_t> jobs_{0};
  std::atomic<bool> stopping_{false}, out_of_memory_{false}, interrupted_{false};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  Signal started_, finished_;
};
