#include "storages.h"

namespace checkpointing {

c10::intrusive_ptr<Value> Memory::current(const c10::Storage& storage) {
  auto present = value.lock();
  if (!present) {
    present = c10::make_intrusive<Value>(storage.nbytes(), why_kept);
    value = present;
  }
  return present;
}

void Memory::set_value(c10::intrusive_ptr<Value> next) {
  next->is_incomplete = static_cast<bool>(contents);
  value = next;
  if (const auto follower = saved.lock()) {
    follower->follow(next);
  }
  if (!is_input) {
    why_kept = py::object();
  }
  owned = std::move(next);
}

void Memory::set_unknown(const c10::Storage& storage, py::object why) {
  if (!is_input) {
    why_kept = std::move(why);
  }
  contents = py::object();
  value.reset();
  owned.reset();
  if (const auto follower = saved.lock()) {
    follower->follow(current(storage));
  }
}

Memory* Storages::find(const c10::Storage& storage) {
  const auto found = memories_.find(storage.unsafeGetStorageImpl());
  return found == memories_.end() ? nullptr : found->second.get();
}

Memory& Storages::meet(const c10::Storage& storage) {
  // Most storages die young, and are far cheaper to forget while they are in the processor's cache.
  const auto young = memories_.find(
      std::exchange(latest_[next_serial_ % latest_.size()], storage.unsafeGetStorageImpl()));
  if (young != memories_.end() && young->second->pin.expired()) {
    const std::unique_ptr<Memory> dead = std::move(young->second);
    memories_.erase(young);
  }
  Memory& memory = *(memories_[storage.unsafeGetStorageImpl()] = std::make_unique<Memory>());
  memory.pin = storage.getWeakStorageImpl();
  memory.serial = next_serial_++;
  return memory;
}

Memory& Storages::of(const c10::Storage& storage) {
  if (Memory* known = find(storage)) {
    return *known;
  }
  Memory& memory = meet(storage);
  memory.is_input = true;
  memory.why_kept = input_reason_;
  return memory;
}

std::unique_ptr<Memory> Storages::take(const c10::Storage& storage) {
  const auto found = memories_.find(storage.unsafeGetStorageImpl());
  if (found == memories_.end()) {
    return nullptr;
  }
  std::unique_ptr<Memory> memory = std::move(found->second);
  memories_.erase(found);
  return memory;
}

void Storages::sweep(int64_t sever_before) {
  // Freeing a value can run Python, which must not find the table in the middle of a change.
  std::vector<c10::intrusive_ptr<Value>> freed;
  for (auto entry = memories_.begin(); entry != memories_.end();) {
    Memory& memory = *entry->second;
    const bool has_died = memory.pin.expired();
    if (memory.owned && (has_died || memory.owned->position() < sever_before)) {
      freed.push_back(std::move(memory.owned));
    }
    entry = has_died ? memories_.erase(entry) : std::next(entry);
  }
  size_after_sweep_ = memories_.size();
}

void Storages::sweep_if_grown() {
  if (memories_.size() >= 64 + 2 * size_after_sweep_) {
    sweep();
  }
}

}  // namespace checkpointing
