// NCCL's collectives, through a file that all ranks map. Each rank writes its own slot, waits
// at a barrier, reads the other slots, and waits at a second barrier.
// Where real NCCL would hang or mix up data because the ranks' calls differ, this ends the process.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <random>

#include "emulator.h"

// These have the values and the layout that nccl.h gives them.
enum Result { SUCCESS, SYSTEM_ERROR = 2 };
enum DataType { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
enum Reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };

struct UniqueId {
  char text[128];
};

static constexpr int SPLIT_NO_COLOR = -1;
static constexpr size_t SLOT_BYTES = 256 << 20;  // The file is sparse, so this costs nothing.
static constexpr double TIMEOUT_SECONDS = 240;

struct Mailbox {
  std::atomic<uint64_t> barrier_count;
  char collective[24];
  uint64_t bytes;
  char slot[SLOT_BYTES];
};

struct Communicator {
  int rank, size;
  Mailbox* mailboxes;

  void barrier() {
    uint64_t reached = ++mailboxes[rank].barrier_count;
    double deadline = get_time_seconds() + TIMEOUT_SECONDS;
    for (int peer = 0; peer < size; peer++) {
      while (mailboxes[peer].barrier_count < reached) {
        if (get_time_seconds() > deadline)
          abort_with_message("NCCL timed out: rank %d waits for rank %d", rank, peer);
        usleep(100);
      }
    }
  }

  // Returns once the data of all ranks can be read.
  void publish(const char* collective, const void* data, size_t bytes) {
    if (bytes > SLOT_BYTES)
      abort_with_message("a message of %zu bytes is too large for the emulator", bytes);
    Mailbox& own = mailboxes[rank];
    strcpy(own.collective, collective);
    own.bytes = bytes;
    memcpy(own.slot, data, bytes);
    barrier();
    for (int peer = 0; peer < size; peer++) {
      const Mailbox& other = mailboxes[peer];
      if (other.bytes != bytes || strcmp(other.collective, collective) != 0)
        abort_with_message(
            "NCCL calls differ: %s of %zu bytes on rank %d, %s of %zu bytes on rank %d",
            collective, bytes, rank, other.collective, other.bytes, peer);
    }
  }

  template <class Value>
  void reduce_as(void* result, size_t first, size_t count, Reduction reduction) const {
    for (size_t i = 0; i < count; i++) {
      auto read_value = [&](int peer) {
        return reinterpret_cast<Value*>(mailboxes[peer].slot)[first + i];
      };
      Value total = read_value(0);
      for (int peer = 1; peer < size; peer++) {
        if (reduction == MAXIMUM) total = std::max(total, read_value(peer));
        if (reduction == MINIMUM) total = std::min(total, read_value(peer));
        if (reduction == PRODUCT) total *= read_value(peer);
        if (reduction == SUM || reduction == AVERAGE) total += read_value(peer);
      }
      static_cast<Value*>(result)[i] = reduction == AVERAGE ? total / size : total;
    }
  }

  // Combines `count` values of all slots, from the value with index `first`.
  void reduce(void* result, size_t first, size_t count, DataType type, Reduction reduction) const {
    switch (type) {
      case INT8: return reduce_as<int8_t>(result, first, count, reduction);
      case UINT8: return reduce_as<uint8_t>(result, first, count, reduction);
      case INT32: return reduce_as<int32_t>(result, first, count, reduction);
      case INT64: return reduce_as<int64_t>(result, first, count, reduction);
      case FLOAT32: return reduce_as<float>(result, first, count, reduction);
      case FLOAT64: return reduce_as<double>(result, first, count, reduction);
      default: abort_with_message("UNEMULATED reduction of NCCL's data type %d", type);
    }
  }
};

static size_t get_byte_count(size_t count, DataType type) {
  static constexpr size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return count * widths[type];
}

static Result submit_collective(const char* name, Communicator* comm, cudaStream_t stream,
                                const void* data, size_t bytes, std::function<void()> read) {
  log_event("NCCL", name);
  if (!executing) return SUCCESS;
  submit_work(stream, [=] {
    comm->publish(name, data, bytes);
    read();
    comm->barrier();
  });
  return SUCCESS;
}

extern "C" {

Result ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->text, sizeof id->text, "%x%x", random(), random());
  return SUCCESS;
}

