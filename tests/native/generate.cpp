// Generates from a random model that uses every kernel, and prints each token and the bits of
// its log-probability. It needs no Python, so it can run under an emulator.
#include <bit>
#include <cstdio>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "matrix_units/unit.h"
#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/headwise.h"
#include "ops/linear.h"
#include "ops/low_rank.h"
#include "ops/recurrent.h"
#include "ops/rowwise.h"
#include "ops/sampling.h"
#include "ops/spans.h"

using namespace instep;

constexpr int kVocab = 301, kWidth = 256, kHead = 24, kPrompt = 141, kAnswer = 6, kPages = 10;

// Each format, with where its blocks keep their scales and how large those should be.
struct Source {
  const char* name;
  Format format;
  int block_inputs;
  std::vector<int> scale_offsets;
  float scale;
};

class RandomModel {
 public:
  RandomModel(Device& device, const Source& source) : device_(device), source_(source) {
    const Weight table = matrix(kVocab, kWidth);
    Tensor x = embed(program, table);
    for (auto layer : {&RandomModel::attention, &RandomModel::mamba, &RandomModel::delta,
                       &RandomModel::mixture, &RandomModel::attention, &RandomModel::attention,
                       &RandomModel::latent, &RandomModel::encoder, &RandomModel::mlp}) {
      const Tensor normed = rms_norm(program, x, floats(kWidth, 1), kWidth, 1e-6f);
      x = pairwise(program, x, (this->*layer)(normed), Pairing::add);
    }
    const auto gain = floats(kWidth, 1), bias = floats(kWidth);
    x = pairwise(program, pool(program, x, Pooling::weighted_mean), pool(program, x, Pooling::max),
                 Pairing::add);
    x = layer_norm(program, x, gain, bias, 1e-6f);
    x = activate(program, project(program, x, {table})[0], Activation::tanh);
    program.finish({clamp(program, scale(program, x, 6), -5, 5.9f)});
  }

  Program program;

 private:
  // The standard fixes this engine's output, but not that of its distributions. Nor does it fix
  // the order of a call's arguments, so at most one of them may request numbers, except within
  // braces.
  float uniform() { return float(int(random_() % 2001) - 1000) / 1000; }

  std::span<const float> floats(int count, float around = 0) {
    auto& values = floats_.emplace_back(count);
    for (float& value : values) value = around + 0.5f * uniform();
    return values;
  }

  Weight matrix(int outputs, int inputs) {
    Weight weight{source_.format, outputs, inputs};
    const bool integers = source_.format >= Format::i4;
    if (integers) weight.group = source_.block_inputs;
    if (source_.format == Format::nvfp4) weight.scale = source_.scale;
    std::vector<uint8_t> rows(outputs * source_row_bytes(source_.format, inputs, weight.group));
    for (uint8_t& byte : rows) byte = uint8_t(random_());
    const size_t step = source_row_bytes(source_.format, source_.block_inputs, weight.group);
    for (size_t block = 0; block < rows.size(); block += step) {
      for (int offset : source_.scale_offsets) {
        const float value = uniform() * source_.scale;
        void* at = &rows[block + offset];
        if (source_.format == Format::float32 || (integers && offset == 0)) {
          std::memcpy(at, &value, sizeof value);
        } else if (integers) {
          *static_cast<Half*>(at) = to_half(float(random_() % 16));
        } else if (source_.format == Format::mxfp4) {
          rows[block] = 120 + rows[block] % 3;
        } else if (source_.format == Format::bfloat16) {
          *static_cast<uint16_t*>(at) = std::bit_cast<uint32_t>(value) >> 16;
        } else {
          *static_cast<Half*>(at) = to_half(value);
        }
      }
    }
    weight.data = memory_.emplace_back().reserve<uint8_t>(weight.bytes());
    pack(weight, rows.data(), source_.format, device_.pool);
    return weight;
  }

  // One format's columns are permuted.
  Tensor linear(Tensor x, int outputs) {
    Weight weight = matrix(outputs, x.width);
    if (source_.format == Format::i4z) {
      int32_t* order = memory_.emplace_back().reserve<int32_t>(x.width);
      for (int k = 0; k < x.width; ++k) order[k] = k * 37 % x.width;
      weight.order = order;
    }
    return project(program, x, {weight})[0];
  }

  // Quantised rows are whole blocks, so a narrow result is repeated to the model's width.
  Tensor widen(Tensor x) {
    while (x.width < kWidth) x = concat(program, {x, x});
    return linear(x.columns(0, kWidth), kWidth);
  }

  StateLayer state(int size) {
    return {memory_.emplace_back().reserve<float>(2 * size), size_t(size), 2, size};
  }

  Decay decay(int heads) { return {floats(heads, -0.6f), floats(heads)}; }

