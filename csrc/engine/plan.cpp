// Walks a program, and decides for each value where it lies, and for each step whether it joins its reader.
// A value is an address and strides, so slices and reshapes are views, and a concatenation's parts are made in place.
#include "engine/plan.h"

#include <utility>

#include "engine/layers.h"
#include "engine/schedule.h"
#include "ops/elementwise/relayout.h"

namespace torch_ext::engine {
namespace {

// Vector operations that pay for one more thread. The threads are awake already, and only the data must move.
constexpr double kWorkPerWaitingThread = 1'500;

constexpr int64_t kNone = -1;

struct Place {
  Address address;
  Layout layout;
};

struct Value {
  int64_t readers = 0;
  int64_t reader = kNone;  // the last one
  int64_t output = kNone;  // the buffer of the output that it had best be made in
  int64_t whole = kNone;   // or the concatenation,
  int64_t channel = 0;     // from this channel on
  bool waiting = false;    // for its reader, with which it may be fused
  bool made = false;       // early, together with an earlier one
  std::optional<Place> place, dense_copy;
};

class Planner {
 public:
  Planner(const Context& context, const Program& program, const std::vector<Shape<int64_t>>& shapes,
          const Weights& weights)
      : context_(context),
        steps_(program.steps),
        shapes_(shapes),
        layers_(context, program, shapes, weights),
        values_(steps_.size()) {
    plan_.inputs = program.inputs;
  }

  Plan run(const std::vector<TensorInfo>& inputs) {
    for (int64_t index = 0; index < std::ssize(steps_); ++index) note_readers(index);
    for (int64_t index = 0; index < std::ssize(steps_); ++index) {
      if (is_concatenation(index) && steps_[index].inputs.size() > 1) invite_parts(index);
    }
    int64_t buffer = 0;
    for (int64_t index = 0; index < std::ssize(steps_); ++index) {
      if (steps_[index].kind != Kind::input) continue;
      values_[index].place = {{buffer}, inputs[buffer].layout};
      ++buffer;
    }
    for (int64_t index = 0; index < std::ssize(steps_); ++index) {
      if (steps_[index].kind == Kind::output) {
        deliver(steps_[index].inputs[0], buffer++);
      } else if (steps_[index].kind != Kind::input && !values_[index].made) {
        values_[index].waiting = may_join_reader(index);
        if (!values_[index].waiting) make(index);
      }
    }
    return std::move(plan_);
  }

 private:
  // Where values lie.

  void note_readers(int64_t index) {
    const Step& step = steps_[index];
    for (const int64_t operand : step.operands()) {
      ++values_[operand].readers;
      values_[operand].reader = index;
    }
    if (step.kind != Kind::output) return;
    const Shape<int64_t>& shape = shapes_[index];
    const bool planar = step.planar[0] != 0 && shape.is_image();
    if (!planar || is_either_order(shape)) values_[step.inputs[0]].output = plan_.first_temporary();
    plan_.outputs.push_back({shape, planar});
  }

  static bool is_either_order(const Shape<int64_t>& image) {
    return image.sizes[1] == 1 || volume(extents_of(image)) == image.sizes[0];
  }

  bool is_concatenation(int64_t index) const { return layers_.only_copies(index); }

  // A part may be made inside the concatenation. So may a value whose slices all follow each other there.
  void invite_parts(int64_t whole) {
    const Numbers& parts = steps_[whole].inputs;
    int64_t channel = 0;
    for (size_t i = 0; i < parts.size(); channel += shapes_[parts[i++]].channels()) {
      int64_t value = parts[i];
      if (steps_[value].kind == Kind::slice) {
        value = steps_[value].inputs[0];
        int64_t covered = 0;
        for (size_t next = i; next < parts.size() && continues(parts[next], value, covered); ++next)
          covered = steps_[parts[next]].channels[1];
        if (covered < shapes_[value].channels()) continue;
      }
      if (values_[value].whole != kNone) continue;
      values_[value].whole = whole;
      values_[value].channel = channel;
    }
  }

  bool continues(int64_t part, int64_t value, int64_t channel) const {
    return steps_[part].kind == Kind::slice && steps_[part].inputs[0] == value && steps_[part].channels[0] == channel;
  }

  static Layout dense(const Shape<int64_t>& shape) { return {dense_strides(extents_of(shape), shape.channels())}; }
  Layout dense(int64_t value) const { return dense(shapes_[value]); }

