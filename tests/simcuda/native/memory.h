// Device memory and pinned memory. Both are the host's, and are charged in blocks of 512 bytes as CUDA's allocator does.

#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "state.h"

namespace simcuda {

// Device memory stays charged for as long as this lives.
struct Block {
  DeviceIndex index;
  Origin origin;
  Storage host;

  Block(DeviceIndex index, const std::string& op, size_t bytes) : index(index), origin(op, (bytes + 511) / 512 * 512) {
    std::lock_guard held(state.lock);
    Card& on = card(index);
    TORCH_CHECK_WITH(OutOfMemoryError, !bytes || on.allocated + origin.second <= on.limit,
                     "CUDA out of memory. Tried to allocate ", origin.second, " bytes. Simulated GPU ", int(index),
                     " allows ", on.limit, " bytes, of which ", on.allocated, " are allocated.");
    ++on.blocks[origin];
    on.allocated += origin.second;
    if (on.allocated > on.peak) on.peak = on.allocated, on.at_new_peak = true;
  }

  ~Block() {
    std::lock_guard held(state.lock);
    Card& on = card(index);
    if (std::exchange(on.at_new_peak, false)) on.blocks_at_peak = on.blocks;
    if (--on.blocks[origin] == 0) on.blocks.erase(origin);
    on.allocated -= origin.second;
  }
};

template <typename Owner>
c10::DataPtr owned_by(Owner* owner, void* data, Device device) {
  return {data, owner, [](void* gone) { delete static_cast<Owner*>(gone); }, device};
}

// Takes over the memory of `host`, or allocates if there is none.
c10::DataPtr device_memory(DeviceIndex index, const std::string& op, size_t bytes, Storage host = {}) {
  auto block = std::make_unique<Block>(index, op, bytes);
  block->host = host ? host : Storage(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
  void* data = block->host.mutable_data();
  return owned_by(block.release(), data, Device(at::kCUDA, index));
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return device_memory(current, "empty", bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex index) override {
    std::lock_guard held(state.lock);
    card(index).peak = card(index).allocated, card(index).at_new_peak = true;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    return {card(index).total - card(index).allocated, card(index).total};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* kind : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes, &stats.requested_bytes})
      (*kind)[0].current = card(index).allocated, (*kind)[0].peak = card(index).peak;
    return stats;
  }
}& device_allocator = *new DeviceAllocator;

struct PinnedAllocator final : c10::Allocator {
  struct Pin {
    std::unique_ptr<Block> charge;
    c10::DataPtr host;
    ~Pin() {
      std::lock_guard held(state.lock);
      state.pinned.erase(static_cast<const char*>(host.get()));
    }
  };
  c10::DataPtr allocate(size_t bytes) override {
    auto charge = state.charges_pinned ? std::make_unique<Block>(0, "pin_memory", bytes) : nullptr;
    auto* pin = new Pin{std::move(charge), c10::GetCPUAllocator()->allocate(bytes)};
    std::lock_guard held(state.lock);
    state.pinned[static_cast<const char*>(pin->host.get())] = bytes;
    return owned_by(pin, pin->host.get(), at::kCPU);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
}& pinned_allocator = *new PinnedAllocator;

}  // namespace simcuda
