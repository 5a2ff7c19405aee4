// Measures and draws the lessons' charts: figures FOLDER. course/figures/draw runs it.
#include <halfstep/halfstep.h>

#include <iostream>

#include "../matmuls.h"
#include "../tiny.h"
#include "svg.h"

namespace hs = halfstep;
using svg::Picture;
using svg::Series;

constexpr double mebibyte = 1 << 20;

double rounded(double value, hs::DType dtype) { return hs::full({}, value, {.dtype = dtype}).item(); }

Picture one_file() {
  const auto run = [](const char* name, bool in_fp16, float scale) {
    Series series{name, {}, scale > 1};
    const std::vector<float> losses = tiny::train(in_fp16, scale, 300);
    for (int step = 0; step < 300; step += 2) series.points.push_back({1.0 * step, losses[step]});
    return series;
  };
  return svg::lines("With a scaled loss, FP16 follows FP32", {"step", {0, 100, 200, 300}},
                    {"loss", {-9, -8, -7, -6, -5}, 10},
                    {run("FP32", false, 1), run("FP16", true, 1), run("FP16 with a scaled loss", true, 65536)});
}

Picture formats() {
  std::vector<Series> all;
  for (const hs::DType dtype : {hs::bfloat16, hs::float16}) {
    all.push_back({dtype == hs::float16 ? "FP16" : "BF16"});
    for (int exponent = -32; exponent < 24; ++exponent) {
      const hs::Tensor x = std::ldexp(1, exponent) * (1 + 0.999 * hs::rand({20000}, {.dtype = hs::float64}));
      const hs::Tensor error = hs::abs(hs::cast(hs::cast(x, dtype), hs::float64) - x) / x;
      const double worst = std::min(hs::amax(error).item(), 1.0);
      all.back().points.push_back({std::ldexp(1, exponent), worst});
      all.back().points.push_back({std::ldexp(2, exponent), worst});
    }
  }
  return svg::lines("FP16 is eight times finer than BF16, but only within its range",
                    {"size of the number", {-32, -24, -16, -8, 0, 8, 16, 24}, 2},
                    {"largest relative error (1 stands for zero or infinity)", {-4, -3, -2, -1, 0}, 10}, all);
}

Picture tensors() {
  const hs::Tensor x = hs::tensor({11, 12, 13, 14, 21, 22, 23, 24, 31, 32, 33, 34}, {3, 4});
  Picture picture(275, "Four views of one block of memory, coloured by token");
  const auto draw = [&](double left, double top, const hs::Tensor& view) {
    const std::vector<int> values = view.to_vector<int>();
    for (std::int64_t i = 0; i < view.numel(); ++i) {
      const std::int64_t row = i / view.size(-1);
      const std::int64_t column = i % view.size(-1);
      const double across = left + 34.0 * static_cast<double>(column);
      const double down = top + 28.0 * static_cast<double>(row);
      const char* colour = svg::colours.at(values[i] / 10 - 1);
      picture.box(across, down, 32, 26, colour, 0.18);
      picture.text(across + 16, down + 18, std::to_string(values[i]), "middle", colour);
    }
  };
  picture.text(10, 54, "memory");
  draw(70, 36, hs::flatten(x));
  double left = 10;
  for (const auto& [name, view] : {std::pair{"x", x},
                                   {"reshape to (4, 3)", hs::reshape(x, {4, 3})},
                                   {"transpose", hs::transpose(x, 0, 1)},
                                   {"columns 1 and 3", hs::slice(x, 1, 1, 4, 2)}}) {
    picture.text(left, 100, name);
    picture.text(left, 118, "strides " + to_string(view.strides()));
    picture.text(left, 136,
                 "offset " + std::to_string(static_cast<float*>(view.data()) - static_cast<float*>(x.data())));
    draw(left, 150, view);
    left += 175;
  }
  return picture;
}

