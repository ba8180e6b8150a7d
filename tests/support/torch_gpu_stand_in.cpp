// Gives a CPU build of torch a device "cuda". Its memory is the host's and its kernels are the CPU's, but tensors of the
// two devices don't mix, and autograd runs its backward in another thread.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <regex>

namespace {
using namespace c10;
const Device GPU(kCUDA, 0), HOST(kCPU);

// CUDA's kernels take any CPU tensor in the first of these, and one without axes in the second.
const std::regex TAKE_ANY("aten::(copy_|index|_?index_put.*|_ctc_loss.*)");
const std::regex TAKE_SCALARS(
    "aten::(add|sub|mul|div|pow|eq|ne|lt|le|gt|ge|where|fill|masked_fill|lerp|maximum|minimum|remainder|floor_divide|"
    "addcmul|bitwise_.*|logical_.*|_fused_.*)_?");
// These have one kernel for all devices, which would look for CUDA's libraries.
const std::regex COMPOSITES("aten::(copy_|convolution|convolution_backward|_convolution)");

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream exchangeStream(Stream) const override { return getStream(GPU); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool isStreamCapturing(const Stream&) const override { return false; }
};

struct Memory final : Allocator {
  DataPtr allocate(size_t size) override {
    DataPtr pointer = GetDefaultCPUAllocator()->allocate(size);
    pointer.unsafe_set_device(GPU);
    return pointer;
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} memory;

void relabel(const Storage& storage, Device device) {
  storage.mutable_data_ptr().unsafe_set_device(device);
  storage.unsafeGetStorageImpl()->set_allocator(device == GPU ? &memory : GetDefaultCPUAllocator());
}

void relabel(const at::Tensor& tensor, Device device) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const bool was_free = impl->allow_tensor_metadata_change();
  relabel(tensor.storage(), device);
  impl->set_allow_tensor_metadata_change(true);
  impl->set_storage_keep_dtype(tensor.storage());
  impl->_change_backend_component_keys(device);
  impl->set_allow_tensor_metadata_change(was_free);
}

void collect(const IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  if (value.isList())
    for (const IValue& each : value.toListRef()) collect(each, tensors);
}

// The operands count as the CPU's for the length of the call.
struct Lent {
  std::vector<at::Tensor> tensors;
  std::vector<Storage> storages;
  void move_to(Device device) {
    for (const auto& each : tensors) relabel(each, device);
    for (const auto& each : storages) relabel(each, device);
  }
  ~Lent() { move_to(GPU); }
};

void run_on_the_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  std::vector<at::Tensor> operands, results;
  Lent lent;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    collect(*value, operands);
    if (value->isDevice()) *value = HOST;
    if (value->isStorage()) lent.storages.push_back(value->toStorage());
    TORCH_CHECK(!value->isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
  }
  for (const auto& each : operands) {
    if (each.is_cuda()) lent.tensors.push_back(each);
    else TORCH_CHECK(std::regex_match(name, TAKE_ANY) || (!each.dim() && std::regex_match(name, TAKE_SCALARS)),
                     "Expected all tensors to be on the same device, but found cuda:0 and cpu in ", name);
  }
  if (name == "aten::index" || name.find("index_put") != std::string::npos)
    TORCH_CHECK(operands[0].is_cuda(), "indices should be either on cpu or on the same device as the indexed tensor");
  lent.move_to(HOST);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  for (auto value = stack->end() - op.schema().returns().size(); value != stack->end(); ++value) collect(*value, results);
  for (const auto& each : results)
    if (std::none_of(operands.begin(), operands.end(), [&](const auto& x) { return x.is_same(each); }))
      lent.tensors.push_back(each);
}
}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  SetAllocator(kCUDA, &memory);
  for (const OperatorName& each : Dispatcher::singleton().getAllOpNames()) {
    const auto op = Dispatcher::singleton().findOp(each);
    if (each.getNamespace() == "aten" &&
        (op->hasKernelForDispatchKey(DispatchKey::CPU) || std::regex_match(each.name, COMPOSITES)))
      library.impl(toString(each).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
  }
}
