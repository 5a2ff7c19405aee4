#include "halfstep/apps/cli/command_line.h"

#include <cmath>

#include "halfstep/apps/cli/flags_as_text.h"

namespace halfstep::app {
namespace {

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
  command.add_flag("--deterministic", flags.deterministic,
                   "A GPU gives the same bits in every run, perhaps more slowly");
  command.add_flag("--json", flags.json, "Print the result as one JSON value");
}

void add_precision(CLI::App& command, PrecisionFlags& flags, bool can_trace) {
  command.option_defaults()->group("Precision");
  command.add_option("--precision", flags.name, "auto is BF16 where the device has it, and otherwise FP16")
      ->check(CLI::IsMember({"auto", "fp32", "fp16", "bf16"}))
      ->capture_default_str();
  command.add_option("--opt-level", flags.opt_level, "Apex's O0 (FP32), O1, O2 or O3 (16-bit weights) [O1]");
  command.add_option("--keep-fp32", flags.keep_fp32, "Run the modules that a glob matches in FP32; GLOB:OP for one op")
      ->allow_extra_args(false);
  command.add_option("--on-overflow", flags.on_overflow, "Keep what overflows in FP32, or stop and name it")
      ->check(CLI::IsMember({"promote", "stop"}))
      ->capture_default_str();
  if (can_trace) {
    command.add_flag("--trace-precision", flags.trace, "Show each op's dtypes, range and memory for one batch");
  }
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

/// The defaults that differ by model, for the help.
struct DefaultsHelp {
  std::string epochs;
  std::string lr;
  std::string weight_decay;
  std::string block_size;
};

void add_optimizer(CLI::App& command, Flags& all, const DefaultsHelp& defaults) {
  OptimizerFlags& flags = all.optimizer;
  add_optimizer_name(command, flags);
  command.add_option("--lr", flags.lr, "Peak learning rate " + defaults.lr)->check(not_negative());
  command.add_option("--weight-decay", flags.weight_decay, defaults.weight_decay)->check(not_negative());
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
  command
      .add_option("--block-size", flags.block_size, "AdaHessian: a matrix's elements to a block " + defaults.block_size)
      ->check(count());
  command.add_option("--probes", flags.probes, "AdaHessian: probes in each backward pass [1]")->check(count());
  command.add_option("--update-every", flags.update_every, "AdaHessian: steps from probe to probe [1]")->check(count());
}

void add_training(CLI::App& command, Flags& flags, const DefaultsHelp& defaults) {
  add_scaling(command, flags.precision);
  command.option_defaults()->group("Training");
  command.add_option("--valid", flags.valid, "Validation data [the data's own split, or a tenth of it]");
  command.add_option("--out", flags.out, "The run's folder [a new one under runs/]");
  command.add_flag("--resume", flags.resume, "Go on from the checkpoint in --out, if there is one");
  command.add_option("--accumulate", flags.accumulate, "Batches in a step")->check(count())->capture_default_str();
  command.add_option("--epochs", flags.epochs, defaults.epochs)->check(count());
  command.add_option("--steps", flags.steps, "Attempted steps; overrides --epochs")->check(count());
  command.add_option("--eval-every", flags.eval_every, "Steps between validations [an epoch]")->check(count());
  command.add_option("--save-every", flags.save_every, "Steps between saves [as --eval-every]")->check(count());
  command.add_option("--patience", flags.patience, "Stop after this many validations with no lower loss")
      ->check(count());
  command.add_option("--seed", flags.seed)->check(not_negative())->capture_default_str();
  command.add_flag("--no-shuffle", flags.no_shuffle, "Keep the data's order");
  command.add_option("--label-smoothing", flags.label_smoothing)->check(fraction())->capture_default_str();
  command.add_option("--freeze", flags.freeze, "Do not train the parameters that a glob matches")
      ->allow_extra_args(false);
  command.add_flag("--recompute", flags.recompute, "Checkpoint the blocks: less memory, for a second forward pass");
  command.add_flag("--no-graph", flags.no_graph, "Do not replay a GPU's steps as CUDA graphs");
  add_optimizer(command, flags, defaults);
}

CLI::App& add_command(CLI::App& parent, const std::string& name, const std::string& help, Command run,
                      Command& chosen) {
  CLI::App& command = *parent.add_subcommand(name, help)->callback([run, &chosen] { chosen = run; });
  add_config_option(command);
  return command;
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
      command->add_option("--data", flags.data, "A folder of class folders, or of CIFAR or IDX files [the sample]");
    }
    command
        ->add_option("--weights", flags.weights,
                     std::string("A folder, a safetensors file or a model id") + (command == &train ? " [none]" : ""))
        ->required(command != &train);
    command->add_option("--image-size", flags.image_size, "Side in pixels [the model's, or the data's up to 224]")
        ->check(CLI::Range(1, 16384));
    command->add_option("--batch", flags.batch, "Images at a time [64]")->check(count());
    if (command == &train) command->add_flag("--no-augment", flags.no_augment, "No random crops and flips");
    add_machine(*command, flags);
    add_precision(*command, flags.precision, command != &predict);
  }
  add_training(train, flags,
               {"[2 for the sample, otherwise 10]", "[0.02, 0.001 or 0.15 by optimizer; a tenth with --weights]",
                "[0.0005, 0.01 or 0.0033 by optimizer]", "[1]"});
  train.footer(
      "Examples:\n  halfstep resnet18 train --data photos --weights timm/resnet18.a1_in1k\n  halfstep resnet18 train "
      "--data cifar-10-batches-bin --optimizer adahessian\n  halfstep resnet18 train --config recipe.toml --out "
      "runs/mine --resume");
  eval.footer("Example:\n  halfstep resnet18 eval --weights runs/mine/best --data photos/test");
  predict.footer("Example:\n  halfstep resnet18 predict --weights runs/mine a.jpg b.png");
}

