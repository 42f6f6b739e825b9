#pragma once

#include <vector>

#include "bindings/types.h"

namespace spmd::python {

// What infer_forward or infer_backward returns.
struct Answer {
  static constexpr int kSingle = -1;

  MeshPtr mesh;
  SmallVector<Layout, 4> layouts;  // The inputs', then the outputs'.
  SmallVector<int, 4> nesting;     // For each input argument: kSingle, or the length of its list.

  py::tuple ToPython() const;
};

// A call's arguments by value, as words. Types count: 1, 1.0 and True differ.
class CallKey {
 public:
  void AddWord(int64_t word) {
    words_.push_back(word);
    hash_ = (hash_ ^ word) * 0x9E3779B97F4A7C15 + (hash_ >> 29);
  }
  // Says whether the value is of a kind that a key can hold.
  bool Add(py::handle value, int depth = 0);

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
  const Answer* Find(const CallKey& key) const;
  void Store(const CallKey& key, Answer answer);

 private:
  static constexpr int kBits = 12;
  struct Entry {
    std::vector<int64_t> key;
    Answer answer;
  };

  static size_t SlotOf(const CallKey& key) { return key.hash() >> (64 - kBits); }

  std::vector<Entry> entries_ = std::vector<Entry>(1 << kBits);
};

}  // namespace spmd::python
