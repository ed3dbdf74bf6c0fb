#include "operators.h"

#include <c10/util/flat_hash_map.h>

#include <string>
#include <unordered_map>

namespace checkpointing {
namespace {

c10::DispatchKeySet keys_of(c10::ArrayRef<c10::IValue> arguments) {
  c10::DispatchKeySet keys;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      keys = keys | argument.toTensor().key_set();
    } else if (argument.isList() && !argument.isIntList()) {
      keys = keys | keys_of(argument.toListRef());
    }
  }
  return keys;
}

}  // namespace

c10::DispatchKeySet dispatch_keys(c10::ArrayRef<c10::IValue> arguments) {
  const auto local = c10::impl::tls_local_dispatch_key_set();
  return (keys_of(arguments) | local.included_) - local.excluded_;
}

Operator::Operator(c10::OperatorHandle op, py::object python_facts)
    : handle(std::move(op)),
      arguments(handle.schema().arguments().size()),
      returns(handle.schema().returns().size()),
      is_composite(handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                   !handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd)),
      facts(std::move(python_facts)),
      why_kept(null_if_none(facts.attr("why_kept"))),
      contents(null_if_none(facts.attr("contents"))),
      contents_in_function(null_if_none(facts.attr("contents_in_function"))),
      written(facts.attr("written").cast<std::vector<int>>()),
      statistics(facts.attr("statistics").cast<std::vector<int>>()),
      training(facts.attr("training").cast<int>()),
      non_blocking(facts.attr("non_blocking").cast<int>()),
      is_builtin(facts.attr("is_builtin").cast<bool>()),
      is_view(facts.attr("is_view").cast<bool>()),
      reads_a_number(facts.attr("reads_a_number").cast<bool>()),
      overwrites(facts.attr("overwrites").cast<bool>()),
      gathers(facts.attr("gathers").cast<bool>()),
      scatters(facts.attr("scatters").cast<bool>()),
      is_random(facts.attr("is_random").cast<bool>()),
      is_opaque(facts.attr("is_opaque").cast<bool>()),
      has_effects(facts.attr("has_effects").cast<bool>()),
      has_repeater(facts.attr("has_repeater").cast<bool>()),
      is_blank(facts.attr("is_blank").cast<bool>()),
      leaves_gaps(facts.attr("leaves_gaps").cast<bool>()),
      is_flagged(facts.attr("is_flagged").cast<bool>()),
      has_workspace(facts.attr("has_workspace").cast<bool>()) {}

bool Operator::unwraps(c10::DispatchKeySet keys) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kUnwrapping(
      {DispatchKey::Python, DispatchKey::FuncTorchDynamicLayerFrontMode,
       DispatchKey::FuncTorchDynamicLayerBackMode, DispatchKey::FuncTorchGradWrapper,
       DispatchKey::FuncTorchBatched, DispatchKey::Batched, DispatchKey::Functionalize});
  return keys.has_any(kUnwrapping);
}

bool Operator::dispatches_again(c10::DispatchKeySet keys) const {
  using c10::DispatchKey;
  if (unwraps(keys)) {
    return true;
  }
  if (is_composite && !handle.hasKernelForDispatchKey(c10::highestPriorityBackendTypeId(keys))) {
    return true;
  }
  return keys.has_any(c10::autocast_dispatch_keyset) &&
         handle.hasKernelForDispatchKey(
             (keys & c10::autocast_dispatch_keyset).highestFunctionalityKey());
}

const Operator* operator_of(const at::RecordFunction& call) {
  // ATen's schemas are never freed, so the address of a name identifies one.
  thread_local ska::flat_hash_map<const char*, const Operator*> by_address;
  if (auto found = by_address.find(call.name()); found != by_address.end()) {
    return found->second;
  }
  const std::optional<c10::OperatorName> name = call.operator_name();
  const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!handle) {
    return nullptr;
  }
  // Any other operator may be removed and defined again, so its whole schema is the key.
  static auto& by_schema = *new std::unordered_map<std::string, Operator>;
  const std::string schema = c10::toString(handle->schema());
  py::gil_scoped_acquire gil;
  auto found = by_schema.find(schema);
  if (found == by_schema.end()) {
    py::object facts = call_method(py::module_::import("checkpointing._operators"),
                                   "describe_by_name", name->name, name->overload_name);
    found = by_schema.try_emplace(schema, *handle, std::move(facts)).first;
  }
  found->second.handle = *handle;
  if (name->name.starts_with("aten::")) {
    by_address.emplace(call.name(), &found->second);
  }
  return &found->second;
}

}  // namespace checkpointing
