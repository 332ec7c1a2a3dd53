// The portable kernels at 16 lanes.
#define QSPEC_PORTABLE_LANES 16
#define QSPEC_PORTABLE_NAME "portable16"
#define QSPEC_PORTABLE_KERNELS kPortable16
#include "isa/portable/kernels.cpp"
