#include "halfstep/tests/support.h"

#include <cmath>
#include <cstdlib>
#include <fstream>

namespace test {

std::vector<hs::Device> devices() {
  const char* only = std::getenv("HALFSTEP_TEST_DEVICE");
  if (only == nullptr) return hs::Device::all();
  return {std::string(only) == "cpu" ? hs::Device::cpu() : hs::Device::cuda()};
}

Tensor parameter(const Values& values, hs::Device device, hs::DType dtype) {
  return hs::tensor(values, {std::ssize(values)}, {.dtype = dtype, .device = device, .requires_grad = true});
}

void check_close(const Tensor& actual, const Values& expected, double absolute, double relative) {
  const Values got = actual.to_vector<double>();
  REQUIRE(got.size() == expected.size());
  const auto agrees = [&](double a, double e) {
    if (!std::isfinite(e)) return std::isnan(e) ? std::isnan(a) : a == e;
    return std::abs(a - e) <= absolute + relative * std::abs(e);
  };
  std::size_t agreeing = 0;
  while (agreeing < got.size() && agrees(got[agreeing], expected[agreeing])) ++agreeing;
  const bool all = agreeing == got.size();
  INFO("got " << (all ? 0 : got[agreeing]) << " for " << (all ? 0 : expected[agreeing]) << ", off by "
              << (all ? 0 : got[agreeing] - expected[agreeing]));
  CHECK(agreeing == got.size());
}

void check_close(const Tensor& actual, const Tensor& expected, double absolute, double relative) {
  REQUIRE(actual.shape() == expected.shape());
  check_close(actual, expected.to_vector<double>(), absolute, relative);
}

void check_close(double actual, double expected, double absolute) {
  INFO("got " << actual << " for " << expected);
  CHECK(std::abs(actual - expected) <= absolute);
}

void check_identical(const hs::StateDict& a, const hs::StateDict& b) {
  REQUIRE(a.size() == b.size());
  for (const auto& [name, tensor] : a) {
    INFO(name);
    const Tensor& other = b.at(name);
    REQUIRE(tensor.shape() == other.shape());
    CHECK(tensor.dtype() == other.dtype());
    CHECK(hs::sum(hs::to(tensor, {}) != hs::to(other, {})).item() == 0);
  }
}

double relative_error(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected) {
  const hs::NoGrad no_grad;
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const Tensor e = hs::cast(hs::to(expected[i], {}), hs::float64);
    const Tensor difference = hs::to(actual[i], {}) - e;
    error += hs::sum(difference * difference).item();
    size += hs::sum(e * e).item();
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

void check_contains(const std::string& text, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    INFO("'" << part << "' in: " << text);
    CHECK(text.find(part) != std::string::npos);
  }
}

void check_error(const std::function<void()>& action, const std::vector<std::string>& parts) {
  try {
    action();
    FAIL_CHECK("no error, where one should say: " << parts.at(0));
  } catch (const hs::Error& error) {
    check_contains(error.what(), parts);
  }
}

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "halfstep-test-XXXXXX";
  REQUIRE(mkdtemp(name.data()) != nullptr);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::int64_t peak_of(hs::Device device, const std::function<void()>& work) {
  hs::reset_peak_memory(device);
  const std::int64_t before = hs::memory_stats(device).live_bytes;
  work();
  return hs::memory_stats(device).peak_bytes - before;
}

std::filesystem::path source_folder() { return HALFSTEP_SOURCE_FOLDER; }

std::filesystem::path shared_data() {
  const char* chosen = std::getenv("HALFSTEP_TEST_DATA");
  return chosen != nullptr ? chosen : source_folder() / "../shared/data";
}

void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

SmallNet::SmallNet(hs::Device device)
    : images(hs::randn({12, 2, 6, 6}, {.device = device})), labels(hs::randint(3, {12}, {.device = device})) {
  add("conv", conv);
  add("norm", norm);
  add("head", head);
  to(device);
}

Tensor SmallNet::forward(const Tensor& x) const {
  return head(hs::flatten(hs::max_pool2d(hs::relu(norm(conv(x))), 2), 1));
}

std::unique_ptr<hs::optim::Optimizer> make_optimizer(const std::string& name, const std::vector<Tensor>& parameters,
                                                     const std::optional<hs::amp::GradScaler>& scaler) {
  using namespace hs::optim;
  if (name == "sgd") {
    return std::make_unique<SGD>(parameters, SGDOptions{.lr = 0.05, .momentum = 0.9, .weight_decay = 1e-3}, scaler);
  }
  if (name == "adamw") return std::make_unique<AdamW>(parameters, AdamWOptions{.lr = 0.02}, scaler);
  return std::make_unique<AdaHessian>(parameters, AdaHessianOptions{}, scaler);
}

}  // namespace test
