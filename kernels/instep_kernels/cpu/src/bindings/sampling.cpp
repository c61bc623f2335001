#include "ops/sampling.h"

#include "bindings/bindings.h"

namespace instep {
namespace {

Draw read_draw(nb::handle source) {
  Draw draw;
  const auto read = [&]<class T>(const char* name, T& field) {
    const nb::object value = source.attr(name);
    if (!value.is_none()) field = nb::cast<T>(value);
  };
  read("noise_key", draw.noise_key);
  read("temperature", draw.temperature);
  read("top_k", draw.top_k);
  read("top_p", draw.top_p);
  read("min_p", draw.min_p);
  read("presence_penalty", draw.presence_penalty);
  read("frequency_penalty", draw.frequency_penalty);
  read("repetition_penalty", draw.repetition_penalty);
  read("logit_bias", draw.logit_bias);
  read("prompt", draw.prompt);
  read("answer", draw.answer);
  // The draw keeps its array alive, so the array may not be converted.
  if (const nb::object allowed = source.attr("allowed"); !allowed.is_none()) {
    draw.allowed = view(nb::cast<Array<const int32_t>>(allowed, false));
  }
  read("given", draw.given);
  read("alternatives", draw.alternatives);
  return draw;
}

nb::list sample_rows(Device& device,
                     nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> logits,
                     nb::iterable sources) {
  std::vector<Draw> draws;
  for (nb::handle source : sources) draws.push_back(read_draw(source));
  const int width = int(logits.shape(1));
  std::vector<Pick> picks;
  {
    nb::gil_scoped_release released;
    picks = sample(device, {logits.data(), int(logits.shape(0)), width, width}, draws);
  }
  nb::list results;
  for (const Pick& pick : picks)
    results.append(nb::make_tuple(pick.token, pick.logprob, pick.alternatives));
  return results;
}

}  // namespace

void bind_sampling(nb::module_& module) { module.def("sample", &sample_rows); }

}  // namespace instep
