// Counts the bytes of the storages that a region has made, for as long as they live.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/flat_hash_map.h>

#include <vector>

namespace checkpointing {

// A storage does not tell anyone that it dies, so the ledger looks. Most die young, and the old
// ones are looked at in proportion to the work. The count is therefore never too low.
class Ledger {
 public:
  int64_t bytes() const { return bytes_; }

  // The caller knows that the storage is not in the ledger. A site is a number from the policy.
  void add(const c10::Storage& storage, int site);

  // Returns the storage's site, or `otherwise` if it was not in the ledger.
  int remove(const c10::Storage& storage, int otherwise);

  // Forgets the dead among the young storages, and among the old ones too if that is due.
  void sweep_young();

  // Forgets all the dead, unless the program holds thousands of small storages.
  void sweep();

  // For each site, its bytes here and those that `charge` has added.
  const std::vector<int64_t>& by_site() const { return by_site_; }
  void charge(int site, int64_t nbytes);

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t nbytes;
    int site;
  };

  // Old storages of one range of sizes.
  struct Table {
    ska::flat_hash_map<const c10::StorageImpl*, Entry> entries;
    size_t credit = 0;  // A sweep is due when this is as large as the table.
  };

  void sweep_if_due(Table& table, size_t credit);
  void count(const Entry& entry, int sign);
  bool has_died(const Entry& entry);

  std::vector<Entry> young_;
  Table small_, large_;
  std::vector<int64_t> by_site_;
  int64_t bytes_ = 0;
  bool is_on_accelerator_ = false;  // Once it is, the CPU's memory is not counted.
};

}  // namespace checkpointing
