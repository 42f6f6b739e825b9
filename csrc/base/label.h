#pragma once

#include <array>

#include "base/error.h"

namespace spmd {

// A short name held in place, so that making and moving a signature allocates nothing.
class Label {
 public:
  static constexpr size_t kLongest = 47;

  Label() = default;
  Label(std::string_view text) : size_(static_cast<uint8_t>(text.size())) {
    if (text.size() > kLongest) {
      Fail("a name in a rule has at most ", kLongest, " bytes, got ", Quote(text), ".");
    }
    text.copy(chars_.data(), text.size());
  }

  std::string_view view() const { return {chars_.data(), size_}; }
  operator std::string_view() const { return view(); }
  friend bool operator==(const Label& a, const Label& b) { return a.view() == b.view(); }

 private:
  std::array<char, kLongest> chars_;
  uint8_t size_ = 0;
};

}  // namespace spmd
