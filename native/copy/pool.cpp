#include "pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "cpus.h"

namespace tensorferry {
namespace {

struct Job {
  const std::function<void(int64_t, int64_t)>& work;
  const int64_t nbytes, chunk;
  cpu_set_t cpus{};
  std::atomic<int64_t> next{0};
  int vacancies = 0, helpers = 0;  // guarded by the pool's mutex

  void drain() {
    for (int64_t begin; (begin = next.fetch_add(chunk)) < nbytes;)
      work(begin, std::min(begin + chunk, nbytes));
  }
};

class Pool {
 public:
  void run(Job& job, int helpers) {
    {
      std::lock_guard lock(mutex_);
      grow(helpers);
      job.vacancies = helpers;
      jobs_.push_back(&job);
    }
    for (int i = 0; i < helpers; ++i) work_arrived_.notify_one();
    job.drain();
    std::unique_lock lock(mutex_);
    jobs_.erase(std::remove(jobs_.begin(), jobs_.end(), &job), jobs_.end());
    helper_left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void grow(int threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread([this] { help(); }).detach();
    } catch (const std::exception&) {
      // With no room for a thread, the caller does more of the work itself.
    }
  }

  void help() {
    pthread_setname_np(pthread_self(), "tensorferry-cp");
    cpu_set_t cpus = allowed_cpus();
    std::unique_lock lock(mutex_);
    for (;;) {
      work_arrived_.wait(lock, [&] { return !jobs_.empty(); });
      Job& job = *jobs_.front();
      if (--job.vacancies == 0) jobs_.erase(jobs_.begin());
      ++job.helpers;
      lock.unlock();
      if (!CPU_EQUAL(&cpus, &job.cpus)) sched_setaffinity(0, sizeof cpus, &(cpus = job.cpus));
      job.drain();
      lock.lock();
      if (--job.helpers == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_arrived_, helper_left_;
  std::vector<Job*> jobs_;  // those with vacancies
  int threads_ = 0;
};

// Never freed, since its threads never end. A forked child has none of them, and starts afresh.
Pool* pool = new Pool;
[[maybe_unused]] const int at_fork = pthread_atfork(nullptr, nullptr, [] { new (pool) Pool; });

}  // namespace

int copy_threads() { return threads_for(allowed_cpus()); }

void for_each_chunk(int64_t nbytes, int64_t chunk,
                    const std::function<void(int64_t, int64_t)>& work, const Walk* destination,
                    int max_threads) {
  Job job{work, nbytes, chunk};
  int64_t threads = std::min<int64_t>(nbytes / chunk, max_threads);
  if (threads > 1) threads = std::min<int64_t>(threads, threads_for(job.cpus = allowed_cpus()));
  if (threads > 1) {
    if (destination) job.cpus = cpus_near(*destination, job.cpus, threads);
    pool->run(job, threads - 1);
  } else {
    job.drain();
  }
}

}  // namespace tensorferry
