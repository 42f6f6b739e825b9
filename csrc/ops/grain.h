// If the lengths of all pieces of a dim are multiples of g, the dim is [length / g, g] in each, and
// g can be cut: a strided cut of the whole is a cut of every piece. That is how a fused QKV weight
// is cut.
#pragma once

#include <numeric>

#include "ops/common.h"

namespace spmd {

// The inner factor that pieces of these lengths share.
class Grain {
 public:
  Grain(SignatureBuilder& sig, const Ints& lengths) : sig_(sig) {
    for (int64_t length : lengths) size_ = length < 0 ? 1 : std::gcd(size_, length);
    if (size_ <= 1 || lengths.contains(kUnknownSize)) size_ = 1;
    factor_ = size_ == 1 ? sig.Whole(1) : sig.Map("grain", size_);
  }

  Factor Dim(int64_t length) const {
    if (length <= 0) {
      return sig_.Product({sig_.Whole(length), size_ == 1 ? sig_.Whole(1) : factor_});
    }
    return sig_.Product({sig_.Whole(length / size_), factor_});
  }

  // Gives each rank its share of an attr that holds a length or a position.
  void Scale(std::string_view param, int64_t value) const {
    sig_.Bind(param, [factor = factor_, count = value / size_](const Shard& shard) {
      return count * shard.size(factor);
    });
  }

 private:
  SignatureBuilder& sig_;
  int64_t size_ = 0;
  Factor factor_;
};

// A stock kernel would take the pieces at their global lengths.
inline constexpr PaddlePolicy kGrainPolicy = {.cuts = {{"grain", kReshard}}};

}  // namespace spmd
