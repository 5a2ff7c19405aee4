// Weights and tokenizers as other programs save them. tests/peer/torch_files.py wrote the files of torch.save.
#include "halfstep/apps/data/data.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

using Ids = std::vector<std::int64_t>;

void update_json(const fs::path& file, const std::string& keys) {
  Json json = fs::exists(file) ? Json::parse(read_file(file)) : Json::object();
  json.update(Json::parse(keys));
  write_file(file, json.dump());
}

Json t5_score(const Workplace& place, const std::string& weights) {
  return place.run("t5 eval --data pairs.tsv --max-target-length 4 --precision fp32 --json --weights " + weights)
      .json();
}

}  // namespace

TEST_CASE("M6: torch.save's files give their tensors, and one that names anything else is refused") {
  const fs::path files = source_folder() / "tests/torch_files";
  SKIP_WITHOUT(files);
  for (const char* name : {"zip.pth", "pickles.pth", "protocol_4.pth"}) {
    const hs::StateDict state = hs::data::read_weights(files / name);
    CHECK(state.size() == 7);
    CHECK(state.at("transposed").shape() == hs::Shape{3, 2});
    check_close(state.at("transposed"), {0, 3, 1, 4, 2, 5}, 0);
    check_close(state.at("slice"), {7, 9, 11}, 0);
    check_close(state.at("parameter"), {0.5, -2}, 0);
    check_close(state.at("bfloat16"), {3e38}, 0, 0.004);
    check_close(state.at("int32"), {-70000, 1}, 0);
    CHECK(state.at("count").item() == 3);
    CHECK(state.at("empty").shape() == hs::Shape{0, 2});
  }
  check_error([&] { hs::data::read_weights(files / "object.pth"); }, {"object.pth", "argparse.Namespace"});

  const TemporaryFolder folder;
  for (const char* name : {"zip.pth", "pickles.pth"}) {
    const std::string bytes = read_file(files / name);
    write_file(folder / name, bytes.substr(0, bytes.size() - 30));
    check_error([&] { hs::data::read_weights(folder / name); }, {name, "cut short"});
  }
}

TEST_CASE("M6: a safetensors file may hold narrow integers") {
  const TemporaryFolder folder;
  const std::string header = R"({"a":{"dtype":"I32","shape":[2],"data_offsets":[0,8]}})";
  const std::string length = std::string(1, static_cast<char>(header.size())) + std::string(7, '\0');
  write_file(folder / "a.safetensors", length + header + std::string("\xfe\xff\xff\xff\x05\0\0\0", 8));
  CHECK(hs::load(folder / "a.safetensors").at("a").to_vector<std::int64_t>() == Ids{-2, 5});
}

TEST_CASE("M1 to M5: the tiny T5s of transformers give its losses and answers", "[program]") {
  const fs::path models = shared_data().parent_path() / "faults";
  SKIP_WITHOUT(models);
  const Workplace place;
  for (const fs::path& model : fs::directory_iterator(models)) {
    INFO(model);
    const Json expected = Json::parse(read_file(model / "expected.json"));
    const std::string flags = " --json --precision fp32 --weights '" + model.string() + "'";
    const Json score = place.run("t5 eval --data '" + (model / "pairs.tsv").string() + "'" + flags).json();
    check_close(score["loss"], expected["loss"], 1e-6);
    std::string sources;
    for (const std::string source : expected["sources"]) sources += source + '\n';
    CHECK(place.run("t5 generate" + flags, sources).json() == expected["answers"]);
  }
}

TEST_CASE("M1, M2, M3: a tokenizer.json is enough, and its added tokens and its tidying are kept") {
  const Workplace place;
  place.add_t5();
  const fs::path folder = place.folder / "t5";
  const auto first = hs::data::Tokenizer::load(folder).with_pieces({"é"});
  first.save(folder);
  fs::remove(folder / "spiece.model");
  CHECK(hs::data::Tokenizer::load(folder).encode("vier große <extra_id_3>").ids ==
        first.encode("vier große <extra_id_3>").ids);

  Json json = Json::parse(read_file(folder / "tokenizer.json"));
  json["added_tokens"].push_back({{"id", first.size()}, {"content", "{"}, {"special", false}});
  write_file(folder / "tokenizer.json", json.dump());
  update_json(folder / "tokenizer_config.json", R"({"clean_up_tokenization_spaces": true})");
  hs::data::Tokenizer::load(folder).save(place.folder / "again");
  const auto again = hs::data::Tokenizer::load(place.folder / "again");
  CHECK(again.encode("{").ids == Ids{first.size(), 1});
  CHECK(first.decode(first.encode("ten , no").ids) == "ten , no");
  CHECK(again.decode(again.encode("ten , no").ids) == "ten, no");

  json["model"]["type"] = "BPE";
  write_file(folder / "tokenizer.json", json.dump());
  check_error([&] { hs::data::Tokenizer::load(folder); }, {"tokenizer.json", "BPE"});
}