void add_table(CLI::App& command, Flags& flags) {
  command.add_option("--data", flags.data,
                     "A TSV, CSV or JSON Lines file, or a folder with train and valid [the sample]");
  command.add_option("--source-column", flags.table.source_column, "A name, or a number from 1 [by the header]");
  command.add_option("--target-column", flags.table.target_column, "Likewise");
  const auto set_delimiter = [&flags](const std::string& text) {
    if (text.size() != 1 && text != "tab" && text != "\\t") {
      throw UsageError("--delimiter must be one character or tab, got " + text);
    }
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
  CLI::App& train =
      add_command(t5, "train", "Fine-tune, by default T5-small on the sample of numbers", t5_train, chosen);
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
    command->add_option("--max-target-length", flags.max_target_length, "Tokens of a target or an answer [256]")
        ->check(count());
    command->add_option("--beams", flags.beams, "1 is greedy search")->check(count())->capture_default_str();
    command->add_option("--batch", flags.batch, "Texts at a time [16 to fine-tune, 32 from nothing, 64 to score]")
        ->check(count());
    if (command == &train) {
      command->add_option("--size", flags.size, "Of a model with --weights none [small]")
          ->check(CLI::IsMember({"small", "tiny"}));
      command->add_option("--dropout", flags.dropout, "[the model's own]")->check(below_one());
    }
    add_machine(*command, flags);
    add_precision(*command, flags.precision, command != &generate);
  }
  add_training(
      train, flags,
      {"[3, or 10 with --weights none; the sample has its own length]",
       "[0.01, 0.0005 or 0.005 by optimizer; more with --weights none]", "[0.01 for AdamW, otherwise 0]", "[32]"});
  train.get_option("--optimizer")->default_str("adamw");
  train.get_option("--clip")->default_str("1");
  train.footer(
      "Examples:\n  halfstep t5 train --data pairs.tsv --prefix 'translate English to German: '\n  halfstep t5 train "
      "--weights none --size tiny\n  halfstep t5 train --config recipe.toml --out runs/mine --resume");
  eval.footer("Example:\n  halfstep t5 eval --weights runs/mine --data test.csv --beams 4");
  generate.footer("Example:\n  halfstep t5 generate 'translate English to German: Good morning.'");
}

void add_bench(CLI::App& app, Flags& flags, Command& chosen) {
  CLI::App& command = add_command(app, "bench", "Time a training step on random data, and print JSON", bench, chosen);
  command.callback([&] {
    chosen = bench;
    if (command.count("--precision") == 0 && !flags.precision.opt_level) flags.precision.name = "fp32";
  });
  command.add_option("workload", flags.workload)
      ->required()
      ->check(CLI::IsMember({"resnet18-32", "resnet18-224", "t5-small"}));
  command.add_option("--batch", flags.batch, "[128, 32 or 16, by workload]")->check(count());
  command.add_option("--steps", flags.steps, "Timed steps [5]")->check(count());
  command.add_option("--warmup", flags.warmup, "Untimed steps before them [2]")->check(not_negative());
  command.add_flag("--recompute", flags.recompute, "Checkpoint the blocks");
  command.add_flag("--no-graph", flags.no_graph, "Do not replay a GPU's steps as CUDA graphs");
  command.add_flag("--profile", flags.profile, "Also show one step's time by op, beside the device's own rates");
  command.add_flag("--keep-memory")->description("Changes nothing: freed memory is always kept for the next step");
  add_machine(command, flags);
  add_precision(command, flags.precision, true);
  command.footer("Example:\n  halfstep bench t5-small --precision bf16 --optimizer adamw");
  command.get_option("--precision")->default_str("fp32");
  add_optimizer_name(command, flags.optimizer);
}

}  // namespace

Invocation parse_command_line(int argc, char** argv) {
  Invocation result;
  Flags& flags = result.flags;
  CLI::App app("Mixed-precision training. Start with: halfstep resnet18 train", "halfstep");
  app.set_version_flag("--version", HALFSTEP_VERSION);
  app.require_subcommand(1);
  add_resnet18(app, flags, result.command);
  add_t5(app, flags, result.command);
  add_bench(app, flags, result.command);
  add_machine(
      add_command(app, "info", "Show the devices, the libraries and the native 16-bit types", info, result.command),
      flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return {.status = app.exit(error) == 0 ? 0 : 2};
  }
  flags.command = command_that_repeats(app);
  const CLI::App& outer = *app.get_subcommands()[0];
  result.name = outer.get_name();
  for (const CLI::App* inner : outer.get_subcommands()) result.name += ' ' + inner->get_name();
  return result;
}

}  // namespace halfstep::app
