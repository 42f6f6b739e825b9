// The handles by which a rule refers to its factors.
#pragma once

#include <initializer_list>
#include <span>

#include "base/small_vector.h"

namespace spmd {

// A handle on a factor, or on a product of factors, of one builder.
struct Factor {
  int id;
  friend bool operator==(const Factor&, const Factor&) = default;
};

// A list of dims. Braces concatenate: `{batch, k}` is the batch factors followed by k.
class Factors : public SmallVector<Factor, 8> {
 public:
  using Base = SmallVector<Factor, 8>;
  struct Piece {
    Piece(const Factor& one) : first(&one), last(&one + 1) {}
    Piece(const Base& many) : first(many.begin()), last(many.end()) {}
    const Factor *first, *last;
  };

  Factors() {}
  Factors(Base factors) : Base(std::move(factors)) {}
  Factors(std::initializer_list<Piece> pieces) {
    for (const Piece& piece : pieces) append(std::span(piece.first, piece.last));
  }

  // Copies with one dim replaced, removed or added.
  Factors With(int dim, Factor factor) const { return {slice(0, dim), factor, from(dim + 1)}; }
  Factors Without(int dim) const { return {slice(0, dim), from(dim + 1)}; }
  Factors Inserting(int dim, Factor factor) const { return {slice(0, dim), factor, from(dim)}; }
};

}  // namespace spmd
