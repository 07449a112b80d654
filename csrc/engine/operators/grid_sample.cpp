#include "ops/resize/grid_sample.h"

#include "engine/planner.h"

namespace torch_ext::engine {
namespace {

class GridSampleOperator final : public Operator {
 public:
  explicit GridSampleOperator(Fields& fields)
      : inputs_(fields.tensors("inputs", 2)),
        repeats_border_(fields.choice("padding_mode", {"zeros", "border"}) == 1),
        align_corners_(fields.flag("align_corners")) {}

  Shape infer(const Shapes& shapes) const override {
    const Shape images = shapes.require_floats(inputs_[0]), grid = shapes.require_floats(inputs_[1]);
    shapes.require(images.rank() == 4 && grid.rank() == 4, "it needs images and a 4-D grid, got ", images, " and ",
                   grid);
    shapes.require(equal(grid.sizes[0], images.sizes[0]) && equal(grid.sizes[3], 2),
                   "the grid must hold an x and a y for each image, got ", grid, " for ", images);
    shapes.require(at_least(images.sizes[2], 1) && at_least(images.sizes[3], 1), "an image has no pixels");
    return {Dtype::float32, {images.sizes[0], images.sizes[1], grid.sizes[1], grid.sizes[2]}};
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, order_with_last(4, 1));
  }

  void prepare(Planner& planner) const override {
    Tensor images = planner.read(inputs_[0]);
    if (images.strides[1] != 1) images = planner.read_rows(inputs_[0], 1);
    const Tensor grid = planner.read_dense(inputs_[1], contiguous_order(4));
    const Tensor& own = planner.write_rows(result, 1);
    const GridSample sample{.from = extents_of(images.sizes),
                            .to = extents_of(own.sizes),
                            .channels = own.sizes[1],
                            .input = images.layout(),
                            .output_stride = *own.row_stride(1),
                            .align_corners = align_corners_,
                            .repeats_border = repeats_border_};
    planner.add({prepare_grid_sample(planner.context(), sample), {images.address, grid.address}, {}, {}, own.address});
  }

 private:
  const Values inputs_;
  const bool repeats_border_, align_corners_;
};

const Registration<GridSampleOperator> kGridSample("grid_sample");

}  // namespace
}  // namespace torch_ext::engine
