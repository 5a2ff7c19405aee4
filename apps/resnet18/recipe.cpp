#include "halfstep/apps/resnet18/recipe.h"

#include <fmt/format.h>

#include <cmath>

#include "halfstep/apps/data/text/text_file.h"

namespace halfstep::app {
namespace {

/// The geometric mean of the convolutions' root mean squares. Batch norm makes a convolution blind to its own size, so
/// a step counts only in proportion to that. timm's weights are seven times as large as torchvision's.
double size_of_weights(const nn::Module& model) {
  const NoGrad no_grad;
  double logs = 0;
  double count = 0;
  for (const Tensor& weight : model.parameters()) {
    if (weight.dim() != 4) continue;
    logs += std::log(std::max(norm(weight).item() / std::sqrt(weight.numel()), 1e-3));
    ++count;
  }
  return std::exp(logs / count);
}

int depth_of(const std::string& parameter) {
  if (parameter.starts_with("layer")) return '4' - parameter[5];
  return parameter.starts_with("fc") ? 0 : 4;
}

/// To two digits, so that ranks agree and people can type it.
double rounded(double rate) { return std::stod(fmt::format("{:.1e}", rate)); }

/// The w, (C, F), for which w (x'x + penalty) = y x, by conjugate gradients. x: (N, F), and y: (C, N).
Tensor ridge_regression(const Tensor& x, const Tensor& y, double penalty) {
  const Tensor gram = cast(matmul(transpose(x, 0, 1), x), float64);
  Tensor residual = cast(matmul(y, x), float64);
  Tensor direction = residual;
  Tensor w = zeros_like(residual);
  double error = sum(residual * residual).item();
  const double enough = 1e-10 * error;  // Beyond that, a step would divide one rounding error by another.
  for (int i = 0; i < 50 && error > enough; ++i) {
    const Tensor product = matmul(direction, gram) + penalty * direction;
    const double step = error / sum(direction * product).item();
    w = w + step * direction;
    residual = residual - step * product;
    const double before = std::exchange(error, sum(residual * residual).item());
    direction = residual + error / before * direction;
  }
  return cast(w, float32);
}

}  // namespace

std::int64_t side_from_nothing(const Flags& flags, const data::ImageSource& source) {
  if (flags.image_size) return *flags.image_size;
  // The sample is there to be quick, and three epochs at 20 pixels teach more than two at its own 28 in the same time.
  return data_name(flags) == data::sample_name ? 20 : data::natural_side(source);
}

Recipe choose_recipe(const Flags& flags, const Classifier& classifier, std::int64_t images) {
  const bool is_pretrained = flags.weights != "none";
  // A saved run has given its own value as a flag for each of these that was on.
  const bool is_new = flags.saved.empty();
  Recipe recipe{.batch = images < 1000 ? 16 : (images < 20'000 ? 32 : 64),
                .epochs = is_pretrained ? epochs_for(images, 560, 3, 10) : epochs_for(images, 1500, 10, 50),
                .optimizer = {},
                .label_smoothing = flags.label_smoothing.value_or(0.1),
                .keeps_statistics = flags.keep_statistics.value_or(is_new && is_pretrained && images < 1000)};
  const bool is_demonstration = data_name(flags) == data::sample_name && !is_pretrained;
  if (is_demonstration) std::tie(recipe.batch, recipe.epochs) = std::pair(96, 3);
  refuse_if(recipe.keeps_statistics && !is_pretrained, "--keep-statistics needs --weights");

  OptimizerDefaults& chosen = recipe.optimizer;
  const double size = size_of_weights(*classifier.model);
  // With kept statistics nothing undoes the growth of a weight, so the steps must be smaller.
  const bool is_gentle = recipe.keeps_statistics;
  if (flags.optimizer.name == "adamw") {
    chosen = {is_pretrained ? size / (is_gentle ? 200 : 80) : (recipe.batch >= 64 ? 2e-3 : 1e-3), 0.01};
  } else if (flags.optimizer.name == "adahessian") {
    chosen = {is_pretrained ? size / (is_gentle ? 30 : 2.4) : 0.15, 5e-4 / 0.15};
    if (is_new && is_pretrained) chosen.update_every = 4;
  } else if (is_pretrained) {
    chosen = {
        .lr = std::max(8 * size * size, 0.01) / (is_gentle ? 2 : 1), .weight_decay = 0, .clip = is_gentle ? 1.0 : 0.0};
    // The first layers' gradients are up to a hundred times the last ones', which only SGD does not even out.
    if (is_new && !flags.optimizer.lr) chosen.layer_decay = 0.35;
  } else {
    chosen = {0.02, 5e-4};
  }
  chosen.lr = rounded(chosen.lr);
  chosen.depth_of = depth_of;
  return recipe;
}

Examples change_classes(Classifier& classifier, std::vector<std::string> classes) {
  const NoGrad no_grad;
  // Numbers that match may well mean other things.
  const bool has_meanings =
      !std::ranges::all_of(classes, data::is_number) && (classifier.has_names || classifier.is_imagenet());
  const Examples found = has_meanings ? classifier.find_classes(classes) : Examples(classes.size(), -1);
  const StateDict state = classifier.model->state_dict();
  const Tensor rows = tensor(found, {std::ssize(found)});
  const auto kept = [&](const char* name) { return index_select(state.at(name), 0, clamp(rows, 0, INT32_MAX)); };
  classifier.set_head(where(unsqueeze(rows >= 0, 1), kept("fc.weight"), 0), where(rows >= 0, kept("fc.bias"), 0));
  classifier.classes = std::move(classes);
  Examples others = first_examples(std::ssize(found));
  std::erase_if(others, [&](std::int64_t i) { return found[i] >= 0; });
  return others;
}

void start_head(Classifier& classifier, const Examples& new_classes, const Subset& training, Device device) {
  constexpr std::int64_t features = 512;
  const std::int64_t classes = classifier.options.classes;
  const NoGrad no_grad;
  const StateDict start = classifier.model->state_dict();

  // Some images of each class go through a copy of the model whose last layer changes nothing.
  Examples chosen;
  std::vector<std::int64_t> taken(classes);
  for (const std::int64_t i : training.indices_of(randperm(std::ssize(training.members)).to_vector<std::int64_t>())) {
    if (++taken[training.labels[i]] <= std::clamp<std::int64_t>(4000 / classes, 4, 64)) chosen.push_back(i);
  }
  Classifier body{classifier.options};
  body.model->load_state_dict(start);
  body.set_head(cast(unsqueeze(arange(features), 1) == arange(features), float32), zeros({features}));
  body.model->to(device);
  body.model->eval();
  std::vector<Tensor> parts;
  for_each_batch(chosen, 16, [&](const Examples& indices) {
    parts.push_back(to((*body.model)(training.batch(indices, classifier, device)[0]), Device::cpu()));
  });

  // Ridge regression from the standardised features to the classes, scaled to logits of a moderate size.
  const Tensor centre = mean(cat(parts, 0), {0});
  const Tensor centred = cat(parts, 0) - centre;
  const Tensor variance = mean(centred * centred, {0});
  const Tensor spread = sqrt(variance + mean(variance) + 1e-12);
  const Tensor is_member = unsqueeze(arange(classes), 1) == tensor(training.labels_at(chosen), {std::ssize(chosen)});
  Tensor weight = ridge_regression(centred / spread, cast(is_member, float32), 300) / spread;
  const Tensor logits = linear(centred, weight);
  weight = weight * 2 / (mean(amax(logits, {1})) + 1e-12);

  // The rows that are kept stay as they are, and the new ones meet them at their mean logit.
  std::vector<std::int64_t> marks(classes);
  for (const std::int64_t i : new_classes) marks[i] = 1;
  const Tensor is_new = tensor(marks, {classes}) == 1;
  const Tensor own = squeeze(linear(unsqueeze(centre, 0), start.at("fc.weight"), start.at("fc.bias")), 0);
  const Tensor level = sum(own) / std::max<double>(static_cast<double>(classes - std::ssize(new_classes)), 1);
  classifier.set_head(where(unsqueeze(is_new, 1), weight, start.at("fc.weight")),
                      where(is_new, level - sum(weight * centre, {1}), start.at("fc.bias")));
}

}  // namespace halfstep::app
