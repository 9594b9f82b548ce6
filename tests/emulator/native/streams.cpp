// Streams, events and graphs. All work is done once it is submitted, so nothing ever waits.
// What is emulated is which calls a capture forbids, and which work ends up in its graph.
#include <cstdio>
#include <set>
#include <vector>

#include "emulator.h"

// CUDA's handles are pointers to these types, which its headers leave undefined.
struct CUstream_st {};

struct CUevent_st {
  unsigned long long capture_id = 0;  // of the capture that it was last recorded in, if any
  double seconds = 0;
};

struct CUgraph_st {
  std::vector<std::function<void()>> nodes;
};

// A process captures one graph at a time.
static cudaGraph_t captured_graph;
static unsigned long long capture_id;
static cudaStreamCaptureMode capture_mode;
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
DEFINE_STATIC(capturing_streams, std::set<cudaStream_t>)

static bool is_capturing(cudaStream_t stream) {
  if (!captured_graph) return false;
  auto lock = lock_state();
  return capturing_streams().count(stream);
}

static cudaError_t report_capture_error(const char* what) {
  fprintf(stderr, "[emulator] illegal during capture: %s\n", what);
  return set_last_error(cudaErrorStreamCaptureUnsupported);
}

cudaError_t check_unsafe_call(const char* name) {
  bool global = capture_mode == cudaStreamCaptureModeGlobal && thread_mode == capture_mode;
  return captured_graph && global ? report_capture_error(name) : cudaSuccess;
}

void submit_work(cudaStream_t stream, std::function<void()> work) {
  if (is_capturing(stream)) {
    auto lock = lock_state();
    captured_graph->nodes.push_back(std::move(work));
    return;
  }
  if (captured_graph) fputs("[emulator] work on a stream outside the running capture\n", stderr);
  work();
}

extern "C" {

// Streams.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return is_capturing(stream) ? report_capture_error("cudaStreamQuery") : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  log_event("SYNC", "stream");
  if (is_capturing(stream)) return report_capture_error("cudaStreamSynchronize");
  return check_unsafe_call("cudaStreamSynchronize");
}

cudaError_t cudaDeviceSynchronize() {
  log_event("SYNC", "device");
  return captured_graph ? report_capture_error("cudaDeviceSynchronize") : cudaSuccess;
}

// Events.

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  log_event("eventCreate");
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  log_event("eventRecord");
  *event = {is_capturing(stream) ? capture_id : 0, get_time_seconds()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->capture_id) return report_capture_error("a query of a captured event");
  return check_unsafe_call("cudaEventQuery");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  log_event("SYNC", "event");
  return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1e3 * (end->seconds - start->seconds);
  return cudaSuccess;
}

// A stream that waits for a captured event joins the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  log_event("streamWait");
  if (captured_graph && event->capture_id == capture_id) {
    if (!stream) return report_capture_error("the default stream waits for a captured event");
    auto lock = lock_state();
    capturing_streams().insert(stream);
  } else if (is_capturing(stream)) {
    return report_capture_error("a captured stream waits for work outside the capture");
  }
  return cudaSuccess;
}

// Capture.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  auto lock = lock_state();
  log_event("beginCapture");
  capture_id++;
  capture_mode = mode;
  capturing_streams() = {stream};
  captured_graph = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  auto lock = lock_state();
  log_event("endCapture");
  *graph = captured_graph;
  captured_graph = nullptr;
  capturing_streams().clear();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData**, size_t* dependency_count) {
  if (id) *id = capture_id;
  if (graph) *graph = captured_graph;
  if (dependencies) *dependencies = nullptr;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

// Graphs. An executable graph is the graph itself, which is therefore never freed.

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  // When nothing executes, nothing is captured either, and PyTorch would warn of an empty graph.
  *count = executing ? graph->nodes.size() : 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  log_event("graphLaunch");
  for (auto& work : reinterpret_cast<cudaGraph_t>(executable)->nodes) work();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t, unsigned,
                                 unsigned) {
  *object = static_cast<cudaUserObject_t>(pointer);
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }

cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}

}  // extern "C"
