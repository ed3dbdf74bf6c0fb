#include "saved.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <ranges>

namespace checkpointing {
namespace {

constexpr int64_t kSmallestOffloaded = 1 << 16;  // For less, starting the copy is most of its time.

// A storage that has ever been seen from Python has one more owner: its Python object.
bool has_one_owner(const c10::Storage& storage) {
  const auto* slot = storage.unsafeGetStorageImpl()->pyobj_slot();
  return storage.use_count() == 1 || (storage.use_count() == 2 && slot->has_unique_reference());
}

}  // namespace

void Saved::release_resources() {
  if (!owner) {
    return;
  }
  if (earlier) {
    earlier->later = later;
  }
  (later ? later->earlier : owner->latest_) = earlier;
  owner->set_state(*this, storage && storage.use_count() > 1 ? State::kShared : State::kDropped);
  Counts& counts = *owner->counts_;
  counts.saved -= nbytes;
  counts.has_emptied |= --counts.storages == 0;
  owner.reset();
  follow({});
  storage = c10::Storage();
  sketch = {};
}

void Saved::follow(c10::intrusive_ptr<Value> next) {
  if (value && value->saved == this) {
    value->saved = nullptr;
  }
  if (next) {
    next->saved = this;
  }
  value = std::move(next);
  sketch = {};
}

int Saved::price() const {
  // One that cannot be computed comes first, and is then found to be kept.
  const Operation* operation = value->operation.get();
  const float cost = operation ? operation->cost_now(3) : 0;
  // The results of an opaque call come back together, so they are dropped together.
  const bool is_joint = operation && operation->call->op->is_opaque;
  const int64_t bytes = std::max(nbytes, is_joint ? operation->call->estimate->results : 0);
  return static_cast<int>(std::floor(2 * std::log2(cost / static_cast<float>(bytes + 1) + 1e-9f)));
}

bool Saved::is_source() const {
  return storage && !is_exposed && storage.resizable() && !value->is_incomplete &&
         static_cast<int64_t>(storage.nbytes()) == value->nbytes;
}

void SavedTensor::release_resources() {
  tensor.reset();
  identity = py::object();
  saved.reset();
  view.reset();
  counter = {};
}

at::Tensor SavedTensor::get() const {
  if (tensor.defined()) {
    return tensor;
  }
  at::Tensor equal = view->on(saved->storage, offset);
  if (!equal.is_inference()) {
    equal.unsafeGetTensorImpl()->set_version_counter(counter);
  }
  return equal;
}

c10::intrusive_ptr<Saved> SavedStorages::add(const at::Tensor& tensor,
                                             c10::intrusive_ptr<Value> value, int64_t position) {
  auto saved = c10::make_intrusive<Saved>();
  saved->owner = c10::intrusive_ptr<SavedStorages>::reclaim_copy(this);
  saved->nbytes = value->nbytes;
  saved->follow(std::move(value));
  saved->storage = tensor.storage();
  saved->dtype = tensor.scalar_type();
  saved->position = position;
  saved->running_total = counts_->running_total += saved->nbytes;
  saved->earlier = std::exchange(latest_, saved.get());
  if (saved->earlier) {
    saved->earlier->later = saved.get();
  }
  ++counts_->storages;
  counts_->saved += saved->nbytes;
  counts_->most_saved = std::max(counts_->most_saved, counts_->saved);
  counts_->largest = std::max(counts_->largest, saved->nbytes);
  make_resident(saved);
  return saved;
}

// While it is in memory, a storage is counted either as resident or in the ledger.
void SavedStorages::set_state(Saved& saved, Saved::State state) {
  const int change = (state == Saved::State::kResident) - (saved.state == Saved::State::kResident);
  Ledger& ledger = counts_->ledger;
  if (change > 0) {
    saved.site = ledger.remove(saved.storage, saved.site);
  } else if (change < 0 && state != Saved::State::kDropped) {
    ledger.add(saved.storage, saved.site);
  }
  ledger.charge(saved.site, change * saved.nbytes);
  counts_->resident += change * saved.nbytes;
  saved.state = state;
}

void SavedStorages::make_resident(const c10::intrusive_ptr<Saved>& saved) {
  if (++queued_since_purge_ > 1024 + 2 * counts_->storages) {
    queued_since_purge_ = 0;
    const auto has_died = [](const auto& weak) { return weak.expired(); };
    std::erase_if(unpriced_, has_died);
    for (auto& [price, queue] : by_price_) {
      std::erase_if(queue, has_died);
    }
  }
  set_state(*saved, Saved::State::kResident);
  unpriced_.emplace_back(saved);
}

void SavedStorages::sort_by_price() {
  for (auto& weak : std::exchange(unpriced_, {})) {
    if (const auto saved = weak.lock()) {
      by_price_[saved->price()].push_back(std::move(weak));
    }
  }
}

// Offers the oldest resident storages to `take`. Those that are spared or declined stay in order.
void SavedStorages::take_from(Queue& queue, Span spared, const std::function<bool()>& is_enough,
                              const std::function<bool(const c10::intrusive_ptr<Saved>&)>& take) {
  std::vector<Queue::value_type> staying;
  const auto put_back =
      c10::make_scope_exit([&] { queue.insert(queue.begin(), staying.begin(), staying.end()); });
  while (!queue.empty() && !is_enough()) {
    const auto saved = queue.front().lock();
    queue.pop_front();
    if (saved && saved->state == Saved::State::kResident &&
        (saved->is_in(spared) || !take(saved))) {
      staying.emplace_back(saved);
    }
  }
}

void SavedStorages::drop(py::handle policy, int64_t allowance, Span spared) {
  // The program may hold any number of them for good, so the cost of retrying is spread out.
  retry_credit_ += 64;
  if (retry_credit_ >= shared_.size()) {
    retry_shared(policy);
  }
  sort_by_price();
  const auto is_enough = [&] { return counts_->in_memory() <= allowance; };
  for (auto& [price, queue] : by_price_) {
    take_from(queue, spared, is_enough, [&](const auto& saved) {
      try_to_drop(policy, saved);
      drop_siblings(policy, *saved);
      retry_credit_ += 4;
      return true;
    });
  }
}

// A replay gives all the results of an opaque call, so any that stayed would be in memory twice.
void SavedStorages::drop_siblings(py::handle policy, Saved& dropped) {
  const auto operation = dropped.value->operation;
  if (dropped.state != Saved::State::kDropped || !operation || !operation->call->op->is_opaque) {
    return;
  }
  for (const auto& saved : within({dropped.position, dropped.position}, -1, &dropped)) {
    if (saved->state == Saved::State::kResident && saved->value->operation == operation) {
      try_to_drop(policy, saved);
    }
  }
}

void SavedStorages::offload(py::handle policy, int64_t nbytes, int least_price, Span spared) {
  sort_by_price();
  for (auto& [price, queue] : by_price_ | std::views::reverse) {
    const auto is_enough = [&, is_dear = price >= least_price] { return nbytes <= 0 || !is_dear; };
    take_from(queue, spared, is_enough, [&](const auto& saved) {
      if (saved->storage.device_type() == c10::kCPU || saved->nbytes < kSmallestOffloaded) {
        return false;
      }
      try_to_drop(policy, saved, /*offloads=*/true);
      nbytes -= saved->state == Saved::State::kDropped ? saved->nbytes : 0;
      return true;
    });
  }
}

void SavedStorages::keep_within(py::handle policy, Span span, const py::object& why) {
  for (const auto& saved : within(span, -1)) {
    if (saved->storage && saved->state != Saved::State::kKept) {
      keep(policy, *saved, why);
    }
  }
}

std::vector<c10::intrusive_ptr<Saved>> SavedStorages::within(Span span, int64_t first_total,
                                                             Saved* near) const {
  Saved* saved = near ? near : latest_;
  while (saved && saved->later && saved->later->position <= span.second) {
    saved = saved->later;
  }
  std::vector<c10::intrusive_ptr<Saved>> found;
  for (; saved && saved->position >= span.first && saved->running_total > first_total;
       saved = saved->earlier) {
    if (saved->position <= span.second) {
      found.push_back(c10::intrusive_ptr<Saved>::reclaim_copy(saved));
    }
  }
  return found;
}

std::vector<int64_t> SavedStorages::bytes_since_each(const std::vector<int64_t>& positions) const {
  std::vector<int64_t> bytes(positions.size());
  const Saved* saved = latest_;
  for (size_t index = positions.size(); index-- > 0;) {
    for (; saved && saved->position >= positions[index]; saved = saved->earlier) {
      bytes[index] += saved->state == Saved::State::kKept ? 0 : saved->nbytes;
    }
  }
  return bytes;
}

std::pair<std::map<int, int64_t>, int64_t> SavedStorages::bytes_by_price() const {
  std::map<int, int64_t> bytes;
  int64_t largest = 0;
  for (const Saved* saved = latest_; saved; saved = saved->earlier) {
    if (saved->state != Saved::State::kKept) {
      bytes[saved->price()] += saved->nbytes;
      largest = std::max(largest, saved->nbytes);
    }
  }
  return {bytes, largest};
}

void SavedStorages::retry_shared(py::handle policy) {
  retry_credit_ = 0;
  for (const auto& weak : std::exchange(shared_, {})) {
    try_to_drop(policy, weak.lock());
  }
}

void SavedStorages::settle(py::handle policy) {
  retry_shared(policy);
  for (const auto& saved : within({0, counts_->operators}, -1)) {
    if (saved->state == Saved::State::kResident) {
      release_tensors(policy, *saved);
      keep_if_not_recomputable(policy, *saved);
    }
  }
  for (Saved* saved = latest_; saved; saved = saved->earlier) {
    if (saved->storage && !has_one_owner(saved->storage)) {
      expect_unseen_writes(*saved);
    }
  }
}

void SavedStorages::exempt(py::handle policy, Saved& saved) {
  set_state(saved, Saved::State::kKept);
  release_tensors(policy, saved);
  counts_->saved -= std::exchange(saved.nbytes, 0);
}

void SavedStorages::expect_unseen_writes(Saved& saved) const {
  saved.is_exposed = true;
  const bool is_sketched =
      verify_ && !saved.value->is_workspace && saved.state != Saved::State::kKept;
  if (is_sketched && saved.storage && saved.storage.device_type() == c10::kCPU &&
      static_cast<int64_t>(saved.storage.nbytes()) == saved.nbytes &&
      std::holds_alternative<std::monostate>(saved.sketch)) {
    saved.sketch = sketch_on_host(saved.storage, saved.dtype);
  }
}

void SavedStorages::try_to_drop(py::handle policy, const c10::intrusive_ptr<Saved>& saved,
                                bool offloads) {
  if (!saved || saved->state == Saved::State::kKept || saved->state == Saved::State::kDropped) {
    return;
  }
  set_state(*saved, Saved::State::kShared);
  release_tensors(policy, *saved);
  if (keep_if_not_recomputable(policy, *saved)) {
    return;
  }
  if (!has_one_owner(saved->storage)) {
    shared_.emplace_back(saved);
  } else if (take_sketch(policy, *saved)) {
    if (offloads && !saved->value->is_stored()) {
      call_method(policy, "offload", saved->value, flat_tensor(saved->storage), saved->position);
    } else {
      counts_->ledger.remove(saved->storage, 0);
    }
    set_state(*saved, Saved::State::kDropped);
    std::exchange(saved->storage, {});
  } else {
    keep(policy, *saved, policy.attr("FOREIGN"));
  }
}

bool SavedStorages::keep_if_not_recomputable(py::handle policy, Saved& saved) {
  const Value& value = *saved.value;
  if (value.why_kept || (!value.operation && !value.is_stored())) {
    keep(policy, saved, value.why_kept);
  } else if (value.is_incomplete || !saved.storage.resizable() ||
             static_cast<int64_t>(saved.storage.nbytes()) != value.nbytes) {
    keep(policy, saved, policy.attr("FOREIGN"));
  }
  return saved.state == Saved::State::kKept;
}

void SavedStorages::keep(py::handle policy, Saved& saved, py::object why) {
  set_state(saved, Saved::State::kKept);
  if (!saved.value->why_kept) {
    saved.follow(c10::make_intrusive<Value>(saved.storage.nbytes(), std::move(why)));
  }
  if (const auto value = saved.value; !value->stored) {
    call_method(policy, "keep", value, flat_tensor(saved.storage));
  }
}

void SavedStorages::release_tensors(py::handle policy, Saved& saved) {
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  c10::SmallVector<std::pair<c10::intrusive_ptr<SavedTensor>, WeakTensor>, 4> released;
  for (const auto& weak : std::exchange(saved.tensors, {})) {
    const auto entry = weak.lock();
    if (!entry) {
      continue;
    }
    const at::Tensor& tensor = entry->tensor;
    if (!is_plain(tensor) || !tensor.storage().is_alias_of(saved.storage)) {
      // The program has assigned to its `.data`, so it stays, and the policy's token counts it.
      entry->identity = call_method(policy, "keep_reassigned", tensor);
      entry->saved.reset();
      continue;
    }
    Key key;
    View::append_key(tensor, key);
    entry->view = views_.get(key, [&] { return c10::make_intrusive<View>(tensor); });
    entry->offset = tensor.storage_offset();
    entry->counter = tensor.unsafeGetTensorImpl()->version_counter();
    released.emplace_back(entry, WeakTensor(tensor.getIntrusivePtr()));
  }
  // A view holds its base, so all are released before any is looked for again.
  for (auto& [entry, weak] : released) {
    std::exchange(entry->tensor, {});
  }
  for (auto& [entry, weak] : released) {
    if (auto survivor = weak.lock()) {
      entry->tensor = at::Tensor(std::move(survivor));
      saved.tensors.emplace_back(entry);
    }
  }
}

// Returns false if the storage has visibly changed since its last sketch.
bool SavedStorages::take_sketch(py::handle policy, Saved& saved) {
  if (!verify_ || saved.value->is_workspace) {
    return true;
  }
  if (saved.storage.device_type() != c10::kCPU) {
    saved.sketch = call_method(policy, "sketch", flat_tensor(saved.storage, saved.dtype));
    return true;
  }
  const HostSketch sketch = sketch_on_host(saved.storage, saved.dtype);
  const auto* before = std::get_if<HostSketch>(&saved.sketch);
  const bool is_unchanged = !before || is_identical(*before, sketch);
  saved.sketch = sketch;
  return is_unchanged;
}

void SavedStorages::restore(py::handle policy, const c10::intrusive_ptr<Saved>& saved,
                            c10::Storage storage, const Operator* op) {
  const auto verify = [&](auto&& expected, auto&& actual) {
    call_method(policy, "verify", expected, actual, saved->dtype, op ? op->facts : py::none());
  };
  if (auto* on_host = std::get_if<HostSketch>(&saved->sketch)) {
    const HostSketch actual = sketch_on_host(storage, saved->dtype);
    if (!is_identical(*on_host, actual)) {
      verify(*on_host, actual);
      saved->sketch = actual;
    }
  } else if (auto* elsewhere = std::get_if<py::object>(&saved->sketch)) {
    verify(py::object(*elsewhere),
           call_method(policy, "sketch", flat_tensor(storage, saved->dtype)));
  }
  saved->storage = std::move(storage);
  saved->is_exposed = false;
  make_resident(saved);
}

}  // namespace checkpointing
