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

// Probability mass in fixed point, whose sums are the same in any order.
uint64_t mass(float weight) { return uint64_t(int64_t(weight * 0x1p40f)); }

// In (0, 1). Must equal instep_kernels.sampling.uniform_noise.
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
  Pick pick(const Context& context, std::span<const float> logits, const Draw& draw) {
    context_ = &context;
    Pick result;
    const Peak peak = find_peak(logits);
    if (!peak.finite) return result;
    require(draw.given < int(logits.size()), "a token is outside the vocabulary");
    result.token = draw.given >= 0 ? draw.given : choose(forbid(adjust(logits, draw), draw), draw);
    if (draw.alternatives >= 0 && result.token >= 0) {
      const double log_total = natural_log(exponentiate(logits, peak.value, 1));
      const auto logprob = [&](int token) {
        return float(double(logits[token]) - peak.value - log_total);
      };
      result.logprob = logprob(result.token);
      keep_best(logits, draw.alternatives);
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

  float exponentiate(std::span<const float> logits, float peak, float scale) {
    float sum;
    weights_.resize(logits.size());
    dispatch(context_->device.isa, Exponentiate{logits, peak, scale, weights_.data(), &sum},
             *context_);
    return sum;
  }

  std::span<const float> adjust(std::span<const float> logits, const Draw& draw) {
    if (draw.logit_bias.empty() && draw.prompt.empty() && draw.answer.empty()) return logits;
    adjusted_.assign(logits.begin(), logits.end());
    const auto set = [&](int token, double logit) {
      adjusted_[token] = float(std::clamp(logit, -1e30, 1e30));
    };
    for (auto [token, bias] : draw.logit_bias) set(token, adjusted_.at(token) + bias);

    constexpr int kUnseen = -1;
    counts_.assign(logits.size(), kUnseen);
    for (int token : draw.prompt) counts_.at(token) = 0;
    for (int token : draw.answer) counts_[token] = std::max(counts_.at(token), 0) + 1;
    for (const auto* tokens : {&draw.prompt, &draw.answer}) {
      for (int token : *tokens) {
        const int count = std::exchange(counts_[token], kUnseen);
        if (count == kUnseen) continue;
        double logit = adjusted_[token];
        logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
        if (count > 0) logit -= count * draw.frequency_penalty + draw.presence_penalty;
        set(token, logit);
      }
    }
    return adjusted_;
  }

  std::span<const float> forbid(std::span<const float> logits, const Draw& draw) {
    if (draw.allowed.empty()) return logits;
    if (logits.data() != adjusted_.data()) adjusted_.assign(logits.begin(), logits.end());
    for (size_t first = 0; first < logits.size(); first += 32) {
      const uint32_t word = first / 32 < draw.allowed.size() ? draw.allowed[first / 32] : 0;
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

  // Leaves the fewest likeliest candidates whose mass reaches `needed`, without sorting them.
  void keep_mass(uint64_t needed) {
    auto low = candidates_.begin(), high = candidates_.end();
    uint64_t kept = 0;
    while (high - low > 1) {
      const auto middle = low + (high - low) / 2;
      std::nth_element(low, middle, high);
      uint64_t sum = kept;
      for (auto it = low; it != middle; ++it) sum += mass(weights_[it->token]);
      if (sum >= needed) {
        high = middle;
      } else {
        low = middle;
        kept = sum;
      }
    }
    candidates_.erase(high, candidates_.end());
  }

  // Applies top-k and top-p into candidates_, or returns false if they keep every token.
  bool filter(std::span<const float> logits, const Draw& draw) {
    const bool top_k = draw.top_k > 0 && size_t(draw.top_k) < logits.size();
    if (!top_k && draw.top_p >= 1) return false;
    uint64_t total = 0;
    if (top_k) {
      keep_best(logits, draw.top_k);
      for (Candidate candidate : candidates_) total += mass(weights_[candidate.token]);
    } else {
      for (float weight : weights_) total += mass(weight);
      // All the tokens below this weight together have less mass than top-p drops.
      const float floor = float(0.5 * (1 - draw.top_p) * (double(total) * 0x1p-40) / logits.size());
      candidates_.clear();
      for (int token = 0; token < int(logits.size()); ++token) {
        if (weights_[token] >= floor) candidates_.push_back({logits[token], token});
      }
    }
    if (draw.top_p < 1) keep_mass(uint64_t(draw.top_p * double(total)));
    return true;
  }

  int choose(std::span<const float> logits, const Draw& draw) {
    const float peak = find_peak(logits).value;
    if (peak == -INFINITY) return -1;
    int best = int(std::find(logits.begin(), logits.end(), peak) - logits.begin());
    if (draw.temperature == 0) return best;
    exponentiate(logits, peak,
                 float(std::clamp(1 / draw.temperature, double(FLT_MIN), double(FLT_MAX))));

    // The largest weight over exponential noise is the largest logit plus Gumbel noise.
    double best_score = 1 / -log_one_minus(uniform_noise(draw.noise_key, best));
    const auto consider = [&](int token) {
      const double weight = weights_[token], uniform = uniform_noise(draw.noise_key, token);
      // The noise is at least `uniform`, which rules out most tokens without a logarithm.
      if (weight < best_score * uniform * 0.999 || weight < draw.min_p) return;
      const double score = weight / -log_one_minus(uniform);
      if (score > best_score || (score == best_score && token < best))
        best = token, best_score = score;
    };
    if (filter(logits, draw)) {
      for (Candidate candidate : candidates_) consider(candidate.token);
    } else {
      for (int token = 0; token < int(logits.size()); ++token) consider(token);
    }
    return best;
  }

  const Context* context_ = nullptr;
  std::vector<float> adjusted_, weights_;
  std::vector<int> counts_;
  std::vector<Candidate> candidates_;
};

}  // namespace

std::vector<Pick> sample(Device& device, const Matrix& logits, const std::vector<Draw>& draws) {
  require(size_t(logits.rows) == draws.size() && logits.width > 0,
          "each row of logits needs one draw");
  const DefaultFloatMode mode;
  const Context context{device};
  std::vector<Pick> picks(draws.size());
  device.pool.for_each(logits.rows, logits.width, [&](int row) {
    thread_local RowSampler sampler;
    picks[row] = sampler.pick(context, {logits.row(row), size_t(logits.width)}, draws[row]);
  });
  return picks;
}

}  // namespace instep
