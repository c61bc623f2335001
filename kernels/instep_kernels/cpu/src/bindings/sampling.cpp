#include "ops/sampling.h"

#include "bindings/bindings.h"

namespace instep {
namespace {

SampleRequest read_request(nb::handle source) {
  SampleRequest request;
  const auto read = [&]<class T>(const char* name, T& field) {
    const nb::object value = source.attr(name);
    if (!value.is_none()) field = nb::cast<T>(value);
  };
  read("noise_key", request.noise_key);
  read("temperature", request.temperature);
  read("top_k", request.top_k);
  read("top_p", request.top_p);
  read("min_p", request.min_p);
  read("presence_penalty", request.presence_penalty);
  read("frequency_penalty", request.frequency_penalty);
  read("repetition_penalty", request.repetition_penalty);
  read("logit_bias", request.logit_bias);
  read("prompt", request.prompt);
  read("answer", request.answer);
  // The request keeps its array alive, so the array may not be converted.
  if (const nb::object allowed = source.attr("allowed"); !allowed.is_none()) {
    request.allowed = view(nb::cast<Array<const int32_t>>(allowed, false));
  }
  read("given", request.given);
  read("alternatives", request.alternatives);
  return request;
}

nb::list sample_rows(Device& device,
                     nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> logits,
                     nb::iterable sources) {
  std::vector<SampleRequest> requests;
  for (nb::handle source : sources) requests.push_back(read_request(source));
  const int width = int(logits.shape(1));
  std::vector<SampledToken> sampled;
  {
    nb::gil_scoped_release released;
    sampled = sample(device, {logits.data(), int(logits.shape(0)), width, width}, requests);
  }
  nb::list results;
  for (const SampledToken& each : sampled)
    results.append(nb::make_tuple(each.token, each.logprob, each.alternatives));
  return results;
}

}  // namespace

void bind_sampling(nb::module_& module) { module.def("sample", &sample_rows); }

}  // namespace instep
