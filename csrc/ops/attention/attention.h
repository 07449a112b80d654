// softmax(query key^T * scale + mask) value, a block of keys at a time, so that the scores are never stored.
#pragma once

#include "base/dtype.h"
#include "ops/layer.h"

namespace torch_ext {

// A stride of 0 broadcasts.
struct HeadStrides {
  int64_t batch = 0, head = 0, token = 0, column = 1;

  int64_t at(int64_t sample, int64_t own_head, int64_t own_token) const {
    return sample * batch + own_head * head + own_token * token;
  }
};

// The inputs are the query, key, value and mask. A column of the mask is a key. The output's columns are adjacent.
struct Attention {
  int64_t batch = 0;
  int64_t heads = 0, key_heads = 0, value_heads = 0;  // the other two divide the first
  int64_t queries = 0, keys = 0;
  int64_t depth = 0, value_depth = 0;
  HeadStrides query, key, value, mask_strides, output;
  Dtype key_dtype = Dtype::float32, value_dtype = Dtype::float32;  // a cache may hold 16-bit floats
  Mask mask = Mask::none;
  float scale = 1;
  bool causal = false;
  // As matmul, masked_fill and softmax give it: true in a mask hides a key, and a row with none left is NaN, not 0.
  bool decomposed = false;
  bool int16 = false;     // its products may be rounded to that
  bool bfloat16 = false;  // or to this, where the CPU has matrix registers

  // With `packed_tokens`, keys and values hold only some tokens of each sample, one sample after the other. A fifth
  // input gives three int64 for each: its first row there, the position of that token in the mask, and their count.
  int64_t packed_tokens = 0;
  bool packed_queries = false;  // they and the output are packed likewise
};

Prepared prepare_attention(const Context& context, Attention attention);

}  // namespace torch_ext
