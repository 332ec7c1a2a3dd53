// The tile instructions. They are in assembly, because GCC 12's intrinsics do not tell the compiler
// which memory they read: it drops the stores that fill a configuration, and the program then faults.

QSPEC_INLINE void configure_tiles(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }
QSPEC_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
QSPEC_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}
template <int Tile>
QSPEC_INLINE void load_tile(const void* from, long stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}
// The same, for rows that will not be read again before they would leave the L1 cache.
template <int Tile>
QSPEC_INLINE void stream_tile(const void* from, long stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
QSPEC_INLINE void store_tile(void* to, long stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}
// Sums[m][n] += Left[m][4k + i] * Right[k][4n + i] over all k and i, in signed bytes.
template <int Sums, int Left, int Right>
QSPEC_INLINE void add_tile_products() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}
