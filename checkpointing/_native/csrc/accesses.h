// Tells a loop which storages from outside its steps those steps read and write.
//
// Like `observer.h`, it uses `RecordFunction` callbacks. It only filters: the listener, in
// `_restore/writes.py`, hears of a storage's first read and its first write, before they happen.
// If it returns true, it hears of the next one too.

#pragma once

#include <c10/util/flat_hash_map.h>

#include <exception>

#include "policy.h"

namespace checkpointing {

class AccessObserver {
 public:
  // Several may observe one thread, as when loops are nested. They stop in the reverse order.
  void start(py::object listener);
  // Raises the first error of the listener, which a callback could not.
  void stop();
  // Every storage counts as from outside again, and as neither read nor written.
  void forget() { seen_.clear(); }
  // The steps own that tensor. If it fills its storage, the listener does not hear of that.
  void ignore(const at::Tensor& tensor);

  void note_result(const at::Tensor& tensor);
  void note(const at::Tensor& tensor, bool reads, bool writes);
  void note_blank(const at::Tensor& tensor);
  void note_filled(const at::Tensor& tensor);

  int64_t blanks = 0;  // `extension.pyi` says what this counts.

 private:
  static constexpr int64_t kLiteralBytes = 64;  // `torch.tensor` fills its result with no operator.
  static constexpr uint8_t kRead = 1;
  static constexpr uint8_t kWritten = 2;

  const c10::StorageImpl* latest_blank_ = nullptr;
  py::object listener_;
  std::exception_ptr error_;
  // An address can only be reused by a newer storage, so an entry that outlives its own is
  // harmless.
  ska::flat_hash_map<const c10::StorageImpl*, uint8_t> seen_;
};

}  // namespace checkpointing
