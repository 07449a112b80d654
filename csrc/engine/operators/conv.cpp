#include "engine/operators/conv.h"

#include "engine/operators/affine.h"

namespace torch_ext::engine {
namespace {

const Registration<Conv> kConv("conv");
const Registration<Conv> kInt8Conv("int8_conv");

}  // namespace

Conv::Conv(Fields& fields) : Weighted(fields), window_(fields), groups_(fields.integer("groups", 1, 1)) {
  constexpr Border kBorders[] = {Border::constant, Border::reflect, Border::replicate};
  const int64_t border = is_int8 ? 0 : fields.integer("border", 0, 0);
  if (border >= std::ssize(kBorders)) fields.fail("'border' is out of range");
  border_ = kBorders[border];
}

Shape Conv::infer(const Shapes& shapes) const {
  const Shape& given = shapes[input];
  window_.require_fit(shapes, given);
  const Dims filter = filter_sizes(shapes, given.rank());
  shapes.require(filter[0] % groups_ == 0, "groups must divide the ", filter[0], " output channels");
  require_channels(shapes, given.sizes[1], filter[1] * groups_);
  Sizes sizes{given.sizes[0], filter[0]};
  for (int64_t dim = 0; dim < window_.dims(); ++dim) {
    const int64_t mirrored =
        border_ == Border::reflect ? larger(window_.padding[dim], window_.padding[dim + window_.dims()]) : 0;
    shapes.require(border_ == Border::constant || at_least(given.sizes[dim + 2], mirrored + 1),
                   "its border does not fit ", given);
    sizes.push_back(window_.count(shapes, given, dim, filter[dim + 2]));
  }
  return checked_result(shapes, sizes, filter[0]);
}

Dims Conv::strides(const Planner& planner, Value own) const {
  return planner.strides_in(own, order_with_last(planner[own].rank(), 1));
}

ConvShape Conv::conv_shape(const Planner& planner) const {
  const Dims& from = planner[input].sizes;
  const Dims& to = planner[result].sizes;
  return {window_.axes(from, to, extents_of(planner[weight].sizes)), from[1], to[1], groups_};
}

double Conv::flops(const Planner& planner) const {
  return 2 * static_cast<double>(planner[result].elements()) *
         static_cast<double>(product_of(planner[weight].sizes, 1));
}

const Conv* Conv::only_reader_of(const Planner& planner, Value value) {
  const auto* reader = dynamic_cast<const Conv*>(planner.source(value).only_reader());
  return reader != nullptr && reader->input == value && planner[value].rank() == 4 &&
                 planner[reader->result].elements() > 0
             ? reader
             : nullptr;
}

// The result can be made inside a concatenation only if its residual has the same gaps, which an upsampling can leave.
void Conv::invite_operands(Planner& planner) const {
  const Value residual = epilogue.residual;
  if (residual == kNone || !planner.is_invited(result) || planner.source(residual).only_reader() == nullptr) return;
  const Operator* const producer = planner.source(residual).producer;
  if (producer != nullptr && producer->kind == std::string_view("resize")) planner.invite(residual, *this);
}

std::optional<Tensor> Conv::place_for(Planner& planner, Value residual) const {
  const std::optional<Tensor> place = planner.home(result);
  const std::optional<int64_t> stride = place ? place->row_stride(1) : std::nullopt;
  if (!stride) return std::nullopt;
  const Tensor& own = planner[residual];
  Dims wide = own.sizes;
  wide[1] = *stride;
  return planner.temporary(own.dtype, wide, order_with_last(own.rank(), 1)).sliced(1, 0, own.sizes[1]);
}

// An ordinary convolution waits for a depthwise one, and the two then wait for the ordinary one after them.
bool Conv::waits_for_reader(const Planner& planner) const {
  const Operator* const only = planner.source(result).only_reader();
  if (only == nullptr || epilogue.residual != kNone) return false;
  if (only->kind == std::string_view("pixel_shuffle")) return !is_int8 && !is_grouped();
  const Conv* reader = only_reader_of(planner, result);
  return reader != nullptr && reader->is_int8 == is_int8 && reader->is_grouped() != is_grouped() &&
         (!is_grouped() || planner.waiting<Conv>(input) != nullptr);
}

bool Conv::fuse_chain(Planner& planner, const Conv& before) const {
  PerDimension<const Conv*> chain{&before, this};
  if (before.is_grouped()) chain.insert(0, planner.waiting<Conv>(before.input));
  const Tensor& first = planner.read(chain[0]->input);
  Stage stage{nullptr, {first.address}};
  const Layout from = first.layout();
  const Layout to = planner.write_rows(result, 1, epilogue.residual, stage).layout();
  const auto make = [&](auto describe) {
    std::array<decltype((this->*describe)(planner, from, to)), 3> held;
    for (int64_t i = 0; i < chain.size(); ++i) held[i] = (chain[i]->*describe)(planner, from, to);
    stage.layer = prepare_conv_chain(planner.context(), held[0].problem, held[1].problem,
                                     chain.size() > 2 ? &held[2].problem : nullptr);
    for (int64_t i = 0; stage.layer && i < chain.size(); ++i) stage.layer->keep_alive(held[i].terms);
  };
  is_int8 ? make(&Conv::quantized_problem) : make(&Conv::float_problem);
  if (!stage.layer) return false;
  planner.add(std::move(stage), PerDimension<const Operator*>(chain.begin(), chain.end()));
  return true;
}

bool Conv::fuse_affine(Planner& planner, const Affine& before) const {
  Stage stage;
  std::shared_ptr<Terms> terms;
  const Elementwise pass = before.connect(planner, stage, terms);
  const Layout to = planner.write_rows(result, 1, epilogue.residual, stage).layout();
  const auto make = [&](const auto& held) {
    stage.layer = prepare_pass_and_conv(planner.context(), pass, held.problem);
    if (stage.layer) stage.layer->keep_alive(held.terms);
  };
  is_int8 ? make(quantized_problem(planner, {}, to)) : make(float_problem(planner, {}, to));
  if (!stage.layer) return false;
  stage.layer->keep_alive(terms);
  planner.add(std::move(stage), std::array<const Operator*, 2>{&before, this});
  return true;
}

void Conv::prepare(Planner& planner) const {
  if (const Conv* before = planner.waiting<Conv>(input); before != nullptr && fuse_chain(planner, *before)) return;
  if (const Affine* before = planner.waiting<Affine>(input); before != nullptr && fuse_affine(planner, *before)) return;
  const Tensor& from = planner.read(input);
  Stage stage{nullptr, {from.address}};
  const Layout to = planner.write_rows(result, 1, epilogue.residual, stage).layout();
  add_stage(planner, std::move(stage), from.layout(), to, prepare_float_conv<float>, prepare_quantized_conv);
}

}  // namespace torch_ext::engine
