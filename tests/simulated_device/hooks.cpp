// The parts of a CUDA backend that torch lets nobody register from Python.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <map>
#include <mutex>

using namespace c10;

static thread_local DeviceIndex current = 0;
static int count = 1;

// Tracks the current device. There is one stream, and all work is done when it is queued.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.index() >= 0) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.index() < 0 ? getDevice() : device);
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return count; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
  void recordDataPtrOnStream(const DataPtr&, const Stream&) const override {}
};

static void* aligned(size_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

// The size of each pinned block, by its address. Never destroyed: tensors may outlive statics.
static auto& pinned = *new std::map<const char*, size_t>;
static std::mutex pinned_mutex;

static void unpin(void* block) {
  std::lock_guard<std::mutex> lock(pinned_mutex);
  pinned.erase((char*)block);
  free(block);
}

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* block = aligned(bytes);
    std::lock_guard<std::mutex> lock(pinned_mutex);
    pinned[(char*)block] = bytes;
    return {block, block, unpin, Device(kCPU)};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

struct OnDeviceAllocator : PinnedAllocator {
  DataPtr allocate(size_t bytes) override {
    void* block = bytes ? aligned(bytes) : nullptr;
    return {block, block, free, Device(kCUDA, current)};
  }
};

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  int getNumGPUs() const override { return count; }
  Allocator* getPinnedMemoryAllocator() const override { return new PinnedAllocator; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard<std::mutex> lock(pinned_mutex);
    auto block = pinned.upper_bound((const char*)address);
    if (block == pinned.begin()) return false;
    --block;
    return (const char*)address <= block->first + block->second;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" void start(int devices) {
  count = devices;
  impl::registerDeviceGuard(kCUDA, new Guard);
  SetAllocator(kCUDA, new OnDeviceAllocator);
}
extern "C" int get_device() { return current; }
extern "C" void set_device(int index) { current = index; }
