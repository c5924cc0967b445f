// Unix sockets that carry whole messages and file descriptors between one user's processes. Their
// names are abstract, so they leave no file behind. No call blocks.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "transport/posix.h"

namespace crossdock {

struct Message {
  std::string bytes;  // empty when the other end has closed
  Descriptor attachment;
};

Descriptor listen_on(const std::string& name);

// These two return no descriptor where there is no such peer, or it belongs to another user.
Descriptor connect_to(const std::string& name);
Descriptor accept_from(const Descriptor& listener);

// A peer that has closed its end is not an error here: receiving reports it.
void send_message(const Descriptor& socket, std::string_view bytes, int attachment = -1);
std::optional<Message> receive_message(const Descriptor& socket);

}  // namespace crossdock
