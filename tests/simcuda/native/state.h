// What the devices hold and have done: memory in use, kernel launches, and waits of the host.

#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <map>
#include <mutex>

namespace simcuda {

using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Storage, c10::Stream;
using Counts = std::map<std::string, int64_t>;
using Origin = std::pair<std::string, int64_t>;  // the operator that made a block, and the block's bytes

struct Card {
  int64_t total = 0, limit = 0, allocated = 0, peak = 0;
  std::map<Origin, int64_t> blocks, blocks_at_peak;
  bool at_new_peak = false;
  at::Generator generator;
};

struct State {
  std::mutex lock;
  std::vector<Card> cards;
  Counts launches, syncs;
  std::map<const char*, size_t> pinned;
  bool charges_pinned = false;  // whether the first card shares the host's memory
  int sync_debug_mode = 0;
}& state = *new State;  // never destroyed, since tensors may outlive it

thread_local DeviceIndex current = 0;
thread_local std::map<DeviceIndex, c10::StreamId> current_streams;

DeviceIndex resolve(DeviceIndex index) {
  TORCH_CHECK(index < static_cast<int>(state.cards.size()), "CUDA error: invalid device ordinal");
  return index < 0 ? current : index;
}

Card& card(DeviceIndex index) { return state.cards[resolve(index)]; }

void count(Counts& counts, const std::string& name) {
  std::lock_guard held(state.lock);
  ++counts[name];
}

// A wait that an operator implies. These are the ones that `set_sync_debug_mode` reports.
void implicit_sync(const std::string& name) {
  count(state.syncs, name);
  TORCH_CHECK(state.sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (state.sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

}  // namespace simcuda
