#include "views.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

namespace checkpointing {

bool is_plain(const at::Tensor& tensor) {
  constexpr auto kHarmless =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::DispatchKeySet({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
  const c10::DispatchKey key = (tensor.key_set() - kHarmless).highestFunctionalityKey();
  return key == c10::DispatchKey::Dense && tensor.has_storage() && !tensor.is_meta() &&
         !tensor.is_xla() && !tensor.is_lazy();
}

int64_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

at::Tensor flat_tensor(const c10::Storage& storage, c10::ScalarType dtype) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
  at::Tensor flat = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys,
                                                             c10::scalarTypeToTypeMeta(dtype));
  flat.unsafeGetTensorImpl()->set_sizes_contiguous(
      {static_cast<int64_t>(storage.nbytes() / c10::elementSize(dtype))});
  return flat;
}

at::Tensor versioned_base(const at::Tensor& tensor) {
  at::Tensor base = flat_tensor(tensor.storage());
  if (!base.is_inference() && !tensor.is_inference()) {
    base.unsafeGetTensorImpl()->set_version_counter(
        tensor.unsafeGetTensorImpl()->version_counter());
  }
  return base;
}

View::View(const at::Tensor& tensor)
    : sizes(tensor.sizes()),
      strides(tensor.strides()),
      dtype(tensor.dtype()),
      keys(tensor.key_set()),
      device(tensor.device()) {}

void View::append_key(const at::Tensor& tensor, Key& key) {
  key.append({tensor.dim(), static_cast<int64_t>(tensor.scalar_type()), tensor.device().index(),
              static_cast<int64_t>(tensor.key_set().raw_repr())});
  key.append(tensor.sizes().begin(), tensor.sizes().end());
  key.append(tensor.strides().begin(), tensor.strides().end());
}

at::Tensor View::on(c10::Storage storage, int64_t offset) const {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

c10::Storage View::allocate(int64_t offset) const {
  const size_t nbytes = at::detail::computeStorageNbytes(sizes, strides, dtype.itemsize(), offset);
  return at::empty({static_cast<int64_t>(nbytes)}, at::dtype(c10::kByte).device(device)).storage();
}

}  // namespace checkpointing
