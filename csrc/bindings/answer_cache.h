#pragma once

#include <vector>

#include "bindings/paddle_call.h"

namespace spmd::python {

// A call's arguments by value, as words. Types count: 1, 1.0 and True differ.
class CallKey {
 public:
  // `rule` and `version` tell whose call it is.
  CallKey(intptr_t rule, uint64_t version, const FastArguments& args);

  // False if the arguments are too long, or of a kind that a key cannot hold.
  bool is_complete() const { return is_complete_; }
  uint64_t hash() const { return hash_; }
  std::span<const int64_t> words() const { return {words_.data(), size_}; }

 private:
  // Each of these says whether it could add the whole value.
  bool AddAll(std::span<PyObject* const> values, int depth);
  bool AddSpec(const PySpec& spec);
  bool AddAttr(py::handle value, int depth);
  bool AddText(py::handle value);
  template <class... Words>
  bool AddWords(Words... words);

  bool HasRoomFor(size_t count) const { return count <= words_.size() - size_; }

  std::array<int64_t, 512> words_;
  size_t size_ = 0;
  uint64_t hash_ = 0;
  bool is_complete_;
};

// The latest answers, in a table of fixed size. The GIL guards it. An answer keeps its mesh alive,
// so the mesh's address in the key cannot come to mean another.
class AnswerCache {
 public:
  std::shared_ptr<const Answer> Find(const CallKey& key) const;
  // Keeps an answer the second time that it is offered, so calls that never recur cost little.
  void Offer(const CallKey& key, Answer&& answer);

 private:
  static constexpr int kBits = 13;
  struct Entry {
    std::vector<int64_t> key;
    Answer answer;
  };

  static size_t SlotOf(const CallKey& key) { return key.hash() >> (64 - kBits); }
  static uint16_t TagOf(const CallKey& key) { return static_cast<uint16_t>(key.hash() >> 32) | 1; }

  // A key has two slots. A tag marks the key last offered to each.
  std::array<uint16_t, 1 << kBits> tags_ = {};
  std::array<std::shared_ptr<const Entry>, 1 << kBits> entries_;
  unsigned evictions_ = 0;
};

}  // namespace spmd::python
