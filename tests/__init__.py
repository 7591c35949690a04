import atexit
import gc

# As the command line does. Most of a test process's objects are its imports', and searching them takes seconds.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