TEST_CASE("M3: a generation_config.json is followed and written, or refused by its key", "[program]") {
  const Workplace place;
  place.add_t5();
  const auto answer = [&](const std::string& flags) { return place.run("t5 generate --json one " + flags).json(); };
  const Json plain = answer("--weights t5 --max-target-length 6");
  const Json varied = answer("--weights t5 --max-target-length 6 --beams 2 --no-repeat-ngram 1");
  update_json(place.folder / "t5/generation_config.json",
              R"({"num_beams": 2, "no_repeat_ngram_size": 1, "max_length": 7})");
  CHECK(varied != plain);
  CHECK(answer("--weights t5") == varied);

  place.run("t5 train --weights t5 --data pairs.tsv --steps 1 --max-target-length 30 --out run --json").json();
  const Json written = Json::parse(read_file(place.folder / "run/generation_config.json"));
  CHECK((written["num_beams"] == 2 && written["no_repeat_ngram_size"] == 1 && written["max_new_tokens"] == 30));
  update_json(place.folder / "t5/generation_config.json", R"({"typical_p": 0.5})");
  place.check_refused("t5 generate --weights t5 one", 1, {"generation_config.json", "typical_p"});
}

TEST_CASE("M4, M6: shards, with DataParallel's names, give the whole model", "[program]") {
  const Workplace place;
  place.add_t5();
  const Json whole = t5_score(place, "t5");
  std::map<std::string, hs::StateDict> shards;
  Json index;
  for (const auto& [name, tensor] : hs::load(place.folder / "t5/model.safetensors")) {
    const std::string shard = name.starts_with("decoder") ? "1.safetensors" : "2.safetensors";
    shards[shard]["module." + name] = tensor;
    index["weight_map"]["module." + name] = shard;
  }
  fs::remove(place.folder / "t5/model.safetensors");
  for (const auto& [name, shard] : shards) hs::save(place.folder / "t5" / name, shard);
  write_file(place.folder / "t5/model.safetensors.index.json", index.dump());
  CHECK(t5_score(place, "t5") == whole);

  fs::rename(place.folder / "t5/2.safetensors", place.folder / "2.safetensors");
  place.check_refused("t5 generate --weights t5 one", 1, {"2.safetensors"});
  index["weight_map"]["module.shared.weight"] = "../2.safetensors";
  write_file(place.folder / "t5/model.safetensors.index.json", index.dump());
  place.check_refused("t5 generate --weights t5 one", 1, {"index.json", "files beside it"});
}

TEST_CASE("M5: mT5 does not scale its output, and a config's activation and end tokens are followed") {
  const TemporaryFolder folder;
  write_file(folder / "config.json", R"({"model_type": "mt5", "dense_act_fn": "silu", "eos_token_id": [1, 5]})");
  const hs::nn::T5Options options = hs::nn::read_t5_config(folder / "config.json");
  CHECK_FALSE(options.scale_decoder_outputs);
  CHECK(options.dense_act_fn == "silu");
  CHECK(options.other_eos_token_ids == Ids{5});
  check_error([] { hs::nn::T5({.vocab_size = 8, .num_layers = 1, .dense_act_fn = "mish"}); }, {"mish"});
}

TEST_CASE("M5, M7: a bare file is cropped as in torchvision, and classes have timm's names or ImageNet's",
          "[program]") {
  const Workplace place;
  hs::StateDict state = hs::nn::ResNet18({.classes = 1000}).state_dict();
  state["fc.bias"] = 1000 * hs::cast(hs::arange(1000) == 1, hs::float32);
  fs::create_directories(place.folder / "timm");
  hs::save(place.folder / "timm/model.safetensors", state);
  const auto label = [&] {
    return place.run("resnet18 predict --weights timm --image-size 32 --json photos/red/0.png")
        .json()[0]["top"][0]["label"];
  };
  CHECK(label() == "goldfish");
  place
      .run(
          "resnet18 train --weights timm --data photos --image-size 32 --steps 1 --precision fp32 --freeze layer* "
          "--out run --json")
      .json();
  const Json config = Json::parse(read_file(place.folder / "run/config.json"));
  CHECK((config["pretrained_cfg"]["crop_pct"] == 0.875 && config["pretrained_cfg"]["input_size"][1] == 32 &&
         config["architecture"] == "resnet18" && config["label_names"][1] == "red"));

  update_json(place.folder / "timm/config.json", R"({"architecture": "resnet18", "label_names": {"1": "carp"},
      "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0, 0, 0], "std": [1, 1, 1]}})");
  CHECK(label() == "carp");
  update_json(place.folder / "timm/config.json", R"({"global_pool": "max"})");
  place.check_refused("resnet18 predict --weights timm photos/red/0.png", 1, {"global_pool"});
}

}  // namespace test
