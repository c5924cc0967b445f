#include "transport/socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

namespace crossdock {
namespace {

constexpr size_t kLongestMessage = 32768;
constexpr int kUnixFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

Descriptor open_socket() {
  return Descriptor(
      checked(socket(AF_UNIX, SOCK_SEQPACKET | kUnixFlags, 0), "cannot open a Unix socket (see ulimit -n)"));
}

template <class Call>
int with_address(Call call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length);
}

Descriptor if_same_user(Descriptor socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "SO_PEERCRED");
  return peer.uid == geteuid() ? std::move(socket) : Descriptor();
}

// A msghdr with room for one attached descriptor.
struct Wrapper {
  Wrapper(char* data, size_t size) : body{data, size} {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec body;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Descriptor listen_on(const std::string& name) {
  Descriptor listener = open_socket();
  checked(with_address(bind, listener, name), "cannot bind a Unix socket");
  checked(listen(listener.get(), SOMAXCONN), "cannot listen on a Unix socket");
  return listener;
}

Descriptor connect_to(const std::string& name) {
  Descriptor socket = open_socket();
  return with_address(connect, socket, name) == 0 ? if_same_user(std::move(socket)) : Descriptor();
}

Descriptor accept_from(const Descriptor& listener) {
  const int fd = accept4(listener.get(), nullptr, nullptr, kUnixFlags);
  if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED)) {
    return {};
  }
  return if_same_user(Descriptor(checked(fd, "cannot accept a rank (see ulimit -n)")));
}

void send_message(const Descriptor& socket, std::string_view bytes, int attachment) {
  std::string body(bytes.substr(0, kLongestMessage));
  Wrapper wrapper(body.data(), body.size());
  if (attachment < 0) {
    wrapper.header.msg_controllen = 0;
  } else {
    cmsghdr* rights = CMSG_FIRSTHDR(&wrapper.header);
    rights->cmsg_len = CMSG_LEN(sizeof attachment);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &attachment, sizeof attachment);
  }
  const ssize_t sent = sendmsg(socket.get(), &wrapper.header, MSG_NOSIGNAL);
  if (sent < 0 && errno != EPIPE && errno != ECONNRESET) {
    checked(sent, "cannot send to a rank");
  }
}

std::optional<Message> receive_message(const Descriptor& socket) {
  std::array<char, kLongestMessage> buffer;
  Wrapper wrapper(buffer.data(), buffer.size());
  const ssize_t size = recvmsg(socket.get(), &wrapper.header, MSG_CMSG_CLOEXEC);
  // A reset is reported once, ahead of the messages that the peer sent before it closed.
  if (size < 0 && (errno == EAGAIN || errno == ECONNRESET)) {
    return std::nullopt;
  }
  Message message;
  message.bytes.assign(buffer.data(), checked(size, "cannot receive from a rank"));
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&wrapper.header); size > 0 && rights != nullptr) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    message.attachment = Descriptor(fd);
  }
  return message;
}

}  // namespace crossdock
