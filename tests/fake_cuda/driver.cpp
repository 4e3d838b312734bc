// The functions of CUDA's runtime API and driver API that CuPy calls, for two imaginary cards.
#include <chrono>
#include <cstdio>
#include <mutex>

#include <cuda.h>
#include <unistd.h>

#include "interpreter.h"
#include "streams.h"

namespace {

constexpr uint64_t MEMORY_BYTES = 4ull << 30, INLINE_COPY_BYTES = 64 << 10;

struct Card {
  int architecture, multiprocessors, shared_kilobytes;
};

Card card() {
  const char* chosen = getenv("FAKE_CUDA_ARCHITECTURE");
  int architecture = chosen ? atoi(chosen) : 90;
  if (architecture < 80) return {architecture, 40, 64};
  return architecture == 90 ? Card{90, 132, 227} : Card{architecture, 108, 99};
}

std::mutex lock;
bool is_started, is_forked;
thread_local int context = -1;  // The device whose primary context is this thread's current one.
thread_local int chosen = 0;    // The device that the runtime falls back on.
thread_local std::string last_message;

int status_of(auto body) {
  // As with the real driver, the child of a process that has used CUDA cannot use it.
  if (is_forked) return last_message = "initialization error", cudaErrorInitializationError;
  std::lock_guard guard(lock);
  if (!std::exchange(is_started, true)) pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  try {
    body();
    return cudaSuccess;
  } catch (const Error& error) {
    last_message = error.message;
    return error.status;
  }
}

void require(bool condition, cudaError_t status, const char* message) {
  if (!condition) throw Error{status, message};
}

void check_device(int index) {
  require(0 <= index && index < DEVICES, cudaErrorInvalidDevice, "invalid device ordinal");
}

// The runtime API makes a context when the thread has none.
int current() {
  if (context < 0) devices[context = chosen].has_context = true;
  return context;
}

// The driver API does not.
int required_context() {
  require(context >= 0, cudaErrorDeviceUninitialized, "invalid device context");
  return context;
}

CUstream_st& stream_of(cudaStream_t handle) {
  Device& device = devices[current()];
  if (!handle || handle == cudaStreamLegacy) return device.default_stream;
  bool exists = devices[0].streams.count(handle) || devices[1].streams.count(handle);
  require(exists, cudaErrorInvalidResourceHandle, "invalid stream");
  return *handle;
}

void require_same_card(int first, int second) {
  require(first == second, cudaErrorInvalidResourceHandle, "handles of different cards");
}

// A copy from pageable memory reads it at once. One to it, or a large one from it, waits.
void copy(void* to, const void* from, size_t bytes, cudaStream_t handle) {
  CUstream_st& stream = stream_of(handle);
  const Allocation *target = find_allocation(uint64_t(to)), *source = find_allocation(uint64_t(from));
  bool fits = (!target || target->holds(uint64_t(to), bytes)) &&
              (!source || source->holds(uint64_t(from), bytes));
  require(!bytes || (fits && (target || source)), cudaErrorInvalidValue, "a copy is out of bounds");
  if (!target || (!source && bytes > INLINE_COPY_BYTES)) {
    synchronize(stream);
    memmove(to, from, bytes);
  } else if (source) {
    enqueue(stream, [=] { memmove(to, from, bytes); });
  } else {
    std::string staged(static_cast<const char*>(from), bytes);
    enqueue(stream, [=] { memcpy(to, staged.data(), bytes); });
  }
}

void require_done(const std::shared_ptr<Work>& work) {
  forbid_in_capture();
  require(!work || work->is_done, cudaErrorNotReady, "device not ready");
}

int attribute(int name) {
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor: return card().architecture / 10;
    case cudaDevAttrComputeCapabilityMinor: return card().architecture % 10;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_kilobytes * 1024;
    case cudaDevAttrKernelExecTimeout: case cudaDevAttrComputeMode: return 0;
    case cudaDevAttrGpuOverlap: case cudaDevAttrAsyncEngineCount: return 1;
    case cudaDevAttrSingleToDoublePrecisionPerfRatio: return 2;
    case cudaDevAttrMaxTexture1DLinearWidth: return 1 << 28;
    case cudaDevAttrClockRate: return 1'980'000;
    case cudaDevAttrMemoryClockRate: return 2'619'000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
  }
  throw Error{cudaErrorInvalidValue, "the fake driver lacks the attribute " + std::to_string(name)};
}

Kernel& kernel_of(CUfunction function) { return *reinterpret_cast<Kernel*>(function); }

}  // namespace

#define DEFINE(Status, name, parameters, ...) \
  Status name parameters { return Status(status_of([&] { __VA_ARGS__; })); }
#define RUNTIME(...) DEFINE(cudaError_t, __VA_ARGS__)
#define DRIVER(...) DEFINE(CUresult, __VA_ARGS__)

