// Preloaded as libcuda.so.1, it lets vLLM import and DeepGEMM choose and compile its kernels as on
// an H100 SXM or H200. Nothing is launched.
#include <cuda_runtime_api.h>

namespace {
constexpr int kSharedBytes = 227 << 10;
constexpr int kL2Bytes = 50 << 20;
constexpr int kNoDevice = 100;  // CUDA_ERROR_NO_DEVICE
constexpr int kTorchCpu = 0;    // c10::DeviceType::CPU

template <typename T>
int answer(T* place, T value) {
  *place = value;
  return 0;
}
void* const kHandle = reinterpret_cast<void*>(1);
}  // namespace

extern "C" {

cudaError_t cudaGetDevice(int* device) { return cudaError_t(answer(device, 0)); }
cudaError_t cudaFree(void*) { return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->major = 9;
  properties->multiProcessorCount = MULTIPROCESSORS;
  properties->sharedMemPerBlockOptin = kSharedBytes;
  properties->l2CacheSize = kL2Bytes;
  return cudaSuccess;
}

int cuLibraryLoadFromFile(void** library) { return answer(library, kHandle); }
int cuLibraryLoadData(void** library) { return answer(library, kHandle); }
int cuLibraryGetKernelCount(unsigned* count) { return answer(count, 1u); }
int cuKernelGetFunction(void** function) { return answer(function, kHandle); }
int cuLibraryEnumerateKernels() { return 0; }
int cuLibraryUnload() { return 0; }
int cuTensorMapEncodeTiled() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuLaunchKernelEx() { return 0; }

// vLLM's extension binds these. So do Triton's launchers, which thereby record that they need a
// driver, also where the linker drops unused libraries.
int cuGetProcAddress_v2() { return kNoDevice; }
int cuPointerGetAttribute() { return kNoDevice; }

// Through torch's stable interface, which DeepGEMM uses, tensors on the CPU pass for CUDA's.
int aoti_torch_device_type_cuda() { return kTorchCpu; }
int aoti_torch_get_current_device_index(int* device) { return answer(device, 0); }
int aoti_torch_get_current_cuda_stream(int, void** stream) { return answer<void*>(stream, nullptr); }
}
