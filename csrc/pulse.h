// A worker's sign of life to its supervisor.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

namespace ntp {

// Sends a byte on `socket` at every interval, for as long as the process lives. It needs no GIL,
// so a busy interpreter does not look frozen. If the supervisor hangs up, it ends the process.
inline void start_pulse(int socket, int interval_ms) {
  std::thread([=] {
    pollfd hangup{socket, POLLRDHUP, 0};
    do {
      send(socket, ".", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    } while (poll(&hangup, 1, interval_ms) <= 0);
    _exit(1);
  }).detach();
}

}  // namespace ntp
