#include "halfstep/core/io/file.h"
#include "halfstep/tests/support.h"

namespace test {
namespace {

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

}  // namespace

TEST_CASE("safetensors keeps every dtype, layout and odd shape", "[device]") {
  FOR_EACH_DEVICE();
  const TemporaryFolder folder;
  hs::StateDict state = {{"scalar", hs::ones({}, {.device = device})},
                         {"empty \"é\"", hs::ones({0, 3}, {.device = device})}};
  for (const hs::DType dtype :
       {hs::float16, hs::bfloat16, hs::float32, hs::float64, hs::int64, hs::uint8, hs::boolean}) {
    state[to_string(dtype)] =
        hs::transpose(hs::reshape(hs::arange(15, {.dtype = dtype, .device = device}), {3, 5}), 0, 1);
  }
  hs::save(folder / "a.safetensors", state);
  check_identical(hs::load(folder / "a.safetensors"), state);
}

TEST_CASE("safetensors reads the format as it is specified") {
  const TemporaryFolder folder;
  const std::string header = R"({"b":{"dtype":"F16","shape":[2],"data_offsets":[1,5]},"__metadata__":{"k":"v"},)"
                             R"("a":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}  )";
  write_file(folder / "a", safetensors_bytes(header, std::string("\x07\x00\x3c\x00\xc0", 5)));
  const hs::StateDict state = hs::load(folder / "a");
  CHECK(state.at("a").item() == 7);
  check_close(state.at("b"), {1, -2}, 0);
}

TEST_CASE("a safetensors file that is cut short or inconsistent is refused by name") {
  const TemporaryFolder folder;
  const auto path = folder / "bad.safetensors";
  const auto refuses = [&](const std::string& bytes, const std::string& reason) {
    write_file(path, bytes);
    check_error([&] { hs::load(path); }, {"bad.safetensors", reason});
  };
  hs::save(path, {{"w", hs::ones({2, 2})}});
  const std::string whole = hs::detail::read_file(path);
  for (std::size_t size = 0; size < whole.size(); ++size) refuses(whole.substr(0, size), "cut short");
  refuses(whole + "x", "too long");
  refuses("PK\x03\x04 a PyTorch archive", "save_file");
  refuses(safetensors_bytes("{oops", ""), "not valid JSON");
  const auto one = [](const std::string& fields) { return safetensors_bytes(R"({"w":{)" + fields + "}}", "12345678"); };
  refuses(one(R"("dtype":"F32","shape":[3],"data_offsets":[0,8])"), "takes 12 bytes");
  refuses(one(R"("dtype":"F32","shape":[1],"data_offsets":[4,8])"), "starts at byte 4");
  refuses(one(R"("dtype":"F32","shape":[-2],"data_offsets":[0,8])"), "shape");
  refuses(one(R"("dtype":"F32","shape":[4611686018427387903,8],"data_offsets":[0,8])"), "offsets");
  refuses(one(R"("dtype":"F8_E4M3","shape":[8],"data_offsets":[0,8])"), "F8_E4M3");
  refuses(one(R"("shape":[2],"data_offsets":[0,8])"), "no dtype");
  check_error([&] { hs::load(folder / "absent"); }, {"absent", "No such file"});
  check_error([&] { hs::load(folder.path()); }, {"not a file"});
}

TEST_CASE("a save that fails leaves the old file whole, and nothing beside it") {
  const TemporaryFolder folder;
  hs::save(folder / "w", {{"w", hs::ones({2})}});
  const Tensor huge = hs::expand(hs::ones({}), {1 << 24, 1 << 24});
  check_error([&] { hs::save(folder / "w", {{"a", hs::zeros({9})}, {"b", huge}}); }, {"out of memory"});
  check_close(hs::load(folder / "w").at("w"), {1, 1}, 0);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
  check_error([&] { hs::save(folder / "no/such/folder", {}); }, {"no/such/folder", "cannot be written"});
}

TEST_CASE("R3: a flipped bit anywhere in a file that we wrote is found") {
  const TemporaryFolder folder;
  hs::save(folder / "a", {{"weight", hs::ones({3, 3})}, {"step", hs::arange(2)}});
  const std::string good = hs::detail::read_file(folder / "a");
  for (std::size_t bit = 0; bit < 8 * good.size(); ++bit) {
    std::string bytes = good;
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
    std::ofstream(folder / "a") << bytes;
    INFO(bytes);
    if (bytes[bit / 8] != '\0' || good[bit / 8] != ' ') CHECK_THROWS_AS(hs::load(folder / "a"), hs::Error);
  }
}

TEST_CASE("D13: a huge header is refused before it is parsed, and many keys take no long time") {
  const TemporaryFolder folder;
  std::string list;
  for (int i = 0; i < 2'100'000; ++i) list += "0,";
  write_file(folder / "a", safetensors_bytes("{\"a\": [" + list + "0]}", ""));
  check_error([&] { hs::load(folder / "a"); }, {"over 2000000 values"});
  std::string keys;
  for (int i = 0; i < 200'000; ++i) keys += '"' + std::to_string(i) + "\": 0,";
  write_file(folder / "config.json", '{' + keys + "\"d_kv\": 3}");
  CHECK(hs::nn::read_t5_config(folder / "config.json").d_kv == 3);
}

}  // namespace test
