// Runs any op with the CPU's kernel, on host views of the device's tensors.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "runtime.h"

namespace simulated {

using at::Tensor;

// The same bytes, as another device's.
inline c10::Storage relabel(const c10::Storage& storage, c10::Device device) {
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), release, device);
  c10::Allocator* source = device.is_cpu() ? c10::GetCPUAllocator() : &allocator;
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), source, /*resizable=*/true};
}

// A tensor over `storage` with the dtype, shape and strides of `like`.
inline Tensor view_of(c10::Storage storage, const Tensor& like) {
  auto key = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

inline Tensor host_view(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : view_of(relabel(tensor.storage(), at::kCPU), tensor);
}

// Ops whose result, or its shape, the host needs from the device.
inline const std::set<std::string> READ_BACK = {
    "aten::_local_scalar_dense", "aten::nonzero",    "aten::masked_select",      "aten::equal",   "aten::_unique",
    "aten::_unique2",            "aten::unique_dim", "aten::unique_consecutive", "aten::bincount"};
// Ops that accept indices on the host, and upload them.
inline const std::set<std::string> INDEXING = {"aten::index", "aten::_index_put_impl_"};

// Replaces each tensor in `value`, which may be a tensor or a list of them.
template <typename Function>
void map_tensors(c10::IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> list;
    for (const Tensor& tensor : value.toTensorVector()) list.push_back(function(tensor));
    value = list;
  } else if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> list;
    for (const auto& tensor : value.toOptionalTensorVector())
      list.push_back(tensor ? std::optional(function(*tensor)) : tensor);
    value = list;
  }
}

// One call of an op. It remembers which host view stands for which argument.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack) : op_(op), name_(op.schema().name()), stack_(stack) {}

  void run() {
    const auto& formals = op_.schema().arguments();
    const size_t first = stack_.size() - formals.size();
    if (READ_BACK.count(name_)) note_wait(name_);
    for (size_t i = 0; i < formals.size(); i++) take_argument(formals[i], stack_[first + i]);
    run_cpu_kernel();
    for (auto& pair : written_) follow_resizing(pair);
    for (size_t i = first; i < stack_.size(); i++)
      map_tensors(stack_[i], [&](const Tensor& result) { return to_device(result); });
  }

 private:
  struct Pair {
    Tensor device, host;
  };

  void take_argument(const c10::Argument& formal, c10::IValue& value) {
    if (value.isDevice()) {
      if (value.toDevice().type() == KIND && value.toDevice().has_index()) device_ = value.toDevice();
      value = c10::Device(at::kCPU);
    } else if (value.isGenerator()) {
      generator_ = value.toGenerator();
      TORCH_CHECK(generator_.device().type() == KIND, "Expected a 'simulated' device type for generator but found 'cpu'");
      value = c10::IValue();
    } else if (name_ == "aten::repeat_interleave" && formal.name() == "output_size" && value.isNone()) {
      note_wait(name_);
    } else {
      map_tensors(value, [&](const Tensor& tensor) { return to_host(formal, tensor); });
    }
  }

  Tensor to_host(const c10::Argument& formal, const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    const bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
    const bool is_index = INDEXING.count(name_) && formal.name() == "indices";
    // `index` prepares its indices through ops that are counted already; `index_put_` does so inside its kernel.
    if (is_index && name_ != "aten::index") {
      if (tensor.scalar_type() == at::kBool) note_wait(name_ + " by a bool mask");
      else if (tensor.is_cpu() && tensor.dim()) note_wait(name_ + " by a host index");
    }
    if (is_index && tensor.is_cpu()) return tensor;
    if (tensor.is_cpu() && tensor.dim() == 0 && !is_written) return tensor;  // it counts as a number

    TORCH_CHECK(!tensor.is_cpu() && tensor.device() == device_.value_or(tensor.device()),
                "Expected all tensors to be on the same device, but `", formal.name(), "` of ", name_, " is on ",
                tensor.device());
    device_ = tensor.device();
    Pair pair{tensor, view_of(host_storage(tensor), tensor)};
    arguments_.push_back(pair);
    if (is_written) written_.push_back(pair);
    return pair.host;
  }

  // Arguments that share memory must be seen to, or the kernel would miss an overlap.
  c10::Storage host_storage(const Tensor& tensor) const {
    for (const auto& pair : arguments_)
      if (pair.device.storage().is_alias_of(tensor.storage())) return pair.host.storage();
    return relabel(tensor.storage(), at::kCPU);
  }

  void run_cpu_kernel() {
    const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
    if (!op_.hasTag(at::Tag::nondeterministic_seeded)) return op_.redispatchBoxed(cpu, &stack_);
    // The kernel draws from the host's generator, which borrows the device's state meanwhile.
    auto host_generator = at::detail::getDefaultCPUGenerator();
    auto host_state = host_generator.get_state();
    host_generator.set_state(generator_.get_state());
    op_.redispatchBoxed(cpu, &stack_);
    generator_.set_state(host_generator.get_state());
    host_generator.set_state(host_state);
  }

  static void follow_resizing(const Pair& pair) {
    const auto& [device, host] = pair;
    if (host.storage().data() != device.storage().data()) {
      device.storage().set_data_ptr_noswap(std::move(relabel(host.storage(), device.device()).mutable_data_ptr()));
      device.storage().set_nbytes(host.storage().nbytes());
    }
    if (device.sizes() != host.sizes() || device.strides() != host.strides())
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }

  Tensor to_device(const Tensor& result) const {
    if (!result.defined()) return result;
    for (const auto& pair : written_)
      if (pair.host.is_same(result)) return pair.device;
    for (const auto& pair : arguments_)
      if (pair.host.storage().is_alias_of(result.storage())) return view_of(pair.device.storage(), result);
    return view_of(relabel(result.storage(), device_.value_or(current_device())), result);
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  torch::jit::Stack& stack_;
  std::optional<c10::Device> device_;
  at::Generator generator_ = default_generator();
  std::vector<Pair> arguments_, written_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Call(op, *stack).run(); }

}  // namespace simulated
