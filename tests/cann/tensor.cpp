// Element access through a raw descriptor.
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "stand_in.h"

namespace {

int64_t element_at(const aclTensor& tensor, std::span<const int64_t> index) {
  require(index.size() == tensor.shape.size(), kRuntimeError, "a tensor has the wrong rank");
  int64_t element = tensor.offset, axis = 0;
  for (const int64_t i : index) {
    require(i >= 0 && i < tensor.shape[axis], kRuntimeError, "out-of-bounds access");
    element += i * tensor.strides[axis++];
  }
  require(element < tensor.storage_elements, kRuntimeError, "access past the storage");
  return element;
}

// The value of a 16-bit float with `fraction` fraction bits.
double decode(uint16_t bits, int fraction) {
  const int top = (1 << (15 - fraction)) - 1, exponent = bits >> fraction & top, digits = bits & ((1 << fraction) - 1);
  const int scale = std::max(exponent, 1) - top / 2 - fraction;
  const double magnitude =
      exponent == top ? (digits ? NAN : INFINITY) : std::ldexp(digits + (exponent ? 1 << fraction : 0), scale);
  return bits & 0x8000 ? -magnitude : magnitude;
}

uint16_t encode(double value, int fraction) {
  if (std::isnan(value)) return 0x7fff;
  const int top = (1 << (15 - fraction)) - 1, infinity = top << fraction, sign = std::signbit(value) ? 0x8000 : 0;
  if (value == 0 || std::isinf(value)) return sign | (value == 0 ? 0 : infinity);
  const int exponent = std::max(std::ilogb(value), 1 - top / 2);
  const int digits = std::nearbyint(std::ldexp(std::abs(value), fraction - exponent));
  return sign | std::min(((exponent + top / 2 - 1) << fraction) + digits, infinity);
}

// E4M3 has no infinity, and its largest code is NaN.
double decode_e4m3(uint8_t bits) {
  const int exponent = bits >> 3 & 15, digits = bits & 7;
  const double magnitude =
      (bits & 0x7f) == 0x7f ? NAN : std::ldexp(digits + (exponent ? 8 : 0), std::max(exponent, 1) - 10);
  return bits & 0x80 ? -magnitude : magnitude;
}

// To nearest even. What rounds to more than 448 becomes NaN, so a kernel that saturates must clamp first.
uint8_t encode_e4m3(double value) {
  const int sign = std::signbit(value) ? 0x80 : 0;
  if (!std::isfinite(value) || value == 0) return sign | (value == 0 ? 0 : 0x7f);
  const int exponent = std::max(std::ilogb(value), -6);
  const int digits = std::nearbyint(std::ldexp(std::abs(value), 3 - exponent));
  return sign | std::min(((exponent + 6) << 3) + digits, 0x7f);
}

}  // namespace

double rounded_to(int dtype, double value) {
  const int fraction = dtype == kFloat16 ? 10 : 7;
  return decode(encode(value, fraction), fraction);
}

int64_t aclTensor::item_bytes() const {
  return dtype == kInt64 ? 8 : dtype == kFloat32 ? 4 : dtype == kFloat16 || dtype == kBFloat16 ? 2 : 1;
}

int64_t aclTensor::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), item_bytes(), std::multiplies());
}

bool aclTensor::is_dense() const {
  for (int64_t axis = rank() - 1, elements = 1; axis >= 0; elements *= shape[axis--]) {
    if (shape[axis] != 1 && strides[axis] != elements) return false;
  }
  return true;
}

double aclTensor::get(std::span<const int64_t> index) const {
  const int64_t element = element_at(*this, index);
  if (dtype == kInt64) return static_cast<int64_t*>(storage)[element];
  if (item_bytes() == 1) {
    const uint8_t byte = static_cast<uint8_t*>(storage)[element];
    if (dtype == kFloat8E8M0) return byte == 0xff ? NAN : std::ldexp(1.0, byte - 127);
    return dtype == kFloat8E4M3 ? decode_e4m3(byte) : static_cast<int8_t>(byte);
  }
  if (dtype == kFloat32) return static_cast<float*>(storage)[element];
  return decode(static_cast<uint16_t*>(storage)[element], dtype == kFloat16 ? 10 : 7);
}

void aclTensor::set(std::span<const int64_t> index, double value) const {
  const int64_t element = element_at(*this, index);
  if (dtype == kFloat32) {
    static_cast<float*>(storage)[element] = value;
  } else if (dtype == kFloat8E4M3) {
    static_cast<uint8_t*>(storage)[element] = encode_e4m3(value);
  } else if (dtype == kFloat8E8M0) {  // of a power of two
    static_cast<uint8_t*>(storage)[element] = std::isfinite(value) ? std::max(std::ilogb(value), -127) + 127 : 0xff;
  } else if (dtype == kInt8) {
    static_cast<int8_t*>(storage)[element] = std::isnan(value) ? 0 : std::nearbyint(value);
  } else {
    static_cast<uint16_t*>(storage)[element] = encode(value, dtype == kFloat16 ? 10 : 7);
  }
}

void aclTensor::poison() const {
  require(is_dense(), kRuntimeError, "an output is not contiguous");
  std::memset(static_cast<char*>(storage) + offset * item_bytes(), 0xff, bytes());
}
