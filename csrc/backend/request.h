// A collective in terms of tensors, and how it is checked and carried out.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "algorithms/engine.h"
#include "backend/tensors.h"

namespace crossdock {

// The tensors that hold a rank's messages to its peers, or from them.
class Side {
 public:
  Side() = default;
  // The same tensor for every peer, or for only one.
  static Side whole(const at::Tensor& tensor, int only = Spans::kEveryone);
  // A tensor in equal parts, or in parts of the given lengths along its first dimension.
  static Side split(const char* argument, const at::Tensor& tensor, int ranks,
                    const std::vector<int64_t>& lengths = {});
  static Side listed(const char* argument, const std::vector<at::Tensor>& tensors, int ranks);

  [[nodiscard]] const std::vector<at::Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] bool is_even() const { return uneven_bytes_.empty(); }
  [[nodiscard]] int64_t elements() const;
  [[nodiscard]] uint64_t bytes_for(int peer) const;

  // The spans within dense stand-ins for the tensors, whose elements may be wider.
  // They may point into `table`.
  Spans spans(const std::vector<at::Tensor>& stand_ins, std::vector<Span>& table) const;

 private:
  std::vector<at::Tensor> tensors_;
  std::vector<uint64_t> uneven_bytes_;  // per peer; empty where all have `bytes_`
  uint64_t bytes_ = 0;
  int64_t stride_ = 0;
  int only_ = Spans::kEveryone;
};

class Request {
 public:
  // The operation, on dense stand-ins for the tensors.
  class Staged {
   public:
    // `in_stages`: partial results will be reduced.
    Staged(const Request& request, int ranks, bool in_stages);
    Staged(const Staged&) = delete;
    Staged& operator=(const Staged&) = delete;

    [[nodiscard]] Reduction reduction() const { return arithmetic_.reduction(); }
    // Once the operation has run.
    void deliver() const;

    Operation operation;

   private:
    const Request& request_;
    Arithmetic arithmetic_;
    std::vector<at::Tensor> inputs_;
    std::vector<at::Tensor> results_;
    std::vector<Span> sent_table_;
    std::vector<Span> received_table_;
  };

  // `signature` needs its kind, elements and root. Throws if the two sides do not fit together.
  Request(Signature signature, Side sent, Side received, int rank, const c10d::ReduceOp* op = nullptr);

  [[nodiscard]] const Signature& signature() const { return signature_; }
  [[nodiscard]] const Side& sent() const { return sent_; }
  [[nodiscard]] const Side& received() const { return received_; }
  [[nodiscard]] const at::Tensor& example() const;

  [[nodiscard]] Reduction reduction() const { return arithmetic_.reduction(); }

  void perform(Engine& engine) const;

 private:
  [[nodiscard]] at::Tensor scaled(const at::Tensor& tensor) const;
  [[nodiscard]] bool results_overwrite_inputs(const Operation& operation, int ranks) const;

  Signature signature_;
  Side sent_;
  Side received_;
  int rank_;
  Arithmetic arithmetic_;
  c10::intrusive_ptr<c10d::NCCLPreMulSumSupplement> factor_;
};

}  // namespace crossdock