extern "C" {

// Takes the place of every function of the runtime that is not here.
RUNTIME(unsupported, (), require(false, cudaErrorNotSupported, "the fake driver lacks this call"))

const char* cudaGetErrorString(cudaError_t) { return last_message.c_str(); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
CUresult cuGetErrorName(CUresult, const char** text) { return *text = "CUDA_ERROR", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = last_message.c_str(), CUDA_SUCCESS; }

// Devices and contexts

RUNTIME(cudaGetDeviceCount, (int* count), *count = DEVICES)
RUNTIME(cudaGetDevice, (int* index), *index = context < 0 ? chosen : context)
RUNTIME(cudaSetDevice, (int index), check_device(index);
        devices[context = chosen = index].has_context = true)
RUNTIME(cudaDeviceSynchronize, (), synchronize(devices[current()]))
RUNTIME(cudaDeviceGetAttribute, (int* value, cudaDeviceAttr name, int index), check_device(index);
        *value = attribute(name))
RUNTIME(cudaGetDeviceProperties, (cudaDeviceProp* properties, int index), {
  check_device(index);
  *properties = {};
  sprintf(properties->name, "fake sm_%d", card().architecture);
  properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
  properties->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  properties->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  properties->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  properties->totalGlobalMem = MEMORY_BYTES;
})
DRIVER(cuCtxGetCurrent, (CUcontext* handle), *handle = CUcontext(intptr_t(context + 1)))
DRIVER(cuCtxSetCurrent, (CUcontext handle), context = intptr_t(handle) - 1)
DRIVER(cuDevicePrimaryCtxGetState, (CUdevice index, unsigned* flags, int* is_active),
       check_device(index); *flags = 0; *is_active = devices[index].has_context)

// Memory

RUNTIME(cudaMemGetInfo, (size_t* free, size_t* total), *total = MEMORY_BYTES;
        *free = MEMORY_BYTES - devices[current()].used_bytes)
RUNTIME(cudaMalloc, (void** pointer, size_t size), {
  forbid_in_capture();
  Device& device = devices[current()];
  require(size <= MEMORY_BYTES - device.used_bytes, cudaErrorMemoryAllocation, "out of memory");
  *pointer = allocate(size, Kind::DEVICE, context);
  device.used_bytes += size;
})
RUNTIME(cudaHostAlloc, (void** pointer, size_t size, unsigned), forbid_in_capture();
        *pointer = allocate(size, Kind::PINNED, current()))
RUNTIME(cudaFree, (void* pointer), {
  current();
  if (!pointer) return;
  const Allocation* found = find_allocation(uint64_t(pointer));
  require(found, cudaErrorInvalidValue, "not an allocation");
  synchronize(devices[found->device]);
  if (found->kind == Kind::DEVICE) devices[found->device].used_bytes -= found->size;
  release(pointer);
})
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
RUNTIME(cudaPointerGetAttributes, (cudaPointerAttributes* attributes, const void* pointer), {
  *attributes = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
  if (const Allocation* found = find_allocation(uint64_t(pointer))) {
    bool is_pinned = found->kind == Kind::PINNED;
    void* same = const_cast<void*>(pointer);
    *attributes = {is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice, found->device, same,
                   is_pinned ? same : nullptr};
  }
})
RUNTIME(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream),
        copy(to, from, bytes, stream))
RUNTIME(cudaMemcpy2DAsync,
        (void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows, cudaMemcpyKind,
         cudaStream_t stream), {
  require(width <= to_pitch && width <= from_pitch, cudaErrorInvalidPitchValue, "rows overlap");
  for (size_t row = 0; row < rows; ++row)
    copy(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width, stream);
})
RUNTIME(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind),
        copy(to, from, bytes, nullptr); synchronize(stream_of(nullptr)))
RUNTIME(cudaMemsetAsync, (void* to, int value, size_t bytes, cudaStream_t stream),
        enqueue(stream_of(stream), [=] { memset(to, value, bytes); }))

// Streams and events

RUNTIME(cudaStreamCreateWithPriority, (cudaStream_t* stream, unsigned flags, int), {
  *stream = new CUstream_st{current(), !(flags & cudaStreamNonBlocking)};
  devices[context].streams.insert(*stream);
})
RUNTIME(cudaStreamDestroy, (cudaStream_t stream), {
  Device& device = devices[stream_of(stream).device];
  device.orphans.push_back(stream->last);
  device.streams.erase(stream);
  delete stream;
})
RUNTIME(cudaStreamSynchronize, (cudaStream_t stream), synchronize(stream_of(stream)))
RUNTIME(cudaStreamQuery, (cudaStream_t stream), require_done(stream_of(stream).last))
RUNTIME(cudaStreamWaitEvent, (cudaStream_t handle, cudaEvent_t event, unsigned), {
  CUstream_st& stream = stream_of(handle);
  // The real driver lets a capture spread to a second stream, but fails it unless that rejoins.
  if (auto capture = event->capture.lock()) capture->is_spoiled |= capture != stream.capture;
  else if (!stream.capture) enqueue(stream, nullptr, event->work);
  else if (event->work) stream.capture->spoil(cudaErrorStreamCaptureIsolation, "an uncaptured event");
})
RUNTIME(cudaEventCreateWithFlags, (cudaEvent_t* event, unsigned), *event = new CUevent_st{current()})
RUNTIME(cudaEventDestroy, (cudaEvent_t event), current(); delete event)
RUNTIME(cudaEventRecord, (cudaEvent_t event, cudaStream_t handle), {
  CUstream_st& stream = stream_of(handle);
  require_same_card(stream.device, event->device);
  event->capture = stream.capture;
  if (stream.capture) return;
  enqueue(stream, [time = event->milliseconds] {
    auto now = std::chrono::steady_clock::now().time_since_epoch();
    *time = std::chrono::duration<double, std::milli>(now).count();
  });
  event->work = stream.last;
})
RUNTIME(cudaEventQuery, (cudaEvent_t event), current(); require_done(event->work))
RUNTIME(cudaEventSynchronize, (cudaEvent_t event), current(); forbid_in_capture(); finish(event->work))
RUNTIME(cudaEventElapsedTime, (float* milliseconds, cudaEvent_t start, cudaEvent_t end),
        require_done(start->work); require_done(end->work);
        *milliseconds = *end->milliseconds - *start->milliseconds)

