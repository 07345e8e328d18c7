// Enough of libamdhip64 for Triton's driver and FlyDSL's runtime. It is built against the HIP headers in Triton.
// As in HIP, a module belongs to the device that loaded it, and an error is kept until it is asked for.
#define _GNU_SOURCE
#define __HIP_PLATFORM_AMD__
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

// What the test sets and reads.
int (*on_launch)(const char *name, const unsigned *sizes, void *stream, void **parameters);
int current_device, asic_revision, load_error, loads;
char architecture[64];

struct ihipModule_t {
  int device;
};

struct ihipModuleSymbol_t {
  int device;
  char *name;
};

static hipError_t last_error;

static hipError_t kept(hipError_t error) {
  if (error) last_error = error;
  return error;
}

// Stands in for each function that the compilers look up and a launch never calls.
hipError_t unsupported(void) { return kept(hipErrorNotSupported); }

hipError_t hipGetLastError(void) {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

const char *hipGetErrorName(hipError_t error) { return "hipErrorMock"; }

const char *hipGetErrorString(hipError_t error) { return "hipErrorMock"; }

hipError_t hipDriverGetVersion(int *version) {
  *version = 70200000;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
  if (attribute != hipDeviceAttributeAsicRevision) return kept(hipErrorInvalidValue);
  *value = asic_revision;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  int gfx1250 = strstr(architecture, "gfx1250") != NULL;
  size_t lds = (gfx1250 ? 320 : 160) << 10;
  *properties = (hipDeviceProp_t){
      .warpSize = gfx1250 ? 32 : 64,
      .multiProcessorCount = 256,
      .sharedMemPerBlock = lds,
      .sharedMemPerBlockOptin = lds,
      .maxSharedMemoryPerMultiProcessor = lds,
  };
  strcpy(properties->gcnArchName, architecture);
  return hipSuccess;
}

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  // The header renames this one function after its version.
  int renamed = strcmp(name, "hipGetDeviceProperties") == 0;
  *function = renamed ? (void *)hipGetDeviceProperties : dlsym(dlopen("libamdhip64.so.7", RTLD_LAZY), name);
  if (!*function) *function = (void *)unsupported;
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  if (load_error) return kept(load_error);
  if (memcmp(image, "\177ELF", 4)) return kept(hipErrorInvalidImage);
  *module = malloc(sizeof **module);
  (*module)->device = current_device;
  loads++;
  return hipSuccess;
}

hipError_t hipModuleLoadDataEx(hipModule_t *module, const void *image, unsigned count, hipJitOption *options,
                               void **values) {
  return hipModuleLoadData(module, image);
}

hipError_t hipModuleUnload(hipModule_t module) { return hipSuccess; }

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  if (!module) return kept(hipErrorInvalidHandle);
  *function = malloc(sizeof **function);
  **function = (struct ihipModuleSymbol_t){module->device, strdup(name)};
  return hipSuccess;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
  *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute attribute, hipDeviceptr_t pointer) {
  *(void **)value = pointer;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned lds_bytes,
                                 hipStream_t stream, void **parameters, void **extra) {
  unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, lds_bytes};
  if (!function || function->device != current_device) return kept(hipErrorInvalidHandle);
  return kept(on_launch(function->name, sizes, stream, parameters));
}
