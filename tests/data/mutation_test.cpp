// Each parser that we wrote gets damaged copies of a good file. It may refuse them with an hs::Error, but must not
// crash, hang or, in CI's sanitized build, touch memory that is not its own.
#include <random>

#include "halfstep/apps/data/data.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

void check_mutations(const fs::path& file, const std::string& good, const std::function<void()>& read,
                     int rounds = 300) {
  INFO(file.filename());
  write_file(file, good);
  read();
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string bytes = good;
    for (std::size_t edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
      const std::size_t at = random() % (round % 2 == 0 ? bytes.size() : std::min<std::size_t>(bytes.size(), 24));
      constexpr std::string_view telling("\"\t\r\n,;{}[]:-9\\\xff\0", 16);
      switch (random() % 5) {
        case 0: bytes[at] = static_cast<char>(random()); break;
        case 1: bytes[at] = telling[random() % telling.size()]; break;
        case 2: bytes.insert(at, 1, telling[random() % telling.size()]); break;
        case 3: bytes.erase(at, 1 + random() % 8); break;
        default: bytes.insert(at, bytes.substr(random() % bytes.size(), 12));
      }
    }
    write_file(file, bytes);
    try {
      read();
    } catch (const hs::Error&) {
      ++refused;
    }
  }
  CHECK(refused > 0);
}

}  // namespace

TEST_CASE("damaged text files are read or refused") {
  const TemporaryFolder folder;
  const std::map<std::string, std::string> files = {
      {"a.csv", "Title\nid,source,target\n1,\"a, \"\"b\"\"\nc\",d\n2,é,f\n"},
      {"a.json", R"({"source": {"0": "a", "1": NaN}, "target": {"0": ["b"], "1": "c"}})"},
      {"a.tsv", "\"a\tb\nc\td\r\ne\t\"f\"\n"},
      {"a.jsonl",
       "{\"translation\": {\"en\": \"a\", \"de\": \"b\"}, \"n\": [1]}\n{\"translation\": {\"en\": \"\\u00e9\", \"de\": "
       "2}}\n"}};
  for (const auto& file : files) {
    check_mutations(folder / file.first, file.second, [&] { hs::data::read_pairs(folder / file.first); });
  }
  check_mutations(folder / "config.json", R"({"model_type": "t5", "d_kv": 4, "num_layers": 2, "dropout_rate": 0.1})",
                  [&] { hs::nn::read_t5_config(folder / "config.json"); });
}

TEST_CASE("damaged binary files are read or refused") {
  const TemporaryFolder folder;
  hs::manual_seed(0);
  hs::save(folder / "good", {{"a", hs::ones({2, 3})}, {"b", hs::arange(2)}});
  check_mutations(folder / "a.safetensors", read_file(folder / "good"), [&] {
    for (const auto& [name, tensor] : hs::load(folder / "a.safetensors")) tensor.to_vector();
  });

  const auto reader = [&](const std::string& name) {
    return [path = folder / name] {
      const hs::data::ImageSet set(hs::data::open_images(path).train, {4});
      set.batch(set.readable(), {});
    };
  };
  write_file(folder / "labels-idx1-ubyte", idx_bytes({2}, "\x01\x02"));
  for (const std::string& good : {idx_bytes({2, 2, 2}, "12345678"), gzipped(idx_bytes({2, 2, 2}, "12345678"))}) {
    check_mutations(folder / "images-idx3-ubyte", good, reader("images-idx3-ubyte"));
  }
  check_mutations(folder / "test_batch.bin", std::string(3073, '\x03'), reader("test_batch.bin"));
  check_mutations(folder / "jpeg/a/x.jpg", with_orientation(jpeg_bytes(tinted(6, 9, 1, 2, 3)), 6), reader("jpeg"));
  check_mutations(folder / "png/a/x.png", png_bytes(tinted(6, 9, 1, 2, 3)), reader("png"));
  check_mutations(folder / "gif/a/x.gif", transparent_gif(), reader("gif"));
  write_file(folder / "table/x.png", png_bytes(tinted(6, 9, 1, 2, 3)));
  check_mutations(folder / "table/train.csv", "id,label\nx,a\n", reader("table/train.csv"));
}

TEST_CASE("damaged pickles and tokenizers are read or refused") {
  const fs::path files = source_folder() / "tests/torch_files";
  SKIP_WITHOUT(files);
  const Workplace place;
  const fs::path weights = place.folder / "a.pth";
  // The older form has no checksum, so there the damage reaches the pickle's reader.
  for (const auto& [name, rounds] : {std::pair("zip.pth", 300), {"pickles.pth", 3000}}) {
    check_mutations(weights, read_file(files / name), [&] { hs::data::read_weights(weights); }, rounds);
  }
  place.add_t5();
  const auto first = hs::data::Tokenizer::load(place.folder / "t5");
  for (const auto& [name, vocabulary] :
       {std::pair("spiece.model", first), {"tokenizer.json", first.with_pieces({"é"})}}) {
    const TemporaryFolder folder;
    const auto read = [&] {
      const auto tokenizer = hs::data::Tokenizer::load(folder.path());
      tokenizer.decode(tokenizer.encode("zwei große <extra_id_0>").ids);
    };
    check_mutations(folder / name, vocabulary.files().at(name), read, 40);
  }
}

}  // namespace test
