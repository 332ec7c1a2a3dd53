// Every kernel for AVX-512 with VNNI. The including file defines kName.
constexpr int kLanes = 16, kRegisters = 32, kTileRows = 12, kTurnPairs = 1, kTileQueries = 6;
constexpr bool kEightStreams = true;
#include "../../kernels/vectors.h"
#include "shared.h"

#define QSPEC_VEX ""
#include "../../kernels/vnni.h"
#include "../../kernels/kernel_set.h"
