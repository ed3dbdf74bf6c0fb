#include "ledger.h"

#include <algorithm>

namespace checkpointing {
namespace {

constexpr size_t kMostYoung = 24;

}  // namespace

void Ledger::add(const c10::Storage& storage, int site) {
  const bool is_on_host = storage.device_type() == c10::kCPU;
  if (is_on_host && is_on_accelerator_) {
    return;
  }
  is_on_accelerator_ = !is_on_host;
  young_.push_back({storage.getWeakStorageImpl(), static_cast<int64_t>(storage.nbytes()), site});
  count(young_.back(), 1);
  if (young_.size() > kMostYoung) {
    const c10::StorageImpl* key = young_.front().storage._unsafe_get_target();
    old_.emplace(key, std::move(young_.front()));
    young_.erase(young_.begin());
  }
}

int Ledger::remove(const c10::Storage& storage, int otherwise) {
  const c10::StorageImpl* key = storage.unsafeGetStorageImpl();
  const auto is_it = [&](const Entry& entry) { return entry.storage._unsafe_get_target() == key; };
  int site = otherwise;
  if (const auto young = std::ranges::find_if(young_, is_it); young != young_.end()) {
    count(*young, -1);
    site = young->site;
    young_.erase(young);
  } else if (const auto old = old_.find(key); old != old_.end()) {
    count(old->second, -1);
    site = old->second.site;
    old_.erase(old);
  }
  return site;
}

void Ledger::sweep_young() {
  credit_ += 8;
  if (credit_ >= old_.bucket_count() && !old_.empty()) {
    sweep();
  } else {
    std::erase_if(young_, [&](const Entry& entry) { return has_died(entry); });
  }
}

void Ledger::sweep() {
  credit_ = 0;
  std::erase_if(young_, [&](const Entry& entry) { return has_died(entry); });
  for (auto entry = old_.begin(); entry != old_.end();) {
    entry = has_died(entry->second) ? old_.erase(entry) : std::next(entry);
  }
}

void Ledger::charge(int site, int64_t nbytes) {
  by_site_.resize(std::max<size_t>(by_site_.size(), site + 1));
  by_site_[site] += nbytes;
}

void Ledger::count(const Entry& entry, int sign) {
  bytes_ += sign * entry.nbytes;
  charge(entry.site, sign * entry.nbytes);
}

// A dead one is also taken off the count.
bool Ledger::has_died(const Entry& entry) {
  const bool is_dead = entry.storage.expired();
  if (is_dead) {
    count(entry, -1);
  }
  return is_dead;
}

}  // namespace checkpointing
