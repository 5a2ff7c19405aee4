#pragma once

// Debian 12 has Catch2 2.
#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <algorithm>
#include <filesystem>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "halfstep/halfstep.h"

namespace hs = halfstep;

namespace test {

using hs::Tensor;
using Values = std::vector<double>;

inline constexpr double inf = std::numeric_limits<double>::infinity();
inline constexpr double nan = std::numeric_limits<double>::quiet_NaN();

/// Every device or, if HALFSTEP_TEST_DEVICE is cpu or cuda, that one, which must then exist.
std::vector<hs::Device> devices();

/// Runs the rest of a test once for each of `devices()`, from seed 0. Such tests have the tag [device].
#define FOR_EACH_DEVICE()                                          \
  const hs::Device device = GENERATE(from_range(test::devices())); \
  INFO("on " << device);                                           \
  hs::manual_seed(0)

/// A trainable vector.
Tensor parameter(const Values& values, hs::Device device = {}, hs::DType dtype = hs::float32);

/// Each value is within `absolute + relative |expected|`. What is not finite must match exactly.
void check_close(const Tensor& actual, const Values& expected, double absolute = 1e-6, double relative = 0);
void check_close(const Tensor& actual, const Tensor& expected, double absolute = 1e-6, double relative = 0);
void check_close(double actual, double expected, double absolute = 1e-6);
void check_identical(const hs::StateDict& a, const hs::StateDict& b);

/// The norm of the difference, over the norm of what was expected.
double relative_error(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected);

void check_contains(const std::string& text, const std::vector<std::string>& parts);
/// It throws an hs::Error whose message has all of `parts`.
void check_error(const std::function<void()>& action, const std::vector<std::string>& parts);

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// Caps a device's memory while it lives.
class MemoryLimit {
 public:
  MemoryLimit(hs::Device device, std::int64_t bytes) : device_(device) { hs::set_memory_limit(device, bytes); }
  MemoryLimit(const MemoryLimit&) = delete;
  MemoryLimit& operator=(const MemoryLimit&) = delete;
  ~MemoryLimit() { hs::set_memory_limit(device_, 0); }

 private:
  hs::Device device_;
};

/// The most bytes that were live during `work`, beyond those before it.
std::int64_t peak_of(hs::Device device, const std::function<void()>& work);

/// The checkout, and the folder of public data sets beside it or at HALFSTEP_TEST_DATA. Neither need exist.
std::filesystem::path source_folder();
std::filesystem::path shared_data();

#ifndef SKIP
#define SKIP(message)             \
  do {                            \
    WARN("skipped: " << message); \
    return;                       \
  } while (false)
#endif
#define SKIP_WITHOUT(path) \
  if (!std::filesystem::exists(path)) SKIP((path) << " is not there")

void write_file(const std::filesystem::path& path, const std::string& bytes);

/// A small network with a convolution, batch norm, pooling and a linear head, for (N, 2, 6, 6) images in 3 classes.
struct SmallNet : hs::nn::Layer<SmallNet> {
  explicit SmallNet(hs::Device device);
  Tensor forward(const Tensor& x) const;
  /// On a batch that is always the same.
  Tensor loss() const { return hs::cross_entropy((*this)(images), labels); }

  hs::nn::Conv2d conv{2, 4, 3, {.padding = 1, .bias = false}};
  hs::nn::BatchNorm2d norm{4};
  hs::nn::Linear head{36, 3};
  Tensor images;
  Tensor labels;
};

/// "sgd", "adamw" or "adahessian", with options at which `SmallNet` learns.
std::unique_ptr<hs::optim::Optimizer> make_optimizer(const std::string& name, const std::vector<Tensor>& parameters,
                                                     const std::optional<hs::amp::GradScaler>& scaler = {});

}  // namespace test
