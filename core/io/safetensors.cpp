// The format: a 64-bit length, that many bytes of JSON, then every tensor's row-major bytes with no gaps. The JSON
// maps each name to {"dtype", "shape", "data_offsets": [begin, end]}. Our files also have a checksum in their metadata.
#include "halfstep/core/io/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <optional>

#include "halfstep/core/check.h"
#include "halfstep/core/io/checksum.h"
#include "halfstep/core/io/file.h"
#include "halfstep/core/io/json.h"
#include "halfstep/core/io/widen.h"
#include "halfstep/core/layout.h"

namespace halfstep {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using SortedJson = nlohmann::json;

constexpr std::array<std::string_view, 7> dtype_codes = {"F16", "BF16", "F32", "F64", "I64", "U8", "BOOL"};
constexpr std::uint64_t largest_header = 100'000'000;  // The format's own limit.
constexpr const char* metadata_key = "__metadata__";
constexpr const char* checksum_key = "halfstep_checksum";
constexpr std::string_view checksum_mark = "halfstep:";

struct Entry {
  std::string name;
  DType dtype;
  Shape shape;
  std::int64_t begin;
  std::int64_t end;
  /// Its code, if it is an integer that becomes int64.
  std::string narrow;
};

Shape read_counts(const std::string& name, const SortedJson& fields, const char* key) {
  const auto is_count = [](const SortedJson& value) { return value.is_number_unsigned() && value < (1ULL << 62); };
  require(
      fields.contains(key) && fields[key].is_array() && std::all_of(fields[key].begin(), fields[key].end(), is_count),
      "tensor '{}' has no list of whole numbers for its {}", name, key);
  return fields[key].get<std::vector<std::int64_t>>();
}

Entry read_entry(const std::string& name, const SortedJson& fields) {
  require(name.size() < 10'000, "a tensor's name has {} bytes, which no real one does", name.size());
  require(fields.contains("dtype") && fields["dtype"].is_string(), "tensor '{}' has no dtype", name);
  const auto code = fields["dtype"].get<std::string>();
  const bool is_narrow = code == "I8" || code == "I16" || code == "I32" || code == "U16" || code == "U32";
  const auto* known = std::ranges::find(dtype_codes, is_narrow ? "I64" : code);
  require(known != dtype_codes.end(), "tensor '{}' has dtype {}; convert it to F16, BF16, F32, F64, I64, U8 or BOOL",
          name, code);
  const auto dtype = static_cast<DType>(known - dtype_codes.begin());
  const Shape shape = read_counts(name, fields, "shape");
  const Shape offsets = read_counts(name, fields, "data_offsets");
  auto bytes = static_cast<double>(is_narrow ? std::stoi(code.substr(1)) / 8 : size_of(dtype));
  for (const std::int64_t size : shape) bytes *= static_cast<double>(size);
  require(offsets.size() == 2 && static_cast<double>(offsets[1] - offsets[0]) == bytes,
          "tensor '{}' is {} of shape {}, which takes {} bytes, but its offsets are {}", name, dtype, shape, bytes,
          offsets);
  return {name, dtype, shape, offsets[0], offsets[1], is_narrow ? code : ""};
}

SortedJson read_header(std::istream& file, std::uint64_t file_bytes) {
  std::uint64_t length = 0;
  file.read(reinterpret_cast<char*>(&length), sizeof length);
  require(file.good() && file.peek() == '{',
          "it is not a safetensors file, or is cut short in its first bytes. A PyTorch .pt, .pth or .bin file needs "
          "data::read_weights, or converting with safetensors.torch.save_file.");
  require(length <= largest_header,
          "its header claims {} bytes, and the format's limit is {}. Is it a safetensors file?", length,
          largest_header);
  require(length <= file_bytes - sizeof length,
          "it is cut short: its header takes {} bytes and the whole file has {}. Copy or download it again.", length,
          file_bytes);
  std::string text(length, '\0');
  file.read(text.data(), std::ssize(text));
  detail::require_modest(text);
  SortedJson header = SortedJson::parse(text, nullptr, /*allow_exceptions=*/false);
  require(header.is_object(), "its header is not valid JSON. Copy or download it again.");
  return header;
}

/// In the order of their data, once they are known to cover the `present` bytes exactly.
std::vector<Entry> read_entries(const SortedJson& header, std::int64_t present) {
  std::vector<Entry> entries;
  for (const auto& [name, fields] : header.items()) {
    if (name != metadata_key) entries.push_back(read_entry(name, fields));
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  std::int64_t end = 0;
  for (const Entry& entry : entries) {
    require(entry.begin == end, "tensor '{}' starts at byte {}, but the one before it ends at {}", entry.name,
            entry.begin, end);
    end = entry.end;
  }
  require(present == end, "it is {}: its header describes {} bytes of data and it holds {}. Copy or download it again.",
          present < end ? "cut short" : "too long", end, present);
  return entries;
}

/// Leaves an empty text in its place. It is known by its key or by its value, so damage to either is noticed too.
std::optional<std::string> take_checksum(SortedJson& header) {
  if (!header.contains(metadata_key)) return std::nullopt;
  for (const auto& [key, value] : header[metadata_key].items()) {
    if (!value.is_string()) continue;
    auto& text = value.get_ref<std::string&>();
    if (key == checksum_key || text.starts_with(checksum_mark)) return std::exchange(text, "");
  }
  return std::nullopt;
}

std::string checksum_text(const detail::Checksum& checksum) { return std::string(checksum_mark) + checksum.hex(); }

SortedJson header_of(const std::vector<std::pair<std::string, Tensor>>& tensors) {
  SortedJson header = {{metadata_key, {{"format", "pt"}, {checksum_key, ""}}}};
  std::int64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::int64_t begin = std::exchange(end, end + tensor.numel() * size_of(tensor.dtype()));
    header[name] = {{"dtype", dtype_codes.at(static_cast<std::size_t>(tensor.dtype()))},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {begin, end}}};
  }
  return header;
}

std::string text_of(const SortedJson& header) {
  try {
    return header.dump();
  } catch (const SortedJson::exception& error) {
    fail("save: tensor names must be UTF-8: {}", error.what());
  }
}

}  // namespace

