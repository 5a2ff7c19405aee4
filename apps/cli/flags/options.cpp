#include "halfstep/apps/cli/flags/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "halfstep/apps/cli/flags/config_file.h"
#include "halfstep/apps/cli/flags/words.h"

namespace halfstep::app {
namespace {

CLI::Validator number(const std::string& rule, const std::function<bool(double)>& holds) {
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

CLI::Validator within(int least, int most) {
  return number(fmt::format("from {} to {}", least, most), [=](double x) { return x >= least && x <= most; });
}

/// An unset variable of a shell gives an empty one, which must not pass for the default.
CLI::Option* add_path(CLI::App& command, const std::string& flag, auto& path, const std::string& help) {
  const auto is_given = [](const std::string& text) { return text.empty() ? "is empty. Is a variable not set?" : ""; };
  return command.add_option(flag, path, help)->check(is_given);
}

/// It is on, off with =false, or not given.
void add_switch(CLI::App& command, const std::string& flag, std::optional<bool>& value, const std::string& help) {
  command.add_flag(flag, value, help);
  value.reset();  // CLI11 2.1 takes it for a counter, and sets that to 0.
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
  command.add_option("--threads", flags.threads, "CPU threads [every core]")->check(within(1, 4096));
  command.add_flag("--deterministic", flags.deterministic,
                   "A GPU gives the same bits in every run, perhaps more slowly");
  command.add_flag("--json", flags.json, "Print the result as one JSON value");
}

void add_memory_limit(CLI::App& command, Flags& flags) {
  const std::map<std::string, double> units = {{"b", 1},        {"kb", 1e3},    {"mb", 1e6},   {"gb", 1e9},
                                               {"k", 0x1p10},   {"m", 0x1p20},  {"g", 0x1p30}, {"kib", 0x1p10},
                                               {"mib", 0x1p20}, {"gib", 0x1p30}};
  const auto set = [&flags, units](std::string text) {
    try {
      const std::string fault = CLI::AsNumberWithUnit(units)(text);
      flags.memory_limit = fault.empty() ? std::stod(text) : 0;
    } catch (const CLI::ValidationError&) {
      flags.memory_limit = 0;
    }
    refuse_if(!(*flags.memory_limit >= 1 && *flags.memory_limit < 1e18),
              "--memory-limit must be a size, such as 900MiB or 7.5GB");
  };
  command
      .add_option_function<std::string>("--memory-limit", set, "Such as 6GiB: of the process, or of a GPU's tensors")
      ->type_name("SIZE")
      ->group("Machine");
}

void add_lora(CLI::App& command, LoraFlags& flags) {
  command.option_defaults()->group("LoRA");
  command.add_option("--lora", flags.rank, "Freeze the model, and train an adapter of this rank")
      ->check(within(1, 4096));
  command.add_option("--lora-alpha", flags.alpha, "The adapter is multiplied by this over the rank [twice the rank]")
      ->check(positive());
  command.add_option("--lora-targets", flags.targets, "The linear layers that a glob matches, such as q [all]")
      ->allow_extra_args(false);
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
  command.add_flag("--lean", flags.lean, "BF16 gradients and 8-bit moments: half the memory with AdamW");
}

/// The defaults that differ by model, for the help.
struct DefaultsHelp {
  std::string epochs;
  std::string lr;
  std::string weight_decay;
  std::string clip;
  std::string block_size;
  std::string label_smoothing;
  std::vector<std::string> measures;
};

void add_optimizer(CLI::App& command, Flags& all, const DefaultsHelp& defaults) {
  OptimizerFlags& flags = all.optimizer;
  add_optimizer_name(command, flags);
  command.add_option("--lr", flags.lr, "Peak learning rate " + defaults.lr)->check(not_negative());
  command.add_option("--weight-decay", flags.weight_decay, defaults.weight_decay)->check(not_negative());
  command.add_option("--no-decay", flags.no_decay, "Spare the parameters that a glob matches")->allow_extra_args(false);
  command.add_option("--clip", flags.clip, "Largest gradient norm; 0 is off " + defaults.clip)->check(not_negative());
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
  command
      .add_option("--update-every", flags.update_every,
                  "AdaHessian: steps from probe to probe [1; 4 for ResNet18's --weights]")
      ->check(count());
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
  command.add_option("--patience", flags.patience, "Stop after this many validations that are not the best")
      ->check(count());
  command.add_option("--best", flags.best, "What chooses best/")
      ->check(CLI::IsMember(defaults.measures))
      ->capture_default_str();
  command.add_option("--seed", flags.seed)->check(not_negative())->capture_default_str();
  command.add_flag("--no-shuffle", flags.no_shuffle, "Keep the data's order");
  command.add_option("--label-smoothing", flags.label_smoothing, defaults.label_smoothing)->check(fraction());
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

void add_curvature(CLI::App& command, Flags& flags, const std::string& usual_count) {
  CurvatureFlags& own = flags.curvature;
  command.option_defaults()->group("Curvature");
  command.add_option("--examples", own.examples, "So many of the data, drawn by --seed " + usual_count)->check(count());
  command.add_option("--top", own.top, "Eigenvalues to find")->check(within(1, 100))->capture_default_str();
  command.add_option("--probes", own.probes, "Random vectors for the trace")
      ->check(within(2, 100'000))
      ->capture_default_str();
  command.add_option("--spectrum-steps", own.spectrum_steps, "Products for the spectrum")
      ->check(within(1, 1000))
      ->capture_default_str();
  add_path(command, "--output", flags.output, "The page [curvature.html]");
}

void add_output(CLI::App& command, Flags& flags) {
  add_path(command, "--output", flags.output, "A .csv, .tsv or .jsonl file for each input row with its result");
}

constexpr const char* curvature_help =
    "Measure the Hessian of a model's loss: eigenvalues, trace by layer and spectrum";

void add_images(CLI::App& command, Flags& flags) {
  const std::string labelled = "Class folders, a table of images and labels, or CIFAR or IDX files ";
  if (command.get_name() == "predict") {
    add_path(command, "--data", flags.data, "In place of the files");
  } else {
    add_path(command, "--data", flags.data,
             labelled + (command.get_name() == "train" ? "[the sample]" : "[the run's validation data]"));
    command.add_flag("--class-folders", flags.images.class_folders,
                     "Each folder in --data is a class, whatever its name");
    command.add_option("--label-column", flags.images.label_column, "Of a table [the only other one, or by its name]");
  }
  command.add_option("--image-column", flags.images.image_column,
                     "A name, or a number from 1 [the one that names images]");
  add_path(command, "--images", flags.images.images, "The folder of a table's images [the table's own]");
  add_dialect(command, flags.table);
}

void add_resnet18(CLI::App& app, Flags& flags, Invocation& chosen) {
  CLI::App& resnet = *app.add_subcommand("resnet18", "Classify images")->require_subcommand(1);
  CLI::App& train =
      add_command(resnet, "train", "Train, by default on the embedded Fashion-MNIST sample", resnet18_train, chosen);
  CLI::App& eval = add_command(resnet, "eval", "Score a model on labelled images", resnet18_eval, chosen);
  CLI::App& predict = add_command(resnet, "predict", "Give the likeliest classes of images", resnet18_predict, chosen);
  add_words(predict, "files", flags.files)->description("Images, folders of them, or one table that names them");
  CLI::App& curvature = add_command(resnet, "curvature", curvature_help, resnet18_curvature, chosen);
  for (CLI::App* command : {&train, &eval, &predict, &curvature}) {
    command->option_defaults()->group("Model and data");
    add_images(*command, flags);
    add_path(*command, "--weights", flags.weights,
             std::string("A folder, a safetensors or .pth file, or a model id") + (command == &train ? " [none]" : ""))
        ->required(command != &train);
    command->add_option("--image-size", flags.image_size, "Side in pixels [the model's, or the data's up to 224]")
        ->check(within(1, 16384));
    command->add_option("--batch", flags.batch, "Images at a time [16 to 64 by the data's size; 64 to score]")
        ->check(count());
    if (command == &train) {
      command->add_flag("--no-augment", flags.no_augment, "No random crops and flips");
      add_switch(*command, "--keep-statistics", flags.keep_statistics,
                 "Batch norm uses those of --weights [with few images]");
      command->add_flag("--class-weights", flags.class_weights, "Each class counts alike in the loss, however rare");
    } else if (command != &curvature) {
      add_output(*command, flags);
    }
    add_machine(*command, flags);
    add_memory_limit(*command, flags);
    add_precision(*command, flags.precision, command == &train || command == &eval);
  }
  add_curvature(curvature, flags, "[128]");
  curvature.add_option("--seed", flags.seed)->check(not_negative())->capture_default_str();
  curvature.footer("Example:\n  halfstep resnet18 curvature --weights runs/mine --top 5");
  add_training(train, flags,
               {"[by the data's size]",
                "[by the optimizer and the size of the weights]",
                "[by the optimizer]",
                "[0, or 1 for SGD with --keep-statistics]",
                "[1]",
                "[0.1]",
                {"loss", "accuracy", "macro_f1"}});
  train
      .add_option("--layer-decay", flags.optimizer.layer_decay,
                  "Each stage's rate over that of the one above [1, or 0.35 with SGD's own rate for --weights]")
      ->check(positive());
  train.get_option("--optimizer")
      ->default_str("adamw")
      ->description("sgd if its flags, or an --lr of 0.01 or more, are given");
  train.callback([&flags, &chosen, &train] {
    chosen.command = resnet18_train;
    const OptimizerFlags& given = flags.optimizer;
    const bool suits_sgd = given.momentum || given.dampening || given.nesterov || given.lr >= 0.01;
    if (train.count("--optimizer") == 0 && !suits_sgd) flags.optimizer.name = "adamw";
  });
  train.footer(
      "Examples:\n  halfstep resnet18 train --data photos --weights timm/resnet18.a1_in1k\n  halfstep resnet18 train "
      "--data cifar-10-batches-bin --optimizer adahessian\n  halfstep resnet18 train --resume --out runs/mine");
  eval.footer("Example:\n  halfstep resnet18 eval --weights runs/mine/best --data photos/test");
  predict.footer("Example:\n  halfstep resnet18 predict --weights runs/mine a.jpg more-photos --output classes.csv");
}

void add_texts(CLI::App& command, Flags& flags) {
  const std::string table = "A TSV, CSV or JSON file";
  if (command.get_name() == "generate") {
    add_path(command, "--data", flags.data, table + " of sources, in place of the texts");
  } else {
    add_path(command, "--data", flags.data,
             table + ", or a folder with train and valid " +
                 (command.get_name() == "train" ? "[the sample]" : "[a run's validation data, or else the sample]"));
    command.add_option("--target-column", flags.table.target_column, "A name, or a number from 1 [by the header]");
  }
  command.add_option("--source-column", flags.table.source_column, "A name, or a number from 1 [by the header]");
  command.add_option("--source", flags.table.source,
                     "Several columns, as in 'question: {question} context: {context}'");
  add_dialect(command, flags.table);
}

void add_generation(CLI::App& command, GenerationFlags& flags) {
  command.option_defaults()->group("Generation, by default as the weights' generation_config.json says");
  command.add_option("--beams", flags.beams, "1 is greedy search [1]")->check(count());
  command.add_option("--length-penalty", flags.length_penalty, "A larger one makes beams favour long answers [1]");
  command.add_option("--repetition-penalty", flags.repetition_penalty, "Above 1, it lowers tokens that were used [1]")
      ->check(positive());
  command.add_option("--no-repeat-ngram", flags.no_repeat_ngram, "No run of so many tokens comes twice [0, off]")
      ->check(not_negative());
  add_switch(command, "--sample", flags.sample, "Draw each token. The next three imply it");
  command.add_option("--temperature", flags.temperature, "[1]")->check(positive());
  command.add_option("--top-k", flags.top_k, "Draw from so many tokens, or 0 for all [50]")->check(not_negative());
  command.add_option("--top-p", flags.top_p, "Draw from the fewest that hold this probability [1]")->check(fraction());
}

void add_t5(CLI::App& app, Flags& flags, Invocation& chosen) {
  CLI::App& t5 = *app.add_subcommand("t5", "Turn texts into texts")->require_subcommand(1);
  t5.preparse_callback([&flags](std::size_t /*remaining*/) {
    flags.weights = "google-t5/t5-small";
    flags.optimizer.name = "adamw";
  });
  CLI::App& train =
      add_command(t5, "train", "Fine-tune, by default T5-small on the sample of numbers", t5_train, chosen);
  CLI::App& eval = add_command(t5, "eval", "Score a model on pairs of texts", t5_eval, chosen);
  CLI::App& generate =
      add_command(t5, "generate", "Answer texts, a table, or the lines of standard input", t5_generate, chosen);
  add_words(generate, "texts", flags.texts);
  CLI::App& curvature = add_command(t5, "curvature", curvature_help, t5_curvature, chosen);
  for (CLI::App* command : {&train, &eval, &generate, &curvature}) {
    command->option_defaults()->group("Model and data");
    add_texts(*command, flags);
    add_path(*command, "--weights", flags.weights,
             "A folder, an adapter, a Hugging Face model id, or none [google-t5/t5-small]");
    command->add_option("--prefix", flags.prefix, "Put before each source [the run's own, or none]");
    command->add_option("--max-length", flags.max_length, "Tokens of a source [512]")->check(count());
    command->add_option("--max-target-length", flags.max_target_length, "Tokens of a target or an answer [256]")
        ->check(count());
    command->add_option("--batch", flags.batch, "Texts at a time [8 to 32 by the data's size; 64 to score]")
        ->check(count());
    if (command == &train) {
      command->add_option("--size", flags.size, "Of a model with --weights none [small]")
          ->check(CLI::IsMember({"small", "tiny"}));
      command->add_option("--dropout", flags.dropout, "[the model's own]")->check(below_one());
      command->add_flag("--keep-vocabulary", flags.keep_vocabulary, "Do not add the characters that it lacks");
    } else if (command != &curvature) {
      add_output(*command, flags);
    }
    if (command != &curvature) add_generation(*command, flags.generation);
    if (command != &train) command->add_option("--seed", flags.seed)->check(not_negative())->capture_default_str();
    add_machine(*command, flags);
    add_memory_limit(*command, flags);
    add_precision(*command, flags.precision, command == &train || command == &eval);
  }
  add_curvature(curvature, flags, "[16]");
  curvature.footer("Example:\n  halfstep t5 curvature --weights runs/mine --data test.csv");
  add_training(train, flags,
               {"[by the data's size]",
                "[by the optimizer and the weights]",
                "[0.01 for AdamW, otherwise 0]",
                "[1]",
                "[32]",
                "[0]",
                {"loss", "bleu", "exact_match", "rouge1", "rouge2", "rougeL"}});
  add_lora(train, flags.lora);
  CLI::App& merge = add_command(t5, "merge", "Fold a LoRA adapter into its base model", t5_merge, chosen);
  add_path(merge, "--weights", flags.weights, "The adapter's folder")->required();
  add_path(merge, "--out", flags.out, "A new folder for the plain model")->required();
  merge.add_flag("--json", flags.json, "Print the result as one JSON value");
  merge.footer("Example:\n  halfstep t5 merge --weights runs/mine/best --out my-model");
  train.get_option("--optimizer")->default_str("adamw");
  train.footer(
      "Examples:\n  halfstep t5 train --data pairs.tsv --prefix 'translate English to German: '\n  halfstep t5 train "
      "--weights none --size tiny\n  halfstep t5 train --resume --out runs/mine");
  eval.footer("Example:\n  halfstep t5 eval --weights runs/mine --data test.csv --beams 4");
  generate.footer(
      "Examples:\n  halfstep t5 generate 'translate English to German: Good morning.'\n  halfstep t5 generate "
      "--weights runs/mine --data questions.csv --output answers.csv");
}

void add_compare(CLI::App& app, Flags& flags, Invocation& chosen) {
  CLI::App& command = add_command(app, "compare", "Put runs side by side, in a table and on a page", compare, chosen);
  add_words(command, "runs", flags.files)->required();
  add_path(command, "--output", flags.output, "The page [compare.html]");
  command.add_flag("--json", flags.json, "Print the result as one JSON value");
}

void add_bench(CLI::App& app, Flags& flags, Invocation& chosen) {
  CLI::App& command = add_command(app, "bench", "Time a training step on random data, and print JSON", bench, chosen);
  command.callback([&] {
    chosen.command = bench;
    if (command.count("--precision") == 0 && !flags.precision.opt_level) flags.precision.name = "fp32";
  });
  command.add_option("workload", flags.workload)
      ->required()
      ->check(CLI::IsMember({"resnet18-32", "resnet18-224", "t5-small", "t5-large"}));
  command.add_option("--batch", flags.batch, "[128, 32, 16 or 2, by workload]")->check(count());
  command.add_option("--tokens", flags.tokens, "Of each of T5's sources and targets [64]")->check(count());
  command.add_option("--steps", flags.steps, "Timed steps [5]")->check(count());
  command.add_option("--warmup", flags.warmup, "Untimed steps before them [2]")->check(not_negative());
  command.add_flag("--recompute", flags.recompute, "Checkpoint the blocks");
  command.add_flag("--no-graph", flags.no_graph, "Do not replay a GPU's steps as CUDA graphs");
  command.add_flag("--profile", flags.profile, "Also show one step's time by op, beside the device's own rates");
  command.add_flag("--keep-memory")->description("Changes nothing: freed memory is always kept for the next step");
  add_machine(command, flags);
  add_memory_limit(command, flags);
  add_precision(command, flags.precision, true);
  command.footer("Example:\n  halfstep bench t5-small --precision bf16 --optimizer adamw");
  command.get_option("--precision")->default_str("fp32");
  add_optimizer_name(command, flags.optimizer);
  add_lora(command, flags.lora);
}

}  // namespace

void add_commands(CLI::App& app, Invocation& chosen) {
  Flags& flags = chosen.flags;
  add_resnet18(app, flags, chosen);
  add_t5(app, flags, chosen);
  add_compare(app, flags, chosen);
  add_bench(app, flags, chosen);
  add_machine(add_command(app, "info", "Show the devices, the libraries and the native 16-bit types", info, chosen),
              flags);
}

}  // namespace halfstep::app
