#include "nccl/communicator.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <thread>
#include <unordered_map>
#include <utility>

namespace ntp::nccl {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpinFor = 2ms;  // queueing takes microseconds, unless it has to connect a peer
constexpr auto kPollEvery = 100us;
constexpr auto kRevokeLimit = 10s;

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

size_t size_of(Type type) {
  switch (type) {
    case Type::kUint8:
      return 1;
    case Type::kFloat16:
    case Type::kBFloat16:
      return 2;
    case Type::kFloat32:
      return 4;
    case Type::kInt64:
    case Type::kFloat64:
      return 8;
  }
  throw std::invalid_argument("unknown NCCL data type");
}

bool is_even(const std::vector<size_t>& counts, int size) {
  if (std::ssize(counts) != size) throw std::invalid_argument("every rank needs one count");
  return counts[0] > 0 && std::count(counts.begin(), counts.end(), counts[0]) == size;
}

}  // namespace

Communicator::Communicator(const Library& library, const std::string& unique_id, int rank, int size,
                           double timeout_seconds)
    : nccl_(library), rank_(rank), size_(size), timeout_(timeout_seconds) {
  UniqueId id;
  if (unique_id.size() != sizeof id.bytes) throw std::invalid_argument("not an NCCL unique id");
  std::memcpy(id.bytes, unique_id.data(), sizeof id.bytes);
  Config config;
  try {
    nccl_.check(nccl_.init(&handle_, size, id, rank, &config), "connecting");
  } catch (...) {
    if (handle_) nccl_.abort(handle_);
    throw;
  }
}

// Finalizing would wait for peers, which may be dead.
Communicator::~Communicator() { abort({this}); }

void Communicator::connect() {
  const std::lock_guard lock(inside_nccl_);
  refuse_if_aborted();
  try {
    await("connecting");
    pending_ = false;
  } catch (...) {
    aborted_ = true;
    throw;
  }
}

void Communicator::all_reduce(uintptr_t buffer, size_t count, Type type, Op op, uintptr_t stream) {
  submit("all-reduce", [&](auto call) {
    if (count)
      call(nccl_.all_reduce, pointer(buffer), pointer(buffer), count, type, op, handle_,
           pointer(stream));
  });
}

void Communicator::all_gather(uintptr_t part, uintptr_t whole, const std::vector<size_t>& bytes,
                              uintptr_t stream) {
  const bool even = is_even(bytes, size_);
  submit("all-gather", [&](auto call) {
    if (even) {
      return call(nccl_.all_gather, pointer(part), pointer(whole), bytes[0], Type::kUint8, handle_,
                  pointer(stream));
    }
    for (int root = 0; root < size_; whole += bytes[root++]) {
      if (bytes[root] == 0) continue;
      call(nccl_.broadcast, pointer(root == rank_ ? part : whole), pointer(whole), bytes[root],
           Type::kUint8, root, handle_, pointer(stream));
    }
  });
}

void Communicator::reduce_scatter(uintptr_t whole, uintptr_t part,
                                  const std::vector<size_t>& counts, Type type, uintptr_t stream) {
  const bool even = is_even(counts, size_);
  submit("reduce-scatter", [&](auto call) {
    if (even) {
      return call(nccl_.reduce_scatter, pointer(whole), pointer(part), counts[0], type, Op::kSum,
                  handle_, pointer(stream));
    }
    for (int root = 0; root < size_; whole += counts[root++] * size_of(type)) {
      if (counts[root] == 0) continue;
      // Only the root's output is written, but NCCL may check the others' for null.
      call(nccl_.reduce, pointer(whole), pointer(root == rank_ ? part : whole), counts[root], type,
           Op::kSum, root, handle_, pointer(stream));
    }
  });
}