// Graphs

using SharedGraph = std::shared_ptr<Graph>;

RUNTIME(cudaStreamBeginCapture, (cudaStream_t handle, cudaStreamCaptureMode mode), {
  CUstream_st& stream = stream_of(handle);
  require(!is_default(stream) && !stream.capture, cudaErrorIllegalState, "it cannot be captured");
  stream.capture = std::make_shared<Capture>(Capture{mode});
})
RUNTIME(cudaStreamIsCapturing, (cudaStream_t handle, cudaStreamCaptureStatus* status), {
  CUstream_st& stream = stream_of(handle);
  require(!blocking_capture(stream), cudaErrorStreamCaptureImplicit, "a blocking stream is capturing");
  *status = !stream.capture              ? cudaStreamCaptureStatusNone
            : stream.capture->is_spoiled ? cudaStreamCaptureStatusInvalidated
                                         : cudaStreamCaptureStatusActive;
})
RUNTIME(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t* graph), {
  auto capture = std::exchange(stream_of(stream).capture, nullptr);
  require(!!capture, cudaErrorIllegalState, "the stream is not capturing");
  require(!capture->is_spoiled, cudaErrorStreamCaptureInvalidated, "the capture was spoiled");
  *graph = cudaGraph_t(new Graph(capture->graph));
})
RUNTIME(cudaGraphDestroy, (cudaGraph_t graph), current(); delete (Graph*)graph)
RUNTIME(cudaGraphInstantiate, (cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long),
        *ready = cudaGraphExec_t(new SharedGraph(new Graph(*(Graph*)graph))))
RUNTIME(cudaGraphExecDestroy, (cudaGraphExec_t ready), current(); delete (SharedGraph*)ready)
RUNTIME(cudaGraphLaunch, (cudaGraphExec_t ready, cudaStream_t handle), {
  CUstream_st& stream = stream_of(handle);
  if (stream.capture) stream.capture->spoil(cudaErrorStreamCaptureUnsupported, "the stream is capturing");
  enqueue(stream, [graph = *(SharedGraph*)ready] {
    for (const Task& task : *graph) task();
  });
})

// Modules and kernels

DRIVER(cuModuleLoadData, (CUmodule* handle, const void* text), {
  auto module = std::make_unique<Module>(Module{required_context()});
  Parser(static_cast<const char*>(text), *module);
  *handle = CUmodule(module.release());
})
// Work that is queued may still need the module, so it stays.
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
DRIVER(cuModuleGetFunction, (CUfunction* function, CUmodule module, const char* name), {
  auto& kernels = reinterpret_cast<Module*>(module)->kernels;
  require(kernels.count(name), cudaErrorSymbolNotFound, "named symbol not found");
  *function = CUfunction(&kernels[name]);
})
DRIVER(cuFuncSetAttribute, (CUfunction function, CUfunction_attribute name, int value), {
  bool is_known = name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  require(is_known && value <= card().shared_kilobytes * 1024, cudaErrorInvalidValue, "invalid argument");
  kernel_of(function).most_dynamic_bytes = value;
})
DRIVER(cuLaunchKernel,
       (CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream handle,
        void** arguments, void**), {
  const Kernel& kernel = kernel_of(function);
  require_same_card(kernel.module->device, required_context());
  require_same_card(kernel.module->device, stream_of(handle).device);
  require(grid_x <= INT_MAX && std::max(grid_y, grid_z) <= 65535 &&
              block_x * block_y * block_z <= unsigned(kernel.most_threads) &&
              shared_bytes <= unsigned(kernel.most_dynamic_bytes),
          cudaErrorInvalidValue, "too many blocks, threads or bytes of shared memory");
  Launch launch = {&kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes,
                   std::vector<char>(kernel.module->frame_bytes, 0xff)};
  for (auto [address, size] : kernel.parameters) memcpy(&launch.frame[address], *arguments++, size);
  enqueue(stream_of(handle), [launch] {
    try {
      run_grid(launch);
    } catch (const Error& error) {
      throw Error{error.status, "kernel " + launch.kernel->name + ": " + error.message};
    }
  });
})

}  // extern "C"
