// What autograd asks of CUDA before it accepts a tensor that only claims to lie on a GPU.
static int answer(int *place, int value) {
    *place = value;
    return 0;
}

int cudaGetDeviceCount(int *count) { return answer(count, 1); }
int cudaGetDevice(int *device) { return answer(device, 0); }
int cudaSetDevice(int device) { return 0; }
int cudaGetLastError(void) { return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return answer(status, 0); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return answer(least, 0) + answer(greatest, -1); }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { return answer(flags, 0) + answer(active, 0); }
