#include "ledger.h"

#include <algorithm>

namespace checkpointing {
namespace {

constexpr size_t kMostYoung = 24;
constexpr int64_t kSmallestLarge = 1 << 16;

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
    Table& table = young_.front().nbytes < kSmallestLarge ? small_ : large_;
    table.entries.emplace(key, std::move(young_.front()));
    young_.erase(young_.begin());
  }
}

int Ledger::remove(const c10::Storage& storage, int otherwise) {
  const c10::StorageImpl* key = storage.unsafeGetStorageImpl();
  const auto is_it = [&](const Entry& entry) { return entry.storage._unsafe_get_target() == key; };
  const auto site_of = [&](const Entry& entry) {
    count(entry, -1);
    return entry.site;
  };
  if (const auto young = std::ranges::find_if(young_, is_it); young != young_.end()) {
    const int site = site_of(*young);
    young_.erase(young);
    return site;
  }
  for (Table* table : {&small_, &large_}) {
    if (const auto old = table->entries.find(key); old != table->entries.end()) {
      const int site = site_of(old->second);
      table->entries.erase(old);
      return site;
    }
  }
  return otherwise;
}

void Ledger::sweep_young() {
  std::erase_if(young_, [&](const Entry& entry) { return has_died(entry); });
  sweep_if_due(small_, 2);
  sweep_if_due(large_, 8);
}

void Ledger::sweep() {
  sweep_young();
  sweep_if_due(small_, 1024);
  sweep_if_due(large_, large_.entries.bucket_count());
}

void Ledger::sweep_if_due(Table& table, size_t credit) {
  auto& entries = table.entries;
  if (!entries.empty() && (table.credit += credit) >= entries.bucket_count()) {
    table.credit = 0;
    for (auto entry = entries.begin(); entry != entries.end();) {
      entry = has_died(entry->second) ? entries.erase(entry) : std::next(entry);
    }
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
