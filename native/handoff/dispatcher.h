// A receiving endpoint's data path. It reads its senders' messages, matches announcements with
// receives, copies, and checks the holds, all without Python.
//
// Python learns of everything afterwards, from `events`: each copy, and in their order all the
// messages that were not dealt with here. A receive is paused from such a message until Python has
// caught up, so no later announcement overtakes it.
//
// A sender on this host has a Ring. It is polled while a caller spins, and while that sender's copy
// thread is at work, which reads it after each batch.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "../copy/reader.h"
#include "../wire/inbox.h"
#include "announce.h"
#include "expectation.h"

namespace tensorferry {

// The dispatcher's mutex guards all that is neither const nor atomic.
struct Receive {
  Receive(int64_t number, std::vector<Key> keys, Gate gate, Expectation expectation)
      : number(number), keys(std::move(keys)), gate(gate), expectation(std::move(expectation)) {}

  const int64_t number;
  const std::vector<Key> keys;
  Gate gate;
  Expectation expectation;
  std::map<int64_t, int64_t> taken;  // How many announcements, by sender.
  bool paused = false, withdrawn = false, failed = false, wanted_by_layer = false;
  int waiters = 0;                   // Threads that will take its events once it is complete.
  std::atomic<double> started{0};    // On the monotonic clock.
  std::atomic<uint32_t> changes{0};  // A futex. It grows whenever a wait may have ended.
};

struct Event {
  enum Kind {
    kMessage,    // `frame` is for Python to handle.
    kSelection,  // `frame` was handled here, and later messages may repeat its selection.
    kCopied,     // Every announcement that was taken is in one of these, unless its sender goes.
    kClosed,     // Nothing more can be read, because of `error`.
  } kind;
  int64_t sender;
  std::string frame = {};
  int error = 0;
  int64_t receive = 0;
  std::optional<int64_t> fetch = {};
  std::vector<std::pair<int64_t, int64_t>> holds = {};  // Each with its bytes.
  bool whole = true;
};

// Thread-safe. It owns no descriptor and no thread.
class Dispatcher {
 public:
  using Handle = std::shared_ptr<Receive>;

  Dispatcher(std::vector<Span> regions, std::vector<Layer> layers);

  struct Descriptors {
    int senders = -1;  // An epoll of their sockets.
    int sleep = -1;    // An epoll for `run`, which has that one except while a caller spins.
    // A socket pair. The outer is readable while there are events. Shutting it down ends `run`.
    int outer = -1, inner = -1;
  };

  void open(Descriptors descriptors);  // Once, before any sender is added.
  void run();
  // After this and the end of `run`, no descriptor is used. No thread may be in `spin`.
  void close();
  std::vector<Event> events();
  // What `events` does beside returning them: starts the copies from `take`, and resumes the paused
  // receives unless a message is waiting. Python must have handled all earlier events.
  void resume();
  // If all of it is in place, its kCopied events. They stay among the events until `discard`.
  std::vector<Event> copies_of(const Receive& receive);
  void discard(const Receive& receive);
  void remind();  // Makes the outer socket readable, for a caller that has not caught up.

  // The ring may be null.
  void add(int64_t sender, int socket, std::shared_ptr<Ring>, std::shared_ptr<const Route>,
           std::shared_ptr<Reader>);
  // Its socket is not used again, nor its reader once `copy` has returned.
  void remove(int64_t sender);
  // Makes the sender's copies on this thread, until `interrupt` or `remove`. Throws as a Reader.
  void copy(int64_t sender);
  void interrupt(int64_t sender);

  // It starts paused.
  Handle expect(int64_t number, std::vector<Key> keys, Selection selection, Gate gate);
  // For an announcement that went to Python. Its copy starts at the next `events` or `resume`.
  bool take(const Handle& receive, int64_t sender, const Announce& announce);
  // It claims nothing more, and waits for it end.
  void withdraw(Receive& receive);
  std::map<int64_t, int64_t> taken(Receive& receive);
  bool has(Receive& receive, std::optional<size_t> layer);

  // Both return true once the layer or the whole is in place, or only Python can tell. If all is in
  // place, nothing may signal that: the caller sees to `copies_of`. `spin` reads the messages
  // itself, at least once, and `sleep` ends early for a signal.
  bool spin(Receive& receive, std::optional<size_t> layer, double seconds);
  bool sleep(Receive& receive, std::optional<size_t> layer, double seconds);

 private:
  struct Copy {
    Handle receive;
    Announce announce;
    std::vector<Part> parts;
    int64_t nbytes;
  };
  struct Sender {
    int64_t number;
    int socket;
    std::shared_ptr<Ring> ring;
    std::shared_ptr<const Route> route;
    std::shared_ptr<Reader> reader;
    Inbox inbox;
    std::shared_ptr<const Selection> selection;  // Its latest, if that fits its cache.
    std::string unreported;                      // The frame with that, unless Python has seen it.
    size_t reported_bytes = 0;                   // Of its frames among the events.
    bool watched = false, ended = false, copying = false, interrupted = false, removed = false;
    std::deque<Copy> copies;
    std::condition_variable has_work;
  };

  // These need the mutex.
  void watch(Sender& sender, bool wanted);
  void count_spinners(int change);
  void poll_ring(const std::shared_ptr<Sender>& sender);
  void read_socket(int64_t sender);
  void read(const std::shared_ptr<Sender>& sender, int socket);
  void handle(Sender& sender, std::string_view frame);
  bool claim(const Handle& receive, Sender& sender, const Announce& announce);
  void pause(const Handle& receive);
  void unpause();
  void start_copies(Sender& sender);
  std::vector<Copy> next_batch(Sender& sender);
  void finish(Sender& sender, const std::vector<Copy>& batch, bool whole);
  void signal();
  bool end_wait(Receive& receive, std::optional<size_t> layer);

  bool move(const Sender& sender, const std::vector<Copy>& batch) const;

  const std::vector<Span> regions_;
  const std::shared_ptr<const std::vector<Layer>> layers_;
  std::mutex mutex_;
  Descriptors fds_;
  int spinners_ = 0;
  std::map<int64_t, std::shared_ptr<Sender>> senders_;
  std::map<Key, Handle> receives_;
  std::vector<Handle> paused_;
  std::vector<std::shared_ptr<Sender>> unattended_;  // To watch again, or with copies to start.
  std::vector<Event> events_;
  bool has_messages_ = false, needs_signal_ = false, signalled_ = false;
};

}  // namespace tensorferry
