// The command line. Exit status: 0, 1 for a failed run or bad data, 2 for bad usage.
#include <CLI/CLI.hpp>
#include <cmath>
#include <iostream>

#include "halfstep/apps/commands.h"
#include "halfstep/apps/terminal.h"
#include "halfstep/core/device.h"

namespace halfstep::app {
namespace {

using Command = Output (*)(const Flags&);

CLI::Validator number(const std::string& rule, bool (*holds)(double)) {
  return {[=](const std::string& text) {
            char* end = nullptr;
            const double value = std::strtod(text.c_str(), &end);
            return *end == '\0' && !text.empty() && std::isfinite(value) && holds(value)
                       ? ""
                       : "must be " + rule + ", got " + text;
          },
          ""};
}

CLI::Validator positive() {
  return number("a number above 0", [](double x) { return x > 0; });
}
CLI::Validator not_negative() {
  return number("a number, 0 or more", [](double x) { return x >= 0; });
}
CLI::Validator fraction() {
  return number("from 0 to 1", [](double x) { return x >= 0 && x <= 1; });
}
CLI::Validator below_one() {
  return number("at least 0 and below 1", [](double x) { return x >= 0 && x < 1; });
}
CLI::Validator count() {
  return number("from 1 to a billion", [](double x) { return x >= 1 && x <= 1e9; });
}

void add_machine(CLI::App& command, Flags& flags) {
  command.option_defaults()->group("Machine");
  command.add_option("--device", flags.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  command.add_option("--threads", flags.threads, "CPU threads [every core]")->check(CLI::Range(1, 4096));
  command.add_flag("--json", flags.json, "Print the result as one JSON value");
}

void add_precision(CLI::App& command, PrecisionFlags& flags) {
  command.option_defaults()->group("Precision");
  command.add_option("--precision", flags.name, "auto is BF16 where the device has it, and otherwise FP16")
      ->check(CLI::IsMember({"auto", "fp32", "fp16", "bf16"}))
      ->capture_default_str();
  command.add_option("--keep-fp32", flags.keep_fp32, "Run the modules that a glob matches in FP32")
      ->allow_extra_args(false);
}

void add_scaling(CLI::App& command, PrecisionFlags& flags) {
  command
      .add_option("--loss-scale", flags.loss_scale, "dynamic, none or a fixed number [dynamic in FP16, otherwise none]")
      ->check((CLI::IsMember({"dynamic", "none"}) | positive()).description(""));
  command.add_option("--init-scale", flags.init_scale, "Where a dynamic scale starts [65536]")->check(positive());
  command.add_option("--growth-interval", flags.growth_interval, "Clean steps before it doubles [2000]")
      ->check(count());
}

void add_optimizer_name(CLI::App& command, OptimizerFlags& flags) {
  command.option_defaults()->group("Optimizer");
  command.add_option("--optimizer", flags.name)
      ->check(CLI::IsMember({"sgd", "adamw", "adahessian"}))
      ->capture_default_str();
}

void add_optimizer(CLI::App& command, Flags& all) {
  OptimizerFlags& flags = all.optimizer;
  add_optimizer_name(command, flags);
  command.add_option("--lr", flags.lr, "Peak learning rate [0.02, 0.001 or 0.15 by optimizer; a tenth with --weights]")
      ->check(not_negative());
  command.add_option("--weight-decay", flags.weight_decay, "[0.0005, 0.01 or 0.0033 by optimizer]")
      ->check(not_negative());
  command.add_option("--no-decay", flags.no_decay, "Spare the parameters that a glob matches")->allow_extra_args(false);
  command.add_option("--clip", flags.clip, "Largest gradient norm; 0 is off")
      ->check(not_negative())
      ->capture_default_str();
  command.add_option("--schedule", all.schedule)
      ->check(CLI::IsMember({"constant", "linear", "cosine", "step"}))
      ->capture_default_str();
  command.add_option("--warmup", all.warmup, "Steps of rising learning rate [a tenth, at most 500]")
      ->check(not_negative());
  command.add_option("--momentum", flags.momentum, "SGD [0.9]")->check(not_negative());
  command.add_option("--dampening", flags.dampening, "SGD [0]")->check(fraction());
  command.add_flag("--nesterov", flags.nesterov, "SGD");
  command.add_option("--beta1", flags.beta1, "AdamW, AdaHessian [0.9]")->check(below_one());
  command.add_option("--beta2", flags.beta2, "AdamW, AdaHessian [0.999]")->check(below_one());
  command.add_option("--eps", flags.eps, "AdamW [1e-8], AdaHessian [1e-4]")->check(positive());
  command.add_option("--hessian-power", flags.hessian_power, "AdaHessian [1]")->check(fraction());
  command.add_option("--block-size", flags.block_size, "AdaHessian: a matrix's elements to a block [1]")
      ->check(count());
  command.add_option("--probes", flags.probes, "AdaHessian: probes in each backward pass [1]")->check(count());
  command.add_option("--update-every", flags.update_every, "AdaHessian: steps from probe to probe [1]")->check(count());
}

void add_training(CLI::App& command, Flags& flags) {
  command.option_defaults()->group("Training");
  command.add_option("--valid", flags.valid, "Validation data [the data's own split, or a tenth of it]");
  command.add_option("--out", flags.out, "The run's folder [a new one under runs/]");
  command.add_option("--accumulate", flags.accumulate, "Batches in a step")->check(count())->capture_default_str();
  command.add_option("--epochs", flags.epochs, "[2 for the sample, otherwise 10]")->check(count());
  command.add_option("--steps", flags.steps, "Attempted steps; overrides --epochs")->check(count());
  command.add_option("--eval-every", flags.eval_every, "Steps between validations [an epoch]")->check(count());
  command.add_option("--save-every", flags.save_every, "Steps between saves [as --eval-every]")->check(count());
  command.add_option("--seed", flags.seed)->check(not_negative())->capture_default_str();
  command.add_flag("--no-shuffle", flags.no_shuffle, "Keep the data's order");
  command.add_option("--label-smoothing", flags.label_smoothing)->check(fraction())->capture_default_str();
  command.add_option("--freeze", flags.freeze, "Do not train the parameters that a glob matches")
      ->allow_extra_args(false);
  command.add_flag("--recompute", flags.recompute, "Checkpoint the blocks: less memory, for a second forward pass");
}

CLI::App& add_command(CLI::App& parent, const std::string& name, const std::string& help, Command run,
                      Command& chosen) {
  return *parent.add_subcommand(name, help)->callback([run, &chosen] { chosen = run; });
}

void add_resnet18(CLI::App& app, Flags& flags, Command& chosen) {
  CLI::App& resnet = *app.add_subcommand("resnet18", "Classify images")->require_subcommand(1);
  CLI::App& train =
      add_command(resnet, "train", "Train, by default on the embedded Fashion-MNIST sample", resnet18_train, chosen);
  CLI::App& eval = add_command(resnet, "eval", "Score a model on labelled images", resnet18_eval, chosen);
  CLI::App& predict =
      add_command(resnet, "predict", "Give the likeliest classes of JPEG and PNG files", resnet18_predict, chosen);
  predict.add_option("files", flags.files)->required();
  for (CLI::App* command : {&train, &eval, &predict}) {
    command->option_defaults()->group("Model and data");
    if (command != &predict) {
      command->add_option("--data", flags.data, "A folder of class folders or of IDX files [the sample]");
    }
    command->add_option("--weights", flags.weights, "A run's folder or a safetensors file")
        ->required(command != &train);
    command->add_option("--image-size", flags.image_size, "Side in pixels [the model's, or the data's up to 224]")
        ->check(CLI::Range(1, 16384));
    command->add_option("--batch", flags.batch, "Images at a time [64]")->check(count());
    if (command == &train) command->add_flag("--no-augment", flags.no_augment, "No random shifts and flips");
    add_machine(*command, flags);
    add_precision(*command, flags.precision);
  }
  add_scaling(train, flags.precision);
  add_training(train, flags);
  add_optimizer(train, flags);
}

void add_table(CLI::App& command, Flags& flags) {
  command.add_option("--data", flags.data, "A TSV, CSV or JSON Lines file, or a folder with train and valid [the sample]");
  command.add_option("--source-column", flags.table.source_column, "A name, or a number from 1 [by the header]");
  command.add_option("--target-column", flags.table.target_column, "Likewise");
  const auto set_delimiter = [&flags](const std::string& text) {
    if (text.size() != 1 && text != "tab" && text != "\\t") throw UsageError("--delimiter must be one character or tab, got " + text);
    flags.table.delimiter = text.size() == 1 ? text[0] : '\t';
  };
  command.add_option_function<std::string>("--delimiter", set_delimiter, "One character, or tab [whichever fits]");
}

void add_t5(CLI::App& app, Flags& flags, Command& chosen) {
  CLI::App& t5 = *app.add_subcommand("t5", "Turn texts into texts")->require_subcommand(1);
  t5.preparse_callback([&flags](std::size_t /*remaining*/) {
    flags.weights = "google-t5/t5-small";
    flags.optimizer.name = "adamw";
    flags.optimizer.clip = 1;
  });
  CLI::App& train = add_command(t5, "train", "Fine-tune, by default T5-small on the sample of numbers", t5_train, chosen);
  CLI::App& eval = add_command(t5, "eval", "Score a model on pairs of texts", t5_eval, chosen);
  CLI::App& generate = add_command(t5, "generate", "Answer texts, or the lines of standard input", t5_generate, chosen);
  generate.add_option("texts", flags.texts);
  for (CLI::App* command : {&train, &eval, &generate}) {
    command->option_defaults()->group("Model and data");
    if (command != &generate) add_table(*command, flags);
    command->add_option("--encoding", flags.table.encoding, "Of the text")->capture_default_str();
    command->add_option("--weights", flags.weights, "A folder, a Hugging Face model id, or none [google-t5/t5-small]");
    command->add_option("--prefix", flags.prefix, "Put before each source [the run's own, or none]");
    command->add_option("--max-length", flags.max_length, "Tokens of a source [512]")->check(count());
    command->add_option("--max-target-length", flags.max_target_length, "Tokens of a target or an answer [256]")->check(count());
    command->add_option("--beams", flags.beams, "1 is greedy search")->check(count())->capture_default_str();
    command->add_option("--batch", flags.batch, "Texts at a time [16 to fine-tune, otherwise 64]")->check(count());
    if (command == &train) {
      command->add_option("--size", flags.size, "Of a model with --weights none [small]")->check(CLI::IsMember({"small", "tiny"}));
      command->add_option("--dropout", flags.dropout, "[the model's own]")->check(below_one());
    }
    add_machine(*command, flags);
    add_precision(*command, flags.precision);
  }
  add_scaling(train, flags.precision);
  add_training(train, flags);
  add_optimizer(train, flags);
}

void add_bench(CLI::App& app, Flags& flags, Command& chosen) {
  CLI::App& command = add_command(app, "bench", "Time a training step on random data, and print JSON", bench, chosen);
  command.preparse_callback([&flags](std::size_t /*remaining*/) { flags.precision.name = "fp32"; });
  command.add_option("workload", flags.workload)->required()->check(CLI::IsMember({"resnet18-32", "resnet18-224", "t5-small"}));
  command.add_option("--batch", flags.batch, "[128, 32 or 16, by workload]")->check(count());
  command.add_option("--steps", flags.steps, "Timed steps [5]")->check(count());
  command.add_option("--warmup", flags.warmup, "Untimed steps before them [2]")->check(not_negative());
  command.add_flag("--recompute", flags.recompute, "Checkpoint the blocks");
  command.add_flag("--keep-memory")->description("Changes nothing: freed memory is always kept for the next step");
  add_machine(command, flags);
  add_precision(command, flags.precision);
  command.get_option("--precision")->default_str("fp32");
  add_optimizer_name(command, flags.optimizer);
}

int run(int argc, char** argv) {
  Flags flags;
  Command chosen = nullptr;
  CLI::App app("Mixed-precision training. Start with: halfstep resnet18 train", "halfstep");
  app.set_version_flag("--version", HALFSTEP_VERSION);
  app.require_subcommand(1);
  add_resnet18(app, flags, chosen);
  add_t5(app, flags, chosen);
  add_bench(app, flags, chosen);
  add_machine(add_command(app, "info", "Show the devices, the libraries and the native 16-bit types", info, chosen),
              flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (flags.threads) set_num_threads(*flags.threads);
  const Output output = chosen(flags);
  std::cout << (flags.json ? dump(output.json) : output.text) << '\n' << std::flush;
  return std::cout ? 0 : 1;
}

}  // namespace
}  // namespace halfstep::app

int main(int argc, char** argv) {
  using namespace halfstep::app;
  try {
    return run(argc, argv);
  } catch (const std::bad_alloc&) {
    say("halfstep: out of memory. Use a smaller --batch or --image-size, or less data.");
    return 1;
  } catch (const std::exception& error) {
    say(std::string("halfstep: ") + error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}
