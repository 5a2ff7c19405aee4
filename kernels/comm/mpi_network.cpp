// The network, on MPI. No status is checked here, since by default MPI ends the whole job on any error.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "halfstep/core/error.h"
#include "halfstep/kernels/comm/network.h"

namespace halfstep::kernels {
namespace {

/// MPI counts in `int`.
constexpr std::int64_t most_in_a_call = 1 << 28;

class MpiNetwork final : public Network {
 public:
  // A program that has started MPI itself also ends it.
  MpiNetwork() {
    int was_started = 0;
    MPI_Initialized(&was_started);
    int threading = 0;
    if (was_started == 0) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
    MPI_Comm_dup(MPI_COMM_WORLD, &all_);
    MPI_Comm_dup(MPI_COMM_WORLD, &for_sums_);
    MPI_Comm_rank(all_, &rank_);
    MPI_Comm_size(all_, &size_);

    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm_split_type(all_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &machine);
    MPI_Allreduce(&rank_, &host_, 1, MPI_INT, MPI_MIN, machine);
    MPI_Comm_free(&machine);

    if (was_started != 0) return;
    MPI_Irecv(&previous_calls_, 1, MPI_INT64_T, previous(), 0, all_, &farewell_);
    on_exit([](int status, void* self) { static_cast<MpiNetwork*>(self)->leave(status); }, this);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int host() const override { return host_; }

  void start_sum(const Flat& values) override {
    const bool is_wide = values.dtype == float64;
    for (std::int64_t at = 0; at < values.size; at += most_in_a_call) {
      MPI_Iallreduce(MPI_IN_PLACE, static_cast<char*>(values.data) + at * (is_wide ? 8 : 4), piece(values.size - at),
                     is_wide ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, for_sums_, &sums_.emplace_back());
      ++calls_;
    }
  }

  void advance() override {
    int done = 0;
    MPI_Testall(static_cast<int>(sums_.size()), sums_.data(), &done, MPI_STATUSES_IGNORE);
    if (sums_.empty()) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, all_, &done, MPI_STATUS_IGNORE);
  }

  void finish_sums() override {
    for (const MPI_Request sum : sums_) wait(sum);
    sums_.clear();
  }

  void broadcast(void* data, std::size_t bytes) override {
    const auto count = static_cast<std::int64_t>(bytes);
    for (std::int64_t at = 0; at < count; at += most_in_a_call) {
      call(MPI_Ibcast, static_cast<char*>(data) + at, piece(count - at), MPI_BYTE, 0);
    }
  }

  std::vector<std::string> gather(const std::string& message) override {
    const auto length = static_cast<int>(message.size());
    std::vector<int> lengths(size_);
    call(MPI_Iallgather, &length, 1, MPI_INT, lengths.data(), 1, MPI_INT);
    std::vector<int> starts(size_);
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
    std::string all(starts.back() + lengths.back(), '\0');
    call(MPI_Iallgatherv, message.data(), length, MPI_BYTE, all.data(), lengths.data(), starts.data(), MPI_BYTE);
    std::vector<std::string> messages;
    for (int rank = 0; rank < size_; ++rank) messages.push_back(all.substr(starts[rank], lengths[rank]));
    return messages;
  }

 private:
  static int piece(std::int64_t left) { return static_cast<int>(std::min(left, most_in_a_call)); }
  int previous() const { return (rank_ + size_ - 1) % size_; }

  template <class Start, class... Arguments>
  void call(Start start, Arguments... arguments) {
    MPI_Request request = MPI_REQUEST_NULL;
    start(arguments..., all_, &request);
    ++calls_;
    wait(request);
  }

  // A rank that ends tells the next one how many calls it made. If that one has made more, it would wait for ever.
  void wait(MPI_Request request) {
    for (std::array either{request, farewell_}; either[0] != MPI_REQUEST_NULL; farewell_ = either[1]) {
      if (farewell_ == MPI_REQUEST_NULL && calls_ > previous_calls_) {
        throw Error("rank " + std::to_string(previous()) + " has ended while rank " + std::to_string(rank_) +
                    " still needs it. Every rank must take the same number of steps, with no example if it has none.");
      }
      int which = 0;
      MPI_Waitany(2, either.data(), &which, MPI_STATUS_IGNORE);
    }
  }

  void leave(int status) {
    if (status != 0) {
      std::fflush(nullptr);
      MPI_Abort(MPI_COMM_WORLD, status);
    }
    MPI_Send(&calls_, 1, MPI_INT64_T, (rank_ + 1) % size_, 0, all_);
    MPI_Wait(&farewell_, MPI_STATUS_IGNORE);
    MPI_Finalize();
  }

  MPI_Comm all_ = MPI_COMM_NULL;
  /// MPI pairs a communicator's calls by their order alone, so on one a stray gather would be handed gradients.
  MPI_Comm for_sums_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  int host_ = 0;
  std::vector<MPI_Request> sums_;

  std::int64_t calls_ = 0;
  std::int64_t previous_calls_ = INT64_MAX;
  MPI_Request farewell_ = MPI_REQUEST_NULL;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] Network* halfstep_mpi_network() {
  static auto* const network = new MpiNetwork;
  return network;
}

}  // namespace halfstep::kernels
