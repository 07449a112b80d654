#pragma once

#include "base/memory.h"
#include "ops/conv/blocks.h"
#include "ops/copy.h"

namespace torch_ext {

// Where a box goes. `first` is the offset of channel 0 of its first pixel.
template <class F>
struct Destination {
  const typename F::Epilogue& epilogue;
  const Layout& layout;
  int64_t first;
  bool in_cache = false;
};

// Where kernels write one box of outputs. They write channels-last, so any other layout is written to
// scratch first, and transposed by flush(). That also applies a slow activation while the box is in cache, in one
// long loop, since a tile would have to spill its registers for it.
template <class F>
class OutputBlock {
 public:
  // `first` is the offset of the box's first pixel in the output.
  OutputBlock(const typename F::Epilogue& epilogue, const Layout& layout, int64_t first, const Extents& extents,
              Range channels)
      : final_(epilogue),
        epilogue_(epilogue),
        layout_(layout),
        first_(first),
        extents_(extents),
        channels_(channels),
        staged_(layout.channel_stride != 1),
        strides_(staged_ ? dense_strides(extents, channels.size()) : layout.strides),
        memory_(staged_ ? volume(extents) * channels.size() : 0) {
    if (staged_) epilogue_.output = memory_.data();
    if constexpr (!F::kInteger) {
      const bool is_cached = volume(extents) * channels.size() * int64_t{sizeof(float)} <= share_of_l2(0.5);
      const ActivationKind kind = epilogue.activation.kind;
      if (is_cached && is_smooth(kind) && !is_applied_in_registers(kind)) epilogue_.activation = {};
    }
  }

  const typename F::Epilogue* epilogue() const { return &epilogue_; }
  bool staged() const { return staged_; }
  const Extents& strides() const { return strides_; }
  // The offset that channel 0 of the first pixel has.
  int64_t origin() const { return staged_ ? -channels_.begin : first_; }

  void flush(const Context& context) const {
    if constexpr (std::is_same_v<typename F::Epilogue, FloatEpilogue<float>>) {
      if (epilogue_.activation.kind != final_.activation.kind) activate(context);
    }
    if (!staged_) return;
    with_output(final_, [&]<class T>(T* output) {
      const int64_t run = layout_.channel_run;
      for (int64_t c = channels_.begin, count = 0; c < channels_.end; c += count) {
        count = run == 1 ? channels_.size() : smaller(run - c % run, channels_.end - c);
        copy_pixels(context, reinterpret_cast<const T*>(memory_.data()) + (c - channels_.begin), {strides_, 1},
                    output + first_ + c / run * layout_.channel_stride + c % run,
                    run == 1 ? layout_ : Layout{layout_.strides}, extents_, count);
      }
    });
  }

 private:
  void activate(const Context& context) const {
    Extents extents = extents_;
    if (strides_[kHeight] == extents[kWidth] * strides_[kWidth]) extents[kWidth] *= std::exchange(extents[kHeight], 1);
    const bool is_dense = strides_[kWidth] == channels_.size();
    for_each_row(extents, [&](const Extents& row) {
      context.rows().activate({epilogue_.output + (origin() + channels_.begin + offset_of(row, strides_)),
                               strides_[kWidth], is_dense ? 1 : extents[kWidth],
                               channels_.size() * (is_dense ? extents[kWidth] : 1), final_.activation});
    });
  }

  const typename F::Epilogue& final_;
  typename F::Epilogue epilogue_;
  Layout layout_;
  int64_t first_;
  Extents extents_;
  Range channels_;
  bool staged_;
  Extents strides_;
  Scratch<typename F::Sum> memory_;
};

}  // namespace torch_ext
