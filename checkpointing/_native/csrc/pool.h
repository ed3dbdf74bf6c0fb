// Makes the CPU memory that a region drops serve its later tensors.
//
// Autograd's nodes outlive the tensors around them. Under malloc they settle in the holes that
// dropped tensors leave, which are then too small to reuse and cannot be returned to the system. So
// while a lease lives, large CPU tensors come from a pool that keeps freed blocks whole.
#pragma once

#include <cstdint>

namespace checkpointing {

class PoolLease {
 public:
  PoolLease();
  ~PoolLease();
  PoolLease(const PoolLease&) = delete;
  PoolLease& operator=(const PoolLease&) = delete;

  // The pool keeps no more idle bytes than its leases claim in all.
  void claim(int64_t nbytes);

 private:
  int64_t claimed_ = 0;
};

// Whether the pool is PyTorch's CPU allocator at present.
bool is_pool_installed();

}  // namespace checkpointing
