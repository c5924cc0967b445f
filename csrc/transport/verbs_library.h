// libibverbs, loaded at run time so that one build runs with or without it. Posting and polling are
// inline in its header, and need no symbol.
#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string>

namespace crossdock {

// clang-format off
#define CROSSDOCK_VERBS(X) \
  X(ibv_ack_cq_events) X(ibv_alloc_pd) X(ibv_close_device) X(ibv_create_comp_channel) \
  X(ibv_create_cq) X(ibv_create_qp) X(ibv_dealloc_pd) X(ibv_dereg_mr) \
  X(ibv_destroy_comp_channel) X(ibv_destroy_cq) X(ibv_destroy_qp) X(ibv_fork_init) \
  X(ibv_free_device_list) X(ibv_get_cq_event) X(ibv_get_device_list) X(ibv_is_fork_initialized) \
  X(ibv_modify_qp) X(ibv_open_device) X(ibv_query_device) X(ibv_query_port) \
  X(ibv_reg_dmabuf_mr) X(ibv_reg_mr_iova2) X(ibv_wc_status_str) X(_ibv_query_gid_ex)
// clang-format on

struct VerbsLibrary {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define CROSSDOCK_DECLARE(name) decltype(&::name) name;
  CROSSDOCK_VERBS(CROSSDOCK_DECLARE)
#undef CROSSDOCK_DECLARE
};

// Throws Error if the library is missing or too old.
const VerbsLibrary& verbs();

// Throws Error with the code's text, unless the code is zero.
void check_verbs(int code, const char* what);

template <class T>
using VerbsHandle = std::unique_ptr<T, int (*)(T*)>;

// Takes what a verb has made, or throws with errno.
template <class T>
VerbsHandle<T> own(T* made, int (*destroy)(T*), const char* what) {
  check_verbs(made != nullptr ? 0 : (errno != 0 ? errno : EIO), what);
  return {made, destroy};
}

}  // namespace crossdock
