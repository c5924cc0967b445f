#pragma once

#include "backend/backend.h"
#include "backend/freight.h"

namespace crossdock {

// One dispatch's plan, and the passes that replay it. All of it is in ordinary tensors, so any number can
// be alive, and compilers and checkpoints handle it like any other result.
class Routing {
 public:
  struct Tensors {
    at::Tensor header;    // on the host
    at::Tensor sent;      // the ledger and the choices
    at::Tensor received;  // the visits and the entries
  };

  // What a pass gives. With `async` it comes with a Work, and is not there before that has ended.
  struct Results {
    at::Tensor main;
    MaybeTensor side;
    WorkPtr work;
  };

  // What the header holds.
  struct Header {
    int64_t group;
    int64_t number;  // among the group's dispatches with a capacity, or those without
    int64_t flags;   // of a Signature, those that last
    int64_t seats;
    int64_t top_k;
    int64_t tokens;
    int64_t most_tokens;
    int64_t visited_tokens;
    int64_t rows;
    int64_t rows_per_expert;  // or zero
  };

  explicit Routing(Tensors tensors);
  // One that a dispatch has yet to fill in.
  Routing(const Header& header, at::Device device);

  // What a sum starts from, and where it goes if not to a new tensor.
  struct Ends {
    std::vector<at::Tensor> biases;
    MaybeTensor out;
  };

  // Weights are float32 throughout.
  [[nodiscard]] Results combine(const at::Tensor& y, const MaybeTensor& weights, bool needs_grad,
                                bool async) const;
  // The gradients of x and topk_weights, from those of the rows and their weights.
  [[nodiscard]] Results dispatch_backward(const at::Tensor& rows, const MaybeTensor& weights,
                                          bool async) const;
  // Both of those: each token's sum of its rows, times `weights`, and each row's value back in its top-k
  // slot.
  [[nodiscard]] Results sum(Kind kind, uint8_t flags, const at::Tensor& y, const MaybeTensor& weights,
                            const MaybeTensor& values, const Ends& ends, bool async) const;
  // The gradient of y and, given y, that of the weights.
  [[nodiscard]] Results combine_backward(const at::Tensor& gradient, const MaybeTensor& weights,
                                         const MaybeTensor& y, bool async) const;
  // Other tokens to the same rows, and their scales.
  [[nodiscard]] Results dispatch_again(Freight freight, bool async) const;
  // Of an open plan: each row's weight, from other top-k weights than those of its dispatch.
  [[nodiscard]] at::Tensor weights_of_rows(const at::Tensor& weights) const;

  // Of an open plan: each owner's first entry, each entry's row and token, and each row's top-k slot.
  [[nodiscard]] std::array<at::Tensor, 4> origins() const;

  [[nodiscard]] const Header& header() const { return header_; }
  [[nodiscard]] const Tensors& tensors() const { return tensors_; }
  [[nodiscard]] Plan plan() const;
  // Once the size of the batch is known, or has been bounded.
  void make_room(int64_t rows, int64_t most_tokens, int64_t visited_tokens);

  [[nodiscard]] Signature signature(Kind kind, const at::Tensor& rows, uint8_t flags,
                                    uint64_t hash = 0) const;
  [[nodiscard]] at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype) const;
  void check_weights(const char* argument, const MaybeTensor& weights, at::IntArrayRef sizes) const;
  // `used` must include all that `body` touches.
  WorkPtr run(const char* title, bool async, std::initializer_list<MaybeTensor> used, Body body) const;
  // For a tensor that users cannot reach, and that may have been made on another stream than the current one.
  static void keep_for_stream(const at::Tensor& tensor);

 private:
  [[nodiscard]] bool is_open() const;
  [[nodiscard]] int64_t ledger_words() const;
  void check_rows(const char* argument, const at::Tensor& tensor, int64_t rows) const;

  Header header_;
  c10::intrusive_ptr<Backend> backend_;
  Tensors tensors_;
};

template <class T = std::byte>
T* data_of(const MaybeTensor& tensor) {
  return tensor ? static_cast<T*>(tensor->data_ptr()) : nullptr;
}

inline MaybeTensor dense_if_any(const MaybeTensor& tensor) {
  return tensor ? MaybeTensor(dense(*tensor)) : std::nullopt;
}

constexpr uint8_t flag(bool set, uint8_t bit) { return set ? bit : 0; }

}  // namespace crossdock
