from backends.native import cuda

cuda.import_kernels()
