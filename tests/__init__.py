import atexit
import ctypes
import gc
import platform

# As the command line does. Most of a test process's objects are its imports', and searching them takes seconds.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

# As a rank does, reuse freed memory. Giving it back to the system costs a page fault for each page of the next tensor.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
if platform.libc_ver()[0] == "glibc":
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 128 * 2**20)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
