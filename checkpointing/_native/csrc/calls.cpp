#include "calls.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <bit>

namespace checkpointing {
namespace {

bool is_slot(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

void collect_tensors(const c10::IValue& value, TensorArgument place, TensorArguments& tensors) {
  if (is_slot(value)) {
    place.tensor = value.toTensor();
    tensors.push_back(std::move(place));
  } else if (value.isList() && !value.isIntList()) {
    place.index = 0;
    for (const c10::IValue& item : value.toListRef()) {
      collect_tensors(item, place, tensors);
      ++place.index;
    }
  }
}

// A device without an index means the current one, which may be another in a replay.
c10::Device with_index(c10::Device device) {
  if (device.has_index() || device.is_cpu() || device.is_meta()) {
    return device;
  }
  return c10::impl::getDeviceGuardImpl(device.type())->getDevice();
}

// Returns false for an argument that has no key, such as a generator.
bool append_argument_key(const c10::IValue& value, Key& key) {
  enum Tag : int64_t { kNone, kSlot, kNumber, kInt, kBool, kDouble, kDevice, kString, kList };
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
    key.push_back(kNone);
  } else if (is_slot(value)) {
    key.push_back(kSlot);
  } else if (value.isTensor()) {
    const at::Tensor& number = value.toTensor();
    int64_t bits[2] = {};
    if (!is_plain(number) || number.nbytes() > sizeof(bits)) {
      return false;
    }
    std::memcpy(bits, number.const_data_ptr(), number.nbytes());
    key.append({kNumber, static_cast<int64_t>(number.scalar_type()), bits[0], bits[1]});
  } else if (value.isInt()) {
    key.append({kInt, value.toInt()});
  } else if (value.isBool()) {
    key.append({kBool, value.toBool()});
  } else if (value.isDouble()) {
    key.append({kDouble, std::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isDevice()) {
    const c10::Device device = with_index(value.toDevice());
    key.append({kDevice, static_cast<int64_t>(device.type()), device.index()});
  } else if (value.isString()) {
    const std::string& text = value.toStringRef();
    key.append({kString, static_cast<int64_t>(text.size())});
    key.append(text.begin(), text.end());
  } else if (value.isList()) {
    const auto items = value.toListRef();
    key.append({kList, static_cast<int64_t>(items.size())});
    return std::ranges::all_of(items, [&](auto& item) { return append_argument_key(item, key); });
  } else {
    return false;
  }
  return true;
}

// The policy reads and restores the flags. This only tells when they have to be read again.
void append_flags_key(Key& key) {
  const at::Context& context = at::globalContext();
  key.append({context.userEnabledMkldnn(), context.userEnabledCuDNN(), context.benchmarkCuDNN(),
              context.deterministicCuDNN(), context.deterministicAlgorithms(),
              context.deterministicAlgorithmsWarnOnly()});
  for (auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (auto kind : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
      key.push_back(static_cast<int64_t>(context.float32Precision(backend, kind)));
    }
  }
}

std::optional<std::pair<c10::DeviceType, c10::ScalarType>> autocast_for(
    const TensorArguments& tensors) {
  const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  for (const TensorArgument& argument : tensors) {
    if ((argument.tensor.key_set() - excluded).has_any(c10::autocast_dispatch_keyset)) {
      const c10::DeviceType type = argument.tensor.device().type();
      return std::pair(type, at::autocast::get_autocast_dtype(type));
    }
  }
  return std::nullopt;
}

// The caller may go on to change a list, so the call gets a copy.
c10::IValue without_slots(const c10::IValue& value) {
  if (value.isDevice()) {
    return with_index(value.toDevice());
  }
  if (!value.isList()) {
    return is_slot(value) ? c10::IValue(at::Tensor()) : value;
  }
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) {
    list.set(index, without_slots(list.get(index)));
  }
  return list;
}

}  // namespace

TensorArguments tensors_among(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  const bool is_training = op.training < 0 || arguments[op.training].toBool();
  TensorArguments tensors;
  for (int position = 0; position < std::ssize(arguments); ++position) {
    Access access = Access::kRead;
    if (std::ranges::count(op.written, position)) {
      access = Access::kUpdate;
    } else if (is_training && std::ranges::count(op.statistics, position)) {
      access = Access::kStatistics;
    }
    collect_tensors(arguments[position], {at::Tensor(), position, -1, access}, tensors);
  }
  return tensors;
}

torch::jit::Stack Call::stack_with(c10::ArrayRef<at::Tensor> tensors) const {
  torch::jit::Stack stack = arguments;
  for (size_t number = 0; number < slots.size(); ++number) {
    const Slot& slot = slots[number];
    c10::IValue& argument = stack[slot.position];
    if (slot.index < 0) {
      argument = tensors[number];
      continue;
    }
    if (number == 0 || slots[number - 1].position != slot.position) {
      argument = argument.toList().copy();
    }
    argument.toList().set(slot.index, tensors[number]);
  }
  return stack;
}

CallGuard::CallGuard(const Call& call)
    : keys_(c10::default_included_set,
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset),
      grad_mode_(call.grad_mode) {
  if (call.autocast) {
    const auto [type, dtype] = *call.autocast;
    outer_autocast_.emplace(type, at::autocast::get_autocast_dtype(type));
    at::autocast::set_autocast_dtype(type, dtype);
    at::autocast::set_autocast_enabled(type, true);
  }
}

CallGuard::~CallGuard() {
  if (outer_autocast_) {
    at::autocast::set_autocast_dtype(outer_autocast_->first, outer_autocast_->second);
  }
}

c10::intrusive_ptr<Call> intern_call(Interned<Call>& calls, py::handle policy, const Operator& op,
                                     c10::ArrayRef<c10::IValue> arguments,
                                     const TensorArguments& tensors) {
  const auto autocast = autocast_for(tensors);
  const auto make = [&] {
    auto call = c10::make_intrusive<Call>();
    call->op = &op;
    std::ranges::transform(arguments, std::back_inserter(call->arguments), without_slots);
    if (op.non_blocking >= 0) {
      call->arguments[op.non_blocking] = false;
    }
    for (const auto& [tensor, position, index, access] : tensors) {
      call->slots.push_back({position, index, access, View(tensor)});
    }
    const auto dtype = tensors.empty() ? c10::kBool : tensors[0].tensor.scalar_type();
    call->flags = call_method(policy, "flags", op.facts, dtype);
    call->is_tiny = !tensors.empty() && std::ranges::all_of(tensors, [](const auto& argument) {
      return argument.tensor.is_cpu() && argument.tensor.numel() <= 4096;
    });
    call->autocast = autocast;
    call->grad_mode = c10::GradMode::is_enabled();
    return call;
  };

  Key key{reinterpret_cast<intptr_t>(&op), c10::GradMode::is_enabled(),
          static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
          autocast ? static_cast<int64_t>(autocast->second) : -1};
  if (op.is_flagged) {
    append_flags_key(key);
  }
  for (const c10::IValue& argument : arguments) {
    if (!append_argument_key(argument, key)) {
      return make();
    }
  }
  for (const TensorArgument& argument : tensors) {
    key.push_back(static_cast<int64_t>(argument.access));
    View::append_key(argument.tensor, key);
  }
  return calls.get(key, make);
}

}  // namespace checkpointing
