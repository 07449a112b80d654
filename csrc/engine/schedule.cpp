#include "engine/schedule.h"

#include <algorithm>
#include <utility>

namespace torch_ext::engine {
namespace {

constexpr int64_t kLookAhead = 16;            // stages that are searched for one to run beside a small one
constexpr int64_t kSmallestReused = 4 << 10;  // bytes; reusing less would only make small branches wait for each other
constexpr int64_t kMostTenants = 1024;        // that are searched for a gap, so that planning stays linear

bool reads_result_of(const Stage& reader, const Stage& writer) {
  bool found = false;
  reader.each_read([&](int64_t buffer) { found |= buffer == writer.output.buffer; });
  return found;
}

// A stage too small to split leaves the other threads idle, so one from another branch is moved up beside it.
void pair_small_stages(std::vector<Stage>& stages) {
  const auto is_small = [](const Stage& stage) { return stage.layer->threads == 1; };
  for (auto stage = stages.begin(); stages.end() - stage > 2; ++stage) {
    if (!is_small(*stage) || !reads_result_of(stage[1], *stage)) continue;
    for (auto other = stage + 2; other != stages.end() && other - stage < kLookAhead; ++other) {
      const auto feeds_it = [&](const Stage& writer) { return reads_result_of(*other, writer); };
      if (!is_small(*other) || std::any_of(stage, other, feeds_it)) continue;
      std::rotate(stage + 1, other, other + 1);
      ++stage;
      break;
    }
  }
}

// Gives out the lowest free offset, so that layer after layer reuses the same few, warm addresses.
class ArenaLayout {
 public:
  struct Slot {
    int64_t offset;
    int64_t free_after;  // that many stages
  };

  Slot take(int64_t bytes, Range life) {
    if (std::ssize(tenants_) == kMostTenants) give_up_lower_half();
    int64_t offset = floor_;
    for (const Tenant& tenant : tenants_) {  // in the order of their offsets
      if (tenant.until > life.begin && tenant.bytes.begin < offset + bytes) offset = larger(offset, tenant.bytes.end);
    }
    int64_t free_after = 0;
    for (const Tenant& tenant : tenants_) {
      if (tenant.bytes.begin < offset + bytes && tenant.bytes.end > offset)
        free_after = larger(free_after, tenant.until);
    }
    // Whoever comes after this one waits for it, and so for all that it covers.
    std::erase_if(tenants_,
                  [&](const Tenant& old) { return old.bytes.begin >= offset && old.bytes.end <= offset + bytes; });
    const auto later =
        std::ranges::find_if(tenants_, [&](const Tenant& tenant) { return tenant.bytes.begin > offset; });
    tenants_.insert(later, {{offset, offset + bytes}, life.end});
    size_ = larger(size_, offset + bytes);
    return {offset, free_after};
  }

  int64_t size() const { return size_; }

 private:
  struct Tenant {
    Range bytes;
    int64_t until;
  };

  void give_up_lower_half() {
    const auto middle = tenants_.begin() + kMostTenants / 2;
    for (auto tenant = tenants_.begin(); tenant != middle; ++tenant) floor_ = larger(floor_, tenant->bytes.end);
    tenants_.erase(tenants_.begin(), middle);
  }

  std::vector<Tenant> tenants_;
  int64_t floor_ = 0;  // nothing below it is given out again
  int64_t size_ = 0;
};

}  // namespace

std::vector<Range> lifetimes(const Plan& plan) {
  std::vector<Range> lives(plan.first_temporary() + plan.temporaries.size(), {INT64_MAX, 0});
  for (int64_t index = 0; index < std::ssize(plan.stages); ++index) {
    const auto use = [&](int64_t buffer) { lives[buffer] = {smaller(lives[buffer].begin, index), index + 1}; };
    plan.stages[index].each_read(use);
    use(plan.stages[index].output.buffer);
  }
  return lives;
}

void schedule(Plan& plan) {
  pair_small_stages(plan.stages);
  lay_out_arena(plan);
}

void lay_out_arena(Plan& plan) {
  const std::vector<Range> lives = lifetimes(plan);
  std::vector<int64_t> written_after(lives.size());
  std::vector<int64_t> free_after(lives.size());
  ArenaLayout large;
  int64_t small_bytes = 0;
  std::vector<Plan::Temporary*> reused;
  for (int64_t index = 0; index < std::ssize(plan.stages); ++index) {
    Stage& stage = plan.stages[index];
    const int64_t buffer = stage.output.buffer;
    if (buffer >= plan.first_temporary() && written_after[buffer] == 0) {
      Plan::Temporary& temporary = plan.temporaries[buffer - plan.first_temporary()];
      if (temporary.room < kSmallestReused) {
        temporary.offset = std::exchange(small_bytes, small_bytes + round_up(temporary.room, kCacheLine));
      } else {
        const ArenaLayout::Slot slot = large.take(round_up(temporary.room, kCacheLine), lives[buffer]);
        temporary.offset = slot.offset;
        free_after[buffer] = slot.free_after;
        reused.push_back(&temporary);
      }
    }
    stage.waits_for = free_after[buffer];
    stage.each_read([&](int64_t read) { stage.waits_for = larger(stage.waits_for, written_after[read]); });
    written_after[buffer] = index + 1;
    plan.threads = larger(plan.threads, stage.layer->threads);
  }
  for (Plan::Temporary* temporary : reused) temporary->offset += small_bytes;
  plan.arena_bytes = small_bytes + large.size();
}

}  // namespace torch_ext::engine
