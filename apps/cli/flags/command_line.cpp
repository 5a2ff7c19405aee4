#include "halfstep/apps/cli/flags/command_line.h"

#include <cmath>

#include "halfstep/apps/cli/flags/config_file.h"
#include "halfstep/apps/cli/flags/run_flags.h"
#include "halfstep/apps/cli/flags/words.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/glob.h"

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

/// An unset variable of a shell gives an empty one, which must not pass for the default.
CLI::Option* add_path(CLI::App& command, const std::string& flag, auto& path, const std::string& help) {
  const auto is_given = [](const std::string& text) { return text.empty() ? "is empty. Is a variable not set?" : ""; };
  return command.add_option(flag, path, help)->check(is_given);
}

CLI::Option* add_words(CLI::App& command, const std::string& name, std::vector<std::string>& words) {
  return command.add_option_function<std::vector<std::string>>(name, [&words](const std::vector<std::string>& given) {
    std::ranges::transform(given, std::back_inserter(words), unshielded);
  });
}

void add_dialect(CLI::App& command, data::PairOptions& table) {
  command.add_option("--encoding", table.encoding, "Of the text")->capture_default_str();
  const auto set_delimiter = [&table](const std::string& text) {
    refuse_if(text.size() != 1 && text != "tab" && text != "\\t",
              "--delimiter must be one character or tab, got " + text);
    table.delimiter = text.size() == 1 ? text[0] : '\t';
  };
  command.add_option_function<std::string>("--delimiter", set_delimiter, "One character, or tab [whichever fits]");
  command
      .add_option_function<std::string>(
          "--quotes", [&table](const std::string& kind) { table.quoted = kind == "csv"; },
          "They enclose cells as in CSV, or are part of the text [whichever fits]")
      ->check(CLI::IsMember({"csv", "text"}));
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
  add_path(command, "--valid", flags.valid, "Validation data [the data's own split, or a tenth of it]");
  add_path(command, "--out", flags.out, "The run's folder [a new one under runs/]");
  command.add_flag("--resume", flags.resume,
                   "Go on with the run in --out, if there is one. Flags that are not given are the run's");
  command.add_option("--accumulate", flags.accumulate, "Batches in a step")->check(count())->capture_default_str();
  command.add_option("--epochs", flags.epochs, defaults.epochs)->check(count());
  command.add_option("--steps", flags.steps, "Attempted steps; overrides --epochs")->check(count());
  command.add_option("--eval-every", flags.eval_every, "Steps between validations [an epoch]")->check(count());
  command.add_option("--save-every", flags.save_every, "Steps between saves [as --eval-every]")->check(count());
  command.add_option("--save-minutes", flags.save_minutes, "The longest time without a save")
      ->check(positive())
      ->capture_default_str();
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
                      Invocation& chosen) {
  CLI::App& command = *parent.add_subcommand(name, help)->callback([run, &chosen] { chosen.command = run; });
  add_config_option(command, chosen.flags);
  return command;
}