  Layout planes(int64_t value) const {
    Layout layout{dense_strides(extents_of(shapes_[value]), 1)};
    layout.channel_stride = std::exchange(layout.strides[kBatch], layout.strides[kBatch] * shapes_[value].channels());
    return layout;
  }

  Place temporary(int64_t value, const Layout& layout) { return temporary(shapes_[value], layout); }
  Place temporary(const Shape<int64_t>& shape, const Layout& layout) {
    plan_.temporaries.push_back({elements_of(shape) * element_bytes(shape)});
    return {{plan_.first_temporary() + std::ssize(plan_.temporaries) - 1}, layout};
  }

  Place from_channel(Place place, int64_t value, int64_t channel) const {
    place.address.offset += channel * place.layout.channel_stride * element_bytes(shapes_[value]);
    return place;
  }

  // Where a value is to be made.
  Place destination(int64_t index) {
    Value& value = values_[index];
    if (value.place) return *value.place;
    if (value.output != kNone) return *(value.place = {{value.output}, dense(index)});
    if (value.whole != kNone) return *(value.place = from_channel(destination(value.whole), index, value.channel));
    return *(value.place = temporary(index, dense(index)));
  }

  // Where a value is, once it has been made.
  Place source(int64_t index) {
    if (std::exchange(values_[index].waiting, false)) make(index);
    return *values_[index].place;
  }

  Place dense_source(int64_t index) {
    const Place place = source(index);
    if (place.layout == dense(index)) return place;
    if (!values_[index].dense_copy) values_[index].dense_copy = copy(index, place, temporary(index, dense(index)));
    return *values_[index].dense_copy;
  }

  // With adjacent channels, and evenly spaced pixels.
  Place pixels_source(int64_t index) {
    const Place place = source(index);
    const Layout even{dense_strides(extents_of(shapes_[index]), place.layout.strides[kWidth])};
    return place.layout == even ? place : dense_source(index);
  }

  // Making values.

  void make(int64_t index) {
    const Step& step = steps_[index];
    const int64_t input = step.inputs[0];
    if (elements_of(shapes_[index]) == 0) {
      values_[index].place = temporary(index, dense(index));
    } else if (step.kind == Kind::slice) {
      values_[index].place = from_channel(source(input), index, step.channels[0]);
    } else if (step.kind == Kind::flatten && !is_either_order(shapes_[input])) {
      values_[index].place = {copy(input, source(input), temporary(input, planes(input))).address, dense(index)};
    } else if (step.kind == Kind::flatten || step.kind == Kind::unflatten) {
      values_[index].place = {dense_source(input).address, dense(index)};
    } else if (is_concatenation(index) && step.inputs.size() == 1) {
      values_[index].place = source(input);
    } else if (is_concatenation(index)) {
      gather_parts(index);
    } else if (!fuse_into(index) && !stack_projections(index) && !store_shuffled(index)) {
      make_alone(index);
    }
  }

  void gather_parts(int64_t whole) {
    int64_t channel = 0;
    for (const int64_t part : steps_[whole].inputs) {
      const Place from = source(part);
      const Place to = from_channel(destination(whole), whole, channel);
      if (from.address != to.address) copy(part, from, to);
      channel += shapes_[part].channels();
    }
  }

  void deliver(int64_t index, int64_t buffer) {
    const Place from = source(index);
    const bool planar = plan_.outputs[buffer - plan_.inputs].planar && !is_either_order(shapes_[index]);
    if (from.address.buffer != buffer) copy(index, from, {{buffer}, planar ? planes(index) : dense(index)});
  }

  Place copy(int64_t index, const Place& from, const Place& to) {
    const Shape<int64_t>& shape = shapes_[index];
    if (elements_of(shape) == 0) return to;
    Stage& stage = plan_.stages.emplace_back();
    stage.layer =
        prepare_relayout(context_, {extents_of(shape), shape.channels(), element_bytes(shape), from.layout, to.layout});
    stage.inputs = {from.address};
    stage.output = to.address;
    stage.name = steps_[index].name;
    stage.from = stage.to = shape;
    stage.bytes = 2 * bytes_of(index);
    return to;
  }

