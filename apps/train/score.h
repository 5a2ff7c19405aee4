// What a validation finds.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace halfstep::train {

/// By name, such as "accuracy".
using Measures = std::map<std::string, double>;

struct Sample {
  std::string source;
  std::string target;
  std::string output;
};

struct Validation {
  double loss = 0;
  std::int64_t examples = 0;
  Measures measures = {};

  // The report shows these if they are given.
  std::vector<std::string> classes = {};
  /// Each is a true class, a predicted one, and how often they met.
  std::vector<std::array<std::int64_t, 3>> confusion = {};
  std::vector<Sample> samples = {};
  /// What a reader must not miss, such as that the model is no better than chance.
  std::string warning = {};
};

/// As in "loss 0.4100  accuracy 0.8600  on 1000 examples".
std::string to_string(const Validation& validation);

struct ClassScore {
  /// Its place in `classes`.
  std::int64_t index = 0;
  std::int64_t examples = 0;
  /// One that would divide by zero is 0.
  double precision = 0;
  double recall = 0;
  double f1 = 0;
};

/// From the confusion, for each class that is in it.
std::vector<ClassScore> class_scores(const Validation& validation);

}  // namespace halfstep::train