void add_resnet18(CLI::App& app, Flags& flags, Invocation& chosen) {
  CLI::App& resnet = *app.add_subcommand("resnet18", "Classify images")->require_subcommand(1);
  CLI::App& train =
      add_command(resnet, "train", "Train, by default on the embedded Fashion-MNIST sample", resnet18_train, chosen);
  CLI::App& eval = add_command(resnet, "eval", "Score a model on labelled images", resnet18_eval, chosen);
  CLI::App& predict =
      add_command(resnet, "predict", "Give the likeliest classes of image files", resnet18_predict, chosen);
  add_words(predict, "files", flags.files)->required();
  for (CLI::App* command : {&train, &eval, &predict}) {
    command->option_defaults()->group("Model and data");
    if (command != &predict) {
      add_path(*command, "--data", flags.data,
               std::string("Class folders, a table of images and labels, or CIFAR or IDX files ") +
                   (command == &train ? "[the sample]" : "[the run's validation data]"));
      command->add_flag("--class-folders", flags.images.class_folders,
                        "Each folder in --data is a class, whatever its name");
      add_path(*command, "--images", flags.images.images, "The folder of a table's images [the table's own]");
      command->add_option("--image-column", flags.images.image_column,
                          "A name, or a number from 1 [the one that names images]");
      command->add_option("--label-column", flags.images.label_column, "Likewise [the only other one, or by its name]");
      add_dialect(*command, flags.table);
    }
    add_path(*command, "--weights", flags.weights,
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
      "--data cifar-10-batches-bin --optimizer adahessian\n  halfstep resnet18 train --resume --out runs/mine");
  eval.footer("Example:\n  halfstep resnet18 eval --weights runs/mine/best --data photos/test");
  predict.footer("Example:\n  halfstep resnet18 predict --weights runs/mine a.jpg b.png");
}

void add_table(CLI::App& command, Flags& flags) {
  add_path(command, "--data", flags.data,
           std::string("A TSV, CSV or JSON file, or a folder with train and valid ") +
               (command.get_name() == "train" ? "[the sample]" : "[a run's validation data, or else the sample]"));
  command.add_option("--source-column", flags.table.source_column, "A name, or a number from 1 [by the header]");
  command.add_option("--target-column", flags.table.target_column, "Likewise");
  command.add_option("--source", flags.table.source,
                     "Several columns, as in 'question: {question} context: {context}'");
}

void add_t5(CLI::App& app, Flags& flags, Invocation& chosen) {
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
  add_words(generate, "texts", flags.texts);
  for (CLI::App* command : {&train, &eval, &generate}) {
    command->option_defaults()->group("Model and data");
    if (command != &generate) add_table(*command, flags);
    add_dialect(*command, flags.table);
    add_path(*command, "--weights", flags.weights, "A folder, a Hugging Face model id, or none [google-t5/t5-small]");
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
      "--weights none --size tiny\n  halfstep t5 train --resume --out runs/mine");
  eval.footer("Example:\n  halfstep t5 eval --weights runs/mine --data test.csv --beams 4");
  generate.footer("Example:\n  halfstep t5 generate 'translate English to German: Good morning.'");
}

void add_bench(CLI::App& app, Flags& flags, Invocation& chosen) {
  CLI::App& command = add_command(app, "bench", "Time a training step on random data, and print JSON", bench, chosen);
  command.callback([&] {
    chosen.command = bench;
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

/// For the first word that the innermost command did not know, if any.
void refuse_unknown(const CLI::App& app) {
  const CLI::App* command = &app;
  while (!command->get_subcommands().empty()) command = command->get_subcommands()[0];
  std::vector<std::string> unknown = app.remaining(true);
  std::erase(unknown, "--");
  if (unknown.empty()) return;
  const std::string word = unshielded(unknown[0].substr(0, unknown[0].find('=')));
  std::vector<std::string> names;
  for (const CLI::App* inner : command->get_subcommands({})) names.push_back(inner->get_name());
  const char* kind = names.empty() ? "flag" : "command";
  refuse_if(names.empty() && !word.starts_with('-'),
            fmt::format("'{}' follows no flag. A value with spaces needs quotes.", word));
  if (names.empty()) {
    for (const std::string& name : flag_names(*command)) names.push_back("--" + name);
  }
  throw UsageError(fmt::format("'{}' is no {} of {}. Did you mean '{}'? --help lists them all.", word, kind,
                               command->get_name(), detail::by_likeness(word, names)[0]));
}

}  // namespace

Invocation parse_command_line(const std::vector<std::string>& words) {
  Invocation result;
  Flags& flags = result.flags;
  CLI::App app("Mixed-precision training. Start with: halfstep resnet18 train", "halfstep");
  app.set_version_flag("--version", HALFSTEP_VERSION);
  app.require_subcommand(1);
  add_resnet18(app, flags, result);
  add_t5(app, flags, result);
  add_bench(app, flags, result);
  add_machine(add_command(app, "info", "Show the devices, the libraries and the native 16-bit types", info, result),
              flags);
  read_words_plainly(app);
  try {
    std::vector<std::string> reversed;
    std::transform(words.rbegin(), words.rend(), std::back_inserter(reversed), shielded);
    app.parse(reversed);
    CLI::App* command = &app;
    while (!command->get_subcommands().empty()) {
      command = command->get_subcommands()[0];
      result.name += (result.name.empty() ? "" : " ") + command->get_name();
    }
    if (flags.resume && !flags.out.empty()) inherit_flags(*command, result.name, flags);
    flags.record = record_flags(*command, result.name);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) refuse_unknown(app);
    return {.status = app.exit(error) == 0 ? 0 : 2};
  }
  flags.command = command_that_repeats(app);
  flags.images.table = {flags.table.encoding, flags.table.delimiter, flags.table.quoted};
  return result;
}

std::optional<Flags> flags_of_run(const std::string& model, const std::string& weights) {
  namespace fs = std::filesystem;
  if (!fs::exists(weights)) return std::nullopt;
  fs::path folder = fs::is_directory(weights) ? fs::canonical(weights) : fs::absolute(weights).parent_path();
  if (!fs::exists(folder / train::RunFolder::config_name) || !config_in(folder).contains("halfstep_format"))
    return std::nullopt;
  if (folder.filename() == "best") folder = folder.parent_path();
  Flags flags = parse_command_line({model, "train", "--resume", "--out", folder.string()}).flags;
  refuse_if(flags.saved.empty(),
            weights + ": the run's state is not there to say which data it was validated on. Give --data.");
  return flags;
}

}  // namespace halfstep::app
