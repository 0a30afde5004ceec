// Runs one attention layer and a product in each format on the portable kernels, without Python, so that an
// emulator can. Its arguments are the chunk size, and 1 for an int8 cache. test_arm.py runs the same program.
#include <cstdio>
#include <cstdlib>

#include "program.h"

using namespace foredraft;

template <typename Item>
std::vector<Item> read(size_t count) {
  std::vector<Item> items(count);
  if (count && fread(items.data(), sizeof(Item), count, stdin) != count) exit(1);
  return items;
}

int main(int, char** arguments) {
  constexpr int kWidth = 64, kTokens = 40;
  Device device("portable", 2, false);
  const auto matrix = [&](int outputs, Format format) {
    const int group = format == Format::int8 ? kWidth : 32, groups = format == Format::bfloat16 ? 0 : kWidth / group;
    const auto values = read<uint8_t>(outputs * kWidth * (groups ? 1 : 2));
    const auto scales = read<float>(outputs * groups);
    const auto zeros = read<uint8_t>(format == Format::int4 ? outputs * groups : 0);
    return std::make_shared<Matrix>(
        device, Weights{format, outputs, kWidth, values.data(), scales.data(), zeros.data(), group});
  };
  KvCache cache({.layers = 1, .head_dim = 32}, {}, 3, atoi(arguments[2]));
  Program program(device, cache);
  const int hidden = program.add_register(kWidth), normed = program.add_register(kWidth);
  const int qkv = program.add_register(2 * kWidth), out = program.add_register(kWidth);
  program.embed(matrix(kTokens, Format::bfloat16), hidden);
  program.rms_norm(hidden, std::vector<float>(kWidth, 1.f), 1e-5f, normed);
  program.matmul(normed, matrix(2 * kWidth, Format::bfloat16), Epilogue::store, qkv);
  const int rope = program.add_rope(std::vector<float>(16, 0.25f), 1);
  program.attention(qkv, {.cached = {false, 0}, .stores = true, .heads = 2, .rope = rope, .scale = 0.125f}, hidden);
  program.matmul(hidden, matrix(2 * kWidth, Format::int8), Epilogue::gated, normed);
  program.matmul(normed, matrix(kWidth, Format::fp8), Epilogue::store, out);
  program.matmul(normed, matrix(kWidth, Format::int4), Epilogue::add, out);
  program.matmul(normed, matrix(kWidth, Format::mxfp4), Epilogue::add, out);

  for (int first = 0, chunk = atoi(arguments[1]); first < kTokens; first += chunk) {
    std::vector<int32_t> tokens;
    for (int token = first; token < std::min(kTokens, first + chunk); ++token) tokens.push_back(token);
    const int32_t pages[] = {2, 0, 1};
    StepWriter step;
    step.add({tokens, {}, pages, first, first, 0, 0});
    const Register& result = program.run(step.words, out);
    fwrite(result.row(0), sizeof(float), tokens.size() * kWidth, stdout);
  }
}
