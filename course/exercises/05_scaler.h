// Lesson 5: the rules of a dynamic loss scaler.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

struct LossScaler {
  // `loss` is not scaled, and `gradients` come from a backward pass at the present `scale`. Follow the four rules of
  // the lesson. Return true if the step should be applied, and then leave the true gradients in `gradients`, clipped.
  bool finish_pass(float loss, std::vector<float>& gradients) {
    // Your code goes here.
    return true;
  }

  float scale = 65536;
  int growth_interval = 2000;
  // If the norm of all the gradients is above this, they are multiplied by one factor that brings it down to this.
  float max_norm = 1;
  int clean_steps = 0;
};
