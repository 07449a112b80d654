#include "bindings/guarded_allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "base/arithmetic.h"

namespace torch_ext {
namespace {

class GuardedAllocator final : public c10::Allocator {
 public:
  explicit GuardedAllocator(bool guard_before) : guard_before_(guard_before) {}

  c10::DataPtr allocate(size_t bytes) override {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = round_up(static_cast<int64_t>(bytes), page);
    const size_t total = usable + 2 * page;
    void* mapping = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    char* first = static_cast<char*>(mapping) + page;
    mprotect(first, usable, PROT_READ | PROT_WRITE);
    return c10::InefficientStdFunctionContext::makeDataPtr(
        guard_before_ ? first : first + usable - bytes, [=](void*) { munmap(mapping, total); }, c10::DeviceType::CPU);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  bool guard_before_;
};

std::atomic<c10::Allocator*> current{nullptr};

}  // namespace

void guard_outputs(const std::string& side) {
  static GuardedAllocator before(true);
  static GuardedAllocator after(false);
  TORCH_CHECK(side.empty() || side == "before" || side == "after", "torch_ext: no such side: ", side);
  current = side.empty() ? nullptr : side == "before" ? &before : &after;
}

c10::Allocator* guarded_allocator() { return current; }

Buffer guarded_buffer(int64_t bytes) {
  const auto owner = std::make_shared<c10::DataPtr>(guarded_allocator()->allocate(bytes));
  return {owner, owner->get()};
}

}  // namespace torch_ext
