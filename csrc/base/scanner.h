#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace spmd {

// Whether `text` is one word: letters, digits and underscores, with no digit first.
bool IsWord(std::string_view text);

// Reads the tokens of a short text, skipping white space. Errors show the text and the place.
class Scanner {
 public:
  // `form` says what the text should be, such as `a layout like "[dp, _]"`.
  Scanner(std::string_view text, std::string_view form) : text_(text), rest_(text), form_(form) {}

  bool AtEnd();
  bool Sees(std::string_view token);
  bool Take(std::string_view token);
  std::string_view TakeWord();  // Empty if no word comes next.
  std::optional<int64_t> TakeInteger();

  void Expect(std::string_view token);
  void ExpectEnd();
  [[noreturn]] void FailExpected(std::string_view what);

  // Reads `item, item, ...` up to and including `close`. A trailing comma is allowed.
  template <class ReadItem>
  void ReadList(std::string_view close, const ReadItem& read_item) {
    while (!Take(close)) {
      read_item();
      if (!Take(",") && !Sees(close)) FailExpectedListEnd(close);
    }
  }

 private:
  void SkipSpace();
  [[noreturn]] void FailExpectedListEnd(std::string_view close);

  std::string_view text_, rest_, form_;
};

}  // namespace spmd
