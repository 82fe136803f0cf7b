// What torch asks of any accelerator: memory, a current device, streams and a generator.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <string>

namespace simulated {

constexpr auto KIND = c10::DeviceType::PrivateUse1;

inline c10::DeviceIndex device_count = 1;
// As with CUDA, every new thread starts on the first device.
inline thread_local c10::DeviceIndex current_index = 0;
inline c10::Device current_device() { return {KIND, current_index}; }

inline void (*wait_listener)(const char* cause) = nullptr;
inline void note_wait(const std::string& cause) {
  if (wait_listener) wait_listener(cause.c_str());
}

// Host memory with every bit set, so that reading what was never written gives NaN.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t ALIGNMENT = 512;
    void* data = nullptr;
    if (bytes) {
      data = std::aligned_alloc(ALIGNMENT, (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
      TORCH_CHECK_WITH(OutOfMemoryError, data, "The simulated device cannot allocate ", bytes, " bytes");
      std::memset(data, 0xFF, bytes);
    }
    return {data, data, &std::free, current_device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
inline Allocator allocator;

// Kernels run at once, so a device has one stream, and every event has happened.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return KIND; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal: ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = current_device();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : current_device());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { note_wait("synchronize"); }
  void synchronizeEvent(void*) const override { note_wait("synchronize"); }
  void synchronizeDevice(const c10::DeviceIndex) const override { note_wait("synchronize"); }
};

// The host's algorithm with a state of its own: seeding or saving the host's generator does nothing to it.
struct Generator final : at::CPUGeneratorImpl {
  Generator() {
    device_ = current_device();
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};
inline at::Generator& default_generator() {
  static auto generator = at::make_generator<Generator>();
  return generator;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  at::Device getDeviceFromPtr(void*) const override { return current_device(); }
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }

  // FSDP2 frees and restores gathered weights through this.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    auto fresh = allocator.allocate(bytes);
    fresh.unsafe_set_device(storage.device());
    if (bytes && storage.data()) std::memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(bytes);
  }
};

}  // namespace simulated
