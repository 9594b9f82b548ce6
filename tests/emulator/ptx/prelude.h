// The types and helpers that translated kernels use. The types have PTX's names.
#include "../native/threads.h"

typedef unsigned long long u64;
typedef long long s64;
typedef unsigned u32;
typedef int s32;
typedef unsigned short u16;
typedef short s16;
typedef unsigned char u8;
typedef signed char s8;
typedef float f32;
typedef double f64;

typedef union {
  u64 u64; s64 s64; u32 u32; s32 s32; u16 u16; s16 s16; u8 u8; s8 s8; f32 f32; f64 f64;
} Register;

typedef union {
  u16 bits;
  _Float16 value;
} Half;

static f32 from_f16(u16 bits) { return (Half){.bits = bits}.value; }

static u16 to_f16(f64 value) { return (Half){.value = value}.bits; }

static f32 from_bf16(u16 bits) { return (Register){.u32 = (u32)bits << 16}.f32; }

// Rounds to the nearest, and ties to even.
static u16 to_bf16(f64 value) {
  if (value != value) return 0x7fff;
  Register single = {.f32 = value};
  // Rounding to f32 may have made a tie of a value that was none.
  if (single.f32 != value && (single.u32 & 0xffff) == 0x8000)
    single.u32 += __builtin_fabs(value) > __builtin_fabs(single.f32) ? 1 : -1;
  return (single.u32 + 0x7fff + (single.u32 >> 16 & 1)) >> 16;
}

// Converts to an integer as a GPU does: NaN gives zero, and other values are clamped.
static s64 saturate(f64 value, f64 lowest, f64 highest) {
  if (value != value) return 0;
  if (value <= lowest) return lowest;
  if (value >= highest) return highest > 9e18 ? 0x7fffffffffffffffLL : (s64)highest;
  return value;
}

// Local memory is the thread's stack, but PTX may keep only the lower half of an address there.
static u64 get_stack_address(u32 lower_half) {
  u64 nearby = (u64)__builtin_frame_address(0);
  return nearby + (s32)(lower_half - (u32)nearby);
}

// `prmt`: each nibble of `selectors` picks one of the eight bytes, or that byte's sign.
static u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    u32 selector = selectors >> 4 * i & 15, byte = bytes >> 8 * (selector & 7) & 255;
    if (selector & 8) byte = byte & 128 ? 255 : 0;
    result |= byte << 8 * i;
  }
  return result;
}

// `lop3`: any bitwise function of three values, given by its truth table.
static u32 apply_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// `bfe`
static u64 extract_bits(u64 value, u32 position, u32 length, int is_signed) {
  if (length == 0) return 0;
  value = position > 63 ? 0 : value >> position;
  if (length > 63) return value;
  value &= (1ULL << length) - 1;
  return is_signed && value >> (length - 1) ? value | ~0ULL << length : value;
}

enum Rounding { DOWN, UP, TOWARD_ZERO };

static f32 compute_directed_fma(f32 a, f32 b, f32 c, enum Rounding rounding) {
  long double exact = (long double)a * b + c;
  f32 nearest = exact;
  if (rounding == TOWARD_ZERO) rounding = exact > 0 ? DOWN : UP;
  if (rounding == DOWN && nearest > exact) return __builtin_nextafterf(nearest, -__builtin_inff());
  if (rounding == UP && nearest < exact) return __builtin_nextafterf(nearest, __builtin_inff());
  return nearest;
}

enum Shuffle { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX };

// `shfl`: another lane's value, or this lane's own if the other lies outside its segment.
static u32 shuffle(enum Shuffle mode, u32 value, u32 operand, u32 limits, Register* in_range) {
  int lane = emu_thread->laneid, step = operand & 31, segment_mask = limits >> 8 & 31;
  int segment_start = lane & segment_mask, bound = segment_start | (limits & 31 & ~segment_mask);
  int source = mode == SHUFFLE_UP     ? lane - step
               : mode == SHUFFLE_DOWN ? lane + step
               : mode == SHUFFLE_BFLY ? lane ^ step
                                      : segment_start | (step & ~segment_mask);
  int valid = mode == SHUFFLE_UP ? source >= bound : source <= bound;
  u64* values = emu_exchange_in_warp(value);
  in_range->u64 = valid;
  return values[valid ? source : lane];
}

// `ldmatrix` and `stmatrix`: one of this lane's two elements of an 8 x 8 matrix in shared memory.
// Eight lanes have each given the address of one of the matrix's rows.
static u16* get_matrix_element(u64* row_addresses, int matrix, int transposed, int half) {
  int lane = emu_thread->laneid, major = lane / 4, minor = lane % 4 * 2 + half;
  int row = transposed ? minor : major, column = transposed ? major : minor;
  return (u16*)(emu_shared_memory + (u32)row_addresses[matrix * 8 + row]) + column;
}
