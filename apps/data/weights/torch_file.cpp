#include "halfstep/apps/data/weights/torch_file.h"

#include <zip.h>

#include <algorithm>
#include <functional>
#include <memory>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/data/weights/pickle.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"
#include "halfstep/core/io/widen.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;
using Kind = PickleNode::Kind;
/// From a storage's key to its bytes.
using ReadStorage = std::function<std::string(const std::string&)>;

struct ElementType {
  DType dtype;
  std::int64_t size;
};

/// A storage's id is ("storage", its class, its key, its device, its number of elements).
ElementType type_of(const PickleNode& id) {
  static const std::map<std::string, ElementType> types = {
      {"Float", {float32, 4}}, {"Half", {float16, 2}}, {"BFloat16", {bfloat16, 2}}, {"Double", {float64, 8}},
      {"Long", {int64, 8}},    {"Int", {int64, 4}},    {"Short", {int64, 2}},       {"Char", {int64, 1}},
      {"Byte", {uint8, 1}},    {"Bool", {boolean, 1}}};
  const std::string name = id.at(1).text.substr(id.at(1).text.rfind('.') + 1);
  const auto found = types.find(name.substr(0, name.rfind("Storage")));
  require(found != types.end(), "it holds a {:.100}, and only real numbers and integers can be read", name);
  return found->second;
}

bool is_tensor(const PickleNode& node) {
  return node.kind == Kind::call && node.text.starts_with("torch._utils._rebuild");
}

/// Its arguments are a storage, an offset, a shape and strides.
Tensor tensor_of(const PickleNode& node, const ReadStorage& read_storage) {
  const PickleNode& call = node.text.ends_with("parameter") ? node.at(0) : node;
  const PickleNode& id = call.at(0).at(0);
  const auto [dtype, size] = type_of(id);
  require(id.items.size() < 6 || id.at(5).kind == Kind::other,
          "it holds a view of a storage, as only PyTorch before 0.4 wrote");
  const std::string storage = read_storage(id.at(2).text);
  const std::int64_t offset = call.at(1).as_integer();
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  double count = 1;
  double extent = 1;
  auto last = static_cast<double>(offset);
  for (std::size_t d = 0; d < call.at(2).items.size(); ++d) {
    shape.push_back(call.at(2).at(d).as_integer());
    strides.push_back(call.at(3).at(d).as_integer());
    require(d < 8 && shape[d] >= 0 && strides[d] >= 0, "a tensor's shape or strides are damaged");
    count *= static_cast<double>(shape[d]);
    extent *= std::max(static_cast<double>(shape[d]), 1.0);
    last += static_cast<double>(shape[d] - 1) * static_cast<double>(strides[d]);
  }
  const std::int64_t held = std::ssize(storage) / size;
  require(offset >= 0 && extent <= static_cast<double>(held) + 1e6 && (count == 0 || last < static_cast<double>(held)),
          "a tensor reaches beyond its storage, so the file is damaged");

  std::string bytes(static_cast<std::size_t>(count) * size, '\0');
  const std::int64_t run = !shape.empty() && strides.back() == 1 ? shape.back() : 1;
  for (std::int64_t i = 0; i < static_cast<std::int64_t>(count); i += run) {
    std::int64_t from = offset;
    for (std::int64_t d = std::ssize(shape) - 1, rest = i; d >= 0; rest /= shape[d--]) {
      from += rest % shape[d] * strides[d];
    }
    storage.copy(&bytes[i * size], run * size, from * size);
  }
  if (size < size_of(dtype)) return detail::widen_integers(bytes, size, /*is_signed=*/true, shape);
  Tensor tensor = detail::empty(shape, dtype, Device::cpu());
  if (!bytes.empty()) bytes.copy(static_cast<char*>(tensor.data()), bytes.size());
  return tensor;
}

std::size_t count_tensors(const PickleNode& node) {
  return node.kind == Kind::dictionary ? std::ranges::count_if(node.items, [](auto* item) { return is_tensor(*item); })
                                       : 0;
}

/// Of a checkpoint's entries, the one with a usual name, or else the one with the most tensors.
const PickleNode& find_state_dict(const PickleNode& root) {
  require(root.kind == Kind::dictionary,
          "it holds no dictionary of tensors. Save it with torch.save(model.state_dict(), FILE).");
  const PickleNode* largest = &root;
  std::vector<std::string> tied;
  for (std::size_t i = 0; i < root.items.size(); i += 2) {
    const std::string& key = root.at(i).text;
    const std::size_t count = count_tensors(root.at(i + 1));
    if (count > 0 && (key == "state_dict" || key == "model" || key == "model_state_dict")) return root.at(i + 1);
    if (count == 0 || count < count_tensors(*largest)) continue;
    if (count > count_tensors(*largest)) tied.clear();
    largest = &root.at(i + 1);
    tied.push_back(key);
  }
  require(tied.size() < 2, "it holds several models ({}). Save the one that you mean by itself.", list_of(tied));
  require(count_tensors(*largest) > 0, "it holds no tensors");
  return *largest;
}

