// Each type of weights: how one block of a panel is packed, and how it is read back.
//
// A panel is PANEL_ROWS rows. Each row occupies one 32-bit element of a vector, which holds a group
// of four adjacent columns. So no sum crosses elements, and a token costs the same in a batch of
// any size.
//
//                  element 0   element 1         vector 0 has the first ELEMENTS rows,
//     a word      [  row 0   |   row 1   | ... ] and vector 1 the others
//     its bytes    c0 c1 c2 c3                   each holds the bits of one or more columns
//
// Packing mostly interleaves the 32-bit words of GGUF's blocks, so the weights do not grow.
#pragma once

#include "vectors.h"

namespace warmlane {
namespace {

constexpr int PANEL_ROWS = PANEL_VECTORS * ELEMENTS;
constexpr uint32_t NIBBLES = 0x0F0F0F0F;

template <int COUNT>
struct PanelWords {
  uint32_t words[COUNT][PANEL_ROWS];

  INLINE void pack(int row, const uint8_t* source) {
    EACH(i, COUNT) words[i][row] = load<uint32_t>(source + 4 * i);
  }
  INLINE Words at(int i, int v) const { return load<Words>(words[i] + v * ELEMENTS); }
  INLINE Words nibbles(int i, int v, bool high) const { return at(i, v) >> 4 * high & NIBBLES; }
  // Moves `mask`'s bits of each byte from bit `from` to bit 4.
  INLINE Words high_bits(int i, int v, int from, uint32_t mask) const {
    return (from < 4 ? at(i, v) << (4 - from) : at(i, v) >> (from - 4)) & mask * 0x10101010;
  }
};

struct PanelHalves {
  Half halves[PANEL_ROWS];

  INLINE void pack(int row, const uint8_t* source) { halves[row] = load<Half>(source); }
  INLINE Floats at(int v) const { return widen(halves + v * ELEMENTS); }
};

struct F16 {
  static constexpr int COLUMNS = 32;
  PanelHalves columns[COLUMNS];

  void pack(int row, const uint8_t* source) {
    EACH(c, COLUMNS) columns[c].pack(row, source + 2 * c);
  }
  INLINE Floats column(int c, int v) const { return columns[c].at(v); }
};

// In a small block, weight = scale * (code - ZERO).

struct Q4_0 {
  static constexpr int COLUMNS = 32, ZERO = 8, CODE_BITS = 4;
  PanelWords<4> low;
  PanelHalves scales;

  void pack(int row, const uint8_t* source) {
    scales.pack(row, source);
    low.pack(row, source + 2);
  }
  INLINE Words codes(int g, int v) const { return low.nibbles(g % 4, v, g / 4); }
  INLINE Floats scale(int v) const { return scales.at(v); }
};

struct Q5_0 {
  static constexpr int COLUMNS = 32, ZERO = 16, CODE_BITS = 5;
  PanelWords<4> low;
  PanelWords<1> high;  // Bit g of each byte belongs to group g.
  PanelHalves scales;

  void pack(int row, const uint8_t* source) {
    scales.pack(row, source);
    low.pack(row, source + 6);
    const auto by_column = load<uint32_t>(source + 2);
    uint32_t by_group = 0;
    // The multiplication puts bit i of a nibble at the start of byte i.
    EACH(g, 8) by_group |= ((by_column >> 4 * g & 15) * 0x00204081 & 0x01010101) << g;
    high.words[0][row] = by_group;
  }
  INLINE Words codes(int g, int v) const {
    return low.nibbles(g % 4, v, g / 4) | high.high_bits(0, v, g, 1);
  }
  INLINE Floats scale(int v) const { return scales.at(v); }
};

struct Q8_0 {
  static constexpr int COLUMNS = 32, ZERO = SIGNED_WEIGHTS ? 0 : 128, CODE_BITS = 8;
  PanelWords<8> bytes;
  PanelHalves scales;

  void pack(int row, const uint8_t* source) {
    scales.pack(row, source);
    bytes.pack(row, source + 2);
    EACH(g, 8) bytes.words[g][row] ^= ZERO * 0x01010101u;
  }
  INLINE Words codes(int g, int v) const { return bytes.at(g, v); }
  INLINE Floats scale(int v) const { return scales.at(v); }
};

struct MXFP4 {
  static constexpr int COLUMNS = 32, ZERO = 12, CODE_BITS = 5;
  // ZERO plus twice the value of each four-bit float.
  static constexpr uint8_t CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  PanelWords<4> low;
  uint8_t exponents[PANEL_ROWS];

  void pack(int row, const uint8_t* source) {
    exponents[row] = source[0];
    low.pack(row, source + 1);
  }
  INLINE Words codes(int g, int v) const { return look_up(CODES, low.nibbles(g % 4, v, g / 4)); }
  INLINE Floats scale(int v) const {
    Words bits;
    EACH(element, ELEMENTS) bits[element] = exponents[v * ELEMENTS + element];
    return (Floats)(bits << 23) * 0.5f;
  }
};

// A large block has eight parts of 32 columns, and an integer factor for each FACTOR_COLUMNS.
// weight = scale * factor * (code - ZERO) - min_scale * min. `part` returns a function from a group
// to its codes.

template <int BITS>
struct WithMins {
  static constexpr int COLUMNS = 256, ZERO = 0;
  // A sum over 32 five-bit codes could overflow 16 bits.
  static constexpr int FACTOR_COLUMNS = BITS == 4 ? 32 : 16;
  PanelHalves scales, min_scales;
  PanelWords<3> six_bits;  // Eight factors and eight mins.

