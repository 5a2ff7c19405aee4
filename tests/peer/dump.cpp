// Writes what compare.py checks against PyTorch: ResNet18 before and after three steps, and a Hessian-vector product.
#include <halfstep/halfstep.h>

#include <filesystem>
#include <iostream>
#include <numeric>

#include "halfstep/apps/data/images/image_set.h"

namespace hs = halfstep;

namespace {

struct Case {
  Case(const std::filesystem::path& folder, bool small_stem, std::int64_t side, std::int64_t batch)
      : prefix(folder / (small_stem ? "small-" : "large-")), model({.classes = 10, .small_stem = small_stem}) {
    hs::data::ImageSource source = hs::data::open_images(hs::data::sample_name).train;
    source.labels.resize(3 * batch);
    std::vector<std::int64_t> indices(source.labels.size());
    std::iota(indices.begin(), indices.end(), 0);
    images = hs::reshape(hs::data::ImageSet(source, {side}).batch(indices, {}), {3, batch, 3, side, side});
    labels = hs::tensor(source.labels, {3, batch});
    write("start", start);
    write("data", {{"images", images}, {"labels", labels}});
  }

  void write(const std::string& name, const hs::StateDict& state) const {
    hs::save(prefix + name + ".safetensors", state);
  }

  void reset(hs::DType dtype) {
    model.to(dtype);
    model.load_state_dict(start);
  }

  hs::Tensor loss(int step) const {
    return hs::cross_entropy(model(hs::cast(hs::select(images, 0, step), model.parameters()[0].dtype())),
                             hs::select(labels, 0, step));
  }

  void write_steps(const std::string& name, hs::optim::Optimizer&& optimizer) const {
    for (int step = 0; step < 3; ++step) {
      optimizer.backward(loss(step));
      optimizer.step();
    }
    write(name, model.state_dict());
  }

  void write_product(hs::DType dtype) {
    reset(dtype == hs::float64 ? dtype : hs::float32);
    const hs::amp::Autocast autocast(dtype == hs::float16 ? dtype : hs::float32);
    hs::manual_seed(1);
    std::vector<hs::Tensor> probes;
    for (const hs::Tensor& w : model.parameters()) {
      probes.push_back(hs::randint(2, w.shape(), {.dtype = w.dtype()}) * 2 - 1);
    }
    const auto gradients =
        hs::amp::GradScaler({.init_scale = 0x1p12}).grad(loss(0), model.parameters(), {.create_graph = true});
    const auto products =
        hs::amp::GradScaler({.init_scale = 1}).grad(gradients, model.parameters(), {.grad_outputs = probes});
    hs::StateDict state;
    for (const auto& [name, w] : model.named_parameters()) {
      const std::size_t i = state.size() / 3;
      state.insert(
          {{"probe." + name, probes[i]}, {"gradient." + name, gradients[i]}, {"product." + name, products[i]}});
    }
    write("product-" + to_string(dtype), state);
  }

  std::string prefix;
  hs::nn::ResNet18 model;
  hs::StateDict start = model.state_dict();
  hs::Tensor images;
  hs::Tensor labels;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: ./run exec tests/peer/dump.cpp FOLDER\n";
    return 2;
  }
  std::filesystem::create_directories(argv[1]);
  for (const bool small_stem : {true, false}) {
    Case run(argv[1], small_stem, small_stem ? 28 : 64, 8);
    for (const hs::DType dtype : {hs::float32, hs::float64}) {
      run.reset(dtype);
      run.write_steps("sgd-" + to_string(dtype),
                      hs::optim::SGD(run.model.parameters(), {.lr = 0.01, .momentum = 0.9, .weight_decay = 5e-4}));
      run.reset(dtype);
      run.write_steps("adamw-" + to_string(dtype), hs::optim::AdamW(run.model.parameters(), {.lr = 1e-4}));
    }
    for (const hs::DType dtype : {hs::float16, hs::float32, hs::float64}) run.write_product(dtype);
  }
}
