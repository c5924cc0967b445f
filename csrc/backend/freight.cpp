#include "backend/freight.h"

#include <ATen/ops/empty.h>
#include <c10/util/hash.h>

namespace crossdock {
namespace {

uint64_t lines_in(uint64_t bytes) { return greater<uint64_t>(ceil_div(bytes, Layout::kLine), 1); }

}  // namespace

void check_row_dtype(const char* argument, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(is_row_dtype(dtype_of(tensor)), argument, " must be bfloat16, float16 or float32, not ",
                   name(dtype_of(tensor)));
}

Freight::Freight(const at::Tensor& x, const MaybeTensor& scales, Form form)
    : quantizer_{form.format, dtype_of(x)}, column_major_(form.column_major), by_slot_(form.by_slot) {
  TORCH_CHECK_VALUE(x.layout() == at::kStrided && x.dim() == 2,
                    "x must have the shape [tokens, hidden], not ", x.sizes());
  TORCH_CHECK_VALUE(!scales || !quantizer_.is_on(), "x has scales already, so it cannot be quantized");
  TORCH_CHECK_VALUE(scales || quantizer_.is_on() || !column_major_, "there are no scales to be column-major");
  tokens = dense(x);
  if (!scales) {
    check_row_dtype("x", x);
    return;
  }
  TORCH_CHECK_VALUE(scales->layout() == at::kStrided && scales->dim() == 2 && scales->size(0) == x.size(0),
                    "the scales must have the shape [", x.size(0),
                    ", blocks], with a row for each row of x, not ", scales->sizes());
  TORCH_CHECK_VALUE(scales->device() == x.device(), "the scales must be on ", x.device(), ", like x, not ",
                    scales->device());
  TORCH_CHECK_VALUE(!column_major_ || scales->itemsize() == Scales::kWord,
                    "column-major scales must have elements of 4 bytes, not ", scales->itemsize(),
                    "; view them as int32");
  const auto most = lesser<uint64_t>(lines_in(row_bytes()) * Scales::kMostPerLine, INT32_MAX);
  TORCH_CHECK_VALUE(scales->size(1) * scales->itemsize() <= most, "a row of ", row_bytes(),
                    " bytes may have at most ", most, " bytes of scales");
  given_ = dense(*scales);
}

uint64_t Freight::row_bytes() const { return tokens.size(1) * (quantizer_.is_on() ? 1 : tokens.itemsize()); }

uint32_t Freight::scale_bytes() const {
  if (given_) {
    return given_->size(1) * given_->itemsize();
  }
  return quantizer_.is_on() ? ceil_div(row_bytes(), kBlockChannels) * quantizer_.scale_bytes() : 0;
}

uint64_t Freight::hash() const {
  return has_scales()
             ? c10::get_hash(scale_bytes(), tokens.scalar_type(), std::to_underlying(quantizer_.format),
                             given_ ? given_->scalar_type() : at::kByte)
             : 0;
}

void Freight::allocate(int64_t count, int64_t per_group) {
  const at::TensorOptions options(tokens.device());
  rows = fresh({count, tokens.size(1)},
               options.dtype(quantizer_.is_on() ? at::kFloat8_e4m3fn : tokens.scalar_type()));
  if (!has_scales()) {
    return;
  }
  at::ScalarType type = given_ ? given_->scalar_type() : at::kFloat;
  if (quantizer_.format == ScaleFormat::kExponent) {
    type = column_major_ ? at::kInt : at::kFloat8_e8m0fnu;
  }
  const auto size = static_cast<int64_t>(at::elementSize(type));
  const auto columns = by_slot_ ? 1 : ceil_div<int64_t>(scale_bytes(), size);
  const int64_t each = per_group > 0 ? per_group : count;
  // The GEMMs that want columns load each from a 16-byte boundary.
  const std::array sizes{count / greater(per_group, 1), column_major_ ? columns : each,
                         column_major_ ? round_up(each, 4) : columns};
  const at::Tensor all = at::empty(at::IntArrayRef(sizes).slice(per_group > 0 ? 0 : 1), options.dtype(type));
  if (columns * size > scale_bytes()) {
    all.zero_();
  }
  row_scales = column_major_ ? all.mT().narrow(-2, 0, each) : all;
}

Scales Freight::scales() const {
  if (!row_scales) {
    return {};
  }
  const at::Tensor& out = *row_scales;
  const uint64_t size = out.itemsize();
  const auto per_line =
      round_up<uint64_t>(ceil_div<uint64_t>(scale_bytes(), lines_in(row_bytes())), Scales::kWord);
  Scales scales{.bytes = scale_bytes(),
                .per_line = given_ ? static_cast<uint32_t>(per_line) : quantizer_.scale_bytes(),
                .quantizer = quantizer_,
                .by_slot = by_slot_,
                .of_tokens = given_ ? static_cast<const std::byte*>(given_->data_ptr()) : nullptr,
                .of_rows = static_cast<std::byte*>(out.data_ptr()),
                .all_bytes = out.numel() > 0 ? out.storage().nbytes() : 0,
                .row_pitch = out.stride(-2) * size,
                .word_pitch = column_major_ ? out.stride(-1) * size : Scales::kWord};
  if (by_slot_) {
    scales.word_pitch = 0;
  }
  if (out.dim() == 3) {
    scales.group_rows = Divisor(out.size(1));
    scales.group_pitch = out.stride(0) * size;
  }
  return scales;
}

}  // namespace crossdock
