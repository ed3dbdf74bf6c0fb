// Two accelerators on PyTorch's PrivateUse1 key, made of host memory and run by the CPU's kernels.
//
// Autograd's device threads, streams, events and pinned memory are PyTorch's real ones. Work on a
// stream is *unready* for every other stream, and for the host, until that has waited for it. Each
// stream keeps a vector clock of what it has waited for. Reading unready memory gives poison (0xFF,
// a NaN in every float type) and counts as a race. Kernels, synchronisations and bytes are counted.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

namespace at::autocast {  // Its header takes longer to compile than all of this file.
TORCH_API Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
TORCH_API ScalarType get_autocast_dtype(DeviceType);
}  // namespace at::autocast

namespace {

using at::Tensor;
using c10::Device;
using c10::Stream;

constexpr auto kSimulated = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2, kPoison = 0xFF;

// ---------------------------------------------------------------------------------------------
// Time. A stream ticks once for each piece of work, and a clock holds the latest known ticks.

using StreamKey = std::pair<int, c10::StreamId>;
using Clock = std::map<StreamKey, long>;

struct Block {
  size_t size;
  bool is_pinned;
  StreamKey owner;           // The stream on which a caching allocator would reuse it.
  Clock reads, write;        // The ticks of the latest accesses.
  std::vector<char> unready;  // What a pinned block will hold once the host has waited.
  bool waits_when_freed;     // `record_stream` has been called on it.
};

struct World {
  // Never copy or destroy a caller's tensor while holding this. Either may wait for the GIL, which
  // another thread may hold while it waits for this mutex.
  std::mutex mutex;
  std::map<void*, Block> blocks;
  std::map<void*, Block*> arriving;  // The pinned blocks that have unready contents.
  std::map<StreamKey, Clock> streams;
  std::map<StreamKey, Clock> freed;  // The accesses to the blocks that each stream could reuse.
  Clock host;
  std::map<std::string, long> counts;
  long allocated = 0, peak = 0;
  std::string ignored;  // The name of a kind of wait that does nothing, to test the tests.
};
World& world = *new World;  // Tensors may be freed after static objects are destroyed.

thread_local int current_device = 0;
thread_local c10::StreamId current_streams[kDevices] = {};

int index_of(Device device) { return device.has_index() ? device.index() : current_device; }
StreamKey key_of(Stream stream) { return {stream.device_index(), stream.id()}; }
StreamKey current_key(int device) { return {device, current_streams[device]}; }

void merge(Clock& into, const Clock& other) {
  for (auto& [stream, tick] : other) into[stream] = std::max(into[stream], tick);
}

bool has_seen(Clock& clock, const Clock& accesses) {
  for (auto& [stream, tick] : accesses)
    if (clock[stream] < tick && world.host[stream] < tick) return false;
  return true;
}

// The host waits for `clock`, and so the copies up to it arrive.
void host_waits(const Clock& clock, const char* kind) {
  world.counts[std::string("sync:") + kind]++;
  if (world.ignored == "synchronize") return;
  merge(world.host, clock);
  std::erase_if(world.arriving, [](auto& entry) {
    auto& [address, block] = entry;
    if (!has_seen(world.host, block->write)) return false;
    std::memcpy(address, block->unready.data(), block->size);
    block->unready.clear();
    return true;
  });
}

Block* block_of(const Tensor& tensor) {
  auto found = world.blocks.find(const_cast<void*>(tensor.storage().data()));
  return found == world.blocks.end() ? nullptr : &found->second;
}

// One piece of work on `stream` touches `tensor`. The caller holds the mutex.
void access(StreamKey stream, const Tensor& tensor, bool writes) {
  Block* block = block_of(tensor);
  if (!block) return;
  Clock& clock = world.streams[stream];
  if (!has_seen(clock, block->write) || (writes && !has_seen(clock, block->reads))) {
    world.counts["race:unready"]++;
    std::memset(const_cast<void*>(tensor.storage().data()), kPoison, block->size);
  }
  long tick = ++clock[stream];
  if (writes) {
    block->write = {{stream, tick}};
    block->reads.clear();
  } else {
    block->reads[stream] = tick;
  }
}

// ---------------------------------------------------------------------------------------------
// Memory.

void release(void* address) {
  if (!address) return;
  std::lock_guard lock(world.mutex);
  Block& block = world.blocks.at(address);
  if (!block.is_pinned) {  // PyTorch's pinned allocator waits for the copies by itself.
    if (!block.waits_when_freed) {
      merge(world.freed[block.owner], block.write);
      merge(world.freed[block.owner], block.reads);
    }
    world.allocated -= block.size;
  }
  world.arriving.erase(address);
  world.blocks.erase(address);
  std::free(address);
}

struct Allocator : c10::Allocator {
  const bool is_pinned;
  explicit Allocator(bool pinned) : is_pinned(pinned) {}

