#include "halfstep/apps/bench/profile.h"

#include <algorithm>
#include <map>

#include "halfstep/apps/train/stopwatch.h"
#include "halfstep/autograd/dispatch/observer.h"
#include "halfstep/core/check.h"
#include "halfstep/halfstep.h"
#include "halfstep/kernels/plugin.h"

namespace halfstep::app {
namespace {

using detail::Op;

struct Cost {
  std::int64_t calls = 0;
  double seconds = 0;
  double operations = 0;
  double bytes = 0;
};

/// Two for each multiply-add of the direct method, whichever method runs. It is 0 for ops that memory limits.
std::int64_t operations_of(Op op, std::span<const Tensor> in, const Tensor& out) {
  const auto convolution = [](const Tensor& y, const Tensor& w) { return 2 * y.numel() * w.numel() / w.size(0); };
  switch (op) {
    case Op::matmul:
    case Op::linear: return 2 * out.numel() * in[0].size(-1);
    case Op::conv2d: return convolution(out, in[1]);
    case Op::conv2d_input: return convolution(in[0], in[1]);
    case Op::conv2d_weight: return convolution(in[0], out);
    case Op::attention: return 4 * in[0].numel() * in[1].size(2);
    case Op::attention_backward: return 10 * in[0].numel() * in[1].size(2);
    default: return 0;
  }
}

/// Time goes to the innermost op that is running.
class Profiler final : public detail::Observer {
 public:
  explicit Profiler(Device device) : device_(device) {}

  void enter(Op op, const detail::CastHook* /*hook*/) override {
    charge();
    running_.push_back(op);
    is_casting_ = true;
  }
  void reads(std::span<const Tensor> /*inputs*/) override { is_casting_ = false; }
  void leave() noexcept override { running_.pop_back(); }
  void visit(const detail::Node& /*node*/, std::span<const Tensor> /*cotangents*/) override {}

  void computed(std::span<const Tensor> inputs, std::span<const Tensor> outputs) override {
    const bool is_view =
        !running_.empty() && inputs[0].defined() && inputs[0].impl().storage == outputs[0].impl().storage;
    const std::string name =
        running_.empty() ? "sum of gradients" : (is_casting_ ? "cast" : detail::name_of(running_.back()));
    if (is_view) return;
    Cost& cost = costs[name];
    cost.seconds += lap();
    ++cost.calls;
    if (!running_.empty() && !is_casting_) {
      cost.operations += static_cast<double>(operations_of(running_.back(), inputs, outputs[0]));
    }
    for (const std::span<const Tensor> tensors : {inputs, outputs}) {
      for (const Tensor& tensor : tensors) {
        if (tensor.defined()) {
          cost.bytes += static_cast<double>(
              std::min<std::int64_t>(tensor.numel() * size_of(tensor.dtype()), tensor.impl().storage->bytes()));
        }
      }
    }
  }

  void charge() {
    costs[running_.empty() ? "engine, scaler and optimizer" : detail::name_of(running_.back())].seconds += lap();
  }

  std::map<std::string, Cost> costs;

 private:
  double lap() {
    synchronize(device_);
    return std::exchange(watch_, {}).seconds();
  }

  Device device_;
  train::Stopwatch watch_;
  std::vector<Op> running_;
  bool is_casting_ = false;
};

double least_seconds(Device device, const std::function<void()>& work) {
  double least = std::numeric_limits<double>::infinity();
  for (int round = 0; round < 4; ++round) {
    const train::Stopwatch watch;
    work();
    synchronize(device);
    least = std::min(least, watch.seconds());
  }
  return least;
}

Json machine_rates(Device device, DType dtype) {
  const std::int64_t side = device.is_cpu() ? 2048 : 8192;
  const Tensor matrix = rand({side, side}, {.dtype = dtype, .device = device});
  const Tensor array = ones({1 << 26}, {.device = device});
  return {{"matmul_gflops",
           2e-9 * static_cast<double>(side * side * side) / least_seconds(device, [&] { matmul(matrix, matrix); })},
          {"copy_gbs", 8e-9 * static_cast<double>(array.numel()) / least_seconds(device, [&] { clone(array); })}};
}

std::vector<std::pair<std::string, Cost>> costs_of(const std::function<void()>& step, Device device) {
  Profiler profiler(device);
  step();
  profiler.charge();
  std::vector<std::pair<std::string, Cost>> costs(profiler.costs.begin(), profiler.costs.end());
  std::ranges::sort(costs, std::greater(), [](const auto& named) { return named.second.seconds; });
  return costs;
}

}  // namespace

Json show_profile(const std::function<void()>& step, Device device, DType dtype) {
  const auto costs = costs_of(step, device);
  Json profile = machine_rates(device, dtype);
  double total = 0;
  for (const auto& [name, cost] : costs) total += cost.seconds;
  say(fmt::format("{:<30}{:>7}{:>10}{:>8}  {}", "op", "calls", "ms", "share", "rate"));
  for (const auto& [name, cost] : costs) {
    const bool multiplies = cost.operations > 0;
    const double rate = 1e-9 * (multiplies ? cost.operations : cost.bytes) / cost.seconds;
    profile["ops"].push_back(
        {{"op", name}, {"calls", cost.calls}, {"ms", 1000 * cost.seconds}, {multiplies ? "gflops" : "gbs", rate}});
    if (cost.seconds < total / 1000) continue;
    say(fmt::format("{:<30}{:>7}{:>10.2f}{:>7.1f}%  {}", name, cost.calls, 1000 * cost.seconds,
                    100 * cost.seconds / total,
                    rate > 0 ? fmt::format("{:.1f} {}", rate, multiplies ? "GFLOP/s" : "GB/s") : ""));
  }
  say(fmt::format(
      "This device multiplies large {} matrices at {:.0f} GFLOP/s, and copies at {:.1f} GB/s, read and written.", dtype,
      profile["matmul_gflops"].get<double>(), profile["copy_gbs"].get<double>()));
  const std::vector<std::string> slow = kernels::slow_plans(device);
  for (const std::string& line : slow) say("Slow: " + line + ".");
  profile["slow_plans"] = slow;
  return profile;
}

}  // namespace halfstep::app
