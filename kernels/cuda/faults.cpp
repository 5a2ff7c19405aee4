#include "halfstep/kernels/cuda/faults.h"

#include <algorithm>
#include <map>
#include <utility>

namespace halfstep::kernels::cuda {
namespace {

bool is_abandoned(const std::shared_ptr<Faults::Slot>& slot) { return slot.use_count() == 1; }

std::shared_ptr<Faults::Slot> new_slot() {
  void* pinned = nullptr;
  void* device = nullptr;
  check(cudaHostAlloc(&pinned, sizeof(Fault), cudaHostAllocMapped), "to allocate pinned memory");
  check(cudaHostGetDevicePointer(&device, pinned, 0), "to map pinned memory");
  auto slot = std::make_shared<Faults::Slot>();
  slot->on_host = new (pinned) Fault;
  slot->on_device = static_cast<Fault*>(device);
  return slot;
}

}  // namespace

std::shared_ptr<Faults::Slot> Faults::take() {
  const std::scoped_lock lock(mutex_);
  const auto idle = std::ranges::find_if(slots_, is_abandoned);
  const std::shared_ptr<Slot>& slot = idle != slots_.end() ? *idle : slots_.emplace_back(new_slot());
  slot->launcher = std::this_thread::get_id();
  return slot;
}

const Faults::Slot& Faults::of_this_thread() {
  thread_local std::map<const Faults*, std::shared_ptr<Slot>> of_gpu;
  std::shared_ptr<Slot>& slot = of_gpu[this];
  if (!slot) slot = take();
  return *slot;
}

void Faults::raise(std::thread::id launcher, cudaStream_t stream) {
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<Slot>& slot : slots_) {
    if (slot->launcher != launcher && !is_abandoned(slot)) continue;
    if (slot->on_host->kind == Fault::Kind::none) continue;
    check(cudaStreamSynchronize(stream), "while running a kernel");  // The kernel may still be writing the details.
    std::exchange(*slot->on_host, {}).raise();
  }
}

}  // namespace halfstep::kernels::cuda
