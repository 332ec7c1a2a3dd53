// AMX, as on Xeons since Sapphire Rapids. It brings linear kernels alone: the rest are AVX-512's.
#include <immintrin.h>

#include <utility>

#include "../../jobs.h"

namespace qspec {

extern const Kernels kAvx512;

namespace {

constexpr char kName[] = "amx";
#include "../avx512/with_vnni.h"

// What the instruction ldtilecfg reads.
struct alignas(64) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

#ifdef QSPEC_EMULATED_AMX
#include QSPEC_EMULATED_AMX
#else
#include "instructions.h"
#endif
#include "linear.h"

}  // namespace
extern const LinearKernels kAmxLinear{amx::kRows, prepared_bytes, amx::prepare, amx::multiply};
}  // namespace qspec