void save(const std::string& path, const StateDict& state) {
  for (const auto& [name, tensor] : state) {
    require(tensor.defined(), "{}: tensor '{}' is undefined, so nothing was saved", path, name);
    require(name != metadata_key, "{}: the format reserves the name {}", path, name);
  }
  // Widest first keeps every tensor aligned for readers that map the file.
  std::vector<std::pair<std::string, Tensor>> tensors(state.begin(), state.end());
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& named) { return size_of(named.second.dtype()); });
  SortedJson header = header_of(tensors);
  detail::Checksum checksum;
  checksum.add(text_of(header));

  detail::AtomicFile file(path);
  const auto write_header = [&] {
    header[metadata_key][checksum_key] = checksum_text(checksum);
    std::string text = text_of(header);
    text.resize((text.size() + 7) / 8 * 8, ' ');
    const std::uint64_t length = text.size();
    file.write(&length, sizeof length);
    file.write(text.data(), text.size());
  };
  write_header();
  for (const auto& [name, tensor] : tensors) {
    const bool is_ready = tensor.device().is_cpu() && detail::same_layout(tensor.shape(), tensor.strides(),
                                                                          detail::contiguous_strides(tensor.shape()));
    const Tensor rows = is_ready ? tensor : detail::empty(tensor.shape(), tensor.dtype(), Device::cpu());
    if (!is_ready) tensor.copy_to_host(rows.data(), tensor.dtype());
    const std::string_view bytes(static_cast<const char*>(rows.data()), tensor.numel() * size_of(tensor.dtype()));
    file.write(bytes.data(), bytes.size());
    checksum.add(bytes);
  }
  file.rewind();
  write_header();
  file.commit();
}

StateDict load(const std::string& path) {
  StateDict state;
  detail::load_each(path, [&](const std::string& name, Tensor tensor) { state[name] = std::move(tensor); });
  return state;
}

void detail::load_each(const std::string& path, const TensorReader& take) {
  std::ifstream file = detail::open_for_reading(path);
  try {
    const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path));
    SortedJson header = read_header(file, size);
    const std::optional<std::string> expected = take_checksum(header);
    detail::Checksum checksum;
    if (expected) checksum.add(header.dump());
    for (const Entry& entry : read_entries(header, size - file.tellg())) {
      Tensor tensor = detail::empty(entry.shape, entry.dtype, Device::cpu());
      file.read(static_cast<char*>(tensor.data()), entry.end - entry.begin);
      require(file.good(), "tensor '{}' could not be read to its end", entry.name);
      const std::string_view bytes(static_cast<char*>(tensor.data()), entry.end - entry.begin);
      if (expected) checksum.add(bytes);
      if (!entry.narrow.empty()) {
        tensor = widen_integers(bytes, std::stoi(entry.narrow.substr(1)) / 8, entry.narrow[0] == 'I', entry.shape);
      }
      take(entry.name, std::move(tensor));
    }
    require(!expected || expected == checksum_text(checksum),
            "it is damaged: its checksum is wrong. Use another copy or, if you edited it, remove {} from its metadata.",
            checksum_key);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

}  // namespace halfstep
