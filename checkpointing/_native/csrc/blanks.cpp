#include "blanks.h"

#include <c10/util/flat_hash_map.h>

#include <string_view>

namespace checkpointing {
namespace blanks {
namespace {

// The weak pointers keep the addresses from being reused.
thread_local ska::flat_hash_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>>
    storages;
thread_local size_t prune_at = 0;

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl()
                          : nullptr;
}

}  // namespace
}  // namespace blanks

bool is_blank(const at::Tensor& tensor) {
  return blanks::storages.count(blanks::storage_of(tensor));
}

void mark_blank(const at::Tensor& tensor) {
  auto& storages = blanks::storages;
  if (storages.size() >= blanks::prune_at) {
    for (auto entry = storages.begin(); entry != storages.end();) {
      entry = entry->second.expired() ? storages.erase(entry) : std::next(entry);
    }
    blanks::prune_at = 2 * storages.size() + 16;
  }
  if (const c10::StorageImpl* storage = blanks::storage_of(tensor)) {
    storages.emplace(storage, tensor.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl());
  }
}

void mark_filled(const at::Tensor& tensor) {
  if (is_blank(tensor) && tensor.sym_nbytes() >= blanks::storage_of(tensor)->sym_nbytes()) {
    blanks::storages.erase(blanks::storage_of(tensor));
  }
}

bool copies_a_blank(const char* name, c10::ArrayRef<c10::IValue> arguments) {
  if (arguments.empty() || !arguments[0].isTensor() || !is_blank(arguments[0].toTensor())) {
    return false;
  }
  const std::string_view op(name);
  return op == "aten::clone" || op == "aten::_to_copy" || op == "aten::type_as";
}

}  // namespace checkpointing
