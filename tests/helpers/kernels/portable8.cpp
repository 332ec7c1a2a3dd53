// The portable kernels at 8 lanes.
#define QSPEC_PORTABLE_LANES 8
#define QSPEC_PORTABLE_NAME "portable8"
#define QSPEC_PORTABLE_KERNELS kPortable8
#include "isa/portable/kernels.cpp"