Picture table() {
  const hs::Tensor terms = hs::cast(4 * hs::rand({1 << 18}), hs::float16);
  const std::vector<float> values = terms.to_vector();
  std::vector<Series> all = {{"FP32 sum and result"}, {"FP16 running sum"}, {"FP32 sum, FP16 result", {}, true}};
  float running = 0;
  for (std::int64_t count = 1, next = 16; count <= terms.numel(); ++count) {
    running = tiny::round_to_fp16(running + values[count - 1]);
    if (count < next) continue;
    next += next / 8;
    const hs::amp::Autocast autocast(hs::float16);
    const double total = hs::sum(hs::narrow(terms, 0, 0, count)).item();
    const auto x = static_cast<double>(count);
    all[0].points.push_back({x, total});
    all[1].points.push_back({x, running});
    all[2].points.push_back({x, rounded(total, hs::float16)});
  }
  return svg::lines("Three ways to add FP16 numbers between 0 and 4", {"terms", {4, 6, 8, 10, 12, 14, 16, 18}, 2},
                    {"total", {4, 8, 12, 16, 20}, 2}, all, {{"FP16 ends at 65504", 65504, false}});
}

Picture scaler() {
  const hs::nn::T5 model({.vocab_size = 1024, .d_model = 64, .d_kv = 16, .d_ff = 256, .num_layers = 2, .num_heads = 4});
  const hs::Tensor tokens = hs::randint(2, 1024, {32, 64});
  const hs::amp::Autocast autocast(hs::float16);
  std::vector<Series> all;
  for (const double scale : {65536, 1}) {
    const auto counts =
        hs::amp::trace([&] { return model.loss(tokens, tokens); }, {.loss_scale = scale}).gradient_exponents;
    double total = 0;
    double lost = 0;
    double subnormal = 0;
    for (const auto& [exponent, count] : counts) {
      total += static_cast<double>(count);
      if (exponent < -14) (exponent < -25 ? lost : subnormal) += static_cast<double>(count);
    }
    all.push_back({"scale " + svg::number(scale, 5) + ": " + svg::number(100 * lost / total, 2) + "% zero, " +
                   svg::number(100 * subnormal / total, 2) + "% subnormal"});
    for (const auto& [exponent, count] : counts) {
      const double share = 100 * static_cast<double>(count) / total;
      all.back().points.push_back({std::ldexp(1, exponent), share});
      all.back().points.push_back({std::ldexp(2, exponent), share});
    }
  }
  return svg::lines("The gradients of a small T5's activations, and what FP16 makes of them",
                    {"size of the scaled gradient", {-40, -32, -24, -16, -8, 0, 8, 16}, 2},
                    {"% of nonzero elements", {0, 5, 10, 15, 20}}, all,
                    {{"zero", 0x1p-25}, {"subnormal", 0x1p-14}, {"normal", 65504}});
}

Picture optimizer() {
  std::vector<Series> all = {{"FP32 master"}, {"FP16 alone"}, {"FP16 rounded from the master"}};
  double master = 1;
  double alone = 1;
  for (int step = 0; step < 40; ++step) {
    all[0].points.push_back({1.0 * step, master});
    for (const double x : {1.0 * step, step + 1.0}) {
      all[1].points.push_back({x, alone});
      all[2].points.push_back({x, rounded(master, hs::float16)});
    }
    master = rounded(master + 1e-4, hs::float32);
    alone = rounded(alone + 1e-4, hs::float16);
  }
  return svg::lines("A weight takes steps of 0.0001", {"step", {0, 10, 20, 30, 40}},
                    {"weight", {0.999, 1, 1.001, 1.002, 1.003, 1.004}}, all);
}

