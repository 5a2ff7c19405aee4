// Prints the Hessian's top eigenvalue in FP16, and the seconds and MiB that it took: curvature WEIGHTS
// BATCH.safetensors. The batch has x and y: images and labels for a ResNet18's folder, or token ids for a T5's.
#include <halfstep/halfstep.h>
#include <sys/resource.h>

#include <chrono>
#include <iostream>

namespace hs = halfstep;

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const hs::StateDict batch = hs::load(argv[2]);
  const hs::Tensor& x = batch.at("x");
  const hs::Tensor& y = batch.at("y");
  std::unique_ptr<hs::nn::T5> t5;
  std::unique_ptr<hs::nn::ResNet18> resnet;
  if (x.dim() == 2) {
    t5 = hs::nn::T5::load(argv[1]);
  } else {
    const hs::StateDict weights = hs::load(std::string(argv[1]) + "/model.safetensors");
    resnet = std::make_unique<hs::nn::ResNet18>(hs::nn::ResNet18Options{.classes = weights.at("fc.bias").numel()});
    resnet->load_state_dict(weights);
  }
  hs::nn::Module& model = t5 ? static_cast<hs::nn::Module&>(*t5) : *resnet;
  model.eval();
  hs::empty_cache();

  const auto start = std::chrono::steady_clock::now();
  const auto loss_of = [&](std::int64_t /*batch*/) { return t5 ? t5->loss(x, y) : hs::cross_entropy((*resnet)(x), y); };
  int products = 0;
  const hs::curvature::Hessian hessian(model.parameters(), loss_of,
                                       {.dtype = hs::float16, .on_product = [&] { ++products; }});
  const double top = hessian.top_eigenvalues(1)[0];
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::cout << top << ' ' << seconds.count() << ' ' << (usage.ru_maxrss >> 10) << ' ' << products << '\n';
}
