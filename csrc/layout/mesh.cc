#include "layout/mesh.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <unordered_map>

#include "base/hash.h"
#include "base/scanner.h"

namespace spmd {
namespace {

int64_t CountRanks(const Shape& shape) {
  if (shape.empty() || shape.size() > kMaxMeshAxes) {
    Fail("a mesh needs at least one axis and at most ", kMaxMeshAxes, ", got ", shape.size(), ".");
  }
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 1) {
      Fail("a mesh cannot be empty: each axis needs at least one rank, got the shape ", shape, ".");
    }
    if (size > kMaxMeshRanks / count) {
      Fail("the mesh shape ", shape, " is too large: a mesh has at most ", kMaxMeshRanks,
           " ranks.");
    }
    count *= size;
  }
  return count;
}

void CheckNames(const std::vector<std::string>& names, int ndim) {
  if (std::ssize(names) != ndim) {
    Fail("a ", ndim, "-D mesh needs ", Count(ndim, "name"), " in dim_names, got ", names.size(),
         ".");
  }
  for (const std::string& name : names) {
    if (!IsWord(name) || name == "_" || name == "None") {
      Fail(Quote(name),
           " cannot name a mesh axis: use letters, digits and underscores, as in \"tp\". ",
           "\"_\" and \"None\" stand for a whole dim.");
    }
    if (std::count(names.begin(), names.end(), name) > 1) {
      Fail("the mesh axis name ", Quote(name), " appears twice; names must be unique.");
    }
  }
}

MeshPtr Intern(MeshPtr mesh) {
  static std::mutex mutex;
  static std::unordered_multimap<size_t, std::weak_ptr<const Mesh>> live;
  static size_t sweep_at = 0;

  Hasher hasher;
  hasher.Add(std::hash<std::string>()(Cat(mesh->shape(), Join(mesh->names()))));
  for (int64_t rank : mesh->ranks()) hasher.Add(rank);
  const size_t hash = hasher.digest();

  const std::lock_guard lock(mutex);
  if (live.size() >= sweep_at) {
    std::erase_if(live, [](const auto& entry) { return entry.second.expired(); });
    sweep_at = 2 * live.size() + 16;
  }
  for (auto [entry, last] = live.equal_range(hash); entry != last; ++entry) {
    const MeshPtr known = entry->second.lock();
    if (known && known->shape() == mesh->shape() && known->names() == mesh->names() &&
        known->ranks() == mesh->ranks()) {
      return known;
    }
  }
  live.emplace(hash, mesh);
  return mesh;
}

}  // namespace

Mesh::Mesh(Shape shape, std::vector<int64_t> ranks, std::vector<std::string> names)
    : shape_(std::move(shape)), ranks_(std::move(ranks)), names_(std::move(names)) {
  const int64_t count = CountRanks(shape_);
  if (count != std::ssize(ranks_)) {
    Fail("a mesh of shape ", shape_, " has ", count, " ranks, got ", ranks_.size(), ".");
  }
  if (names_.empty()) {
    for (int axis = 0; axis < ndim(); ++axis) names_.push_back(Cat("d", axis));
  }
  CheckNames(names_, ndim());
  for (int axis : axes()) {
    if (size(axis) == 1) unit_axes_.add(axis);
  }

  positions_by_rank_.resize(count);
  std::iota(positions_by_rank_.begin(), positions_by_rank_.end(), 0);
  const auto rank_at = [&](int32_t position) { return ranks_[position]; };
  if (!std::ranges::is_sorted(ranks_)) std::ranges::sort(positions_by_rank_, {}, rank_at);
  if (const int64_t least = rank_at(positions_by_rank_[0]); least < 0) {
    Fail("a mesh's process ids cannot be negative, got ", least, ".");
  }
  const auto twin = std::ranges::adjacent_find(positions_by_rank_, {}, rank_at);
  if (twin != positions_by_rank_.end()) {
    Fail("process id ", rank_at(*twin), " appears twice in the mesh; ids must be unique.");
  }
}

MeshPtr Mesh::Create(Shape shape, std::vector<int64_t> ranks, std::vector<std::string> names) {
  return Intern(MeshPtr(new Mesh(std::move(shape), std::move(ranks), std::move(names))));
}

MeshPtr Mesh::Create(Shape shape, std::vector<std::string> names) {
  std::vector<int64_t> ranks(CountRanks(shape));
  std::iota(ranks.begin(), ranks.end(), 0);
  return Create(std::move(shape), std::move(ranks), std::move(names));
}

std::vector<std::string> Mesh::names(AxisSet axes) const {
  std::vector<std::string> names;
  for (int axis : axes) names.push_back(name(axis));
  return names;
}

int64_t Mesh::size(AxisSet axes) const {
  int64_t count = 1;
  for (int axis : axes) count *= size(axis);
  return count;
}

int Mesh::AxisNamed(std::string_view name) const {
  const auto found = std::ranges::find(names_, name);
  if (found == names_.end()) {
    Fail("mesh ", *this, " has no axis ", Quote(name), ".", Suggest(name, names_));
  }
  return static_cast<int>(found - names_.begin());
}

Coords Mesh::CoordsOf(int64_t rank) const {
  const auto found = std::ranges::lower_bound(positions_by_rank_, rank, {},
                                              [&](int32_t position) { return ranks_[position]; });
  if (found == positions_by_rank_.end() || ranks_[*found] != rank) {
    Fail("rank ", rank, " is not in mesh ", *this, ".");
  }
  Coords coords(ndim(), 0);
  int64_t position = *found;
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    coords[axis] = position % size(axis);
    position /= size(axis);
  }
  return coords;
}

std::vector<int64_t> Mesh::Group(int64_t rank, AxisSet axes) const {
  const Coords coords = CoordsOf(rank);
  std::vector<int64_t> members = {0};  // Positions, until the last step makes them ranks.
  for (int axis : this->axes()) {
    const int64_t first = axes.contains(axis) ? 0 : coords[axis];
    const int64_t last = axes.contains(axis) ? size(axis) : first + 1;
    std::vector<int64_t> extended;
    for (int64_t outer : members) {
      for (int64_t i = first; i < last; ++i) extended.push_back(outer * size(axis) + i);
    }
    members = std::move(extended);
  }
  for (int64_t& member : members) member = ranks_[member];
  return members;
}

void AppendTo(std::string& out, const Mesh& mesh) {
  constexpr size_t kRanksShown = 16;
  std::vector<std::string> parts;
  for (int axis : mesh.axes()) parts.push_back(Cat(mesh.name(axis), "=", mesh.size(axis)));
  out += Cat("(", Join(parts));
  const std::vector<int64_t>& ranks = mesh.ranks();
  if (ranks.back() + 1 != std::ssize(ranks) || !std::ranges::is_sorted(ranks)) {
    const Ints shown(ranks.begin(), ranks.begin() + std::min(ranks.size(), kRanksShown));
    out += Cat("; ranks ", Join(shown), ranks.size() > kRanksShown ? ", ..." : "");
  }
  out += ")";
}

}  // namespace spmd
