// Registers the simulated accelerator as torch's PrivateUse1 backend.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/library.h>

#include "fallback.h"
#include "runtime.h"

namespace simulated {

REGISTER_ALLOCATOR(KIND, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (from.is_cpu() != to.is_cpu() && !non_blocking && from.numel()) note_wait(from.is_cpu() ? "upload" : "download");
  host_view(to).copy_(host_view(from));
  return to;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                    c10::IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride, offset);
  } else {
    impl->set_sizes_contiguous(size);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

torch::CppFunction on_cpu() { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(on_cpu()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("record_stream", [](Tensor&, c10::Stream) {});
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", [](Tensor& tensor, c10::Storage storage) -> Tensor& {
    int64_t count = storage.nbytes() / tensor.element_size();
    return set_storage(tensor, storage, 0, {count}, {1});
  });
  m.impl("set_.source_Tensor", [](Tensor& tensor, const Tensor& source) -> Tensor& {
    return set_storage(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
  });
  // With this, `Module.to` moves parameters in place and tied weights stay tied, as they do on CUDA.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor& a, const Tensor& b) {
    return a.is_cpu() || b.is_cpu() || a.key_set() == b.key_set() || a.device().type() == b.device().type();
  });
  // These are composite for an unknown device: they would ask it for a kernel of its own, or take another path.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "_grouped_mm"})
    m.impl(name, on_cpu());
}

// `copy_from` resolves these flags itself.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

// The part of CUDA's autocast policy that language models meet.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  using namespace at;
#define HALF(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define SINGLE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define SINGLE_UNLESS_GIVEN(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
  HALF(linear) HALF(matmul) HALF(mm) HALF(bmm) HALF(addmm) HALF(baddbmm) HALF(einsum)
  HALF(conv1d) HALF(conv2d) HALF(conv3d) HALF(scaled_dot_product_attention)
  SINGLE(exp) SINGLE(log) SINGLE(expm1) SINGLE(rsqrt) SINGLE(pow, Tensor_Scalar)
  SINGLE(layer_norm) SINGLE(softplus) SINGLE(nll_loss) SINGLE(logsumexp)
  SINGLE_UNLESS_GIVEN(softmax, int) SINGLE_UNLESS_GIVEN(log_softmax, int)
  SINGLE_UNLESS_GIVEN(cumsum) SINGLE_UNLESS_GIVEN(sum) SINGLE_UNLESS_GIVEN(sum, dim_IntList)
}

TORCH_LIBRARY(simulated, m) {
  m.def("host_view(Tensor tensor) -> Tensor", host_view);
  m.def("rng_state", [] { return default_generator().get_state(); });
  m.def("set_rng_state", [](const Tensor& state) { default_generator().set_state(state); });
  m.def("seed", [](int64_t seed) { default_generator().set_current_seed(seed); });
}

// Autograd starts its devices' threads once, in the first backward pass. A rank's parent may have run that pass when
// there was no device. The members that start them later are protected.
struct EngineAccess : torch::autograd::Engine {
  static void start_threads() {
    auto& engine = get_default_engine();
    engine.initialize_device_threads_pool();
    if ((engine.*&EngineAccess::device_ready_queues_).empty()) (engine.*&EngineAccess::start_device_threads)();
  }
};

extern "C" void simulated_start(int devices, void (*listener)(const char*)) {
  static Hooks hooks;
  at::RegisterPrivateUse1HooksInterface(&hooks);
  device_count = devices;
  wait_listener = listener;
  EngineAccess::start_threads();
}

}  // namespace simulated
