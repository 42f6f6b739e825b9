// Each mesh axis has to get from one role to another, and each pair of roles has its step:
//
//   from \ to    replicated   cut              partial
//   replicated                slice            to_partial
//   cut          all_gather   all_to_all       to_partial
//   partial      all_reduce   reduce_scatter   (all_reduce, then to_partial, if the op differs)
//
// If all cuts are even and no axis waits for the place of another, the best order is fixed: shrink
// the shard first and grow it last. Otherwise a depth-first search tries the other orders.
#include "layout/reshard.h"

#include <algorithm>
#include <limits>

namespace spmd {
namespace {

// Routes beyond this many steps tried are left unexplored, which takes more than five axes.
constexpr int kSearchBudget = 2000;

class Router {
 public:
  Router(const TensorType& type, const Layout& from, const Layout& to, const Mesh& mesh,
         std::vector<ReshardStep>* steps)
      : type_(type), mesh_(mesh), goal_(to), best_steps_(steps) {
    Layout start = from;
    if (!mesh.unit_axes().empty()) {
      start.Erase(mesh.unit_axes());
      goal_.Erase(mesh.unit_axes());
    }
    for (const Layout* layout : {&start, &goal_}) {
      for (const Cut& cut : layout->cuts) {
        if (!IsEven({&cut, 1}, type.shape[cut.dim], mesh)) uneven_dims_ |= uint64_t{1} << cut.dim;
      }
    }
    Visit({start, {}, StepKind::kSlice});
  }

  Traffic traffic() const { return best_; }

 private:
  // A layout on the way, with the cost and the kind of the step that reached it.
  struct State {
    const Layout& layout;
    Traffic spent;
    StepKind last;
    const State* start = nullptr;  // The state that the step began from.
  };

  bool IsUneven(int dim) const { return uneven_dims_ >> dim & 1; }

  bool DimFits(const Layout& layout, int dim) const {
    const std::span<const Cut> cuts = layout.CutsOf(dim);
    if (type_.shape[dim] >= 0) return Fits(cuts, type_.shape[dim], mesh_);
    return IsContiguous(cuts, mesh_);
  }

  // Uneven chunks nest only one way, so such a dim must be built up from the outside in.
  bool LeadsToGoal(const Layout& layout, const Cut& last) const {
    const std::span<const Cut> cuts = layout.CutsOf(last.dim), goal = goal_.CutsOf(last.dim);
    const auto matched = std::ranges::mismatch(cuts, goal).in1;
    return std::find(cuts.begin(), matched, last) != matched;
  }

  AxisSet UnsettledAxes(const Layout& layout) const {
    AxisSet axes = DifferingAxes(layout, goal_);
    for (const Cut& cut : layout.cuts) {
      if (IsUneven(cut.dim) && !LeadsToGoal(layout, cut)) axes.add(cut.axis);
    }
    return axes;
  }

  // Adds the goal's cuts over those of `axes` whose place is free, and returns them.
  AxisSet AddGoalCuts(Layout& layout, AxisSet axes) const {
    AxisSet added;
    for (const Cut& cut : goal_.cuts) {
      if (!axes.contains(cut.axis)) continue;
      Layout finer = layout;
      finer.Insert(cut, mesh_);
      const bool fits = IsUneven(cut.dim)
                            ? LeadsToGoal(finer, cut) && finer.CutsOf(cut.dim).back() == cut &&
                                  !layout.cuts.contains(cut)
                            : DimFits(finer, cut.dim);
      if (!fits) continue;
      layout = std::move(finer);
      added.add(cut.axis);
    }
    return added;
  }

  // Removes the cuts over those of `axes` that can go, and returns them.
  AxisSet RemoveCuts(Layout& layout, AxisSet axes) const {
    AxisSet removed;
    for (int i = layout.cuts.size() - 1; i >= 0; --i) {
      const Cut cut = layout.cuts[i];
      if (!axes.contains(cut.axis)) continue;
      const bool is_innermost = layout.CutsOf(cut.dim).back() == cut;
      layout.cuts.erase(i);
      if (is_innermost || DimFits(layout, cut.dim)) {
        removed.add(cut.axis);
      } else {
        layout.cuts.insert(i, cut);
      }
    }
    return removed;
  }

  // Adds cuts over `axes` inside the others on the dims that `model` has them on.
  bool Park(Layout& layout, AxisSet axes, const Layout& model) const {
    for (const Cut& cut : model.cuts) {
      if (!axes.contains(cut.axis)) continue;
      const Cut parked = {cut.dim, cut.axis, Pieces(layout.CutsOf(cut.dim), mesh_)};
      layout.Insert(parked, mesh_);
      if (!DimFits(layout, cut.dim)) return false;
    }
    return true;
  }

