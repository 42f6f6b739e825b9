#include "bindings/answer_cache.h"

#include <bit>

namespace spmd::python {
namespace {

constexpr int kDeepestNesting = 3;
constexpr int kLongestKey = 512;

enum Tag : int64_t { kNone, kFalse, kTrue, kInt, kFloat, kStr, kList, kDict, kSpec };

}  // namespace

void CallKey::Add(const PySpec& spec) {
  const Layout& layout = spec.attr.layout;
  AddWord(kSpec | spec.type.rank() << 8 | layout.rank << 16 | layout.cuts.size() << 24 |
          static_cast<int64_t>(spec.type.dtype) << 32 | static_cast<int64_t>(layout.op) << 40 |
          static_cast<int64_t>(layout.partial.bits()) << 44);
  AddWord(reinterpret_cast<intptr_t>(spec.attr.mesh.get()));
  words_.append(spec.type.shape);
  for (const Cut& cut : layout.cuts) {
    AddWord(cut.dim << 8 | cut.axis);
    AddWord(cut.blocks);
  }
}

bool CallKey::Add(py::handle value, int depth) {
  PyObject* object = value.ptr();
  if (depth > kDeepestNesting || words_.size() > kLongestKey) return false;
  if (const PySpec* spec = As<PySpec>(value)) {
    Add(*spec);
  } else if (PyBool_Check(object) || value.is_none()) {
    AddWord(value.is_none() ? kNone : object == Py_True ? kTrue : kFalse);
  } else if (PyLong_CheckExact(object)) {
    int overflow = 0;
    AddWord(kInt);
    AddWord(PyLong_AsLongLongAndOverflow(object, &overflow));
    return !overflow;
  } else if (PyFloat_CheckExact(object)) {
    AddWord(kFloat);
    AddWord(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
  } else if (PyUnicode_CheckExact(object)) {
    if (PyUnicode_GET_LENGTH(object) > kLongestKey) return false;
    const std::string_view text = ToText(value, "a str argument");
    AddWord(kStr | std::ssize(text) << 8);
    for (size_t at = 0; at < text.size(); at += sizeof(int64_t)) {
      int64_t word = 0;
      text.copy(reinterpret_cast<char*>(&word), sizeof(word), at);
      AddWord(word);
    }
  } else if (IsListOrTuple(value)) {
    const std::span<PyObject*> items(PySequence_Fast_ITEMS(object),
                                     PySequence_Fast_GET_SIZE(object));
    AddWord(kList | std::ssize(items) << 8);
    return std::ranges::all_of(items, [&](py::handle item) { return Add(item, depth + 1); });
  } else if (PyDict_CheckExact(object)) {
    AddWord(kDict | PyDict_GET_SIZE(object) << 8);
    for (const auto& [name, item] : py::reinterpret_borrow<py::dict>(value)) {
      if (!Add(name, depth + 1) || !Add(item, depth + 1)) return false;
    }
  } else {
    return false;
  }
  return true;
}

std::shared_ptr<const Answer> AnswerCache::Find(const CallKey& key) const {
  for (size_t slot : {SlotOf(key), SlotOf(key) ^ 1}) {
    const auto& entry = entries_[slot];
    if (tags_[slot] == TagOf(key) && entry && std::ranges::equal(entry->key, key.words())) {
      return {entry, &entry->answer};
    }
  }
  return nullptr;
}

void AnswerCache::Offer(const CallKey& key, Answer&& answer) {
  for (size_t slot : {SlotOf(key), SlotOf(key) ^ 1}) {
    if (tags_[slot] != TagOf(key)) continue;
    entries_[slot] = std::make_shared<const Entry>(
        Entry{{key.words().begin(), key.words().end()}, std::move(answer)});
    return;
  }
  size_t slot = SlotOf(key);
  if (tags_[slot] != 0) slot ^= tags_[slot ^ 1] == 0 ? 1 : ++evictions_ & 1;
  tags_[slot] = TagOf(key);
}

}  // namespace spmd::python
