#pragma once

#include <optional>

#include "algorithms/scales.h"
#include "backend/tensors.h"

namespace crossdock {

using MaybeTensor = std::optional<at::Tensor>;

// Tokens that are to become rows, with the scales that they have or get.
class Freight {
 public:
  struct Form {
    ScaleFormat format = ScaleFormat::kGiven;
    bool column_major = false;  // of the rows' scales
    bool by_slot = false;       // as in Scales
  };

  // Throws if they cannot travel. Without scales or a format, `x` must have a dtype that combine can sum.
  Freight(const at::Tensor& x, const MaybeTensor& scales, Form form);

  [[nodiscard]] bool has_scales() const { return given_ || quantizer_.is_on(); }
  // What ranks must agree on, besides the dtype and width of the tokens. Zero without scales.
  [[nodiscard]] uint64_t hash() const;

  // `per_group`, unless zero: the rows are in groups of that many, and each group's scales lie apart.
  void allocate(int64_t count, int64_t per_group);
  [[nodiscard]] Scales scales() const;
  [[nodiscard]] uint64_t row_bytes() const;

  at::Tensor tokens;
  at::Tensor rows;
  MaybeTensor row_scales;

  [[nodiscard]] const MaybeTensor& token_scales() const { return given_; }

 private:
  [[nodiscard]] uint32_t scale_bytes() const;

  MaybeTensor given_;
  Quantizer quantizer_;
  bool column_major_;
  bool by_slot_;
};

void check_row_dtype(const char* argument, const at::Tensor& tensor);

}  // namespace crossdock