  KvLayer kv_layer(int heads, int size, int window, KvFormat format, int latent = 0) {
    KvLayer layer{nullptr, 0, kPages, 0, heads, size, window, format, 0, true, latent};
    layer.page_stride = layer.bytes();
    layer.data = memory_.emplace_back().reserve<uint8_t>(kPages * layer.bytes());
    return layer;
  }

  // It changes with the layer, and with the format of the weights.
  KvFormat kv_format(int layer) const { return KvFormat((int(source_.format) + layer) % 4); }

  // The second layer has a window and sinks.
  Tensor attention(Tensor x) {
    const bool second = attention_layers_ == 1;
    const KvLayer layer = kv_layer(2, kHead, second ? 37 : 0, kv_format(attention_layers_++));
    const Tensor angles = rotary_angles(program, floats(kHead / 2, 0.5f), 1);
    const Tensor keys = rotate(program, linear(x, 2 * kHead), angles, kHead, 1);
    store_kv(program, keys, linear(x, 2 * kHead), layer);
    const Tensor queries = rotate(program, linear(x, 6 * kHead), angles, kHead, 1);
    return widen(attend(program, queries, layer, 0.3f, false, floats(second ? 6 : 0)));
  }

  // Two heads.
  Tensor latent(Tensor x) {
    const int size = kWidth + 8;
    const KvLayer layer = kv_layer(1, size, 0, kv_format(0), kWidth);
    const Tensor angles = rotary_angles(program, floats(4, 0.5f), 1);
    store_latent(program, rotate_pairs(program, linear(x, size), angles, size), layer);
    Tensor heads = rotate_pairs(program, linear(x, 2 * size), angles, size);
    heads = project_heads(program, heads, {matrix(kWidth, kWidth), matrix(kWidth, kWidth)});
    heads = attend(program, heads, layer, 0.1f, false);
    return widen(project_heads(program, heads, {matrix(kHead, kWidth), matrix(kHead, kWidth)}));
  }

  // Two heads, with a relative bias.
  Tensor encoder(Tensor x) {
    const Tensor heads = linear(x, 6 * kHead);
    const auto part = [&](int index) { return heads.columns(index * 2 * kHead, 2 * kHead); };
    return widen(attend_spans(program, part(0), part(1), part(2), kHead, 0.3f,
                              floats(2 * (2 * kPrompt - 1))));
  }

  Tensor mamba(Tensor x) {
    const Tensor in =
        convolve(program, {linear(x, 72), {}, floats(4 * 72), floats(72), true, state(3 * 72)});
    return widen(mamba2(program, {in.columns(0, 40),
                                  in.columns(40, 16),
                                  in.columns(56, 16),
                                  linear(x, 2),
                                  {},
                                  decay(2),
                                  0.001f,
                                  100,
                                  floats(2),
                                  1,
                                  state(40 * 16)}));
  }

  Tensor delta(Tensor x) {
    return widen(gated_delta(program, {linear(x, 24),
                                       linear(x, 24),
                                       linear(x, 80),
                                       linear(x, 4),
                                       linear(x, 4),
                                       {},
                                       decay(4),
                                       2,
                                       false,
                                       state(80 * 12)}));
  }

  Tensor mixture(Tensor x) {
    const Tensor routes =
        route(program, {linear(x, 4), {}, 2, Scoring::softmax, {}, 1, 1, true, 1, {}});
    std::vector<Weight> gates, ups, downs;
    for (auto* kind : {&gates, &ups, &downs}) {
      for (int i = 0; i < 4; ++i) kind->push_back(matrix(kWidth, kWidth));
    }
    return experts(program, x, routes, gates, ups, downs, Activation::gelu_tanh);
  }

  Factor factor(Format format, int outputs, int inputs) {
    Factor result{format, outputs, inputs};
    const size_t bytes = result.panels() * result.panel_bytes();
    uint8_t* data = memory_.emplace_back().reserve<uint8_t>(bytes);
    result.data = data;
    if (format == Format::float32) {
      std::memcpy(data, floats(int(bytes / sizeof(float))).data(), bytes);
      return result;
    }
    // Any byte is a code, and any two of these are a small scale.
    for (size_t i = 0; i < bytes; ++i) data[i] = i % 2 ? 0x3b : uint8_t(random_());
    return result;
  }

  // A matmul with a low-rank update in slot 0.
  Tensor adapted(Tensor x) {
    const Weight weight = matrix(kWidth, x.width);
    const Format format = weight.quantized() ? Format::q8_0 : Format::float32;
    adapters_.put(0, {{factor(format, 21, x.width), factor(format, kWidth, 21), 0.05f,
                       floats(2 * kWidth, 0.5f).data()}});
    const auto handover = std::make_shared<Handover>();
    const std::vector<Tensor> results = project(program, x, {weight}, handover);
    add_low_rank(program, adapters_, x, *handover, {0}, results);
    return results[0];
  }

