// Installs the simulated devices in PyTorch, and gives Python access to their state.

#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <torch/csrc/utils/pybind.h>

#include "operators.h"

using namespace simcuda;

namespace {

void install(int devices, int64_t bytes, const std::set<std::string>& in_python) {
  for (int index = 0; index < devices; ++index)
    state.cards.push_back({.total = bytes, .limit = bytes, .generator = at::make_generator<Generator>(index)});
  // PyTorch made its stand-in for the hooks on import, and keeps it. Ours has no fields, so it fits in that place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::registerDeviceGuard(at::kCUDA, new Guard);
  c10::SetAllocator(at::kCUDA, &device_allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&at::_fused_sdp_choice);
  register_operators(in_python);
}

template <typename T>
T copy_of(const T& shared) {
  std::lock_guard held(state.lock);
  return shared;
}

}  // namespace

PYBIND11_MODULE(_simcuda, module) {
  pybind11::class_<Launch>(module, "Launch")
      .def(pybind11::init<std::string, DeviceIndex>())
      .def("to_host", &Launch::to_host)
      .def("to_device", &Launch::to_device);
  module.def("install", &install);
  module.def("generator", [](DeviceIndex index) { return card(index).generator; });
  module.def("host_generator", [](DeviceIndex index) { return host_generator(card(index).generator); });
  module.def("launches", [] { return copy_of(state.launches); });
  module.def("syncs", [] { return copy_of(state.syncs); });
  module.def("allocated", [](DeviceIndex index) { return card(index).allocated; });
  module.def("peak", [](DeviceIndex index) { return card(index).peak; });
  module.def("blocks_at_peak", [](DeviceIndex index) {
    return copy_of(card(index).at_new_peak ? card(index).blocks : card(index).blocks_at_peak);
  });
  module.def("limit", [](DeviceIndex index) { return card(index).limit; });
  module.def("set_limit", [](DeviceIndex index, int64_t bytes) { card(index).limit = bytes; });
  module.def("charge_pinned_memory", [](bool on) { state.charges_pinned = on; });
  module.def("sync_debug_mode", [] { return state.sync_debug_mode; });
  module.def("set_sync_debug_mode", [](int mode) { state.sync_debug_mode = mode; });
  module.def("resize_storage", [](const Storage& storage, size_t bytes) {
    auto data = device_memory(storage.device().index(), "resize_", bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  });
}