  void make_alone(int64_t index) {
    const Step& step = steps_[index];
    const int64_t input = step.inputs[0];
    Stage stage;
    const bool is_uniform = step.kind == Kind::pass && step.operands().size() == 1 && !step.has_vectors();
    const Value& value = values_[index];
    if (is_uniform && value.output == kNone && value.whole == kNone && source(input).layout == planes(input)) {
      // Such as quantizing the caller's image: any dense order will do, so it keeps its own.
      values_[index].place = temporary(index, planes(index));
      stage.inputs = {source(input).address};
      stage.output = value.place->address;
      stage.layer = layers_.prepare(index, {dense(index)}, dense(index));
    } else {
      std::vector<Layout> inputs = connect_inputs(index, stage);
      if (const auto shape = layers_.preliminary_shape(index)) make_preliminary(index, *shape, stage, inputs[0]);
      stage.layer = layers_.prepare(index, inputs, connect_output(index, stage));
    }
    add(std::move(stage), {index});
  }

  // Adds the first of a step's two stages. A group norm's second one reads its input again, and a pool's does not.
  void make_preliminary(int64_t index, const Shape<int64_t>& shape, Stage& second, Layout& input) {
    Stage first;
    first.layer = layers_.prepare_preliminary(index, input);
    first.inputs = second.inputs;
    first.output = temporary(shape, dense(shape)).address;
    if (steps_[index].kind == Kind::group_norm) {
      second.gate = first.output;
    } else {
      second.inputs = {first.output};
      input = dense(shape);
    }
    add(std::move(first), {index});
  }

  bool needs_dense(int64_t index) const {
    return steps_[index].kind == Kind::softmax &&
           std::cmp_not_equal(steps_[index].axis[0], shapes_[index].channel_dim());
  }

  std::vector<Layout> connect_inputs(int64_t index, Stage& stage) {
    const Step& step = steps_[index];
    std::vector<Layout> layouts;
    for (const int64_t input : step.mask.empty() ? step.inputs : step.operands()) {
      const Place place = Layers::takes_any_layout(step) ? source(input)
                          : needs_dense(index)           ? dense_source(input)
                                                         : pixels_source(input);
      stage.inputs.push_back(place.address);
      layouts.push_back(place.layout);
    }
    for (const int64_t gate : step.gate) stage.gate = dense_source(gate).address;
    return layouts;
  }

  // Kernels find a residual by the output's offsets, so the two must lie alike.
  Layout connect_output(int64_t index, Stage& stage) {
    if (needs_dense(index) && destination(index).layout != dense(index))
      values_[index].place = temporary(index, dense(index));
    for (const int64_t residual : steps_[index].residual) {
      Place place = source(residual);
      if (place.layout != destination(index).layout) {
        place = dense_source(residual);
        if (destination(index).layout != dense(index)) values_[index].place = temporary(index, dense(index));
      }
      stage.residual = place.address;
    }
    stage.output = destination(index).address;
    return destination(index).layout;
  }

  // Fusing.

  bool is_depthwise(int64_t index) const { return steps_[index].is_conv() && steps_[index].groups[0] > 1; }

  bool may_join_reader(int64_t index) const {
    const Step& step = steps_[index];
    const Value& value = values_[index];
    if (value.readers != 1 || !step.residual.empty() || elements_of(shapes_[index]) == 0) return false;
    if (shapes_[index].sizes.size() != 4) return false;
    if (steps_[value.reader].kind == Kind::pixel_shuffle) return step.kind == Kind::conv && !is_depthwise(index);
    const Step& reader = steps_[value.reader];
    if (!reader.is_conv() || reader.inputs[0] != index) return false;
    if (step.kind == reader.kind)
      return is_depthwise(index) != is_depthwise(value.reader) &&
             (!is_depthwise(index) || (values_[step.inputs[0]].waiting && steps_[step.inputs[0]].is_conv()));
    return step.kind == Kind::pass && !is_concatenation(index) && layers_.is_pointwise(value.reader);
  }

  // Tries to make a convolution in one stage with the steps that wait for it.
  bool fuse_into(int64_t index) {
    const int64_t before = steps_[index].inputs[0];
    if (!steps_[index].is_conv() || !values_[before].waiting) return false;
    Numbers chain{before, index};
    if (is_depthwise(before)) chain.insert(chain.begin(), steps_[before].inputs[0]);
    const bool is_pass = steps_[before].kind == Kind::pass;
    Stage stage;
    const std::vector<Layout> inputs = connect_inputs(chain[0], stage);
    const Layout output = connect_output(index, stage);
    stage.layer = is_pass ? layers_.prepare_pass_and_conv(before, index, inputs, output)
                          : layers_.prepare_chain(chain, inputs[0], output);
    if (!stage.layer) return false;
    add(std::move(stage), chain);
    return true;
  }

