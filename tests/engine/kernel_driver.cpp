// Runs one attention layer and one gated product on the portable kernels, without Python, so that an
// emulator can. Prints the result for the chunk size given. test_arm.py runs the same program.
#include <cstdio>
#include <cstdlib>

#include "program.h"

using namespace foredraft;

int main(int, char** arguments) {
  constexpr int kWidth = 64, kTokens = 40;
  Device device("portable", 2, false);
  const auto matrix = [&](int outputs, Format format) {
    std::vector<uint16_t> weights(outputs * kWidth);
    if (fread(weights.data(), sizeof(uint16_t), weights.size(), stdin) != weights.size()) exit(1);
    return std::make_shared<Matrix>(device, weights.data(), outputs, kWidth, format);
  };
  KvCache cache(1, 3, 1, 32);
  Program program(device, cache, std::vector<float>(16, 0.25f));
  const int hidden = program.add_register(kWidth), normed = program.add_register(kWidth);
  const int qkv = program.add_register(2 * kWidth), out = program.add_register(kWidth);
  program.embed(matrix(kTokens, Format::bfloat16), hidden);
  program.rms_norm(hidden, std::vector<float>(kWidth, 1.f), 1e-5f, normed);
  program.matmul(normed, matrix(2 * kWidth, Format::bfloat16), Epilogue::store, qkv);
  program.attention(qkv, 0, 2, hidden);
  program.matmul(hidden, matrix(2 * kWidth, Format::int8), Epilogue::swiglu, out);

  for (int first = 0, chunk = atoi(arguments[1]); first < kTokens; first += chunk) {
    std::vector<int32_t> tokens;
    for (int token = first; token < std::min(kTokens, first + chunk); ++token) tokens.push_back(token);
    const Program::Register& result = program.run({{tokens, {}, {2, 0, 1}, first, first, 0}}, out);
    fwrite(result.row(0), sizeof(float), tokens.size() * kWidth, stdout);
  }
}
