from native import cuda

cuda.import_kernels()
