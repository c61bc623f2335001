"""A head can learn a simple model from tokens alone, so acceptance may hide a wrong feature."""

import torch
from transformers import AutoModelForCausalLM

from instep_core.config import EngineConfig
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.training.export import head_files
from instep_workers.training.head import TrainableHead
from instep_workers.training.teacher import Teacher
from tests.support.eagle3_reference import Eagle3Reference
from tests.support.engines import SMALL_VOCAB, random_prompt
from tests.support.models import randomize, save_random_model


@torch.no_grad()
def test_training_sees_the_logits_that_the_saved_head_gives(tmp_path):
    target = save_random_model(
        tmp_path / "target", vocab_size=SMALL_VOCAB, num_hidden_layers=4, max_position_embeddings=16
    )
    teacher = Teacher(EngineConfig(model=str(target), dtype="float32"), CpuBackend(1), frozenset())
    batch = teacher.answer([random_prompt(5), random_prompt(9, seed=1)], temperature=1, seed=0)
    head = TrainableHead(teacher.hidden_size, 100)
    head.vocabulary *= 2
    randomize(head)
    for name, data in head_files(head, teacher, "target", []).items():
        (tmp_path / name).write_bytes(data)
    reference = Eagle3Reference(tmp_path)
    assert reference.config["target_num_hidden_layers"] == 4
    reference.tensors |= {n: t.float() for n, t in reference.tensors.items() if n != "t2d"}
    model = AutoModelForCausalLM.from_pretrained(target)

    states = list(head.unroll(batch, teacher.embeddings(), depth=3))
    first_row = 0
    for example, prompt_length in zip(batch, (5, 9), strict=True):
        hidden = torch.cat(model(example.tokens[None], output_hidden_states=True).hidden_states)
        for depth, state in enumerate(states):
            for chain in range(example.chains - depth):
                known = prompt_length + chain
                expected = reference.logits(
                    [
                        hidden[i, :known]
                        for i in reference.config["eagle_aux_hidden_state_layer_ids"]
                    ],
                    hidden[0, : known + 1 + depth],
                )
                logits = reference.widen(head.output @ state[first_row + chain])
                # Features and saved weights are rounded to bfloat16.
                torch.testing.assert_close(logits, expected, atol=0.2, rtol=0)
        first_row += example.chains
    assert first_row == len(states[0]) == 16
