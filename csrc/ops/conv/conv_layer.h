#pragma once

#include "ops/conv/problem.h"
#include "ops/layer.h"

namespace torch_ext {

template <class F>
typename F::Epilogue epilogue_for(const ConvProblem<F>& problem, const Buffers& buffers) {
  typename F::Epilogue epilogue = problem.epilogue;
  epilogue.output = static_cast<decltype(epilogue.output)>(buffers.output);
  epilogue.residual = static_cast<decltype(epilogue.residual)>(buffers.residual);
  return epilogue;
}

template <class F>
Source<typename F::Input> source_for(const ConvProblem<F>& problem, const void* input) {
  Source<typename F::Input> source = problem.input;
  source.data = static_cast<const typename F::Input*>(input);
  return source;
}

// The problem's own pointers to its input, residual and output are not used: each call brings its own.
template <class F>
class ConvLayer : public Layer {
 public:
  ConvLayer(const Context& context, const ConvProblem<F>& problem) : context_(context), problem_(problem) {}

  void run(int64_t task, const Buffers& buffers) const final {
    compute(task, source_for<F>(problem_, buffers.inputs[0]), epilogue_for<F>(problem_, buffers));
  }

 protected:
  using Input = Source<typename F::Input>;
  using Epilogue = typename F::Epilogue;

  virtual void compute(int64_t task, const Input& input, const Epilogue& epilogue) const = 0;

  const Context context_;
  const ConvProblem<F> problem_;
  const ConvShape& shape_ = problem_.shape;
};

}  // namespace torch_ext
