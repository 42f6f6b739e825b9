#include "base/scanner.h"

#include <charconv>

#include "base/error.h"

namespace spmd {
namespace {

bool IsDigit(char c) { return c >= '0' && c <= '9'; }

// Bytes past ASCII count as letters, so that names in any script are words.
bool IsLetter(unsigned char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c >= 0x80;
}

size_t WordLength(std::string_view text) {
  size_t length = 0;
  while (length < text.size() && (IsLetter(text[length]) || (length && IsDigit(text[length])))) {
    ++length;
  }
  return length;
}

}  // namespace

bool IsWord(std::string_view text) { return !text.empty() && WordLength(text) == text.size(); }

void Scanner::SkipSpace() {
  rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t\r\n")));
}

bool Scanner::AtEnd() {
  SkipSpace();
  return rest_.empty();
}

bool Scanner::Sees(std::string_view token) {
  SkipSpace();
  return rest_.starts_with(token);
}

bool Scanner::Take(std::string_view token) {
  if (!Sees(token)) return false;
  rest_.remove_prefix(token.size());
  return true;
}

std::string_view Scanner::TakeWord() {
  SkipSpace();
  const std::string_view word = rest_.substr(0, WordLength(rest_));
  rest_.remove_prefix(word.size());
  return word;
}

std::optional<int64_t> Scanner::TakeInteger() {
  SkipSpace();
  int64_t value = 0;
  const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
  if (error == std::errc::result_out_of_range) {
    FailExpected("a number that does not overflow 64 bits");
  }
  if (error != std::errc()) return std::nullopt;
  rest_.remove_prefix(end - rest_.data());
  return value;
}

void Scanner::Expect(std::string_view token) {
  if (!Take(token)) FailExpected(Quote(token));
}

void Scanner::ExpectEnd() {
  if (!AtEnd()) FailExpected("the end of the text");
}

void Scanner::FailExpected(std::string_view what) {
  const std::string place = AtEnd() ? "at the end" : Cat("at ", Quote(rest_));
  Fail("cannot read ", Quote(text_), " as ", form_, ": expected ", what, " ", place, ".");
}

void Scanner::FailExpectedListEnd(std::string_view close) {
  FailExpected(Cat("\",\" or ", Quote(close)));
}

}  // namespace spmd
