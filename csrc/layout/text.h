// The text form of layouts and specs:
//
//   spec    = dtype "[" size ["@" cuts], ... "]" [partial]      f32[8@dp, ?, 24@(3,tp)]
//   layout  = "[" cuts | "_", ... "]" [partial]                 [(dp,tp), _]
//   cuts    = axis | "(" axis | blocks, ... ")"                 outermost first
//   partial = "{" op ":" axis, ... "}"                          {sum:dp,tp}
#pragma once

#include <string>
#include <string_view>

#include "layout/layout.h"

namespace spmd {

Spec ParseSpec(std::string_view text, const MeshPtr& mesh);

// The result is still to be checked against a shape.
Layout ParseLayout(std::string_view text, const Mesh& mesh);

// With no mesh, or for an axis that the mesh lacks, these write axis 2 as "#2".
std::string FormatLayout(const Layout& layout, const Mesh* mesh);
std::string FormatSpec(const TensorType& type, const Layout& layout, const Mesh* mesh);

// "tp", or "(dp,tp)".
std::string FormatAxes(AxisSet axes, const Mesh& mesh);

}  // namespace spmd