StateDict state_of(const PickleNode& root, const ReadStorage& read_storage) {
  const PickleNode& found = find_state_dict(root);
  StateDict state;
  for (std::size_t i = 0; i < found.items.size(); i += 2) {
    if (is_tensor(found.at(i + 1))) state[found.at(i).text] = tensor_of(found.at(i + 1), read_storage);
  }
  return state;
}

StateDict read_zip(const fs::path& file) {
  const std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(file.c_str(), ZIP_RDONLY, nullptr), zip_discard);
  const char* first = archive ? zip_get_name(archive.get(), 0, 0) : nullptr;
  require(first != nullptr, "it is a zip archive that is cut short or damaged. Copy or download it again.");
  const std::string folder = std::string(first).substr(0, std::string_view(first).find('/') + 1);
  const auto has = [&](const std::string& name) {
    return zip_name_locate(archive.get(), (folder + name).c_str(), 0) >= 0;
  };
  const auto read = [&](const std::string& name) {
    zip_stat_t entry{};
    require(zip_stat(archive.get(), (folder + name).c_str(), 0, &entry) == 0,
            "it is a zip archive with no {:.100}, so torch.save did not write it", name);
    require(entry.size <= 16 * fs::file_size(file), "its {:.100} claims to be far larger than the file", name);
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> stream(zip_fopen_index(archive.get(), entry.index, 0),
                                                                   zip_fclose);
    std::string bytes(entry.size, '\0');
    // libzip checks the CRC when it meets the end. PyTorch can be told to write none.
    char beyond = 0;
    require(stream && zip_fread(stream.get(), bytes.data(), bytes.size()) == std::ssize(bytes) &&
                (entry.crc == 0 || zip_fread(stream.get(), &beyond, 1) == 0),
            "its {:.100} is damaged. Copy or download it again.", name);
    return bytes;
  };
  require(!has("byteorder") || read("byteorder") == "little", "it was saved on a big-endian machine");
  const std::string pickle = read("data.pkl");
  std::string_view rest = pickle;
  return state_of(Unpickler().read(rest), [&](const std::string& key) { return read("data/" + key); });
}

StateDict read_pickles(const fs::path& file) {
  const std::string bytes = detail::read_file(file);
  std::string_view rest = bytes;
  Unpickler unpickler;
  constexpr std::int64_t end_of_magic_number = static_cast<std::int64_t>(0xa86a20f9469cfc6cU);
  require(unpickler.read(rest).integer == end_of_magic_number, "it is a pickle, but torch.save did not write it");
  unpickler.read(rest);  // The version of the format.
  unpickler.read(rest);  // The sizes of the machine's integers.
  const PickleNode& root = unpickler.read(rest);

  // A storage's bytes come with their count of elements, but only its id has their size.
  std::map<std::string, std::int64_t> sizes;
  for (const PickleNode& node : unpickler.nodes()) {
    if (node.kind == Kind::storage) sizes[node.at(0).at(2).text] = type_of(node.at(0)).size;
  }
  std::map<std::string, std::string_view> storages;
  for (const PickleNode* key : unpickler.read(rest).items) {
    const std::int64_t count = std::clamp<std::int64_t>(take_integer(rest, 8), 0, std::ssize(bytes));
    storages[key->text] = take_bytes(rest, count * sizes[key->text]);
  }
  return state_of(root, [&](const std::string& key) { return std::string(storages[key]); });
}

}  // namespace

bool is_torch_file(const fs::path& file) {
  std::string start(9, '\0');
  detail::open_for_reading(file).read(start.data(), std::ssize(start));
  require(!start.starts_with("././@Pax"),
          "{}: it is in the tar format of PyTorch 0.1. Load it in PyTorch, and save it again.", file.string());
  return start[8] != '{' && (start.starts_with("PK") || start[0] == '\x80');
}

StateDict read_torch_file(const fs::path& file) {
  try {
    return detail::open_for_reading(file).peek() == 'P' ? read_zip(file) : read_pickles(file);
  } catch (const Error& error) {
    fail("{}: {}", file.string(), error.what());
  }
}

}  // namespace halfstep::data
