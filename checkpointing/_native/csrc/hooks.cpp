// The half of the recorder that autograd calls: its saved-tensor hooks.
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>

#include "recorder.h"

namespace checkpointing {
namespace {

// A tensor is often saved by several nodes in a row, and by every step if it is loop-invariant.
c10::intrusive_ptr<SavedTensor> find_entry(const Saved& saved, const at::Tensor& tensor) {
  const size_t first = saved.tensors.size() - std::min<size_t>(saved.tensors.size(), 4);
  for (size_t index = first; index < saved.tensors.size(); ++index) {
    if (auto entry = saved.tensors[index].lock(); entry && entry->tensor.is_same(tensor)) {
      return entry;
    }
  }
  return {};
}

}  // namespace

py::object Recorder::pack(py::handle object, const SaveSite* site) {
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "Only a tensor can be packed.");
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  raise_deferred();
  // A node must not hold its own output, which holds the node.
  const auto& node = tensor.grad_fn();
  const bool is_output = node && (!site || node->sequence_nr() >= site->first_node);
  if (!is_plain(tensor)) {
    return pack_unusual(object, site, is_output);
  }
  const auto saved = site ? saved_for(tensor) : c10::intrusive_ptr<Saved>();
  if (const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
      site && meta && meta->fw_grad_) {
    call_method(policy_, "note_tangent", object);
  }
  auto entry = saved && !is_output ? find_entry(*saved, tensor) : c10::intrusive_ptr<SavedTensor>();
  if (!entry) {
    entry = c10::make_intrusive<SavedTensor>();
    entry->saved = saved;
    entry->tensor = is_output ? at::Tensor(tensor.tensor_data()) : tensor;
    if (saved) {
      saved->tensors.emplace_back(entry);
    }
  }
  if (site && site->is_function && !is_output) {
    entry->identity = py::make_tuple(py::type::handle_of(object), object.attr("__dict__"));
  }
  return wrap({std::move(entry), version_of(tensor), latest_position(), counts_->running_total});
}

// The tensors inside a wrapper are packed like any others.
py::object Recorder::pack_unusual(py::handle object, const SaveSite* site, bool is_output) {
  py::dict parts;
  if (site) {
    for (auto [name, part] : call_method(policy_, "parts_to_pack", object).cast<py::dict>()) {
      parts[name] = pack(part, site);
    }
  }
  return call_method(policy_, "pack_unusual", object, is_output, parts);
}

void Recorder::introduce(const at::Tensor& tensor) {
  // The inputs of a recorded call have all been met, so any other storage is one of its results.
  if (open_ && open_->operation && is_plain(tensor) && !storages_.find(tensor.storage())) {
    auto result = c10::make_intrusive<Value>(tensor.storage().nbytes(), open_->operation,
                                             Value::kUnknownResult);
    open_->saved_results.push_back(result);
    Memory& memory = storages_.meet(tensor.storage());
    memory.set_value(std::move(result));
    count_result(memory, tensor.storage(), open_->op);
  }
}

// Returns null for a tensor from outside the region, which is not worth following.
c10::intrusive_ptr<Saved> Recorder::saved_for(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  if (storages_.find(storage) == nullptr) {
    if (open_ && open_->operation) {
      introduce(tensor);
    } else if (py::object why = null_if_none(call_method(policy_, "why_unknown", tensor))) {
      Memory& unknown = storages_.meet(storage);
      unknown.set_unknown(storage, std::move(why));
      count_result(unknown, storage, nullptr);
    }
  }
  Memory& memory = checked(tensor);
  const bool is_in_a_dataset = !storage.resizable() && 2 * tensor.nbytes() < storage.nbytes();
  if (memory.is_input || is_in_a_dataset) {
    return {};
  }
  if (memory.contents && !memory.current(storage)->is_incomplete &&
      !call_method(memory.contents, "allows_read", tensor).cast<bool>()) {
    memory.set_unknown(storage, foreign_);
  }
  const auto value = memory.current(storage);
  if (!value->why_kept) {
    store_if_needed(tensor, memory, value);
  }
  auto saved = memory.saved.lock();
  if (!saved) {
    saved = saved_->add(tensor, value, latest_position());
    memory.saved = saved;
    if (memory.contents && !value->is_incomplete) {
      saved_->expect_unseen_writes(*saved);
    }
  }
  return saved;
}

