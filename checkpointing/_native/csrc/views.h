// How a tensor lies on its storage, and the few things that are done to whole storages.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <unordered_map>

namespace checkpointing {

// Whether the tensor is an ordinary strided window on one storage.
bool is_plain(const at::Tensor& tensor);

// How often the tensor has been updated in place. An inference tensor keeps no count.
int64_t version_of(const at::Tensor& tensor);

// All of the storage, as a one-dimensional tensor.
at::Tensor flat_tensor(const c10::Storage& storage, c10::ScalarType dtype = c10::kByte);

// All of the tensor's storage as bytes, with the tensor's own version counter.
at::Tensor versioned_base(const at::Tensor& tensor);

// A description that is equal for two things exactly if one can stand for the other.
using Key = c10::SmallVector<int64_t, 48>;

// Shares one object among all the uses that have the same key, since loops repeat themselves.
template <class T>
class Interned {
 public:
  template <class Make>
  c10::intrusive_ptr<T> get(const Key& key, Make&& make) {
    if (auto found = objects_.find(key); found != objects_.end()) {
      return found->second;
    }
    c10::intrusive_ptr<T> object = make();
    if (objects_.size() >= kMostObjects) {
      clear();
    }
    objects_.emplace(key, object);
    return object;
  }

  void clear() { std::exchange(objects_, {}); }

 private:
  struct Hash {
    size_t operator()(const Key& key) const {
      uint64_t hash = 0;
      for (int64_t word : key) {
        hash = (hash + static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15 + (hash >> 32);
      }
      return hash;
    }
  };

  static constexpr size_t kMostObjects = 1024;
  std::unordered_map<Key, c10::intrusive_ptr<T>, Hash> objects_;
};

// A plain tensor without its storage and its offset, which are what changes from step to step.
struct View final : c10::intrusive_ptr_target {
  explicit View(const at::Tensor& tensor);

  static void append_key(const at::Tensor& tensor, Key& key);

  at::Tensor on(c10::Storage storage, int64_t offset) const;

  // Uninitialised memory that is just large enough for this view at that offset.
  c10::Storage allocate(int64_t offset) const;

  at::DimVector sizes;
  at::DimVector strides;
  caffe2::TypeMeta dtype;
  c10::DispatchKeySet keys;  // These include the lazy conjugate and negative bits.
  c10::Device device;
};

}  // namespace checkpointing