  // Whether the layouts make the same shards, and differ only in who holds which.
  bool HaveSameShards(const Layout& a, const Layout& b) const {
    for (int dim = 0; dim < a.rank; ++dim) {
      if (Spans(a, dim) != Spans(b, dim)) return false;
    }
    return true;
  }

  // Where each group of adjacent cuts begins and ends. Uneven cuts do not merge.
  Ints Spans(const Layout& layout, int dim) const {
    const std::span<const Cut> cuts = layout.CutsOf(dim);
    const bool merges = IsEven(cuts, type_.shape[dim], mesh_);
    Ints bounds;
    for (const Cut& cut : cuts) {
      if (merges && !bounds.empty() && bounds.back() == cut.blocks) {
        bounds.pop_back();
      } else {
        bounds.push_back(cut.blocks);
      }
      bounds.push_back(cut.blocks * mesh_.size(cut.axis));
    }
    return bounds;
  }

  // Each move returns whether it was possible.
  bool Go(const State& at, StepKind kind, AxisSet axes, const Layout& next) {
    if (axes.empty()) return false;
    // All-gathers in a row run as one.
    const bool merges = kind == StepKind::kAllGather && at.last == kind;
    const State& start = merges ? *at.start : at;
    const AxisSet all_axes = merges ? start.layout.cut_axes() - next.cut_axes() : axes;
    Traffic spent = start.spent;
    spent += {EstimateBytes(kind, all_axes, start.layout, next, type_, mesh_), IsCollective(kind)};
    if (best_steps_) path_.push_back({kind, axes, at.layout, next});
    Visit({next, spent, kind, &start});
    if (best_steps_) path_.pop_back();
    return true;
  }

  bool Slice(const State& at, AxisSet axes) {
    if (axes.empty()) return false;
    Layout next = at.layout;
    const AxisSet added = AddGoalCuts(next, axes);
    return Go(at, StepKind::kSlice, added, next);
  }

  bool ReduceScatter(const State& at, AxisSet axes) {
    if (axes.empty()) return false;
    Layout next = at.layout;
    const AxisSet added = AddGoalCuts(next, axes);
    next.SetPartial(next.partial - added, next.op);
    return Go(at, StepKind::kReduceScatter, added, next);
  }

  bool AllReduce(const State& at, AxisSet axes) {
    if (axes.empty()) return false;
    Layout next = at.layout;
    next.Erase(axes);
    return Go(at, StepKind::kAllReduce, axes, next);
  }

  bool AllGather(const State& at, AxisSet axes) {
    if (axes.empty()) return false;
    Layout next = at.layout;
    const AxisSet removed = RemoveCuts(next, axes);
    return Go(at, StepKind::kAllGather, removed, next);
  }

  // The old and new cuts must be able to coexist, so that every pair of ranks trades one piece.
  bool AllToAll(const State& at, AxisSet axes) {
    while (!axes.empty()) {
      Layout both = at.layout, next = at.layout;
      const AxisSet movable = AddGoalCuts(both, axes) & RemoveCuts(next, axes);
      if (movable == axes) {
        return AddGoalCuts(next, axes) == axes && Go(at, StepKind::kAllToAll, axes, next);
      }
      axes = movable;
    }
    return false;
  }

  bool ToPartial(const State& at, AxisSet axes) {
    if (axes.empty() || (!at.layout.partial.empty() && at.layout.op != goal_.op)) return false;
    Layout next = at.layout;
    const AxisSet uncut = axes - at.layout.cut_axes();
    const AxisSet changed = uncut | RemoveCuts(next, axes);
    next.SetPartial(next.partial | changed, goal_.op);
    return Go(at, StepKind::kToPartial, changed, next);
  }

  // Hands whole shards round so that `axes` reach their goal. To make the shards match, axes that
  // are still to be sliced or gathered may be parked inside the other cuts.
  void Permute(const State& at, AxisSet axes) {
    const AxisSet entering = axes - at.layout.cut_axes(), leaving = axes - goal_.cut_axes();
    for (const bool park_entering : {false, true}) {
      for (const bool park_leaving : {false, true}) {
        if ((park_entering && entering.empty()) || (park_leaving && leaving.empty())) continue;
        Layout before = at.layout, after = at.layout;
        after.Erase(axes);
        if (AddGoalCuts(after, axes) != axes - leaving) return;
        if (park_entering && !Park(before, entering, goal_)) continue;
        if (park_leaving && !Park(after, leaving, at.layout)) continue;
        const AxisSet moved = DifferingAxes(before, after);
        if (moved.empty() || !HaveSameShards(before, after)) continue;
        const bool records_slice = park_entering && best_steps_;
        if (records_slice) path_.push_back({StepKind::kSlice, entering, at.layout, before});
        Go({before, at.spent, StepKind::kSlice}, StepKind::kPermute, moved, after);
        if (records_slice) path_.pop_back();
      }
    }
  }