  c10::DataPtr allocate(size_t size) override {
    Device device = is_pinned ? Device(at::kCPU) : Device(kSimulated, current_device);
    if (!size) return {nullptr, nullptr, &release, device};
    void* address = std::aligned_alloc(64, (size + 63) / 64 * 64);
    std::memset(address, kPoison, size);
    std::lock_guard lock(world.mutex);
    StreamKey stream = current_key(current_device);
    Block& block = world.blocks[address] = {size, is_pinned, stream};
    if (is_pinned) {
      world.counts["pinned"] += size;
    } else {  // A caching allocator hands out memory that its stream may still be using.
      // It may be a freed block that another stream is still using, unless this one has waited.
      if (!has_seen(world.streams[stream], std::exchange(world.freed[stream], {}))) world.counts["race:freed"]++;
      block.write = {{stream, ++world.streams[stream][stream]}};
      world.peak = std::max(world.peak, world.allocated += size);
    }
    return {address, address, &release, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }
};
Allocator &device_memory = *new Allocator(false), &pinned_memory = *new Allocator(true);

void grow(const c10::Storage& storage, size_t size) {
  if (size <= storage.nbytes()) return;
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr memory = device_memory.allocate(size);
  if (storage.nbytes()) std::memcpy(memory.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}

at::Generator& generator_of(int device) {
  static auto* generators = new std::vector{at::detail::createCPUGenerator(0), at::detail::createCPUGenerator(0)};
  return generators->at(device);
}

// ---------------------------------------------------------------------------------------------
// What PyTorch asks of a backend.

struct Streams : c10::impl::DeviceGuardImplInterface {
  static Stream make(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kSimulated, index_of(device)), id);
  }
  c10::DeviceType type() const override { return kSimulated; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kSimulated, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }
  Device exchangeDevice(Device device) const override {
    return Device(kSimulated, std::exchange(current_device, index_of(device)));
  }
  Stream getStream(Device device) const override { return make(device, current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return make(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> latest = 0;
    return make(device, ++latest);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return make(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }

  // An event is a copy of its stream's clock.
  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(world.mutex);
    delete static_cast<Clock*>(*event);
    *event = new Clock(world.streams[key_of(stream)]);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard lock(world.mutex);
    bool is_ignored = world.ignored == (stream.id() ? "side stream" : "default stream");
    if (event && !is_ignored) merge(world.streams[key_of(stream)], *static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    std::lock_guard lock(world.mutex);
    return !event || has_seen(world.host, *static_cast<Clock*>(event));
  }
  bool queryStream(const Stream& stream) const override {
    std::lock_guard lock(world.mutex);
    return has_seen(world.host, Clock(world.streams[key_of(stream)]));
  }
  void synchronizeEvent(void* event) const override {
    std::lock_guard lock(world.mutex);
    if (event) host_waits(*static_cast<Clock*>(event), "event");
  }
  void synchronizeStream(const Stream& stream) const override {
    std::lock_guard lock(world.mutex);
    host_waits(world.streams[key_of(stream)], "stream");
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    std::lock_guard lock(world.mutex);
    Clock all;
    for (auto& [stream, clock] : world.streams)
      if (stream.first == device) merge(all, clock);
    host_waits(all, "device");
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    std::lock_guard lock(world.mutex);
    if (auto found = world.blocks.find(memory.get()); found != world.blocks.end()) found->second.waits_when_freed = true;
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Streams);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard lock(world.mutex);
    auto found = world.blocks.find(const_cast<void*>(address));
    return found != world.blocks.end() && found->second.is_pinned;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override { grow(storage, size); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(0); }
};

const bool is_registered = [] {
  c10::SetAllocator(kSimulated, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

// ---------------------------------------------------------------------------------------------
// Operators.

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
using Dtype = std::optional<at::ScalarType>;
using Format = std::optional<at::MemoryFormat>;

Tensor empty(at::IntArrayRef shape, Dtype dtype, std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>, Format format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(shape, &device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, Dtype dtype, std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(shape, strides, &device_memory, kKeys, c10::dtype_or_default(dtype));
}

// A lazy zero has no memory, and must not be given any.
Tensor lazy_zeros(at::IntArrayRef shape, Dtype dtype, std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  using Nothing = at::native::ZeroTensorAllocator;
  static Nothing* allocators[] = {new Nothing({kSimulated, 0}), new Nothing({kSimulated, 1})};
  auto keys = kKeys | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor);
  return at::detail::empty_generic(shape, allocators[index_of(*device)], keys, c10::dtype_or_default(dtype), {});
}

void grow_to_fit(const Tensor& tensor) {
  grow(tensor.storage(), at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset()));
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef shape, Format format) {
  if (tensor.sizes() != shape) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_to_fit(tensor);
  return tensor;
}

Tensor& set_window(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef shape, at::IntArrayRef strides) {
  auto* fields = tensor.unsafeGetTensorImpl();
  fields->set_storage_keep_dtype(storage);
  fields->set_storage_offset(offset);
  strides.empty() ? fields->set_sizes_contiguous(shape) : fields->set_sizes_and_strides(shape, strides);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  return set_window(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor as_strided(const Tensor& tensor, at::IntArrayRef shape, at::IntArrayRef strides, std::optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, shape, strides, offset);
}

// A CPU tensor with the layout of `like`, on the memory at `address`, which it does not own.
Tensor host_view(const Tensor& like, const void* address) {
  c10::DataPtr memory(const_cast<void*>(address), Device(at::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), like.storage().nbytes(), std::move(memory));
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

Tensor host_view(const Tensor& tensor) { return host_view(tensor, tensor.storage().data()); }

// What the device sees of `tensor`, which may be ahead of what the host sees of pinned memory.
Tensor device_side(const Tensor& tensor) {
  Block* block = tensor.is_cpu() ? block_of(tensor) : nullptr;
  return block && !block->unready.empty() ? host_view(tensor, block->unready.data()) : host_view(tensor);
}

void transfer(const Tensor& source, const Tensor& target, bool non_blocking) {
  c10::impl::ExcludeDispatchKeyGuard below_modes(c10::python_ks);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::lock_guard lock(world.mutex);
  StreamKey stream = current_key((source.is_cpu() ? target : source).device().index());
  bool crosses = source.is_cpu() || target.is_cpu();
  if (!crosses && source.device() != target.device()) {  // PyTorch orders such a copy both ways.
    StreamKey other = current_key(target.device().index());
    merge(world.streams[stream], world.streams[other]);
    access(stream, source, false), access(stream, target, true);
    merge(world.streams[other], world.streams[stream]);
  } else {
    access(stream, source, false), access(stream, target, true);
  }
  Block* pinned = target.is_cpu() ? block_of(target) : nullptr;
  if (pinned && pinned->unready.empty()) {
    char* address = static_cast<char*>(const_cast<void*>(target.storage().data()));
    pinned->unready.assign(address, address + pinned->size);
    world.arriving[address] = pinned;
    std::memset(address, kPoison, pinned->size);
  }
  device_side(target).copy_(device_side(source));
  world.counts[!crosses ? "kernel:copy_" : source.is_cpu() ? "bytes:to device" : "bytes:to host"] += crosses ? target.nbytes() : 1;
  if (crosses && (!non_blocking || (target.is_cpu() && !pinned))) host_waits(world.streams[stream], "copy");
}

Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel()) transfer(source, target, non_blocking);
  return target;
}

at::Scalar item(const Tensor& tensor) {
  {
    std::lock_guard lock(world.mutex);
    StreamKey stream = current_key(tensor.device().index());
    access(stream, tensor, false);
    host_waits(world.streams[stream], "item");
  }
  c10::impl::ExcludeDispatchKeyGuard below_modes(c10::python_ks);
  return host_view(tensor).item();
}

// Applies `convert` to each tensor in `value`.
c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value.toTensor();
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) list.set(index, map_tensors(list.get(index), convert));
  return list;
}

// Runs any operator with the CPU's kernel, on views of the device's memory.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below_modes(c10::python_ks);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto& arguments = op.schema().arguments();
  const auto given = torch::jit::pop(*stack, arguments.size());
  std::optional<Device> device;
  for (auto& value : given) {
    if (value.isDevice() && !device) device = Device(kSimulated, index_of(value.toDevice()));
    map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.is_cpu()) {
        TORCH_CHECK(!device || device == tensor.device(), "Expected all tensors to be on the same device in ", op.schema().name());
        device = tensor.device();
      }
      return tensor;
    });
  }
  StreamKey stream = current_key(device->index());
  std::vector<std::pair<Tensor, Tensor>> unsized;  // The `out` tensors that the kernel resizes.
  for (size_t index = 0; index < given.size(); ++index) {
    bool writes = arguments[index].alias_info() && arguments[index].alias_info()->isWrite();
    c10::IValue value = map_tensors(given[index], [&](const Tensor& tensor) {
      if (tensor.is_cpu()) return tensor;
      {
        std::lock_guard lock(world.mutex);
        access(stream, tensor, writes);
      }
      if (!writes || tensor.numel()) return host_view(tensor);
      return unsized.emplace_back(tensor, Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type()))).second;
    });
    if (value.isDevice()) value = Device(at::kCPU);
    if (arguments[index].name() == "generator" && value.isNone()) value = generator_of(device->index());
    stack->push_back(std::move(value));
  }
  {
    std::lock_guard lock(world.mutex);
    world.counts["kernel:" + op.schema().name().substr(op.schema().name().find("::") + 2)]++;
    if (op.hasTag(at::Tag::data_dependent_output)) host_waits(world.streams[stream], "value");
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (auto& [target, result] : unsized) {
    target.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
    grow_to_fit(target);
    host_view(target).copy_(result);
  }
  const auto& returns = op.schema().returns();
  for (size_t index = 0; index < returns.size(); ++index) {
    c10::IValue& result = torch::jit::peek(*stack, index, returns.size());
    if (const c10::AliasInfo* alias = returns[index].alias_info()) {
      TORCH_CHECK(alias->isWrite(), "the simulator lacks the view ", op.schema().name());
      for (size_t other = 0; other < arguments.size(); ++other)
        if (arguments[other].alias_info() && *arguments[other].alias_info() == *alias) result = given[other];
      continue;
    }
    result = map_tensors(result, [&](const Tensor& tensor) {
      Tensor moved = empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type(), {}, device, {});
      if (moved.numel()) std::memcpy(moved.data_ptr(), tensor.const_data_ptr(), moved.storage().nbytes());
      moved._set_conj(tensor.is_conj());
      return moved;
    });
  }
}

