// Python's pickles, as far as torch.save uses them for tensors and containers. Nothing in one is ever run: a call
// becomes a node that holds its function's name and its arguments, and any other name than the few known is refused.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::data {

struct PickleNode {
  enum class Kind : std::uint8_t { other, integer, text, list, dictionary, name, call, storage };

  /// They throw if it is of another kind.
  const PickleNode& at(std::size_t index) const;
  std::int64_t as_integer() const;

  Kind kind = Kind::other;
  std::int64_t integer = 0;
  /// A text, or the name that is called, such as "torch._utils._rebuild_tensor_v2".
  std::string text = {};
  /// Elements or arguments. A dictionary's keys and values alternate. They may form circles.
  std::vector<const PickleNode*> items = {};
};

class Unpickler {
 public:
  /// Takes one pickle off the front of `bytes`. Its nodes live as long as this does.
  const PickleNode& read(std::string_view& bytes);
  /// Of all the pickles so far.
  const std::deque<PickleNode>& nodes() const { return nodes_; }

 private:
  bool step(std::string_view& bytes);
  PickleNode& push(PickleNode node);
  PickleNode& top();
  PickleNode& pop();
  /// The last so many, or those since the last mark.
  std::vector<const PickleNode*> pop_many(std::size_t count);
  std::vector<const PickleNode*> pop_to_mark();
  void add_to_top(const std::vector<const PickleNode*>& items);
  void push_name(const std::string& module, const std::string& name);
  void call();

  std::deque<PickleNode> nodes_;
  std::vector<PickleNode*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::int64_t, PickleNode*> memo_;
};

/// Takes so many bytes off the front, or throws.
std::string_view take_bytes(std::string_view& bytes, std::size_t count);
/// Little-endian.
std::int64_t take_integer(std::string_view& bytes, std::size_t size, bool is_signed = false);

}  // namespace halfstep::data
