#include "halfstep/autograd/interop.h"

#include <algorithm>
#include <array>

#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"

namespace halfstep {
namespace {

// DLPack's numbers for devices, and for the kinds of our dtypes.
constexpr int dl_cpu = 1;
constexpr int dl_cuda = 2;
constexpr std::array<std::pair<DType, int>, 7> dl_codes = {
    {{int64, 0}, {uint8, 1}, {float16, 2}, {float32, 2}, {float64, 2}, {bfloat16, 4}, {boolean, 6}}};

/// From here on it may be written with no change of version, so what the tape has saved of it is set aside.
void lend_storage(const std::shared_ptr<detail::Storage>& storage) {
  if (storage->is_exposed()) return;
  if (storage->is_saved() && storage.use_count() > 1) {
    const Shape size = {static_cast<std::int64_t>(storage->bytes())};
    const Tensor bytes({.storage = storage, .dtype = uint8, .shape = size, .strides = {1}});
    storage->backup = detail::copy_of(bytes, uint8).impl().storage;
  }
  storage->set_lent(true);
}

}  // namespace

void* detail::checked_data(const Tensor& tensor, DType dtype, bool is_writable) {
  require(tensor.dtype() == dtype, "data_ptr: asked for {}, but the tensor has {}. Cast it, or give the op a .rule.",
          dtype, tensor.dtype());
  require(has_strides(tensor, contiguous_strides(tensor.shape())),
          "data_ptr: a tensor of shape {} with strides {} is not row-major. Call contiguous.", tensor.shape(),
          tensor.strides());
  require(!is_recorded({&tensor, 1}),
          "data_ptr: this tensor is on the tape, which would not see what is done with its data. Detach it or, in a "
          "derivative that is differentiated again, move that work into a CustomOp of its own.");
  note_address_taken(tensor.device());
  if (is_writable) lend_storage(tensor.impl().storage);
  return tensor.data();
}

void* cuda_stream(Device device) {
  require(device.is_cuda(), "cuda_stream: needs a GPU, got {}", device);
  detail::note_stream_taken(device);
  return kernels::backend(device).native_stream();
}

detail::Foreign detail::lend(const Tensor& tensor) {
  lend_storage(tensor.impl().storage);
  synchronize(tensor.device());
  const int code = std::ranges::find(dl_codes, tensor.dtype(), &std::pair<DType, int>::first)->second;
  return {tensor.data(),
          tensor.device().is_cpu() ? dl_cpu : dl_cuda,
          tensor.device().index(),
          code,
          static_cast<int>(8 * size_of(tensor.dtype())),
          1,
          tensor.shape(),
          tensor.strides()};
}

void detail::require_usable_dlpack(std::uint32_t major, std::uint64_t flags) {
  require(major == 1, "from_dlpack: it reads version 1 of DLPack, got {}", major);
  require((flags & 1U) == 0, "from_dlpack: the memory is read-only, and any tensor may be assigned to. Export a copy.");
}

Tensor detail::borrow(Foreign foreign, bool has_strides, std::function<void()> release) {
  const auto* known = std::ranges::find_if(dl_codes, [&](const auto& entry) {
    return entry.second == foreign.code && 8 * size_of(entry.first) == foreign.bits && foreign.lanes == 1;
  });
  require(known != dl_codes.end(), "from_dlpack: no dtype has DLPack's code {} with {} bits in {} lanes. Convert it.",
          foreign.code, foreign.bits, foreign.lanes);
  require(foreign.device_type == dl_cpu || foreign.device_type == dl_cuda,
          "from_dlpack: it takes the memory of the CPU (1) or of CUDA (2), got device type {}", foreign.device_type);
  require(std::ranges::all_of(foreign.strides, [](std::int64_t stride) { return stride >= 0; }),
          "from_dlpack: strides cannot be negative, got {}. Export a contiguous copy.", foreign.strides);
  const Device device = foreign.device_type == dl_cpu ? Device::cpu() : Device::cuda(foreign.device_id);
  Tensor tensor = from_blob(foreign.data, foreign.shape, {known->first, device});
  if (has_strides) tensor.impl().strides = foreign.strides;
  tensor.impl().storage->on_release(std::move(release));
  return tensor;
}

}  // namespace halfstep
