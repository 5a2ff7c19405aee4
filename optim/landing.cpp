#include "halfstep/optim/landing.h"

#include "halfstep/autograd/ops/copies.h"
#include "halfstep/autograd/raw.h"
#include "halfstep/core/layout.h"

namespace halfstep::detail {

std::vector<Tensor> Landing::bring(const std::vector<Tensor>& batch, Device device) {
  std::vector<std::shared_ptr<Storage>>& buffers = sets_[turn_++ % 2];
  buffers.resize(batch.size());
  std::vector<Tensor> landed;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const Tensor dense = is_dense(batch[i].shape(), batch[i].strides()) ? batch[i] : contiguous(batch[i]);
    if (device.is_cpu() || !dense.device().is_cpu()) {
      landed.push_back(to(dense, device));
      continue;
    }
    if (!buffers[i] || buffers[i]->bytes() < bytes_of(dense) || buffers[i]->device() != device) {
      buffers[i] = std::make_shared<Storage>(device, bytes_of(dense));
      synchronize(device);  // Work that has been issued may still use the block's earlier contents.
    }
    buffers[i]->mark_written();
    kernels::backend(device).copy_ahead(buffers[i]->data(), dense.data(), bytes_of(dense));
    landed.emplace_back(TensorImpl{buffers[i], dense.dtype(), dense.shape(), dense.strides()});
  }
  return landed;
}

}  // namespace halfstep::detail
