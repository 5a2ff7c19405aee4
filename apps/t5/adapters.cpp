// LoRA in the T5 commands, and t5 merge.
#include "halfstep/apps/t5/adapters.h"

#include "halfstep/apps/cli/memory.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/cli/results.h"
#include "halfstep/apps/train/run/run_format.h"
#include "halfstep/core/check.h"

namespace halfstep::app {

namespace fs = std::filesystem;

void prepare_adapter(const Flags& flags, nn::T5& model) {
  if (!nn::has_lora(model)) {
    const bool is_local = fs::exists(flags.weights);
    return add_lora(flags.lora, model, is_local ? fs::canonical(flags.weights).string() : flags.weights);
  }
  if (flags.lora.rank) {
    const std::int64_t rank = model.parameters("*.lora_A.weight")[0].size(0);
    refuse_if(flags.saved.empty() && (flags.lora.rank != rank || flags.lora.alpha || !flags.lora.targets.empty()),
              fmt::format("--weights is an adapter of rank {0}. To train it on, give --lora {0} alone. For another "
                          "adapter, first run: halfstep t5 merge",
                          rank));
    return;
  }
  say("The adapter is merged, and the whole model is trained. With --lora, only the adapter would be.");
  nn::merge_lora(model);
  for (const Tensor& parameter : model.parameters()) parameter.set_requires_grad();
}

Output t5_merge(const Flags& flags) {
  require(!fs::exists(flags.out) || (fs::is_directory(flags.out) && fs::is_empty(flags.out)),
          "{}: it is not an empty folder, and is left as it is. Choose another.", flags.out);
  const Translator translator = Translator::load(flags, flags.weights);
  require(nn::has_lora(*translator.model), "{}: it is a plain model, with no adapter to merge", flags.weights);
  nn::merge_lora(*translator.model);
  if (world().rank() == 0) {
    translator.model->save(flags.out);
    Json config = translator.config();
    config.update({{"promoted", translator.promoted}, {train::version_key, train::format_version}});
    std::map<std::string, std::string> files = translator.files();
    files[train::RunFolder::config_name] = dump(config, 2) + '\n';
    write_files(flags.out, files);
  }
  return {{{"out", flags.out}}, "The merged model is in " + printable(flags.out)};
}

}  // namespace halfstep::app
