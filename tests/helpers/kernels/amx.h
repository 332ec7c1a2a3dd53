// csrc/isa/amx/instructions.h in plain C++, for processors without AMX. Each function does what
// Intel's manual says of its instruction, and traps wherever that would fault.

constexpr int kTileRegisters = 8;

// Like the registers, this is each thread's own, and a new thread starts unconfigured.
struct TileState {
  TileConfig config{};
  int8_t data[kTileRegisters][16][64] = {};
};
thread_local TileState tile_state;

void fault_unless(bool allowed) {
  if (!allowed) __builtin_trap();
}

void release_tiles() { tile_state = {}; }

void configure_tiles(const TileConfig& config) {
  // The fields are read at the manual's offsets, so that a mistake in TileConfig shows.
  const auto* bytes = reinterpret_cast<const uint8_t*>(&config);
  static_assert(sizeof config == 64);
  release_tiles();
  if (bytes[0] == 0) return;
  fault_unless(bytes[0] == 1);
  for (int reserved = 2; reserved < 16; reserved++) fault_unless(!bytes[reserved]);
  for (int tile = 0; tile < 16; tile++) {
    const int row_bytes = load<uint16_t>(bytes + 16 + 2 * tile), rows = bytes[48 + tile];
    fault_unless(tile < kTileRegisters ? row_bytes <= 64 && rows <= 16 && !row_bytes == !rows
                                       : !row_bytes && !rows);
    tile_state.config.row_bytes[tile] = row_bytes, tile_state.config.rows[tile] = rows;
  }
  tile_state.config.palette = bytes[0], tile_state.config.start_row = bytes[1];
}

struct TileShape {
  int rows, row_bytes;
};
template <int Tile>
TileShape shape_of() {
  static_assert(Tile >= 0 && Tile < kTileRegisters);
  const TileConfig& config = tile_state.config;
  fault_unless(config.palette && config.rows[Tile] && config.row_bytes[Tile] % 4 == 0);
  return {config.rows[Tile], config.row_bytes[Tile]};
}

// Every instruction clears the row at which an interrupted one would go on.
template <int Tile>
int take_start_row() {
  const int row = std::exchange(tile_state.config.start_row, 0);
  fault_unless(row < shape_of<Tile>().rows);
  return row;
}

template <int Tile>
void zero_tile() {
  shape_of<Tile>();
  __builtin_memset(tile_state.data[Tile], 0, sizeof tile_state.data[Tile]);
  tile_state.config.start_row = 0;
}

template <int Tile>
void load_tile(const void* from, long stride) {
  const TileShape shape = shape_of<Tile>();
  for (int row = take_start_row<Tile>(); row < shape.rows; row++)
    __builtin_memcpy(tile_state.data[Tile][row], static_cast<const char*>(from) + row * stride, shape.row_bytes);
}
template <int Tile>
void stream_tile(const void* from, long stride) {
  load_tile<Tile>(from, stride);
}

template <int Tile>
void store_tile(void* to, long stride) {
  const TileShape shape = shape_of<Tile>();
  for (int row = take_start_row<Tile>(); row < shape.rows; row++)
    __builtin_memcpy(static_cast<char*>(to) + row * stride, tile_state.data[Tile][row], shape.row_bytes);
}

// Sanitizers would make this loop, which touches only the state above, take most of the tests' time.
template <int Sums, int Left, int Right>
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) void add_tile_products() {
  static_assert(Sums != Left && Sums != Right && Left != Right);
  const TileShape sums = shape_of<Sums>(), left = shape_of<Left>(), right = shape_of<Right>();
  fault_unless(sums.rows == left.rows && sums.row_bytes == right.row_bytes && left.row_bytes == 4 * right.rows);
  auto& data = tile_state.data;
  for (int m = 0; m < sums.rows; m++)
    for (int n = 0; n < sums.row_bytes / 4; n++) {
      uint32_t sum;
      __builtin_memcpy(&sum, &data[Sums][m][4 * n], sizeof sum);
      for (int k = 0; k < right.rows; k++)
        for (int i = 0; i < 4; i++) sum += data[Left][m][4 * k + i] * data[Right][k][4 * n + i];
      __builtin_memcpy(&data[Sums][m][4 * n], &sum, sizeof sum);
    }
  tile_state.config.start_row = 0;
}