py::object Recorder::unpack(py::handle object, bool checks_version, bool is_recording) {
  raise_deferred();
  const Packed* packed = as_packed(object);
  if (packed == nullptr) {
    py::dict parts;
    for (auto [name, part] : object.attr("parts").cast<py::dict>()) {
      parts[name] = unpack(part, /*checks_version=*/false, is_recording);
    }
    return call_method(policy_, "unpack_unusual", object, checks_version, parts);
  }
  const SavedTensor& entry = *packed->entry;
  if (checks_version && entry.version() != packed->version) {
    const at::IntArrayRef shape = entry.tensor.defined() ? entry.tensor.sizes() : entry.view->sizes;
    refuse(policy_, "version", shape.vec());
  }
  const auto [first, last] = counts_->prepared;
  if (is_closed_ && (packed->position < first || packed->position > last)) {
    call_method(policy_, "prepare", packed->position);
  }
  if (entry.tensor.defined()) {
    return py::cast(entry.tensor);
  }
  const auto saved = entry.saved;
  while (!saved->storage) {  // Another thread may drop it again at once.
    call_method(policy_, "restore", object, packed->position, packed->running_total,
                saved->value->is_stored());
  }
  if (is_recording && storages_.find(saved->storage) == nullptr) {
    Memory& memory = storages_.meet(saved->storage);
    memory.value = saved->value;
    memory.saved = saved;
  }
  return py::cast(entry.get());
}

py::object Recorder::identity(py::handle object) const {
  const Packed* packed = as_packed(object);
  if (packed == nullptr) {
    return call_method(policy_, "identity_of_unusual", object);
  }
  const SavedTensor& entry = *packed->entry;
  // A tensor that dies with this node cannot be dropped again, so it needs no sketch.
  const bool is_last_use = packed->entry.use_count() == 1 && entry.saved.use_count() == 1 &&
                           !torch::autograd::get_current_graph_task_keep_graph();
  if (is_last_use) {
    entry.saved->is_exposed = true;
  } else if (entry.saved) {
    saved_->expect_unseen_writes(*entry.saved);
  }
  return entry.identity && entry.tensor.defined() ? py::cast(entry.tensor)
                                                  : none_if_null(entry.identity);
}

at::Tensor Recorder::revive(py::handle object, const at::Tensor& tensor) {
  const Packed* packed = as_packed(object);
  TORCH_CHECK_TYPE(packed, "Only a packed tensor can be revived.");
  SavedTensor& entry = *packed->entry;
  if (!entry.tensor.defined() && entry.saved->storage.is_alias_of(tensor.storage())) {
    entry.tensor = tensor;
    entry.saved->tensors.emplace_back(packed->entry);
  }
  return entry.tensor.defined() ? entry.tensor : tensor;
}

std::unique_ptr<Replay> Recorder::plan_replay(py::handle object, Span span, int64_t first_total) {
  const Packed* packed = as_packed(object);
  Saved* const own = packed ? packed->entry->saved.get() : nullptr;
  auto wanted = saved_->within(span, first_total, own);
  if (own != nullptr) {
    // A value from an earlier block would bring all of that block with it.
    std::erase_if(wanted, [&](const auto& saved) {
      return saved->value->operation && saved->value->position() < span.first;
    });
    wanted.push_back(packed->entry->saved);
  }
  pool_.claim(counts_->most_saved);
  return std::make_unique<Replay>(policy_, counts_, wanted);
}

}  // namespace checkpointing