  // Tries to have the convolution before a pixel shuffle store its results where they belong.
  bool store_shuffled(int64_t index) {
    const int64_t conv = steps_[index].inputs[0];
    if (steps_[index].kind != Kind::pixel_shuffle || !values_[conv].waiting || steps_[index].size[0] == 1) return false;
    if (destination(index).layout != dense(index)) return false;
    Stage stage;
    const std::vector<Layout> inputs = connect_inputs(conv, stage);
    stage.output = destination(index).address;
    stage.layer = layers_.prepare_shuffled(conv, steps_[index].size[0], inputs[0]);
    if (!stage.layer) return false;
    add(std::move(stage), {conv, index});
    return true;
  }

  // Tries to make the query, key and value of an attention step in one product.
  bool stack_projections(int64_t index) {
    const auto is_alike = [&](int64_t other) {
      const Step& step = steps_[other];
      const bool is_plain =
          step.residual.empty() && step.slopes.empty() && step.activation.kind == ActivationKind::none;
      return step.kind == Kind::linear && is_plain && values_[other].readers == 1 && other >= index &&
             elements_of(shapes_[other]) > 0 && step.inputs == steps_[index].inputs &&
             step.int16 == steps_[index].int16;
    };
    if (!is_alike(index) || steps_[values_[index].reader].kind != Kind::attention) return false;
    Numbers linears;
    std::ranges::copy_if(steps_[values_[index].reader].inputs, std::back_inserter(linears), is_alike);
    std::ranges::sort(linears);
    if (linears.size() < 2 || linears[0] != index) return false;
    Shape<int64_t> whole = shapes_[index];
    for (size_t i = 1; i < linears.size(); ++i) whole.sizes.back() += shapes_[linears[i]].channels();
    Stage stage;
    const std::vector<Layout> inputs = connect_inputs(index, stage);
    Place place = temporary(whole, dense(whole));
    stage.output = place.address;
    stage.layer = layers_.prepare_stacked(linears, inputs[0], place.layout);
    for (const int64_t linear : linears) {
      values_[linear].place = std::exchange(place, from_channel(place, linear, shapes_[linear].channels()));
      values_[linear].made = true;
    }
    add(std::move(stage), linears);
    plan_.stages.back().to = std::move(whole);
    return true;
  }

  double bytes_of(int64_t value) const {
    return static_cast<double>(elements_of(shapes_[value]) * element_bytes(shapes_[value]));
  }

  void add(Stage stage, const Numbers& steps) {
    for (const int64_t index : steps) {
      stage.name += (stage.name.empty() || steps_[index].name.empty() ? "" : " + ") + steps_[index].name;
      stage.flops += layers_.flops(index);
      stage.bytes += layers_.weight_bytes(index);
      for (const int64_t operand : steps_[index].operands())
        stage.bytes += values_[operand].waiting ? 0 : bytes_of(operand);
    }
    stage.bytes += bytes_of(steps.back());
    stage.kind = steps_[steps.back()].kind;
    stage.from = shapes_[steps_[steps[0]].inputs[0]];
    stage.to = shapes_[steps.back()];
    plan_.stages.push_back(std::move(stage));
  }

  const Context& context_;
  const std::vector<Step>& steps_;
  const std::vector<Shape<int64_t>>& shapes_;
  const Layers layers_;
  std::vector<Value> values_;
  Plan plan_;
};

std::vector<Shape<int64_t>> shapes_of(const std::vector<TensorInfo>& tensors) {
  std::vector<Shape<int64_t>> shapes(tensors.size());
  std::ranges::transform(tensors, shapes.begin(), &TensorInfo::shape);
  return shapes;
}

}  // namespace

Plan make_plan(const Context& context, const Program& program, const std::vector<TensorInfo>& inputs,
               const Weights& weights) {
  const auto weight_shapes = shapes_of(weights.tensors);
  const auto shapes = ShapeInference<int64_t>(program, weight_shapes).run(shapes_of(inputs));
  Context inside_region = context;
  inside_region.threads.work_per_thread = kWorkPerWaitingThread;
  Plan plan = Planner(inside_region, program, shapes, weights).run(inputs);
  schedule(plan);
  return plan;
}

}  // namespace torch_ext::engine
