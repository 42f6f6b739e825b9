#pragma once

#include <stdexcept>

#include "base/strings.h"

namespace spmd {

// A bad or impossible request.
class ShardingError : public std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// An argument of the wrong type.
class TypeError : public std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// An op name that has no rule.
class UnknownOpError : public std::invalid_argument {
  using invalid_argument::invalid_argument;
};

template <class Error = ShardingError, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(const Parts&... parts) {
  throw Error(Cat(parts...));
}

// Runs `body`, and leads any error with `where()`, which is evaluated only then.
template <class Where, class Body>
decltype(auto) InContext(const Where& where, const Body& body) {
  try {
    return body();
  } catch (const ShardingError& error) {
    Fail(where(), ": ", error.what());
  } catch (const TypeError& error) {
    Fail<TypeError>(where(), ": ", error.what());
  }
}

}  // namespace spmd
