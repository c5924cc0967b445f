#include "transport/verbs_library.h"

#include <dlfcn.h>
#include <sys/resource.h>

#include <system_error>

#include "core/error.h"

namespace crossdock {
namespace {

VerbsLibrary load() {
  void* handle = dlopen("libibverbs.so.1", RTLD_NOW);
  if (handle == nullptr) {
    throw Error(
        "libibverbs.so.1 cannot be loaded, so install libibverbs1 and ibverbs-providers, or rdma-core");
  }
  auto find = [&](const char* name) {
    void* symbol = dlsym(handle, name);
    if (symbol == nullptr) {
      throw Error(text("libibverbs lacks ", name, ", so install rdma-core 35 or newer"));
    }
    return symbol;
  };
  VerbsLibrary library{};
#define CROSSDOCK_FIND(name) library.name = reinterpret_cast<decltype(&::name)>(find(#name));
  CROSSDOCK_VERBS(CROSSDOCK_FIND)
#undef CROSSDOCK_FIND
  // On old kernels a DataLoader's fork would otherwise move registered pages from under the NIC.
  if (library.ibv_is_fork_initialized() == IBV_FORK_DISABLED) {
    check_verbs(library.ibv_fork_init(), "ibv_fork_init");
  }
  return library;
}

}  // namespace

const VerbsLibrary& verbs() {
  static const VerbsLibrary library = load();
  return library;
}

void check_verbs(int code, const char* what) {
  if (code == 0) {
    return;
  }
  std::string message = text(what, " failed (", std::generic_category().message(code), ")");
  rlimit memlock{};
  if ((code == ENOMEM || code == EPERM) && getrlimit(RLIMIT_MEMLOCK, &memlock) == 0 &&
      memlock.rlim_cur != RLIM_INFINITY) {
    message += text(" with memlock at ", memlock.rlim_cur / 1024,
                    " KiB, so set ulimit -l unlimited, or Docker's --ulimit memlock=-1");
  }
  throw Error(message);
}

}  // namespace crossdock