Picture memory() {
  struct Setting {
    bool in_fp16 = true;
    bool recompute = false;
    bool lean = false;
    bool lora = false;
  };
  const auto measure = [](const char* name, const Setting& setting) {
    hs::nn::T5 model({.vocab_size = 1024, .d_model = 256, .d_kv = 64, .d_ff = 1024, .num_layers = 4, .num_heads = 4});
    if (setting.lora) hs::nn::add_lora(model);
    model.recompute(setting.recompute);
    hs::optim::AdamW optimizer(model.parameters(), {.lean = setting.lean}, hs::amp::GradScaler({.init_scale = 256}));
    const hs::Tensor tokens = hs::randint(2, 1024, {16, 64});
    const hs::amp::Autocast autocast(hs::float16, {.enabled = setting.in_fp16});
    for (int step = 0; step < 2; ++step) {
      hs::reset_peak_memory();
      optimizer.backward(model.loss(tokens, tokens));
      optimizer.step();
    }
    const hs::MemoryUse use = hs::memory_stats().at_peak;
    svg::Bar bar{name, {}};
    for (const std::int64_t bytes :
         {use.weights, use.gradients, use.optimizer_state, use.activations + use.workspaces}) {
      bar.parts.push_back(static_cast<double>(bytes) / mebibyte);
    }
    return bar;
  };
  return svg::bars(
      "MiB in use at the peak of a small T5's AdamW step",
      {"weights", "gradients", "optimizer state", "activations and workspaces"},
      {measure("FP32", {.in_fp16 = false}), measure("FP16", {}), measure("and recompute", {true, true}),
       measure("and a lean optimizer", {true, true, true}), measure("and LoRA", {true, true, true, true})});
}

Picture second_derivatives() {
  tiny::Random random;
  const tiny::Tensor x = random.uniform(64, 8);
  const tiny::Tensor w = random.uniform(8, 8);
  const tiny::Tensor z = random.signs(8, 8);
  const auto converted = [](const tiny::Tensor& t) { return hs::tensor(std::span(t->data), {t->rows, t->cols}); };
  const auto product = [&](bool in_fp16, float loss_scale, float probe_scale) {
    tiny::autocast = in_fp16;
    const tiny::Tensor y = cast(tanh(matmul(x, w)), tiny::DType::fp32);
    const tiny::Tensor loss = 1e-3F * sum(y * y);
    tiny::autocast = false;
    const tiny::Tensor g = (1 / loss_scale) * grad(loss_scale * loss, {w})[0];
    return converted((1 / probe_scale) * grad(probe_scale * sum(g * z), {w})[0]);
  };
  const hs::Tensor exact = product(false, 1, 1);
  const auto error_of = [&](const hs::Tensor& hz) { return (hs::norm(hz - exact) / hs::norm(exact)).item(); };

  const hs::Tensor weight = converted(w).set_requires_grad();
  const hs::amp::Autocast autocast(hs::float16);
  const hs::amp::GradScaler scaler;
  std::vector<Series> all = {{"loss scale 2^8"}, {"loss scale 2^20"}, {"a scale for each op", {}, true}};
  for (int exponent = -24; exponent <= 32; ++exponent) {
    const float scale = std::ldexp(1.0F, exponent);
    const hs::Tensor loss = 1e-3 * hs::sum(hs::pow(hs::tanh(hs::matmul(converted(x), weight)), 2));
    const hs::Tensor g = scaler.grad(loss, {weight}, {.create_graph = true})[0];
    all[0].points.push_back({scale, error_of(product(true, 0x1p8F, scale))});
    all[1].points.push_back({scale, error_of(product(true, 0x1p20F, scale))});
    all[2].points.push_back({scale, error_of(scaler.grad(scale * hs::sum(g * converted(z)), {weight})[0] / scale)});
  }
  return svg::lines("A Hessian-vector product in FP16. A line ends where the product overflows",
                    {"probe scale", {-24, -16, -8, 0, 8, 16, 24, 32}, 2},
                    {"relative error against FP32", {-4, -3, -2, -1, 0, 1}, 10}, all);
}