void Communicator::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives,
                            uintptr_t stream) {
  // NCCL 2.28 can hang on a large group with several messages for one peer. So a peer's k-th
  // message goes into the k-th group, on which both ends agree.
  std::vector<std::vector<std::pair<bool, Message>>> groups(1);
  for (const bool outgoing : {true, false}) {
    std::unordered_map<int, size_t> earlier;
    for (const Message& message : outgoing ? sends : receives) {
      if (std::get<2>(message) == 0) continue;
      const size_t index = earlier[std::get<0>(message)]++;
      if (index == groups.size()) groups.emplace_back();
      groups[index].emplace_back(outgoing, message);
    }
  }
  for (const auto& group : groups) {
    submit("send/recv", [&](auto call) {
      for (const auto& [outgoing, message] : group) {
        const auto& [peer, address, bytes] = message;
        if (outgoing) {
          call(nccl_.send, pointer(address), bytes, Type::kUint8, peer, handle_, pointer(stream));
        } else {
          call(nccl_.recv, pointer(address), bytes, Type::kUint8, peer, handle_, pointer(stream));
        }
      }
    });
  }
}

void Communicator::check() {
  std::unique_lock lock(inside_nccl_, std::defer_lock);
  while (!lock.try_lock()) {
    refuse_if_aborted();
    if (pending_) return;  // the thread that waits for that group sees any error
    std::this_thread::yield();
  }
  refuse_if_aborted();
  nccl_.check(state(), "an earlier operation");
}

void Communicator::abort(const std::vector<Communicator*>& communicators) {
  for (Communicator* each : communicators) each->aborted_ = true;  // waiting threads now leave
  for (Communicator* each : communicators) {
    const std::lock_guard lock(each->inside_nccl_);
    // Revoking with a group pending makes NCCL 2.28 free that group twice. Aborting is safe.
    if (!each->handle_ || !each->nccl_.revoke || each->pending_) continue;
    if (each->revoked_) continue;  // by another thread that is aborting too
    const Result result = each->nccl_.revoke(each->handle_, 0);
    each->revoked_ = result == kSuccess || result == kInProgress;
  }
  // The others go first: their kernels would keep the revoked ones from settling.
  std::vector<Communicator*> order = communicators;
  std::ranges::stable_partition(order, [](Communicator* each) { return !each->revoked_; });
  const auto deadline = Clock::now() + kRevokeLimit;
  for (Communicator* each : order) {
    const std::lock_guard lock(each->inside_nccl_);
    if (!each->handle_) continue;
    while (each->revoked_ && each->state() == kInProgress && Clock::now() < deadline) {
      std::this_thread::sleep_for(kPollEvery);
    }
    each->nccl_.abort(std::exchange(each->handle_, nullptr));
  }
}

template <class Calls>
void Communicator::submit(const char* name, Calls calls) {
  const std::lock_guard lock(inside_nccl_);
  refuse_if_aborted();
  try {
    nccl_.check(nccl_.group_start(), name);
    pending_ = true;
    // The group belongs to the thread, so it is closed even when a call in it fails.
    Result result = kSuccess;
    calls([&](auto function, auto... arguments) {
      if (result == kSuccess || result == kInProgress) result = function(arguments...);
    });
    const Result end = nccl_.group_end();
    nccl_.check(result, name);
    nccl_.check(end, name);
    await(name);
    pending_ = false;
  } catch (...) {
    aborted_ = true;  // the operation may never run, so nothing after it can be trusted
    throw;
  }
}

// ncclGroupEnd may return before anything is on the stream.
void Communicator::await(const char* name) {
  const auto start = Clock::now();
  Result result;
  while ((result = state()) == kInProgress) {
    refuse_if_aborted();
    const auto waited = Clock::now() - start;
    if (waited > timeout_) throw std::runtime_error(std::string("NCCL timed out in ") + name);
    waited < kSpinFor ? std::this_thread::yield() : std::this_thread::sleep_for(kPollEvery);
  }
  nccl_.check(result, name);
}

Result Communicator::state() const {
  Result state = kSuccess;
  const Result query = nccl_.async_error(handle_, &state);
  return query == kSuccess ? state : query;
}

void Communicator::refuse_if_aborted() const {
  if (aborted_) throw std::runtime_error("the communicator was aborted");
}

}  // namespace ntp::nccl
