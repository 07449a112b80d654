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
// scratch first, and transposed by flush().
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
  }

  const typename F::Epilogue* epilogue() const { return &epilogue_; }
  bool staged() const { return staged_; }
  const Extents& strides() const { return strides_; }
  // The offset that channel 0 of the first pixel has.
  int64_t origin() const { return staged_ ? -channels_.begin : first_; }

  void flush(const Context& context) const {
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