  Tensor mlp(Tensor x) {
    const Tensor up = activate(program, adapted(x), Activation::relu2);
    return linear(gate(program, linear(x, kWidth), up, Activation::silu), kWidth);
  }

  Device& device_;
  const Source& source_;
  std::mt19937 random_{1};
  std::deque<std::vector<float>> floats_;
  std::deque<Buffer> memory_;
  AdapterTable adapters_{1, 1};
  int attention_layers_ = 0;
};

void generate(Device& device, const Source& source) {
  RandomModel model(device, source);
  std::vector<int32_t> tokens(kPrompt), positions(kPrompt + kAnswer), pages(kPages);
  std::iota(tokens.begin(), tokens.end(), 5);
  std::iota(positions.begin(), positions.end(), 0);
  std::iota(pages.rbegin(), pages.rend(), 0);
  for (int turn = 0, done = 0; turn < kAnswer; ++turn) {
    const int rows = int(tokens.size()) - done;
    std::vector<int32_t> writes(rows, -1);
    writes.back() = turn % 2;
    const int32_t starts[] = {0, rows}, first[] = {0}, tables[] = {0, kPages};
    const int32_t reads[] = {turn ? (turn - 1) % 2 : -1};
    Step step;
    step.tokens = std::span(tokens).subspan(done);
    step.positions = std::span(positions).subspan(done, rows);
    step.span_starts = starts, step.outputs = first, step.pages = pages, step.page_starts = tables;
    step.state_reads = reads, step.state_writes = writes;
    const std::vector<int32_t> slots(rows, 0);
    step.adapter_slots = slots;

    SampleRequest request;
    request.noise_key = turn, request.temperature = turn % 2 ? 0.9 : 0, request.top_p = 0.95;
    request.repetition_penalty = 1.2, request.answer = {tokens.begin(), tokens.end()};
    request.alternatives = kVocab;
    const SampledToken sampled = sample(device, model.program.run(device, step)[0], {request})[0];
    uint32_t all = 0;
    for (auto [token, logprob] : sampled.alternatives)
      all = all * 31 + std::bit_cast<uint32_t>(logprob);
    std::printf("%s %d %08x %08x\n", source.name, sampled.token,
                std::bit_cast<uint32_t>(sampled.logprob), all);
    done += rows;
    tokens.push_back(sampled.token);
  }
}

// Arguments: an instruction set, and perhaps a matrix unit. With none, lists those of this CPU.
int main(int count, char** arguments) {
  if (count < 2) {
    for (const std::string& isa : supported_isas()) std::puts(isa.c_str());
    if (const auto unit = detect_matrix_unit()) std::puts(unit->first.c_str());
    return 0;
  }
  Device device(arguments[1], 2);
  const bool with_unit = count > 2;
  if (with_unit) start_matrix_unit(arguments[2], arguments[1]);
  const Source sources[] = {
      {"float32", Format::float32, 1, {0}, 0.1f},   {"float16", Format::float16, 1, {0}, 0.1f},
      {"bfloat16", Format::bfloat16, 1, {0}, 0.1f}, {"q8_0", Format::q8_0, 32, {0}, 1e-3f},
      {"q4_0", Format::q4_0, 32, {0}, 0.02f},       {"q4_1", Format::q4_1, 32, {0, 2}, 0.01f},
      {"q5_0", Format::q5_0, 32, {0}, 0.01f},       {"q5_1", Format::q5_1, 32, {0, 2}, 5e-3f},
      {"q4_k", Format::q4_k, 256, {0, 2}, 3e-4f},   {"q5_k", Format::q5_k, 256, {0, 2}, 1e-4f},
      {"q6_k", Format::q6_k, 256, {208}, 5e-5f},    {"q2_k", Format::q2_k, 256, {80, 82}, 4e-3f},
      {"q3_k", Format::q3_k, 256, {108}, 2e-3f},    {"iq4_nl", Format::iq4_nl, 32, {0}, 1e-3f},
      {"iq4_xs", Format::iq4_xs, 256, {0}, 6e-5f},  {"mxfp4", Format::mxfp4, 32, {0}, 0},
      {"nvfp4", Format::nvfp4, 64, {}, 2e-4f},      {"i4", Format::i4, 32, {0}, 0.02f},
      {"i4z", Format::i4z, 128, {0, 4}, 0.015f},    {"i8", Format::i8, 128, {0}, 1e-3f},
      {"i8z", Format::i8z, 64, {0, 4}, 6e-4f},
  };
  for (const Source& source : sources) {
    const int64_t before = unit_panels;
    generate(device, source);
    require((unit_panels > before) == (with_unit && source.format >= Format::q8_0),
            "a matrix unit must multiply the quantised formats, and no others");
  }
}
