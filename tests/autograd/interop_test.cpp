#include <dlpack/dlpack.h>

#include <future>

#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("a tensor goes out through DLPack and comes back as the same memory", "[device]") {
  FOR_EACH_DEVICE();
  const auto [dtype, code] =
      GENERATE(std::pair(hs::float16, kDLFloat), std::pair(hs::bfloat16, kDLBfloat), std::pair(hs::float64, kDLFloat),
               std::pair(hs::int64, kDLInt), std::pair(hs::uint8, kDLUInt));
  const std::int64_t before = hs::memory_stats(device).live_bytes;
  {
    auto* managed =
        hs::to_dlpack<DLManagedTensor>(hs::slice(hs::reshape(hs::arange(6, {dtype, device}), {2, 3}), 1, 1));
    const DLTensor& seen = managed->dl_tensor;
    CHECK(seen.device.device_type == (device.is_cpu() ? kDLCPU : kDLCUDA));
    CHECK(seen.dtype.code == code);
    CHECK(seen.dtype.bits == 8 * hs::size_of(dtype));
    CHECK(hs::Shape(seen.strides, seen.strides + seen.ndim) == hs::Shape{3, 1});
    const Tensor back = hs::from_dlpack(managed);
    CHECK(back.dtype() == dtype);
    CHECK(hs::data_ptr<void>(hs::select(back, 0, 0)) == seen.data);
    check_close(back, {1, 2, 4, 5});
  }
  CHECK(hs::memory_stats(device).live_bytes == before);
}

TEST_CASE("another library's tensor is released once, after its last view", "[core]") {
  std::array<float, 5> values = {9, 1, 2, 3, 4};
  std::array<std::int64_t, 2> shape = {2, 2};
  int released = 0;
  DLManagedTensor managed{{values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, sizeof(float)},
                          &released,
                          [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); }};
  Tensor row = hs::select(hs::from_dlpack(&managed), 0, 1);
  values[4] = 7;
  check_close(row, {3, 7});
  CHECK(released == 0);
  row = {};
  CHECK(released == 1);

  managed.dl_tensor.dtype = {kDLInt, 32, 1};
  check_error([&] { hs::from_dlpack(&managed); }, {"code 0 with 32 bits"});
  CHECK(released == 1);
}

#ifdef DLPACK_MAJOR_VERSION
TEST_CASE("DLPack's versioned tensors are exchanged too", "[core]") {
  auto* managed = hs::to_dlpack<DLManagedTensorVersioned>(hs::arange(3) > 0);
  CHECK(managed->dl_tensor.dtype.code == kDLBool);
  managed->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  check_error([&] { hs::from_dlpack(managed); }, {"read-only"});
  managed->flags = 0;
  check_close(hs::from_dlpack(managed), {0, 1, 1});
}
#endif

TEST_CASE("a weight that another library writes to is cast afresh", "[core]") {
  const Tensor weight = hs::ones({1, 1}, {.requires_grad = true});
  const hs::NoGrad no_grad;
  const hs::amp::Autocast autocast(hs::float16);
  check_close(hs::linear(weight, weight), {1});
  auto* managed = hs::to_dlpack<DLManagedTensor>(weight);
  *static_cast<float*>(managed->dl_tensor.data) = 3;
  check_close(hs::linear(weight, weight), {9});
  managed->deleter(managed);
}

TEST_CASE("raw data is given only where it is what was asked for", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::zeros({2, 3}, {.device = device});
  CHECK(hs::data_ptr<float>(hs::select(x, 0, 1)) == hs::data_ptr<const float>(x) + 3);
  check_error([&] { hs::data_ptr<double>(x); }, {"asked for float64", "has float32"});
  check_error([&] { hs::data_ptr<float>(hs::transpose(x, 0, 1)); }, {"not row-major"});
  if (device.is_cuda()) CHECK(hs::cuda_stream(device) != nullptr);
  if (device.is_cpu()) check_error([&] { hs::cuda_stream(device); }, {"needs a GPU"});
}

TEST_CASE("two threads train two models as each would alone", "[threads]") {
  const auto train = [](const std::string& name, hs::DType dtype) {
    hs::manual_seed(name.size());
    const SmallNet model(hs::Device::cpu());
    const auto optimizer = make_optimizer(name, model.parameters());
    const hs::CustomOp twice(
        {.name = "twice_" + name, .forward = [](const std::vector<Tensor>& x) { return 2 * x[0]; }});
    for (int step = 0; step < 30; ++step) {
      const hs::amp::Autocast autocast(dtype);
      optimizer->backward(model.loss() * twice(hs::rand({})));
      optimizer->step();
    }
    return model.state_dict();
  };
  auto first = std::async(std::launch::async, train, "adahessian", hs::float16);
  auto second = std::async(std::launch::async, train, "adamw", hs::bfloat16);
  check_identical(first.get(), train("adahessian", hs::float16));
  check_identical(second.get(), train("adamw", hs::bfloat16));
}

}  // namespace test
