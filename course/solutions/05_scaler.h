// Lesson 5: the rules of a dynamic loss scaler.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

struct LossScaler {
  // `loss` is not scaled, and `gradients` come from a backward pass at the present `scale`. Follow the four rules of
  // the lesson. Return true if the step should be applied, and then leave the true gradients in `gradients`, clipped.
  bool finish_pass(float loss, std::vector<float>& gradients) {
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!is_finite(loss) || !std::all_of(gradients.begin(), gradients.end(), is_finite)) {
      if (is_finite(loss)) scale /= 2;
      clean_steps = 0;
      return false;
    }

    double squares = 0;
    for (float& g : gradients) {
      g /= scale;
      squares += static_cast<double>(g) * g;
    }
    const auto norm = static_cast<float>(std::sqrt(squares));
    for (float& g : gradients) g *= max_norm / std::max(norm, max_norm);

    if (++clean_steps == growth_interval) {
      scale *= 2;
      clean_steps = 0;
    }
    return true;
  }

  float scale = 65536;
  int growth_interval = 2000;
  // If the norm of all the gradients is above this, they are multiplied by one factor that brings it down to this.
  float max_norm = 1;
  int clean_steps = 0;
};
