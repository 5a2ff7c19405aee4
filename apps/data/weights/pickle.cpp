// A pickle is a program for a stack machine. Python's module pickletools lists its opcodes.
#include "halfstep/apps/data/weights/pickle.h"

#include <cstring>
#include <set>

#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

using Kind = PickleNode::Kind;

void require_sound(bool holds) { require(holds, "its pickle is damaged. Copy or download it again."); }

std::string take_text_line(std::string_view& bytes) {
  std::string line(take_bytes(bytes, bytes.find('\n')));
  bytes.remove_prefix(1);
  return line;
}

}  // namespace

std::string_view take_bytes(std::string_view& bytes, std::size_t count) {
  require(count <= bytes.size(), "it is cut short or damaged. Copy or download it again.");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

std::int64_t take_integer(std::string_view& bytes, std::size_t size, bool is_signed) {
  const std::string_view taken = take_bytes(bytes, size);
  std::int64_t value = is_signed && size > 0 && (taken.back() & 0x80) != 0 ? -1 : 0;
  std::memcpy(&value, taken.data(), std::min(size, sizeof value));
  return value;
}

const PickleNode& PickleNode::at(std::size_t index) const {
  require_sound(index < items.size());
  return *items[index];
}

std::int64_t PickleNode::as_integer() const {
  require_sound(kind == Kind::integer);
  return integer;
}

const PickleNode& Unpickler::read(std::string_view& bytes) {
  memo_.clear();
  while (step(bytes)) {
    require(nodes_.size() + stack_.size() + marks_.size() < 5'000'000, "its pickle has too many objects for weights");
  }
  return pop();
}

bool Unpickler::step(std::string_view& bytes) {
  const auto number = [&](std::size_t size) { return take_integer(bytes, size); };
  const auto push_text = [&](std::size_t size) {
    push({.kind = Kind::text, .text = std::string(take_bytes(bytes, number(size)))});
  };
  const auto push_list = [&](std::vector<const PickleNode*> items) {
    push({.kind = Kind::list, .items = std::move(items)});
  };
  const auto remember = [&](std::int64_t key) { memo_[key] = &top(); };
  const auto recall = [&](std::int64_t key) {
    require_sound(memo_.contains(key));
    stack_.push_back(memo_[key]);
  };
  switch (const std::int64_t opcode = number(1)) {
    case '.': return false;
    case 0x80: number(1); break;  // The protocol's version.
    case 0x95: number(8); break;  // A frame's length.
    case 'N':
    case 0x88:
    case 0x89: push({}); break;            // None, True and False.
    case 'G': number(8), push({}); break;  // A float.
    case 'K': push({Kind::integer, number(1)}); break;
    case 'M': push({Kind::integer, number(2)}); break;
    case 'J': push({Kind::integer, take_integer(bytes, 4, true)}); break;
    case 0x8a: push({Kind::integer, take_integer(bytes, number(1), true)}); break;
    case 'U':
    case 'C':
    case 0x8c: push_text(1); break;
    case 'T':
    case 'B':
    case 'X': push_text(4); break;

    case '(': marks_.push_back(stack_.size()); break;
    case ']':
    case ')':
    case 0x8f: push_list({}); break;  // A list, a tuple and a set are all alike here.
    case 't': push_list(pop_to_mark()); break;
    case 0x85:
    case 0x86:
    case 0x87: push_list(pop_many(opcode - 0x84)); break;
    case '}': push({Kind::dictionary}); break;
    case 'a': add_to_top(pop_many(1)); break;
    case 's': add_to_top(pop_many(2)); break;
    case 'e':
    case 'u':
    case 0x90: add_to_top(pop_to_mark()); break;

    case 'q': remember(number(1)); break;
    case 'r': remember(number(4)); break;
    case 0x94: remember(std::ssize(memo_)); break;
    case 'h': recall(number(1)); break;
    case 'j': recall(number(4)); break;

    case 'c': {
      const std::string module = take_text_line(bytes);
      push_name(module, take_text_line(bytes));
      break;
    }
    case 0x93: {
      const auto parts = pop_many(2);
      push_name(parts[0]->text, parts[1]->text);
      break;
    }
    case 'R': call(); break;
    case 'b': pop(); break;  // An object's attributes, such as the versions that a state dict carries.
    case 'Q': push({.kind = Kind::storage, .items = {&pop()}}); break;
    default: fail("its pickle has the opcode {:#04x}, which tensors and containers do not need", opcode);
  }
  return true;
}

PickleNode& Unpickler::push(PickleNode node) { return *stack_.emplace_back(&nodes_.emplace_back(std::move(node))); }

PickleNode& Unpickler::top() {
  require_sound(!stack_.empty());
  return *stack_.back();
}

PickleNode& Unpickler::pop() {
  PickleNode& node = top();
  stack_.pop_back();
  return node;
}

std::vector<const PickleNode*> Unpickler::pop_many(std::size_t count) {
  require_sound(count <= stack_.size());
  std::vector<const PickleNode*> items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
  stack_.resize(stack_.size() - count);
  return items;
}

std::vector<const PickleNode*> Unpickler::pop_to_mark() {
  require_sound(!marks_.empty() && marks_.back() <= stack_.size());
  const std::size_t count = stack_.size() - marks_.back();
  marks_.pop_back();
  return pop_many(count);
}

void Unpickler::add_to_top(const std::vector<const PickleNode*>& items) {
  require_sound(top().kind == Kind::list || (top().kind == Kind::dictionary && items.size() % 2 == 0));
  top().items.insert(top().items.end(), items.begin(), items.end());
}

void Unpickler::push_name(const std::string& module, const std::string& name) {
  static const std::set<std::string> known = {"collections.OrderedDict",
                                              "collections.Counter",
                                              "builtins.set",
                                              "__builtin__.set",
                                              "torch.Size",
                                              "torch._utils._rebuild_tensor",
                                              "torch._utils._rebuild_tensor_v2",
                                              "torch._utils._rebuild_parameter"};
  const std::string whole = module + '.' + name;
  const bool is_storage = (module == "torch" || module == "torch.cuda") && name.ends_with("Storage");
  require(
      whole.size() < 100 && (is_storage || known.contains(whole)),
      "its pickle names {:.100}, which is no tensor or container, and nothing in it was run. Save only the weights: "
      "torch.save(model.state_dict(), FILE).",
      whole);
  push({.kind = Kind::name, .text = whole});
}

void Unpickler::call() {
  const PickleNode& arguments = pop();
  const PickleNode& function = pop();
  require_sound(function.kind == Kind::name && arguments.kind == Kind::list && arguments.items.size() < 10);
  if (function.text != "collections.OrderedDict") {
    push({.kind = Kind::call, .text = function.text, .items = arguments.items});
    return;
  }
  push({Kind::dictionary});
  // Python 2 gives the entries as a list of pairs.
  if (arguments.items.empty()) return;
  for (const PickleNode* pair : arguments.at(0).items) {
    add_to_top({&pair->at(0), &pair->at(1)});
    nodes_.emplace_back();  // It counts against the limit, since one list may serve many calls.
  }
}

}  // namespace halfstep::data
