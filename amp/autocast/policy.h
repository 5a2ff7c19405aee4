#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "halfstep/amp/scaling/grad_scaler.h"
#include "halfstep/autograd/context.h"

namespace halfstep::amp {

/// How Autocast chooses an op's precision. amp/autocast/dispatch_table.h gives each op one.
enum class Rule : std::uint8_t {
  /// Sums of many products, where 16 bits are fast and rounding errors average out.
  low,
  /// Ops that need FP32's range or precision, in their result too.
  fp32,
  /// Ops of several inputs, which meet in the widest.
  widest,
  /// Ops that lose nothing in 16 bits and gain nothing from a cast.
  as_given,
};

std::string to_string(Rule rule);

/// Exceptions to the dispatch table. The default, with none, is Apex's O1.
class Policy {
 public:
  /// "O0" is FP32, and "O1" the table. "O2" runs all but batch norm's statistics and the losses in 16 bits. "O3" runs
  /// the losses so too, does not scale, and has 16-bit weights if `initialize` sets the model up.
  static Policy opt_level(const std::string& level);

  /// Runs the modules that a shell-style glob matches, and those inside them, in FP32. With an op after a colon, as in
  /// "layer1.0:add", it is only that op, and only where those very modules call it.
  Policy& keep_fp32(const std::string& glob);
  /// Replaces an op's row of the table, such as that of "softmax". `keep_fp32` outranks it.
  Policy& set_rule(const std::string& op, Rule rule);

  /// What suits this level in FP16.
  GradScalerOptions scaler_options() const { return {.enabled = level_ == 1 || level_ == 2}; }
  /// From 0 to 3.
  int level() const { return level_; }

  /// Throws, with the nearest names, if a glob matches none of a model's `module_names()`.
  void check(const std::vector<std::string>& module_names) const;

  /// For the library's own use.
  bool keeps_fp32(detail::Op op, const std::string& module) const;
  Rule rule_for(detail::Op op, const std::string& module) const;
  bool keeps_any() const { return !kept_.empty(); }
  /// Whether any op of that module is kept in FP32.
  bool names(const std::string& module) const;
  /// The model that its names start from, if `initialize` has said.
  std::shared_ptr<const detail::ModuleTree> model() const { return model_.lock(); }
  Policy for_model(const std::shared_ptr<const detail::ModuleTree>& model) const;

 private:
  struct Kept {
    std::string glob;
    std::optional<detail::Op> op;

    bool covers(const std::string& module) const;
  };

  int level_ = 1;
  std::vector<Kept> kept_;
  std::map<detail::Op, Rule> rules_;
  std::weak_ptr<const detail::ModuleTree> model_;
};

}  // namespace halfstep::amp
