#include "halfstep/apps/train/score.h"

#include "halfstep/core/check.h"

namespace halfstep::train {

std::vector<ClassScore> class_scores(const Validation& validation) {
  struct Counts {
    std::int64_t truly = 0;
    std::int64_t predicted = 0;
    std::int64_t both = 0;
  };
  std::map<std::int64_t, Counts> classes;
  for (const auto& [truth, predicted, count] : validation.confusion) {
    for (const std::int64_t index : {truth, predicted}) {
      require(index >= 0 && index < std::ssize(validation.classes),
              "fit: a validation's confusion has class {}, but it names {}", index, validation.classes.size());
    }
    classes[truth].truly += count;
    classes[predicted].predicted += count;
    if (truth == predicted) classes[truth].both += count;
  }
  const auto share = [](std::int64_t part, std::int64_t whole) {
    return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
  };
  std::vector<ClassScore> scores;
  scores.reserve(classes.size());
  for (const auto& [index, n] : classes) {
    scores.push_back(
        {index, n.truly, share(n.both, n.predicted), share(n.both, n.truly), share(2 * n.both, n.truly + n.predicted)});
  }
  return scores;
}

std::string to_string(const Validation& validation) {
  std::string text = fmt::format("loss {:.4f}  ", validation.loss);
  for (const auto& [name, value] : validation.measures) text += fmt::format("{} {:.4f}  ", name, value);
  return text + fmt::format("on {} examples", validation.examples);
}

}  // namespace halfstep::train
