#include "pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <mutex>
#include <utility>

namespace checkpointing {
namespace {

// Its blocks are the default allocator's own kind, since oneDNN frees raw memory through whichever
// allocator is installed by then.
class Pool final : public c10::Allocator {
 public:
  // It is never destroyed, since storages point to it.
  static Pool& instance() {
    static Pool& pool = *new Pool;
    return pool;
  }

  void add_leases(int change) {
    std::lock_guard lock(mutex_);
    leases_ += change;
    // An allocator that the program has installed stays.
    if (leases_ > 0 && c10::GetCPUAllocator() == default_) {
      c10::SetCPUAllocator(this);
    } else if (leases_ == 0) {
      if (c10::GetCPUAllocator() == this) {
        c10::SetCPUAllocator(default_);
      }
      free_idle_blocks(0);
      lent_.clear();
      lent_bytes_ = most_lent_bytes_ = 0;
    }
  }

  void add_claim(int64_t change) {
    std::lock_guard lock(mutex_);
    claimed_bytes_ += change;
    free_idle_blocks(claimed_bytes_);
  }

  c10::DataPtr allocate(size_t nbytes) override {
    void* data = nbytes >= kSmallest ? lend(nbytes) : nullptr;
    if (data == nullptr) {
      return default_->allocate(nbytes);
    }
    c10::profiledCPUMemoryReporter().New(data, nbytes);
    return {data, data, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }

 private:
  struct Block {
    void* data;
    size_t size;
  };

  static constexpr size_t kSmallest = 1 << 14;

  Pool() {
    // A worker of a DataLoader may be forked while another thread allocates.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    if (!instance().take_back(data)) {
      c10::free_cpu(data);
    }
  }

  // Returns null if the default allocator should serve the request.
  void* lend(size_t nbytes) {
    // Sizes are rounded up by at most a sixteenth, so that similar ones share their blocks.
    const size_t step = std::bit_floor(nbytes) / 16;
    const size_t size = (nbytes + step - 1) / step * step;
    std::lock_guard lock(mutex_);
    if (leases_ == 0 || c10::GetCPUAllocator() != this) {
      return nullptr;
    }
    void* data = nullptr;
    // The block that was freed last is the likeliest to be in the processor's cache.
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                    [&](const Block& block) { return block.size == size; });
    if (found != idle_.rend()) {
      data = found->data;
      idle_.erase(std::next(found).base());
      idle_bytes_ -= size;
    } else {
      const size_t most = std::max(most_lent_bytes_, lent_bytes_ + size);
      free_idle_blocks(most + most / 4 - lent_bytes_ - size);
      try {
        data = c10::alloc_cpu(size);
      } catch (const c10::Error&) {
        free_idle_blocks(0);
        return nullptr;
      }
    }
    lent_[data] = size;
    lent_bytes_ += size;
    most_lent_bytes_ = std::max(most_lent_bytes_, lent_bytes_);
    return data;
  }

  bool take_back(void* data) {
    std::lock_guard lock(mutex_);
    const auto found = lent_.find(data);
    if (found == lent_.end()) {
      return false;
    }
    idle_.push_back({data, found->second});
    idle_bytes_ += found->second;
    lent_bytes_ -= found->second;
    lent_.erase(found);
    free_idle_blocks(claimed_bytes_);
    return true;
  }

  void free_idle_blocks(size_t bytes_to_keep) {
    for (; idle_bytes_ > bytes_to_keep; idle_.pop_front()) {
      idle_bytes_ -= idle_.front().size;
      c10::free_cpu(idle_.front().data);
    }
  }

  c10::Allocator* const default_ = c10::GetDefaultCPUAllocator();
  std::mutex mutex_;
  int leases_ = 0;
  int64_t claimed_bytes_ = 0;
  ska::flat_hash_map<void*, size_t> lent_;  // The size of each block that is in use.
  std::deque<Block> idle_;                  // The oldest comes first.
  size_t lent_bytes_ = 0;
  size_t most_lent_bytes_ = 0;
  size_t idle_bytes_ = 0;
};

}  // namespace

PoolLease::PoolLease() { Pool::instance().add_leases(1); }

PoolLease::~PoolLease() {
  claim(0);
  Pool::instance().add_leases(-1);
}

void PoolLease::claim(int64_t nbytes) {
  Pool::instance().add_claim(nbytes - std::exchange(claimed_, nbytes));
}

bool is_pool_installed() { return c10::GetCPUAllocator() == &Pool::instance(); }

}  // namespace checkpointing
