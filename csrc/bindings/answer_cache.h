#pragma once

#include <vector>

#include "bindings/paddle_call.h"

namespace spmd::python {

// A call's arguments by value, as words. Types count: 1, 1.0 and True differ.
class CallKey {
 public:
  CallKey() {}
  void AddWord(int64_t word) { words_.push_back(word); }
  // Says whether the value is of a kind that a key can hold.
  bool Add(py::handle value, int depth = 0);

  // Call it after the last word.
  void Seal() {
    uint64_t hash = 0;
    for (int64_t word : words_) hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
    hash_ = hash;
  }
  uint64_t hash() const { return hash_; }
  std::span<const int64_t> words() const { return words_; }

 private:
  void Add(const PySpec& spec);

  SmallVector<int64_t, 64> words_;
  uint64_t hash_ = 0;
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
