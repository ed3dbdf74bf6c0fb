// Follows each live storage from version to version.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <memory>

#include "saved.h"

namespace checkpointing {

// What is known of one storage.
struct Memory : SmallObject {
  // Its present version. A new value stands for one that nothing has needed so far.
  c10::intrusive_ptr<Value> current(const c10::Storage& storage);

  // An operation has made it or written to it.
  void set_value(c10::intrusive_ptr<Value> next);

  // It has been written to in a way that no replay will repeat.
  void set_unknown(const c10::Storage& storage, py::object why);

  // This keeps the address of the storage from being reused.
  c10::weak_intrusive_ptr<c10::StorageImpl> pin{c10::intrusive_ptr<c10::StorageImpl>()};
  c10::weak_intrusive_ptr<Value> value{c10::intrusive_ptr<Value>()};
  // The value, while it can be computed and is not stored. A stored one would keep the storage
  // alive.
  c10::intrusive_ptr<Value> owned;
  c10::weak_intrusive_ptr<Saved> saved{c10::intrusive_ptr<Saved>()};
  py::object why_kept;   // The reason that `current` gives to a new value.
  py::object contents;   // Which parts operators have written, until they have written them all.
  int64_t version = -1;  // A tensor with a higher version has had a write that was not seen.
  int64_t serial = 0;    // Storages are numbered as they are met.
  // The latest operation that made it, or that read it and will make a gradient for it.
  int64_t gradient_since = -1;
  int64_t last_whole_use = -1;  // The latest operation that made it or used a large part of it.
  int64_t last_partial_write = -1;
  int partial_writes = 0;  // The writes to small parts of it since its last whole use.
  int gathers = 0;         // The times that an operator has joined it to other tensors.
  bool is_buffer = false;  // Such writes are not recorded, and small parts are copied when read.
  bool is_input = false;
  bool is_read = false;           // An operator has read it without grad.
  bool is_from_function = false;  // A custom Function has made it, and its node is yet to be seen.
  bool is_trusted = false;        // NumPy may share it, but the policy takes no snapshots of it.
};

class Storages {
 public:
  explicit Storages(py::object input_reason) : input_reason_(std::move(input_reason)) {}

  // A pointer or a reference to a `Memory` is valid for as long as its storage lives.
  Memory* find(const c10::Storage& storage);
  Memory& meet(const c10::Storage& storage);

  // A storage that has not been met so far comes from outside the region.
  Memory& of(const c10::Storage& storage);

  // Forgets that storage, and hands over what was known of it.
  std::unique_ptr<Memory> take(const c10::Storage& storage);

  // The serial number of the next storage to be met.
  int64_t next_serial() const { return next_serial_; }

  // Forgets the storages that have died. Later operations also cannot reach the values from before
  // `sever_before` that nothing has needed so far, so the operations behind those are freed.
  void sweep(int64_t sever_before = -1);
  void sweep_if_grown();
  void clear() { std::exchange(memories_, {}); }

 private:
  py::object input_reason_;
  ska::flat_hash_map<const c10::StorageImpl*, std::unique_ptr<Memory>> memories_;
  std::array<const c10::StorageImpl*, 16> latest_{};  // These are indexed by their serial numbers.
  int64_t next_serial_ = 0;
  size_t size_after_sweep_ = 0;
};

}  // namespace checkpointing