Picture overflow() {
  hs::nn::T5 model({.vocab_size = 32, .d_model = 16, .d_kv = 8, .d_ff = 32, .num_layers = 2, .num_heads = 2});
  const hs::Tensor weight = model.parameters("encoder.block.1.layer.1.DenseReluDense.wo")[0];
  hs::assign(weight, 8e4 * weight);
  const hs::Tensor tokens = hs::randint(2, 32, {4, 8});
  std::vector<Series> all;
  for (const hs::DType dtype : {hs::bfloat16, hs::float16}) {
    const hs::amp::Autocast autocast(dtype);
    all.push_back({dtype == hs::float16 ? "FP16, until it is not finite" : "BF16", {}, dtype == hs::float16});
    for (const hs::amp::TracedOp& op : hs::amp::trace([&] { return model.loss(tokens, tokens); }).ops) {
      if (!std::isfinite(op.largest)) break;
      if (!op.module.starts_with("encoder.") || op.largest == 0) continue;
      all.back().points.push_back({static_cast<double>(all.back().points.size() + 1), op.largest});
    }
  }
  const double last = 5 * std::ceil(static_cast<double>(all[0].points.size()) / 5);
  return svg::lines("One layer of the encoder leaves FP16's range, and the final norm brings it back",
                    {"op", {0, last / 5, 2 * last / 5, 3 * last / 5, 4 * last / 5, last}},
                    {"largest element of the result", {-2, 0, 2, 4, 6}, 10}, all,
                    {{"FP16 ends at 65504", 65504, false}});
}

Picture matmul() {
  const hs::Tensor a = hs::randn({matmuls::m, matmuls::n});
  const hs::Tensor b = hs::randn({matmuls::n, matmuls::n});
  std::vector<float> c(a.numel());
  std::vector<svg::Bar> all;
  for (const auto& version : matmuls::all) {
    const auto run = [&] { version.second(hs::data_ptr<const float>(a), hs::data_ptr<const float>(b), c.data()); };
    all.push_back({version.first, {matmuls::gflops(run)}});
  }
  all.push_back({"halfstep", {matmuls::gflops([&] { hs::matmul(a, b); })}});
  return svg::bars("GFLOP/s on one core, for (128, 1024) times (1024, 1024) in FP32", {}, all);
}

Picture fusion() {
  const hs::Tensor x = hs::randn({4096, 1024}, {.requires_grad = true});
  const auto measure = [&](const char* name, const std::function<hs::Tensor(const hs::Tensor&)>& softmax) {
    const hs::Tensor dy = hs::randn(x.shape());
    const std::int64_t before = hs::memory_stats().live_bytes;
    hs::reset_peak_memory();
    const double seconds = matmuls::best_seconds(5, [&] { hs::grad(softmax(x), {x}, {.grad_outputs = {dy}}); });
    const double peak = static_cast<double>(hs::memory_stats().peak_bytes - before) / mebibyte;
    return svg::Bar{name, {1000 * seconds}, " ms, " + svg::number(peak, 3) + " MiB"};
  };
  const auto twin = [](const hs::Tensor& in) {
    const hs::Tensor weights = hs::exp(in - hs::amax(hs::detach(in), -1, {.keepdim = true}));
    return weights / hs::sum(weights, -1, {.keepdim = true});
  };
  return svg::bars("Softmax of (4096, 1024) in FP32, forward and backward: time and added peak memory", {},
                   {measure("twin", twin), measure("fused", [](const hs::Tensor& in) { return hs::softmax(in, -1); })});
}

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: figures FOLDER");
  hs::set_num_threads(1);
  const std::map<std::string, Picture (*)()> figures = {
      {"00-one-file", one_file}, {"01-formats", formats},
      {"02-tensors", tensors},   {"04-table", table},
      {"05-scaler", scaler},     {"06-optimizer", optimizer},
      {"07-memory", memory},     {"08-second-derivatives", second_derivatives},
      {"09-overflow", overflow}, {"10-matmul", matmul},
      {"11-fusion", fusion}};
  for (const auto& [name, draw] : figures) {
    hs::manual_seed(0);
    draw().save(std::filesystem::path(argv[1]) / (name + ".svg"));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
