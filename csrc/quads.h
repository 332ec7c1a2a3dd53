// Four 32-bit words, for repacking weights. Every processor has vectors of this size, so what uses
// them needs no version for each instruction set.
#pragma once
#include <cstdint>
#include <cstring>

namespace qspec {

using Quad = uint32_t __attribute__((vector_size(16)));

inline Quad load_quad(const char* from) {
  Quad quad;
  std::memcpy(&quad, from, sizeof quad);
  return quad;
}

// Writes the columns of four rows, `stride` bytes apart.
inline void store_transposed(const Quad (&rows)[4], char* to, size_t stride) {
  using Longs = uint64_t __attribute__((vector_size(16)));
  const auto& [a, b, c, d] = rows;
  const Longs ab[] = {Longs(Quad{a[0], b[0], a[1], b[1]}), Longs(Quad{a[2], b[2], a[3], b[3]})};
  const Longs cd[] = {Longs(Quad{c[0], d[0], c[1], d[1]}), Longs(Quad{c[2], d[2], c[3], d[3]})};
  for (int i = 0; i < 4; i++) {
    const Longs column{ab[i / 2][i % 2], cd[i / 2][i % 2]};
    std::memcpy(to + i * stride, &column, sizeof column);
  }
}

}  // namespace qspec
