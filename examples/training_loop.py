"""Reinforcement learning with no restart: sample, score, update an adapter, load it, repeat.

The reward is for answers in capitals. It needs `pip install peft`.
"""

import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import instep

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, SAMPLES, TOKENS = 4, 8, 12

torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
policy = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], lr=5e-4)


def reward(text: str) -> float:
    return sum(letter.isupper() for letter in text) / max(len(text), 1)


def values(logprobs: tuple[instep.TokenLogprob, ...]) -> list[float | None]:
    return [each.logprob for each in logprobs]


with instep.LLM(model, dtype="float32") as llm, tempfile.TemporaryDirectory() as folder:
    prompt = llm.tokenize([{"role": "user", "content": "Greet me."}])
    for step in range(STEPS):
        # Loading takes a snapshot, so the folder may be overwritten at once.
        policy.save_pretrained(folder)
        llm.load_adapter("policy", folder, load_inplace=True)

        reply = llm.generate(
            prompt,
            model="policy",
            n=SAMPLES,
            max_tokens=TOKENS,
            ignore_eos=True,
            temperature=1,
            logprobs=0,
            seed=step,
        )
        sampled = [values(choice.logprobs) for choice in reply.choices]
        sequences = [[*prompt, *choice.token_ids] for choice in reply.choices]

        # Scoring reads each sequence in one pass, where sampling went token by token.
        replies = llm.generate_batch(
            sequences, model="policy", max_tokens=0, prompt_logprobs=0, progress=False
        )
        echoes = [each.choices[0].prompt for each in replies]
        scores = [values(echo.logprobs[-TOKENS:]) for echo in echoes if echo]

        tokens = torch.tensor(sequences)
        logits = policy(tokens[:, :-1], logits_to_keep=TOKENS).logits
        logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -TOKENS:, None])[..., 0]
        rewards = torch.tensor([reward(choice.text) for choice in reply.choices])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        optimizer.zero_grad()
        (-advantages * logprobs.mean(-1)).mean().backward()  # type: ignore[no-untyped-call]
        optimizer.step()

        distance = (logprobs.detach() - torch.tensor(sampled)).abs().max()
        print(
            f"Step {step}: {reply.system_fingerprint}, reward {rewards.mean():.3f}, scores equal "
            f"the samples' bits: {scores == sampled}, PEFT is within {distance:.1e}"
        )
