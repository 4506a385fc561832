// The copy routines. Each writes through a Gate and stops writing once it is closed.
// A failed system call throws std::system_error.
#pragma once

#include <sys/types.h>

#include "gate.h"
#include "walk.h"

namespace tensorferry {

// Whether `copy` can use streaming stores on this processor.
bool has_streaming_stores();

// Copies within this address space. `portable` rules out streaming stores.
void copy(const Walk& source, const Walk& destination, Gate& gate, bool portable);

// Copies from the address space of process `pid`.
void read_process(pid_t pid, const Walk& source, const Walk& destination, Gate& gate);

// Writes all of `source` to a stream socket. shutdown(2) interrupts it.
// Both this and `receive` throw once the peer has been silent for `timeout` seconds, unless it is
// 0. With `more`, the last bytes wait for those of the next call.
void send(int socket, const Walk& source, double timeout, bool more = false);

// Reads `destination.nbytes()` from a stream socket; shutdown(2) interrupts it. What arrives after
// the gate has closed is discarded, so the stream stays in step.
void receive(int socket, const Walk& destination, Gate& gate, double timeout);

// Spins until the socket has bytes, and reads them. 0 if none came in time, or it has closed.
size_t receive_soon(int socket, iovec into, double seconds);

}  // namespace tensorferry