  void Visit(const State& at) {
    const Layout& layout = at.layout;
    if (at.spent >= best_ || (++visits_ > kSearchBudget && found_)) return;
    if (layout == goal_) return Arrive(at.spent);

    const AxisSet unsettled = UnsettledAxes(layout);
    const AxisSet cut = layout.cut_axes() & unsettled, partial = layout.partial & unsettled;
    const AxisSet to_cut = goal_.cut_axes() & unsettled, to_partial = goal_.partial & unsettled;
    if (Slice(at, to_cut - cut - partial)) return;

    // If no axis waits for the place of another, take the first step of the fixed order that
    // applies. With even cuts, no other route is better.
    Layout with_goal_cuts = layout;
    if (AddGoalCuts(with_goal_cuts, to_cut) == to_cut) {
      const bool has_stepped = ReduceScatter(at, partial & to_cut) || AllToAll(at, cut & to_cut) ||
                               AllReduce(at, partial - to_cut) ||
                               AllGather(at, cut - to_cut - to_partial) ||
                               ToPartial(at, to_partial);
      if (has_stepped && !uneven_dims_) return;
    }

    // Ties go to the earlier move.
    AllGather(at, cut);
    ReduceScatter(at, partial & to_cut);
    AllToAll(at, cut & to_cut);
    AllReduce(at, partial - to_cut);
    if (!(partial & to_cut).empty()) AllReduce(at, partial);
    ToPartial(at, cut & to_partial);
    if (cut.size() > 1) {
      for (int axis : cut) AllGather(at, AxisSet::Of(axis));
    }
    if (at.last != StepKind::kPermute) Permute(at, (cut | to_cut) - partial);
  }

  void Arrive(Traffic spent) {
    best_ = spent;
    found_ = true;
    if (!best_steps_) return;
    best_steps_->clear();
    for (const ReshardStep& step : path_) {
      ReshardStep* previous = best_steps_->empty() ? nullptr : &best_steps_->back();
      if (previous && previous->kind == StepKind::kAllGather && step.kind == previous->kind) {
        previous->axes |= step.axes;
        previous->to = step.to;
      } else {
        best_steps_->push_back(step);
      }
    }
  }

  const TensorType& type_;
  const Mesh& mesh_;
  Layout goal_;
  uint64_t uneven_dims_ = 0;  // Cut unevenly at either end, or cut and of unknown size.
  Traffic best_ = {std::numeric_limits<double>::infinity(), 0};
  bool found_ = false;
  int visits_ = 0;
  std::vector<ReshardStep> path_;
  std::vector<ReshardStep>* best_steps_;
};

// The table's one step, if a single axis changes and shares no dim. This is the usual case.
std::optional<StepKind> DirectStep(const TensorType& type, const Layout& from, const Layout& to,
                                   AxisSet axes, const Mesh& mesh) {
  if (axes.size() != 1 || !mesh.unit_axes().empty()) return std::nullopt;
  const int axis = *axes.begin();
  const Cut *before = from.Find(axis), *after = to.Find(axis);
  for (const Layout* layout : {&from, &to}) {
    for (const Cut& cut : layout->cuts) {
      const bool shares = (before && before->dim == cut.dim && *before != cut) ||
                          (after && after->dim == cut.dim && *after != cut);
      if (shares || !IsEven({&cut, 1}, type.shape[cut.dim], mesh)) return std::nullopt;
    }
  }
  if (to.partial.contains(axis)) {
    return from.partial.contains(axis) ? std::nullopt : std::optional(StepKind::kToPartial);
  }
  if (from.partial.contains(axis)) return after ? StepKind::kReduceScatter : StepKind::kAllReduce;
  if (!before) return StepKind::kSlice;
  return after ? StepKind::kAllToAll : StepKind::kAllGather;
}

}  // namespace

std::vector<ReshardStep> ReshardSteps(const TensorType& type, const Layout& from, const Layout& to,
                                      const Mesh& mesh) {
  std::vector<ReshardStep> steps;
  if (from == to) return steps;
  const AxisSet axes = DifferingAxes(from, to);
  if (const auto kind = DirectStep(type, from, to, axes, mesh)) return {{*kind, axes, from, to}};
  Router(type, from, to, mesh, &steps);
  return steps;
}

Traffic ReshardTraffic(const TensorType& type, const Layout& from, const Layout& to,
                       const Mesh& mesh) {
  if (from == to) return {};
  const AxisSet axes = DifferingAxes(from, to);
  if (const auto kind = DirectStep(type, from, to, axes, mesh)) {
    return {EstimateBytes(*kind, axes, from, to, type, mesh), IsCollective(*kind)};
  }
  return Router(type, from, to, mesh, nullptr).traffic();
}

}  // namespace spmd