void run_in_low_precision(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below_autocast(c10::DispatchKey::AutocastPrivateUse1);
  at::ScalarType dtype = at::autocast::get_autocast_dtype(kSimulated);
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value)
    *value = map_tensors(*value, [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kSimulated); });
  op.callBoxed(stack);
}

auto on_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(on_host()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_efficientzerotensor", lazy_zeros);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_window);
  library.impl("_copy_from", copy);
  library.impl("_local_scalar_dense", item);
  library.impl("as_strided", as_strided);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  // These would otherwise choose among the kernels of other backends.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) library.impl(name, on_host());
}

TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (auto name : {"mm", "addmm", "bmm", "matmul", "linear", "conv1d", "conv2d"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_in_low_precision>());
}

}  // namespace

// ---------------------------------------------------------------------------------------------
// The controls, which `tests/simulator/__init__.py` calls through ctypes.

extern "C" {

// The counts since the last call, one "name=count" to a line.
const char* take_counts() {
  static std::string text;
  std::lock_guard lock(world.mutex);
  text.clear();
  for (auto& [name, count] : std::exchange(world.counts, {})) text += name + "=" + std::to_string(count) + "\n";
  return text.c_str();
}

long allocated_bytes() { return world.allocated; }
long peak_bytes() { return world.peak; }
void reset_peak() { world.peak = world.allocated; }
void ignore_waits(const char* kind) { world.ignored = kind; }
void seed_generator(int device, uint64_t seed) { generator_of(device).set_current_seed(seed); }

// The state has the size of a CPU generator's.
void exchange_generator_state(int device, void* memory, bool is_new) {
  c10::impl::ExcludeDispatchKeyGuard below_modes(c10::python_ks);
  Tensor state = generator_of(device).get_state();
  std::memcpy(is_new ? state.data_ptr() : memory, is_new ? memory : state.data_ptr(), state.nbytes());
  if (is_new) generator_of(device).set_state(state);
}
}