  void pack_scales(int row, const uint8_t* source) {
    scales.pack(row, source);
    min_scales.pack(row, source + 2);
    six_bits.pack(row, source + 4);
  }
  INLINE Floats scale(int v) const { return scales.at(v); }
  INLINE Floats min_scale(int v) const { return min_scales.at(v); }
  INLINE Ints factor(int part, int /* half */, int v) const {
    return (Ints)(four(part / 4, v, false) >> part % 4 * 8 & 63);
  }
  // The mins of parts p and p + 2, as 16-bit numbers, where p is 0, 1, 4 or 5.
  INLINE Words mins(int i, int v) const { return four(i / 2, v, true) >> i % 2 * 8 & 0x003F003F; }

 private:
  // Four parts' factors or mins, in the low six bits of each byte.
  INLINE Words four(bool later, int v, bool mins) const {
    const Words word = six_bits.at(mins, v);
    return later ? six_bits.nibbles(2, v, mins) | (word >> 2 & 0x30303030) : word;
  }
};

struct Q4_K : WithMins<4> {
  using Exact = Q4_K;
  PanelWords<32> low;

  void pack(int row, const uint8_t* source) {
    pack_scales(row, source);
    low.pack(row, source + 16);
  }
  INLINE auto part(int pair, int odd, int v) const {
    return [=, this](int g) INLINED { return low.nibbles(8 * pair + g, v, odd); };
  }
};

// Q4_K for VNNI, which multiplies eight-bit codes as quickly as four-bit ones. Each factor is
// folded into its codes, as code * factor / 4, rounded. One sum can then cover the whole block, so
// the registers hold twice as many tokens. The rounding adds about 1% to Q4_K's own squared error.
struct RoundedQ4_K : Q4_K {
  static constexpr int FACTOR_COLUMNS = 0;

  INLINE auto part(int pair, int odd, int v) const {
    using Shorts = uint16_t __attribute__((vector_size(4 * ELEMENTS)));
    const auto once = (Words)factor(2 * pair + odd, 0, v), twice = once | once << 16;
    const auto wholes = (Shorts)twice >> 2, quarters = (Shorts)twice & 3;
    return [=, exact = Q4_K::part(pair, odd, v)](int g) INLINED {
      const auto codes = (Shorts)exact(g);  // No byte's product carries into the next byte.
      return (Words)(codes * wholes + ((codes * quarters + 0x0202) >> 2 & 0x0F0F));
    };
  }
  INLINE Floats scale(int v) const { return 4.f * Q4_K::scale(v); }
};

struct Q5_K : WithMins<5> {
  using Exact = Q5_K;
  PanelWords<8> high;
  PanelWords<32> low;

  void pack(int row, const uint8_t* source) {
    pack_scales(row, source);
    high.pack(row, source + 16);
    low.pack(row, source + 48);
  }
  INLINE auto part(int pair, int odd, int v) const {
    return [=, this](int g) INLINED {
      const Words fifth = high.at(g, v) >> 2 * pair << (4 - odd) & 0x10101010;
      return low.nibbles(8 * pair + g, v, odd) | fifth;
    };
  }
};

struct Q6_K {
  using Exact = Q6_K;
  static constexpr int COLUMNS = 256, ZERO = 32, FACTOR_COLUMNS = 16;
  PanelHalves scales;
  PanelWords<4> factors;
  struct {
    PanelWords<8> low;   // As in Q4_K.
    PanelWords<4> high;  // Word g % 4 has two bits for each of group g's columns in either part.
  } pairs[4];

  void pack(int row, const uint8_t* source) {
    scales.pack(row, source + 208);
    factors.pack(row, source + 192);
    EACH(pair, 4) {
      uint32_t low[8] = {}, high[4] = {};
      EACH(odd, 2)
        EACH(g, 8) {
          const auto nibbles = load<uint32_t>(source + pair / 2 * 64 + odd * 32 + 4 * g);
          const auto bits = load<uint32_t>(source + 128 + pair / 2 * 32 + 4 * g);
          low[g] |= (nibbles >> pair % 2 * 4 & NIBBLES) << 4 * odd;
          high[g % 4] |= (bits >> (pair % 2 * 4 + 2 * odd) & 0x03030303) << (g / 4 * 4 + 2 * odd);
        }
      pairs[pair].low.pack(row, reinterpret_cast<uint8_t*>(low));
      pairs[pair].high.pack(row, reinterpret_cast<uint8_t*>(high));
    }
  }
  INLINE auto part(int pair, int odd, int v) const {
    return [=, &both = pairs[pair]](int g) INLINED {
      return both.low.nibbles(g, v, odd) | both.high.high_bits(g % 4, v, g / 4 * 4 + 2 * odd, 3);
    };
  }
  INLINE Floats scale(int v) const { return scales.at(v); }
  INLINE Ints factor(int part, int half, int v) const {
    return (Ints)(factors.at(part / 2, v) << (24 - part % 2 * 16 - half * 8)) >> 24;
  }
};

}  // namespace
}  // namespace warmlane
