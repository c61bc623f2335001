#include "ops/sampling.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "float_mode.h"
#include "scalar.h"

namespace instep {
namespace {

struct Candidate {
  float logit;
  int token;

  // A total order, so that no result depends on how a library breaks ties.
  bool operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

uint64_t mass(float weight) { return uint64_t(int64_t(weight * kWholeMass)); }

// In (0, 1). Must equal instep_kernels.noise.uniform_noise.
double uniform_noise(uint64_t key, int token) {
  uint64_t x = key + uint64_t(token + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  x ^= x >> 31;
  return (double(int64_t(x >> 12)) + 0.5) * 0x1p-52;
}

// One thread's sampler. It keeps its memory from row to row.
class RowSampler {
 public:
  SampledToken sample(const Context& context, std::span<const float> logits,
                      const SampleRequest& request) {
    context_ = &context;
    SampledToken result;
    const Peak peak = find_peak(logits);
    if (!peak.finite) return result;
    require(request.given < int(logits.size()), "a token is outside the vocabulary");
    result.token = request.given >= 0 ? request.given
                                      : choose(forbid(adjust(logits, request), request), request);
    if (request.alternatives >= 0 && result.token >= 0) {
      const double log_total = natural_log(exponentiate(logits, peak.value, 1));
      const auto logprob = [&](int token) {
        return float(double(logits[token]) - peak.value - log_total);
      };
      result.logprob = logprob(result.token);
      keep_best(logits, request.alternatives);
      for (Candidate best : candidates_)
        result.alternatives.emplace_back(best.token, logprob(best.token));
    }
    return result;
  }

 private:
  Peak find_peak(std::span<const float> logits) {
    Peak peak;
    dispatch(context_->device.isa, FindPeak{logits, &peak}, *context_);
    return peak;
  }

  std::span<const int> find_at_least(std::span<const float> x, float floor) {
    int count;
    found_.resize(x.size());
    dispatch(context_->device.isa, FindAtLeast{x, floor, found_.data(), &count}, *context_);
    return {found_.data(), size_t(count)};
  }

  uint64_t mass_from(float floor) {
    uint64_t sum;
    dispatch(context_->device.isa, SumMass{weights_, floor, &sum}, *context_);
    return sum;
  }

  float exponentiate(std::span<const float> logits, float peak, float scale) {
    float sum;
    weights_.resize(logits.size());
    dispatch(context_->device.isa, Exponentiate{logits, peak, scale, weights_.data(), &sum},
             *context_);
    return sum;
  }

  std::span<const float> adjust(std::span<const float> logits, const SampleRequest& request) {
    if (request.logit_bias.empty() && request.prompt.empty() && request.answer.empty())
      return logits;
    adjusted_.assign(logits.begin(), logits.end());
    const auto set = [&](int token, double logit) {
      adjusted_[token] = float(std::clamp(logit, -1e30, 1e30));
    };
    for (auto [token, bias] : request.logit_bias) set(token, adjusted_.at(token) + bias);

    constexpr int kUnseen = -1;
    counts_.assign(logits.size(), kUnseen);
    for (int token : request.prompt) counts_.at(token) = 0;
    for (int token : request.answer) counts_[token] = std::max(counts_.at(token), 0) + 1;
    for (const auto* tokens : {&request.prompt, &request.answer}) {
      for (int token : *tokens) {
        const int count = std::exchange(counts_[token], kUnseen);
        if (count == kUnseen) continue;
        double logit = adjusted_[token];
        logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
        if (count > 0) logit -= count * request.frequency_penalty + request.presence_penalty;
        set(token, logit);
      }
    }
    return adjusted_;
  }

  std::span<const float> forbid(std::span<const float> logits, const SampleRequest& request) {
    if (request.allowed.empty()) return logits;
    if (logits.data() != adjusted_.data()) adjusted_.assign(logits.begin(), logits.end());
    for (size_t first = 0; first < logits.size(); first += 32) {
      const uint32_t word = first / 32 < request.allowed.size() ? request.allowed[first / 32] : 0;
      // Most words of a grammar's mask are empty or nearly full.
      if (word == 0 && first + 32 <= logits.size()) {
        std::fill_n(&adjusted_[first], 32, -INFINITY);
        continue;
      }
      for (uint32_t barred = ~word; barred; barred &= barred - 1) {
        const size_t token = first + std::countr_zero(barred);
        if (token < logits.size()) adjusted_[token] = -INFINITY;
      }
    }
    return adjusted_;
  }

  // Leaves the `count` likeliest tokens in candidates_, best first.
  void keep_best(std::span<const float> logits, size_t count) {
    candidates_.clear();
    if (count == 0) return;
    for (int token = 0; token < int(logits.size()); ++token) {
      if (candidates_.size() == count) {
        if (logits[token] <= candidates_.front().logit) continue;
        std::pop_heap(candidates_.begin(), candidates_.end());
        candidates_.pop_back();
      }
      candidates_.push_back({logits[token], token});
      std::push_heap(candidates_.begin(), candidates_.end());
    }
    std::sort_heap(candidates_.begin(), candidates_.end());
  }

  // Leaves some of the likeliest tokens in candidates_, which have the `needed` mass among them.
  void keep_heavy(std::span<const float> logits, uint64_t needed) {
    float floor = 0x1p-6f;
    while (floor * kWholeMass >= 1 && mass_from(floor) < needed) floor /= 8;
    // Rounding may give a likelier token a slightly smaller weight.
    const auto tokens = find_at_least(weights_, floor * 0.999f);
    candidates_.resize(tokens.size());
    for (size_t i = 0; i < tokens.size(); ++i) candidates_[i] = {logits[tokens[i]], tokens[i]};
  }

  // Leaves the tokens of top-k, or at least those of top-p, in candidates_. Returns the mass after
  // which top-p drops the rest.
  uint64_t gather(std::span<const float> logits, const SampleRequest& request, bool top_k) {
    if (!top_k) {
      const uint64_t needed = uint64_t(request.top_p * double(mass_from(0)));
      keep_heavy(logits, needed);
      return needed;
    }
    keep_best(logits, request.top_k);
    return request.top_p < 1 ? uint64_t(request.top_p * double(candidates_mass())) : UINT64_MAX;
  }

  uint64_t candidates_mass() const {
    uint64_t total = 0;
    for (Candidate candidate : candidates_) total += mass(weights_[candidate.token]);
    return total;
  }

  // The winner among `likeliest` and `token_at(i)` for each i below `count`. The largest weight
  // over exponential noise is the largest logit plus Gumbel noise.
  template <class TokenAt>
  int race(const SampleRequest& request, int likeliest, size_t count,
           const TokenAt& token_at) const {
    int best = likeliest;
    double best_score = 1 / -log_one_minus(uniform_noise(request.noise_key, best));
    for (size_t i = 0; i < count; ++i) {
      const int token = token_at(i);
      const double weight = weights_[token], uniform = uniform_noise(request.noise_key, token);
      // The noise is at least `uniform`, which rules out most tokens without a logarithm.
      if (weight < best_score * uniform * 0.999 || weight < request.min_p) continue;
      const double score = weight / -log_one_minus(uniform);
      if (score > best_score || (score == best_score && token < best))
        best = token, best_score = score;
    }
    return best;
  }

  int choose(std::span<const float> logits, const SampleRequest& request) {
    const float peak = find_peak(logits).value;
    if (peak == -INFINITY) return -1;
    const int likeliest = find_at_least(logits, peak).front();
    if (request.temperature == 0) return likeliest;
    exponentiate(logits, peak,
                 float(std::clamp(1 / request.temperature, double(FLT_MIN), double(FLT_MAX))));

    const bool top_k = request.top_k > 0 && size_t(request.top_k) < logits.size();
    if (!top_k && request.top_p >= 1) {
      return race(request, likeliest, logits.size(), [](size_t i) { return int(i); });
    }
    // Nothing is sorted. Top-p keeps a winner if the likelier tokens lack the mass; if they have
    // it, the race is run again among them.
    const uint64_t needed = gather(logits, request, top_k);
    while (true) {
      const int token = race(request, likeliest, candidates_.size(),
                             [&](size_t i) { return candidates_[i].token; });
      const Candidate winner{logits[token], token};
      std::erase_if(candidates_, [&](Candidate other) { return !(other < winner); });
      if (token == likeliest || candidates_mass() < needed) return token;
    }
  }

  const Context* context_ = nullptr;
  std::vector<float> adjusted_, weights_;
  std::vector<int> counts_, found_;
  std::vector<Candidate> candidates_;
};

}  // namespace

std::vector<SampledToken> sample(Device& device, const Matrix& logits,
                                 const std::vector<SampleRequest>& requests) {
  require(size_t(logits.rows) == requests.size() && logits.width > 0,
          "each row of logits needs one request");
  const DefaultFloatMode mode;
  const Context context{device};
  std::vector<SampledToken> sampled(requests.size());
  device.pool.for_each(logits.rows, logits.width, [&](int row) {
    thread_local RowSampler sampler;
    sampled[row] = sampler.sample(context, {logits.row(row), size_t(logits.width)}, requests[row]);
  });
  return sampled;
}

}  // namespace instep