Result ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
  std::string path = std::string(getenv("EMU_HOME")) + "/nccl-" + id.text;
  size_t bytes = size * sizeof(Mailbox);
  int file = open(path.c_str(), O_CREAT | O_RDWR, 0600);
  if (ftruncate(file, bytes) != 0) return SYSTEM_ERROR;
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (mapped == MAP_FAILED) return SYSTEM_ERROR;
  *comm = new Communicator{rank, size, static_cast<Mailbox*>(mapped)};
  (*comm)->barrier();
  unlink(path.c_str());
  return SUCCESS;
}

Result ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(comm, size, id, rank);
}

// Ranks of one color form a communicator, ordered by key. Its lowest parent rank provides the ID.
Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** child, void*) {
  struct Request {
    int color, key;
    UniqueId id;
  } own{color, key};
  ncclGetUniqueId(&own.id);
  parent->publish("commSplit", &own, sizeof own);
  int size = 0, rank = 0;
  UniqueId id;
  for (int peer = 0; peer < parent->size; peer++) {
    const Request& other = *reinterpret_cast<Request*>(parent->mailboxes[peer].slot);
    if (other.color != color) continue;
    if (size++ == 0) id = other.id;
    rank += std::pair(other.key, peer) < std::pair(key, parent->rank);
  }
  parent->barrier();
  *child = nullptr;
  return color == SPLIT_NO_COLOR ? SUCCESS : ncclCommInitRank(child, size, id, rank);
}

// PyTorch 2.15 and later register every segment of the caching allocator with every communicator.
Result ncclCommRegister(Communicator*, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return SUCCESS;
}

Result ncclCommDeregister(Communicator*, void*) { return SUCCESS; }

Result ncclCommDestroy(Communicator* comm) {
  munmap(comm->mailboxes, comm->size * sizeof(Mailbox));
  delete comm;
  return SUCCESS;
}

// Another thread may be inside a collective, so an aborted communicator keeps its memory.
Result ncclCommAbort(Communicator*) { return SUCCESS; }

Result ncclCommFinalize(Communicator*) { return SUCCESS; }

Result ncclGroupStart() { return SUCCESS; }

Result ncclGroupEnd() { return SUCCESS; }

Result ncclCommGetAsyncError(Communicator*, Result* error) { return *error = SUCCESS; }

const char* ncclGetLastError(Communicator*) { return ""; }

Result ncclCommCount(Communicator* comm, int* size) {
  *size = comm->size;
  return SUCCESS;
}

Result ncclCommUserRank(Communicator* comm, int* rank) {
  *rank = comm->rank;
  return SUCCESS;
}

Result ncclAllGather(const void* data, char* result, size_t count, DataType type,
                     Communicator* comm, cudaStream_t stream) {
  size_t bytes = get_byte_count(count, type);
  return submit_collective("allGather", comm, stream, data, bytes, [=] {
    for (int peer = 0; peer < comm->size; peer++)
      memcpy(result + peer * bytes, comm->mailboxes[peer].slot, bytes);
  });
}

Result ncclBroadcast(const void* data, void* result, size_t count, DataType type, int root,
                     Communicator* comm, cudaStream_t stream) {
  size_t bytes = get_byte_count(count, type);
  return submit_collective("broadcast", comm, stream, data, bytes,
                           [=] { memcpy(result, comm->mailboxes[root].slot, bytes); });
}

Result ncclBcast(void* data, size_t count, DataType type, int root, Communicator* comm,
                 cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

Result ncclAllReduce(const void* data, void* result, size_t count, DataType type,
                     Reduction reduction, Communicator* comm, cudaStream_t stream) {
  return submit_collective("allReduce", comm, stream, data, get_byte_count(count, type),
                           [=] { comm->reduce(result, 0, count, type, reduction); });
}

Result ncclReduceScatter(const void* data, void* result, size_t count, DataType type,
                         Reduction reduction, Communicator* comm, cudaStream_t stream) {
  size_t bytes = get_byte_count(count * comm->size, type);
  return submit_collective("reduceScatter", comm, stream, data, bytes,
                           [=] { comm->reduce(result, count * comm->rank, count, type, reduction); });
}

}  // extern "C"
